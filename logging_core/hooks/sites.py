"""Asks the call stack where in the script a call stands, and in which loops."""

import dis
import sys
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, dropwhile
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple, cast

from explog.logging_core.names import own_split
from explog.logging_core.steps.events import Site

# Recursion or generated code could otherwise make new sites without end.
_MAX_SITES = 10_000


class _Function(NamedTuple):
    code: CodeType
    number: int
    offsets: list[int]
    loops: list[tuple[int, int]]
    """The first and last offset of each loop, outer loops first."""
    returns: list[tuple[int, int]]
    """The jumps, from and to, with which exception handlers at its end go back into it."""
    handlers: int
    """The offset at which those begin."""


_functions: dict[int, _Function] = {}  # By id, because hashing code is slow.
_sites: dict[tuple[int, ...], Site] = {}
_evaluations: set[int] = set()
"""The numbers of the functions with a name such as `eval_policy`."""


def here(depth: int) -> Site:
    """Return the site of the frame that lies `depth` calls out from the caller."""
    frame: FrameType | None = sys._getframe(depth + 1)
    innermost, places = frame, []
    while frame is not None:
        places.append(id(frame.f_code) + (frame.f_lasti << 40))
        frame = frame.f_back
    key = tuple(places)
    if (site := _sites.get(key)) is None:
        if len(_sites) > _MAX_SITES:
            _sites.clear()
            _functions.clear()
            _evaluations.clear()
            is_in_evaluation.cache_clear()
        site = _sites[key] = _site_of(_stack(innermost))
    return site


@lru_cache(maxsize=256)
def is_in_evaluation(site: Site, update: Site) -> bool:
    """Tell whether a site is in a loop below an evaluation's function, which has no update.

    The loop tells it from a policy's own `evaluate`, and the update from `train_and_evaluate`.
    """
    own = _evaluations - {function for function, _, _ in update}
    return any(is_loop for _, _, is_loop in dropwhile(lambda place: place[0] not in own, site))


def of_exception(traceback: TracebackType) -> tuple[Site, Site]:
    """Return where an exception was raised, and where the script goes on after handling it."""
    handler = traceback.tb_frame
    outside = _site_of(_stack(handler.f_back))
    raised, below = outside, cast(TracebackType | None, traceback)
    while below is not None:
        raised, below = raised + _place(below.tb_frame.f_code, below.tb_lasti), below.tb_next
    return raised, outside + _place(handler.f_code, handler.f_lasti)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _site_of(stack: Iterator[FrameType]) -> Site:
    places = [_place(frame.f_code, frame.f_lasti) for frame in stack]
    return tuple(chain.from_iterable(reversed(places)))


def _place(code: CodeType, instruction: int) -> Site:
    function = _function(code)
    if instruction >= function.handlers:  # A handler counts as the place to which it goes back.
        jumps = (to for source, to in function.returns if source >= instruction)
        instruction = next(jumps, instruction)
    offset = function.offsets[bisect_right(function.offsets, instruction) - 1]
    around = (start for start, stop in function.loops if start <= offset <= stop)
    return *((function.number, start, True) for start in around), (function.number, offset, False)


def _function(code: CodeType) -> _Function:
    return _functions.get(id(code)) or _functions.setdefault(id(code), _read(code))


def _read(code: CodeType) -> _Function:
    """Find a function's loops: each ends in a jump backward."""
    offsets, jumps, returns = [], [], []
    handlers = len(code.co_code)
    for instruction in dis.get_instructions(code):
        # Python 3.11 makes a call at either of two instructions, as it warms up.
        if not (instruction.opname == "CALL" and sys.version_info[:2] == (3, 11)):
            offsets.append(instruction.offset)
        # From 3.12 on, exception handlers stand at the end, and jump back without being loops.
        if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            handlers = min(handlers, instruction.offset)
        is_jump = instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs
        if is_jump and instruction.argval <= instruction.offset < handlers:
            jumps.append((instruction.argval, instruction.offset))
        elif is_jump and instruction.argval < handlers <= instruction.offset:
            returns.append((instruction.offset, instruction.argval))
    loops: list[tuple[int, int]] = []
    for start, stop in sorted(jumps):
        # A `continue` jumps back too, to the loop's start or to the condition just before it.
        same = (i for i, (a, b) in enumerate(loops) if a == start or start <= b < stop)
        if (index := next(same, None)) is None:
            loops.append((start, stop))
        else:
            loops[index] = loops[index][0], stop
    if own_split(code.co_name).startswith(("eval", "test", "validat")):
        _evaluations.add(len(_functions))
    return _Function(code, len(_functions), offsets, loops, returns, handlers)
