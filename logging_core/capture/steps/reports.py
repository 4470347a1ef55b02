"""Turns what the script reported during a step into the step's values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from explog.logging_core.console.lines import Metrics
from explog.logging_core.console.names import in_split

Report = tuple[Mapping[str, Any], str, bool]
"""The values of a line or a call, the phase it came in, and whether the step had evaluated by then.

The values may have the attributes of `reported.columns.Values`.
"""

# More kinds of line than a training loop prints.
_MAX_SHAPES = 1000


@dataclass(slots=True)
class Reports:
    """What the reports of one run have shown so far."""

    training_shapes: set[str] = field(default_factory=set)
    """The shapes of the lines that were printed in a step before any evaluation."""
    training_columns: set[str] = field(default_factory=set)
    columns: set[str] = field(default_factory=set)
    """Those of all steps that have ended."""
    _earlier: list[tuple[int, dict[str, Any]]] = field(default_factory=list)

    def merge(self, reports: Sequence[Report], last_step: int = 0) -> dict[str, Any]:
        """Return the last value of each column. `last_step` is given if no step follows."""
        values: dict[str, Any] = {}
        shapes: Counter[str] | None = None
        for report, _, evaluated in reports:
            line = _line_of(report)
            if line and evaluated and not line.names_split:
                shapes = shapes or Counter(x.shape for r in reports if (x := _line_of(r[0])))
                values.update(self._apart_from_training(report, line, shapes[line.shape]))
                continue
            if line and not evaluated and len(self.training_shapes) < _MAX_SHAPES:
                self.training_shapes.add(line.shape)
                self.training_columns.update(report)
            values.update(report)
        if last_step:
            self._spread_curves(reports, values, last_step)
        self.columns.update(values)
        return values

    def take_earlier(self) -> list[tuple[int, dict[str, Any]]]:
        """Return the values that belong to earlier steps, with the number of each."""
        earlier, self._earlier = self._earlier, []
        return earlier

    def _apart_from_training(
        self, report: Mapping[str, Any], line: Metrics, times: int
    ) -> Mapping[str, Any]:
        """Keep a line that follows an evaluation out of the training's columns."""
        if times == 1 and line.shape in self.training_shapes:  # The loop prints after it evaluates.
            return report
        # A line of its own may be the evaluation's result or the epoch's training average.
        split = "eval" if times > 1 else "after_eval"
        values = {}
        for column, value in report.items():
            source, _, name = column.partition("/")
            if column in self.training_columns:
                column, value = f"{source}/{in_split(name, split)}", line.means.get(name, value)
            values[column] = value
        return values

    def _spread_curves(self, reports: Sequence[Report], values: dict[str, Any], last: int) -> None:
        """Move each curve that was logged after the loop from `values` to the steps it is about."""
        curves: dict[str, list[tuple[int, Any]]] = {}
        for report, phase, _ in reports:
            if phase != "eval" and (number := getattr(report, "number", None)) is not None:
                for name in report.keys() - self.columns:
                    curves.setdefault(name, []).append((number, report[name]))
        by_step: dict[int, dict[str, Any]] = {}
        for name, points in curves.items():
            if steps := _steps_of([number for number, _ in points], last):
                del values[name]
                for step, (_, value) in zip(steps, points, strict=True):
                    by_step.setdefault(step, {})[name] = value
        self._earlier += sorted(by_step.items())


def _line_of(report: Mapping[str, Any]) -> Metrics | None:
    return getattr(report, "line", None)


def _steps_of(numbers: Sequence[int], last: int) -> list[int]:
    """Return the steps that the script's numbers stand for, if they count steps or epochs."""
    strides = [after - before for before, after in pairwise(numbers)]
    if not strides or min(strides) <= 0 or numbers[0] < 0:
        return []
    counts = [number + (numbers[0] == 0 and numbers[-1] != last) for number in numbers]
    if last - max(strides) < counts[-1] <= last:
        return counts
    if counts[-1] == len(counts) and counts[0] == 1 and last % len(counts) == 0:
        return [count * last // len(counts) for count in counts]
    return []
