"""Marks explog's functions so that torch.compile skips them. It does not import torch."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

hidden: dict[CodeType, bool] = {}
"""The code that torch.compile must skip, and whether it must skip all that the code calls too."""
hide_now: Callable[[CodeType, bool], object] | None = None
"""Set once torch has been imported."""
set_eval_frame: Callable[[Any], Any] | None = None
"""Turns torch.compile off and on. It is set only for an older torch."""
_own_code: dict[int, CodeType] = {}  # By id, because hashing code is slow.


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
    def shielded(*args: Any) -> Any:
        if set_eval_frame is None:
            return function(*args)
        callback = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(callback)

    return cast(F, shielded)


def shield(function: F) -> F:
    """Take the cheaper of the two ways that serves, once torch has been imported."""
    return dynamo_skip_recursive(function) if set_eval_frame is None else with_dynamo_off(function)


def is_interruption() -> bool:
    """Tell a hook whether it runs inside another, as it does in a signal handler now and then."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame.f_code) in _own_code:
        frame = frame.f_back
    while frame is not None and id(frame.f_code) not in _own_code:
        frame = frame.f_back
    return frame is not None


def _hide(function: F, callees: bool) -> F:
    if function.__code__ not in hidden:
        hidden[function.__code__] = callees
        if hide_now is not None:
            hide_now(function.__code__, callees)
    return function
