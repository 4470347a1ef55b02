"""Changes to other people's code that a script cannot notice, and that can be taken back.

There are four kinds of wrapper: `before`, `after`, `around` and `timed`. Each hides its frame from
tracebacks, warnings and torch.compile, and only passes the call on once its guard has failed.
`hooks/table.py` lists what is wrapped.
"""

import functools
import os
import threading
from collections.abc import Callable, Generator, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from explog.logging_core import dynamo
from explog.logging_core.dynamo import F
from explog.logging_core.guard import Guard, muted
from explog.logging_core.imports import forget, when_imported

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Function = Callable[..., Any]
Wrapper = Callable[[Function, Guard], Function]
"""Makes the function that stands in for an original."""
Around = Generator[None, Any, None]
"""A hook that yields once, for the call, and is sent its result."""
Table = Mapping[str, Mapping[str, "Wrapper | InPlace"]]
"""By what is lost if they fail: the wrapper of each `module:function` or `module:Class.method`."""

FAILED: Any = object()
"""The result of a call that raised."""

# What a phase may be inside of, and still be seen. Closures run inside an update, Lightning under
# DDP runs whole steps inside a forward pass, and gradient hooks may update inside a backward pass.
_WITHIN = {"optimizer": {"", "forward", "backward"}}
_USUALLY_WITHIN = {"", "forward", "optimizer"}


class Depth(threading.local):
    """Counts the calls of some kind that this thread is inside of."""

    depth = 0

    def count(self, *_: Any, **__: Any) -> Around:
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1


def after(hook: Function) -> Wrapper:
    """Call `hook(result, *args, **kwargs)` after each of the script's calls that returns."""
    shielded = dynamo.shield(hook)

    def wrap(original: Function, guard: Guard) -> Function:
        @transparent
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing() or guard.failed:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                # Leaves this frame out of the script's tracebacks, from Python 3.11 on.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            try:
                if not muted.depth:
                    shielded(result, *args, **kwargs)
            except Exception as error:  # noqa: BLE001
                _contain(guard, error)
            return result

        return wrapper

    return wrap


def around(hook: Callable[..., Around | None]) -> Wrapper:
    """Run the generator `hook(*args, **kwargs)` around each call, also one that raises."""
    shielded = dynamo.shield(hook)

    def wrap(original: Function, guard: Guard) -> Function:
        @transparent
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if dynamo.is_tracing() or guard.failed:
                return original(*args, **kwargs)
            rest, result = None, FAILED
            try:
                if rest := shielded(*args, **kwargs):
                    _resume(rest, None, guard)
            except Exception as error:  # noqa: BLE001
                _contain(guard, error)
            try:
                result = original(*args, **kwargs)
                return result
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                if rest:
                    _resume(rest, result, guard)

        return wrapper

    return wrap


def before(hook: Callable[..., None]) -> Wrapper:
    """Call `hook(*args, **kwargs)` before each call."""
    return around(hook)


def timed(
    span: str, threads: threading.local, begin: Function, end: Function, swap: "Swap | None" = None
) -> Wrapper:
    """Wrap a function that is a phase of training, for the observer of the calling thread.

    `begin(observer, args, kwargs)` opens the phase by setting the timeline's `span`. If it has,
    `end(observer, args, result)` follows, by when the outer phase and the stub of `swap` are back.
    """
    within = _WITHIN.get(span, _USUALLY_WITHIN)

    def wrap(original: Function, guard: Guard) -> Function:
        hook = _Phase(threads, guard, begin, end)

        @transparent
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if hook.is_tracing() or hook.guard.failed:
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
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                if timeline.span is not outer:
                    # No call comes first, so that a Ctrl-C cannot leave the phase open.
                    timeline.span, timeline.phase = outer, phase
                    if swap:
                        swap.function.__code__ = swap.stub
                    try:
                        hook.end(observer, args, result)
                    except Exception as error:  # noqa: BLE001
                        hook.contain(error)

        return wrapper

    return wrap


class _Phase:
    __slots__ = ("begin", "contain", "end", "guard", "is_tracing", "threads")

    def __init__(self, threads: Any, guard: Guard, begin: Function, end: Function) -> None:
        self.threads, self.guard, self.is_tracing = threads, guard, dynamo.is_tracing
        self.begin, self.end = dynamo.shield(begin), dynamo.shield(end)
        self.contain = dynamo.shield(guard.contain)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle copies a script's optimizer class by value, with the wrapper of its `step`.
        # The copy gets a hook that is turned off, and so loads without explog.
        return SimpleNamespace, (), {"is_tracing": bool, "guard": SimpleNamespace(failed=True)}


@dynamo.with_dynamo_off
def _resume(hook: Around, result: Any, guard: Guard) -> None:
    try:
        hook.send(result)
    except StopIteration:
        pass
    except Exception as error:  # noqa: BLE001
        guard.contain(error)


@dynamo.with_dynamo_off
def _contain(guard: Guard, error: Exception) -> None:
    guard.contain(error)


def transparent(wrapper: F) -> F:
    """Hide a wrapper's frame from torch.compile, and from a warning that names its caller."""
    wrapper.__code__ = _skipped_by_warnings(wrapper.__code__)
    return dynamo.dynamo_skip_frame(wrapper)


@functools.cache
def _skipped_by_warnings(code: CodeType) -> CodeType:
    # A warning's `stacklevel` does not count the frames whose file name has these two words.
    return code.replace(co_filename=f"{__file__} (skipped like importlib._bootstrap)")


class Swap:
    """A function whose own code has been replaced by a stub that calls its wrapper."""

    function: Any
    stock: CodeType
    stub: CodeType


