"""Marks explog's functions so that torch.compile skips them. It does not import torch.

How that differs between versions of torch is known here alone.
"""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

is_tracing: Callable[[], bool] = bool
"""True in code that torch.compile traces, where a wrapper must only pass its call on."""

_hidden: dict[CodeType, bool] = {}
"""The code that torch.compile must skip, and whether it must skip all that the code calls too."""
_hide_now: Callable[[CodeType, bool], object] | None = None
"""Set once torch has been imported."""
_set_eval_frame: Callable[[Any], Any] | None = None
"""Turns torch.compile off and on. It is set only for an older torch."""
_own_code: dict[int, CodeType] = {}  # By id, because hashing code is slow.


def use_torch(torch: Any) -> None:
    """Hide what has been marked so far, and from now on hide at once."""
    global is_tracing, _hide_now, _set_eval_frame
    is_tracing, frames = torch.compiler.is_dynamo_compiling, torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT

        def hide(code: CodeType, callees: bool) -> None:
            strategy = frames._FrameExecStrategy(skip, skip if callees else default)
            frames.set_code_exec_strategy(code, strategy)
    else:  # An older torch can skip only a frame itself.

        def hide(code: CodeType, callees: bool) -> None:
            frames.skip_code(code)

    if hasattr(frames, "skip_code"):
        _set_eval_frame = frames.set_eval_frame
    for code, callees in _hidden.items():
        hide(code, callees)
    _hide_now = hide


def dynamo_skip_frame(function: F) -> F:
    """Mark a wrapper: torch.compile skips its frame, and treats what it calls as before."""
    return _hide(function, callees=False)


def dynamo_skip_recursive(function: F) -> F:
    """Mark a function of ours: torch.compile skips it and all that it calls."""
    _own_code[id(function.__code__)] = function.__code__
    return _hide(function, callees=True)


def with_dynamo_off(function: F) -> F:
    """Do as `dynamo_skip_recursive`, also on an older torch, which can skip only a frame itself."""
    dynamo_skip_recursive(function)

    @dynamo_skip_frame
    def shielded(*args: Any, **kwargs: Any) -> Any:
        if _set_eval_frame is None:
            return function(*args, **kwargs)
        callback = _set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _set_eval_frame(callback)

    return cast(F, shielded)


def shield(function: F) -> F:
    """Take the cheaper of the two ways that is known to serve."""
    is_recent = _hide_now is not None and _set_eval_frame is None
    return dynamo_skip_recursive(function) if is_recent else with_dynamo_off(function)


def is_interruption() -> bool:
    """Tell a hook whether it runs inside another, as it does in a signal handler now and then."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame.f_code) in _own_code:
        frame = frame.f_back
    while frame is not None and id(frame.f_code) not in _own_code:
        frame = frame.f_back
    return frame is not None


def _hide(function: F, callees: bool) -> F:
    if function.__code__ not in _hidden:
        _hidden[function.__code__] = callees
        if _hide_now is not None:
            _hide_now(function.__code__, callees)
    return function
