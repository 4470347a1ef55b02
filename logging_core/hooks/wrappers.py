"""The functions that stand in for torch's, and tell the calling thread's observer of each call."""

import functools
import threading
from collections.abc import Callable, Container
from types import CodeType, SimpleNamespace
from typing import Any

from torch.compiler import is_dynamo_compiling

from explog.logging_core import dynamo
from explog.logging_core.guard import Guard
from explog.logging_core.patching import transparent

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Function = Callable[..., Any]
Begin = Callable[[Any, Args, Kwargs], object]
"""Gets the observer and a call's arguments. For a phase, it sets the timeline's `span`."""
End = Callable[[Any, Args, Any], object]
"""Gets the observer, the arguments and the result."""

FAILED: Any = object()
"""The result of a call that raised."""

# What a call may be inside of, and still be seen. Closures run inside an update, Lightning under
# DDP runs whole steps inside a forward pass, and gradient hooks may update inside a backward pass.
_WITHIN = {"optimizer": {"", "forward", "backward"}}
_USUALLY_WITHIN = {"", "forward", "optimizer"}


class Hook:
    """What a wrapper calls before and after the function that it wraps."""

    __slots__ = ("begin", "contain", "end", "guard", "threads")

    def __init__(self, threads: threading.local, guard: Guard, begin: Begin, end: End) -> None:
        self.threads, self.guard = threads, guard
        self.begin, self.end = dynamo.shield(begin), dynamo.shield(end)
        self.contain = dynamo.shield(guard.contain)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle copies a script's optimizer class by value, with the wrapper of its `step`.
        # The copy gets a hook that is turned off, and so loads without explog.
        return SimpleNamespace, (), {"guard": SimpleNamespace(failed=True)}


def timed(
    original: Function, hook: Hook, span: str, swap: tuple[Any, CodeType] | None = None
) -> Function:
    """Wrap a function that is a phase. `swap` is a function and the code to give it afterwards."""
    within: Container[str] = _WITHIN.get(span, _USUALLY_WITHIN)
    call, stub = swap or (None, None)

    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or hook.guard.failed:
            return original(*args, **kwargs)
        observer = hook.threads.observer
        timeline, result = observer.timeline, FAILED
        outer, phase = timeline.span, timeline.phase
        try:
            if outer in within:
                try:
                    hook.begin(observer, args, kwargs)
                except Exception as error:  # noqa: BLE001
                    hook.contain(error)
            result = original(*args, **kwargs)
            return result
        except BaseException as error:
            # Leaves this frame out of the script's tracebacks, from Python 3.11 on.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            if timeline.span is not outer:
                # No call comes first, so that a Ctrl-C cannot leave the phase open.
                timeline.span, timeline.phase = outer, phase
                if call:
                    call.__code__ = stub
                try:
                    hook.end(observer, args, result)
                except Exception as error:  # noqa: BLE001
                    hook.contain(error)

    return functools.wraps(original)(wrapper)


def noticed(original: Function, hook: Hook) -> Function:
    """Wrap a function that is no phase. The hook's `end` follows each call that returns."""

    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or hook.guard.failed:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        try:
            hook.end(hook.threads.observer, args, result)
        except Exception as error:  # noqa: BLE001
            hook.contain(error)
        return result

    return functools.wraps(original)(wrapper)


def surrounded(original: Function, hook: Hook) -> Function:
    """Wrap a function that is no phase in both parts of a hook, whether or not it raises."""

    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or hook.guard.failed:
            return original(*args, **kwargs)
        result = FAILED
        with hook.guard:
            hook.begin(hook.threads.observer, args, kwargs)
        try:
            result = original(*args, **kwargs)
            return result
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            with hook.guard:
                hook.end(hook.threads.observer, args, result)

    return functools.wraps(original)(wrapper)