class InPlace(NamedTuple):
    """Asks for a method to be changed in place, as exported functions are."""

    wrapper: Wrapper
    swap: Swap


class Patches:
    def __init__(self) -> None:
        self._undoings: list[Callable[[], object]] = []
        self._builtins: dict[Function, Function] = {}

    def apply(self, table: Table, new_guard: Callable[[str], Guard] = Guard) -> None:
        """Wrap each function of a table as soon as its module has been imported."""
        for lost, rows in table.items():
            guard = new_guard(lost)
            # From then on, the wrappers that others still hold only pass their calls on.
            self.on_undo(functools.partial(setattr, guard, "failed", True))
            for target, wrapper in rows.items():
                module, name = target.split(":")
                patch = functools.partial(self._wrap_in, name, wrapper, guard)
                self.on_undo(functools.partial(forget, module, patch))
                when_imported(module, patch)

    def _wrap_in(self, path: str, wrapper: Wrapper | InPlace, guard: Guard, module: Any) -> None:
        *classes, name = parts = path.split(".")
        with guard:
            # It may be the user's own module of that name, or a folder such as `wandb`.
            if "." in module.__name__ or hasattr(module, parts[0]):
                self.wrap(functools.reduce(getattr, classes, module), name, wrapper, guard)

    def wrap(self, owner: Any, name: str, wrapper: Wrapper | InPlace, guard: Guard) -> None:
        """Wrap a function of a module or a class, so that it still pickles by its name.

        One that a module exports is changed in place, since scripts import it under other names.
        """
        original, in_module = getattr(owner, name), isinstance(owner, ModuleType)
        if isinstance(wrapper, InPlace):
            self._wrap_in_place(original, *wrapper, guard)
        elif in_module and isinstance(original, FunctionType) and not name.startswith("_"):
            self._wrap_in_place(original, wrapper, Swap(), guard)
        elif in_module and not isinstance(original, FunctionType):
            if original not in self._builtins:  # `open` has two names.
                self._builtins[original] = _like_builtin(original, wrapper(original, guard), owner)
            self.set(owner, name, self._builtins[original])
        else:
            new = functools.update_wrapper(wrapper(original, guard), original)
            if in_module:
                new.__module__ = owner.__name__
            is_static = isinstance(vars(owner).get(name), staticmethod)
            self.set(owner, name, staticmethod(new) if is_static else new)

    def _wrap_in_place(self, function: Any, wrapper: Wrapper, swap: Swap, guard: Guard) -> None:
        stock, defaults, attributes = function.__code__, function.__kwdefaults__, vars(function)
        original = FunctionType(
            stock, function.__globals__, None, function.__defaults__, function.__closure__
        )
        original.__kwdefaults__ = defaults
        for name in (*functools.WRAPPER_ASSIGNMENTS, *attributes):
            setattr(original, name, getattr(function, name))
        swap.function, swap.stock, swap.stub = function, stock, _stub(len(stock.co_freevars))
        function.__kwdefaults__ = {**(defaults or {}), "_explog": wrapper(original, guard)}
        self.set(function, "__wrapped__", original)  # Where `inspect` finds signature and source.
        function.__code__ = swap.stub

        def restore() -> None:
            stub, swap.stub = swap.stub, stock  # Another thread may be about to put it back.
            if function.__code__ in (stub, stock):
                function.__code__, function.__kwdefaults__ = stock, defaults

        self.on_undo(restore)

    def set(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute of a module, a class or an instance."""
        earlier = vars(owner).get(name, self)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:  # Another tool has since built on this patch.
                return
            if earlier is self:
                delattr(owner, name)
            else:
                setattr(owner, name, earlier)

        self.on_undo(restore)

    def set_variable(self, name: str, value: str) -> None:
        earlier, os.environ[name] = os.getenv(name), value

        def restore() -> None:
            if os.getenv(name) == value:
                del os.environ[name]
                os.environ.update({} if earlier is None else {name: earlier})

        self.on_undo(restore)

    def at_fork(self, moment: str, function: Callable[[], object]) -> None:
        """Call `function` `before` each fork or `after_in_child`, until this is undone."""
        functions = [function]
        os.register_at_fork(**{moment: lambda: [each() for each in functions]})
        self.on_undo(functions.clear)

    def on_undo(self, function: Callable[[], object]) -> None:
        self._undoings.append(function)

    def undo(self) -> None:
        while self._undoings:
            self._undoings.pop()()


@functools.cache
def _stub(cells: int) -> CodeType:
    """Return code that calls its argument `_explog`, for a function with so many closure cells."""
    names = "".join(f"cell_{number}, " for number in range(cells))
    source = f"""
def enclosing({names}):
    def wrapper(*args, _explog, **kwargs):
        try:
            return _explog(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        ({names})
    return wrapper
"""
    exec(source, namespace := dict[str, Any]())
    code: CodeType = transparent(namespace["enclosing"](*range(cells))).__code__
    return code


def _like_builtin(original: Function, wrapper: Function, module: ModuleType) -> Any:
    """Return a callable that equals a built-in function, and is not bound as a class attribute."""

    class Builtin:
        __call__ = staticmethod(wrapper)

        def __repr__(self) -> str:
            return repr(original)

        def __eq__(self, other: object) -> bool:  # As in `os.rename in os.supports_dir_fd`.
            return other is self or other is original

        def __hash__(self) -> int:
            return hash(original)

        def __reduce__(self) -> str:
            return original.__name__

    stand_in = functools.update_wrapper(Builtin(), original)
    stand_in.__module__ = module.__name__  # Where pickle looks it up.
    return stand_in
