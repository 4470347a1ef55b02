"""Finds the score by which a script picks its weights, where no reported value was traced to it.

A printed record stands in for it, the number that it compares with its best tells, and else the
steps at which it saves.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from explog.logging_core.console.lines import is_printed_as
from explog.logging_core.names import VARIABLE_PREFIX, direction, is_held_out, parse
from explog.logging_core.steps.data_sets import Clues
from explog.logging_core.steps.score_kinds import Kinds

if TYPE_CHECKING:
    from explog.logging_core.console.compared import Compared

_UNREAD = (
    "{} lacks an evaluation, after which its function returned and nothing was printed or "
    "written. The script's own best may be that one."
)


@dataclass(slots=True)
class _Variable:
    """A score that the script compares with its best, and the columns that have shown it."""

    compared: "Compared"
    columns: set[str] | None = None
    best: float = -math.inf
    """Signed so that higher is better."""

    @property
    def own_column(self) -> str:
        """Where its values go, once no reported value has shown one of its bests."""
        is_needed = self.compared.name and self.columns == set()
        return VARIABLE_PREFIX + self.compared.name if is_needed else ""

    def follow(self, number: float, values: Mapping[str, Any], clues: Clues) -> None:
        """A script may print only its new bests, and may compare the negative of a loss."""
        way = self.compared.direction
        shown = set(filter(self._may_show, values))
        if any(clues[name].is_compared for name in shown & clues.keys()):
            self.best = max(self.best, number * way)
            return
        agree = {n for n in shown if is_printed_as(values[n], number * way * direction(n))}
        agree = set(filter(direction, agree))
        if number * way > self.best:
            self.best = number * way
            self.columns = agree if self.columns is None else self.columns & agree
        elif self.columns:
            self.columns = self.columns - (values.keys() - agree) or self.columns

    def _may_show(self, column: str) -> bool:
        """A validation's score that is logged as the test's could not be ranked by its best."""
        return (parse(self.compared.name).split, parse(column).split) != ("val", "test")


@dataclass(slots=True)
class _Picker:
    """Finds out whether the script saves its weights whenever a score is at its best, only then."""

    kind: str
    """What it is if not."""
    direction: int
    best: float
    """Since the first save, and signed so that higher is better."""
    has_saved: bool = False
    has_passed_over: bool = False

    def agrees(self, value: float, is_saved: bool) -> bool:
        """A printed value is rounded, so one that equals the best says nothing."""
        signed = value * self.direction
        is_better, is_worse = signed > self.best, signed < self.best
        if is_better:
            self.best, self.has_saved = signed, True
        self.has_passed_over |= is_worse
        return not (is_worse if is_saved else is_better)


@dataclass(slots=True)
class Picking:
    notes: dict[str, str] = field(default_factory=dict)
    _holders: set[str] = field(default_factory=set)
    _variables: dict["Compared", _Variable] = field(default_factory=dict)
    _pickers: dict[str, _Picker] | None = None
    """From the first save on, the scores that may yet be the one by which the script saves."""

    def follow_records(self, new: Kinds, known: Kinds, clues: Clues) -> Kinds:
        """Return the kinds of the records that stand in for the score, until that is reported."""
        if "saves" in new.values():
            return dict.fromkeys(self._holders, "record")
        if "saves" in known.values():
            return {}
        # Beside curves, a record counts only if it is printed once it is set, and does not lag.
        has_no_curve = {*known.values(), *new.values()} <= {"final", "record"}
        fresh = {name for name in new if new[name] == "record" and clues[name].is_compared}
        holders = (name for name in new if name in clues and clues[name].is_holder)
        self._holders = {name for name in holders if name in fresh or has_no_curve}
        return dict.fromkeys(self._holders, "saves")

    def follow_compared(
        self,
        compared: Iterable[tuple["Compared", float | None]],
        values: dict[str, Any],
        kinds: Kinds,
        clues: Clues,
    ) -> Kinds:
        """Return the kinds anew. A score that the script does not report is added to `values`."""
        numbers = dict(compared)
        for each, number in numbers.items():
            variable = self._variables.setdefault(each, _Variable(each))
            if each.direction and number and math.isfinite(number):  # Many scores are 0 at first.
                variable.follow(number, values, clues)
            if variable.own_column and number is None:
                self.notes[each.name] = _UNREAD.format(variable.own_column)
            elif variable.own_column:
                values[variable.own_column] = number
        if any(variable.own_column for variable in self._variables.values()):
            tests = (each for each in numbers if not each.direction and numbers[each] is not None)
            values |= {VARIABLE_PREFIX + each.name: numbers[each] for each in tests}
        variables = self._variables.values()
        picked = [name for name in kinds if any(name in (v.columns or ()) for v in variables)]
        if not (picked := [*picked, *(v.own_column for v in variables if v.own_column)]):
            return kinds
        self._pickers = {}
        guessed = (name for name, kind in kinds.items() if kind == "saves")
        plain = {name: "curve" if is_held_out(name) else "validates" for name in guessed}
        return kinds | plain | dict.fromkeys(picked, "saves")

    def follows_saves(self, is_saved: bool) -> bool:
        return bool(self._pickers) or (is_saved and self._pickers is None)

    def follow_saves(self, values: Mapping[str, Any], is_saved: bool, kinds: Kinds) -> Kinds:
        """Return the kinds anew."""
        if self._pickers is None and "saves" in kinds.values():  # The source has told.
            self._pickers = {}
        elif self._pickers is None:
            self._pickers = {
                name: _Picker(kind, direction(name), values[name] * direction(name))
                for name, kind in kinds.items()
                if kind in ("curve", "validates") and isinstance(values.get(name), float)
            } or None
            return kinds
        for name in self._pickers.keys() & values.keys():
            picker, value = self._pickers[name], values[name]
            if not (isinstance(value, float) and picker.agrees(value, is_saved)):
                kinds = kinds | {name: picker.kind}
                del self._pickers[name]
            elif picker.has_saved and picker.has_passed_over:
                kinds = kinds | {name: "saves"}
        return kinds
