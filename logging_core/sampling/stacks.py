"""Takes another thread's stack at a fair moment, without a signal or a trace function."""

import gc
import os
import sys
from operator import methodcaller
from time import monotonic, sleep
from types import FrameType
from typing import Any

from explog.logging_core.sampling.wrapped_models import children_of, unwrapped

Place = tuple[str, int, str]
"""A file, a line and a function. A stack is a list of them, the innermost first."""
Layer = tuple[str, str]
"""A module's name, as in `Net.blocks.3.norm`, and its class."""

# Looks are more frequent until there are enough to name a line. Each costs about 0.5 ms of this
# thread's CPU time. Odd intervals keep them out of step with a regular loop.
_FIRST_INTERVAL = 0.053
_LATER_INTERVAL = 0.251
_FIRST_LOOKS = 100
# Python's usual switch interval, which the wait for the GIL can take, and a little more.
_FAST_SWITCH_SECONDS = 0.006
_SHORT_SWITCH = 1e-4

_get_interval = sys.getswitchinterval
_changed: list[tuple[float, Any]] = []
"""While the switch interval is short: the script's own, and its `sys.getswitchinterval`."""


def wait_for_look(looks: int) -> None:
    """Sleep until the next look is due, and get the GIL at that very moment.

    A thread that simply wakes gets the GIL at the script's next torch call, and would blame that
    for all the Python code before it. So the GIL changes hands faster for the last milliseconds.
    """
    interval = _FIRST_INTERVAL if looks < _FIRST_LOOKS else _LATER_INTERVAL
    due = monotonic() + interval
    sleep(interval - _FAST_SWITCH_SECONDS)
    if _changed:
        return
    _changed.append((usual := _get_interval(), sys.getswitchinterval))
    # A script that saves the interval, to put it back later, must not get explog's.
    sys.getswitchinterval = lambda: usual if _is_short() else _get_interval()
    sys.setswitchinterval(_SHORT_SWITCH)
    sleep(max(due - monotonic(), _FAST_SWITCH_SECONDS / 6))
    _restore_interval()


def _is_short() -> bool:
    return abs(_get_interval() - _SHORT_SWITCH) < 2e-6


def _restore_interval() -> None:
    if _changed:
        if _is_short():  # Or the script has just set its own. Python rounds down to microseconds.
            sys.setswitchinterval(_changed[0][0] + 1e-7)
        sys.getswitchinterval = _changed.pop()[1]


os.register_at_fork(after_in_child=_restore_interval)


def frames_of(thread: int | None) -> list[FrameType]:
    """Return a thread's frames, the innermost first. Keep them no longer than a look."""
    if sys.version_info[:2] == (3, 11) and gc.isenabled():
        # A garbage collection inside this call can deadlock Python 3.11. `map` runs no bytecode,
        # so no other thread finds the collector off.
        calls = (gc.disable, sys._current_frames, gc.enable)
        _, current, _ = map(methodcaller("__call__"), calls)
    else:
        current = sys._current_frames()
    frames, frame = [], current.get(thread)
    current.clear()  # It holds this very frame, and that cycle would keep the script's tensors.
    frame = frame.f_back if frame is sys._getframe() else frame
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def stack_of(frames: list[FrameType]) -> list[Place]:
    return [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames]


def layer_of(frames: list[FrameType]) -> Layer | None:
    """Return the innermost module that is being called, unless it is the model itself."""
    # `f_locals` keeps variables alive as long as their frame, which this function does anyway.
    calls = (f for f in reversed(frames) if f.f_code.co_name == "_wrapped_call_impl")
    modules = [module for f in calls if (module := f.f_locals.get("self")) is not None]
    if not modules:
        return None
    model = layer = unwrapped(modules[0])
    path: list[str] = []
    for module in modules[1:]:
        if names := _path_to(module, layer):
            path, layer = path + names, unwrapped(module)
    return (".".join([type(model).__name__, *path]), type(layer).__name__) if path else None


def _path_to(module: Any, parent: Any) -> list[str]:
    """Return the names that lead from `parent` down to `module`, without those of wrappers."""
    queue: list[tuple[list[str], Any]] = [([], parent)]
    seen, target = set(), unwrapped(module)
    for path, each in queue:
        if (each := unwrapped(each)) is target:
            return path
        if id(each) not in seen:
            seen.add(id(each))
            children = children_of(each).items()
            # This runs while it holds up the training, so a called child's siblings are left alone.
            if found := [name for name, child in children if child is module]:
                return [*path, found[0]]
            queue += [([*path, name], child) for name, child in children]
    return []
