"""Reads the scores that the script compares with their best, and keeps none of its objects alive.

They are read when the script says or writes something after an evaluation, and when it goes on.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from explog.logging_core import names
from explog.logging_core.active.columns import Values
from explog.logging_core.active.training import Training
from explog.logging_core.console.compared import Compared, compared_after, compared_before
from explog.logging_core.console.statements import Place, end_of
from explog.logging_core.guard import Guard
from explog.logging_core.hooks.script_stack import ScriptStack
from explog.logging_core.log.values import plain_number

_Line = tuple[CodeType, int]
_Numbers = list[tuple[Compared, float | None]]
_END = sys.maxsize


class Variables:
    def __init__(
        self,
        training: Training,
        stack: ScriptStack,
        declare: Callable[[str, int], None],
        traced: Container[CodeType],
    ) -> None:
        """`declare` and `traced` are as `Clues` has them."""
        self._training, self._stack, self._declare, self._traced = training, stack, declare, traced
        self._guard = Guard("scores that the script does not report are not read")
        self._places: dict[_Line, Place | None] = {}
        self._before: dict[_Line, list[Compared]] = {}
        self._after: dict[tuple[_Line, int, bool], list[Compared]] = {}
        self._evaluation: list[_Line] = []
        """Where the loops that compare have begun the latest evaluation, until the script goes on.

        The outermost comes first, since it has the best names.
        """
        self._globals: dict[CodeType, dict[str, Any]] = {}
        """The variables of such a loop, if it is a module's own and so leaves them behind."""
        self._is_read = False
        self._also_train: set[_Line] = set()
        """While such a line runs, its variable may be an earlier training's."""

    def evaluation_begins(self) -> None:
        self._evaluation, self._globals, self._is_read = [], {}, False
        with self._guard:
            for frame in self._stack.frames():
                at = code, _ = frame.f_code, frame.f_lineno
                if at not in self._also_train and self._compared_after(at, None):
                    self._evaluation.insert(0, at)
                    self._globals[code] = frame.f_globals if code.co_name == "<module>" else {}

    def read(self) -> None:
        """Note what was compared on the way here, or is about to be."""
        training = self._training
        if training.started and training.has_paused() and not self.read_evaluation():
            with self._guard:
                numbers = self._just_compared()
                self._note(numbers if numbers and training.scored_step(True) is None else [])

    def read_evaluation(self, has_trained: bool = False) -> bool:
        """Note what the loop has made of its latest evaluation. Tell whether there was anything."""
        training = self._training
        if self._evaluation and training.started and training.threads.timeline is training.timeline:
            with self._guard:
                made = (self._made_of(at, has_trained) for at in self._evaluation)
                self._note(numbers := next(filter(None, made), []))
                self._is_read |= bool(numbers)
                return bool(numbers)
        return False

    def evaluation_ends(self, has_trained: bool) -> None:
        """Call it as the script goes on to train, makes another optimizer, or ends."""
        self.read_evaluation(has_trained)
        for at in () if self._is_read else set(self._evaluation) - self._also_train:
            self._note([(each, None) for each in self._compared_after(at, None)])
        self._evaluation, self._globals = [], {}

    def _made_of(self, evaluation: _Line, has_trained: bool) -> _Numbers:
        frames = (each for each in self._stack.frames() if each.f_code is evaluation[0])
        if (frame := next(frames, None)) is None:
            left = self._globals[evaluation[0]]
            return list(_numbers(self._compared_after(evaluation, _END), {}, left))
        place, line = self._place(evaluation), frame.f_lineno
        if place and place.statement.lineno <= line <= end_of(place.statement):
            self._also_train.update([evaluation] * has_trained)
            return []
        return _numbers_in(frame, self._compared_after(evaluation, line, has_trained))

    def _just_compared(self) -> _Numbers:
        found = [(f, own) for f in self._stack.frames() if (own := self._compared_before(f))]
        if any(frame.f_code in self._traced for frame, _ in found):
            return []
        # An outer function has the better names: `val_loss`, and not a stopper's `score`.
        return next(filter(None, (_numbers_in(*each) for each in reversed(found))), [])

    def _note(self, numbers: _Numbers) -> None:
        training = self._training
        if not numbers or self._stack.logs_by_hand or not training.started:
            return
        for each, _ in numbers:
            if each.name and each.direction not in (names.NEITHER, names.direction(each.name)):
                self._declare(names.VARIABLE_PREFIX + each.name, each.direction)
        values = Values()
        values.compared = numbers
        training.note_values(values)

    def _compared_before(self, frame: FrameType) -> list[Compared]:
        if (at := (frame.f_code, frame.f_lineno)) not in self._before:
            self._before[at] = compared_before(place) if (place := self._place(at)) else []
        return self._before[at]

    def _compared_after(
        self, evaluation: _Line, line: int | None, has_trained: bool = False
    ) -> list[Compared]:
        """With no `line`, return all that the loop is going to compare."""
        if (key := (evaluation, line or 0, has_trained)) not in self._after:
            place = self._place(evaluation)
            self._after[key] = compared_after(place, line, has_trained) if place else []
        return self._after[key]

    def _place(self, at: _Line) -> Place | None:
        """Return a line's statement, if its function's variables may be read."""
        if at not in self._places:
            place = self._stack.place_of((at,))
            self._places[at] = place if place and _may_read(place.scope.node) else None
        return self._places[at]


def _may_read(function: ast.AST) -> bool:
    """Reading would refresh the dict that `locals()` has given to a function."""
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    called = {(getattr(call.func, "id", ""), bool(call.args)) for call in calls}
    return called.isdisjoint({("locals", False), ("vars", False), ("exec", True)})


def _numbers_in(frame: FrameType, variables: Sequence[Compared]) -> _Numbers:
    if not variables:
        return []
    own = frame.f_locals
    try:
        return list(_numbers(variables, own, frame.f_globals))
    finally:
        # Before Python 3.13 this is a copy, which the frame keeps with every tensor in it.
        if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            own.clear()


def _numbers(
    variables: Sequence[Compared], own: dict[str, Any], shared: dict[str, Any]
) -> Iterator[tuple[Compared, float | None]]:
    for each in variables:
        if (number := plain_number(_value_of(each.node, own, shared))) is not None:
            yield each, number


def _value_of(node: ast.expr, own: dict[str, object], shared: dict[str, object]) -> object:
    """Return the value of `acc`, `meter.avg`, `stats["acc"]` or `losses[-1]`."""
    match node:
        case ast.Name(name):
            return own.get(name, shared.get(name))
        case ast.Attribute(owner, name):
            return inspect.getattr_static(_value_of(owner, own, shared), name, None)
        case ast.Subscript(
            owner, ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()) as index
        ):
            whole, key = _value_of(owner, own, shared), ast.literal_eval(index)
            if isinstance(whole, dict):
                return dict.get(whole, key)
            if isinstance(whole, list | tuple) and isinstance(key, int):
                return whole[key] if -len(whole) <= key < len(whole) else None
    return None
