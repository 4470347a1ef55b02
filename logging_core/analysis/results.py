"""The results table of `explog ls`, `explog.runs` and the report: its columns, and their keys."""

import difflib
import json
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from explog.logging_core.analysis.listing import ListedRun
from explog.logging_core.analysis.units import some_of
from explog.logging_core.errors import UsageError
from explog.logging_core.log.format import printable
from explog.logging_core.log.values import dotted
from explog.logging_core.names import direction, is_result, plain_name, result_column

RUN, ARGUMENT, METRIC = "run", "args", "metrics"
_MOST_CANDIDATES = 20
# So few runs may well each try another choice, such as an optimizer.
_MOST_CHOICES = 4


@dataclass(frozen=True, eq=False)
class Column:
    kind: str
    name: str
    values: list[Any]
    """One for each run, or None. Of a metric the best one, or the last if none is the best."""
    direction: int = 0
    """1 if higher values are better, -1 if lower ones are, or 0."""

    @property
    def qualified(self) -> str:
        return self.name if self.kind == RUN else f"{self.kind}.{self.name}"

    @property
    def has_best(self) -> bool:
        return self.kind == METRIC and self.direction != 0

    @property
    def is_label(self) -> bool:
        """Whether it is text that no two runs share, and so most likely a name or a path."""
        texts = [value for value in self.values if value is not None]
        is_text = all(isinstance(text, str) and as_number(text) is None for text in texts)
        return is_text and len(set(texts)) == len(texts) > _MOST_CHOICES


class Results:
    def __init__(self, runs: Sequence[ListedRun], now: float | None = None) -> None:
        self.runs = runs
        self._now = time.time() if now is None else now

    @cached_property
    def basics(self) -> dict[str, Column]:
        """The columns that every run has."""
        runs = self.runs
        columns = [
            Column(RUN, "name", [run.name for run in runs]),
            Column(RUN, "status", ["stalled" if run.stalled else run.status for run in runs]),
            Column(RUN, "age", [self._now - run.start_time for run in runs]),
            Column(RUN, "ranks", [run.world_size for run in runs]),
            Column(RUN, "steps", [run.steps for run in runs], 1),
            Column(RUN, "throughput", [run.inputs_per_sec for run in runs], 1),
            Column(RUN, "loss", [run.loss for run in runs], -1),
            Column(RUN, "tag", [run.tags or None for run in runs]),
        ]
        return {column.name: column for column in columns}

    @cached_property
    def arguments(self) -> list[Column]:
        flat = [dotted(run.args) for run in self.runs]
        names = dict.fromkeys(chain.from_iterable(flat))
        return [Column(ARGUMENT, name, [args.get(name) for args in flat]) for name in names]

    @cached_property
    def metrics(self) -> list[Column]:
        names = dict.fromkeys(chain.from_iterable(run.metrics for run in self.runs))
        return [
            Column(METRIC, n, self.parts(n, "best" if direction(n) else "last"), direction(n))
            for n in names
        ]

    @cached_property
    def differing(self) -> list[Column]:
        """The arguments that differ. Labels, and those that few runs have, come last."""

        def order(column: Column) -> tuple[bool, bool, int]:
            known = [value for value in column.values if value is not None]
            return column.is_label, len(set(map(identity, known))) == 1, -len(known)

        found = (c for c in self.arguments if any(v != c.values[0] for v in c.values))
        return sorted((c for c in found if len(set(map(identity, c.values))) > 1), key=order)

    @cached_property
    def result(self) -> Column:
        """The validation metric that judges most runs, or else the training loss."""
        kinds = Counter(tuple(run.metrics) for run in self.runs)
        votes = Counter[str]()
        for names, count in kinds.items():
            if (name := result_column(names)) and is_result(name):
                votes[name] += count
        chosen = result_column(name for name in votes if votes[name] == max(votes.values()))
        return next((c for c in self.metrics if c.name == chosen), self.basics["loss"])

    def of(self, indices: Sequence[int]) -> "Results":
        """Return the table of some runs, with every column of this one."""

        def part(columns: list[Column]) -> list[Column]:
            return [replace(c, values=[c.values[index] for index in indices]) for c in columns]

        table = Results([self.runs[index] for index in indices], self._now)
        table.arguments, table.metrics = part(self.arguments), part(self.metrics)
        return table

    def parts(self, metric: str, part: str) -> list[Any]:
        """Return each run's `last`, `best` or `best_step` of a metric."""
        return [found.get(part) if (found := r.metrics.get(metric)) else None for r in self.runs]

    def column(self, key: str, among: Sequence[Column] | None = None) -> Column:
        """Return the column that a KEY names, wholly or by an ending that only one has."""
        columns = (
            [*self.basics.values(), *self.arguments, *self.metrics] if among is None else among
        )
        fits = {column: fit for column in columns if (fit := _fit(key, column)) is not None}
        closest = [column for column, fit in fits.items() if fit == min(fits.values())]
        if len(closest) == 1:
            return closest[0]
        if closest:
            raise UsageError(f"{key!r} could be any of {_listed(closest)}; give more of the name")

        def unlikeness(column: Column) -> float:
            return -difflib.SequenceMatcher(None, key, plain_name(column.name)).ratio()

        what = "argument or metric" if among is None else "argument"
        known = f"; there are {_listed(sorted(columns, key=unlikeness))}" if columns else ""
        raise UsageError(f"no run has an {what} {key!r}{known}")


def as_number(value: object) -> float | None:
    """Return a number, also one that a command line gave as text. NaN counts as none."""
    if isinstance(value, str):
        try:
            value = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return None
    if isinstance(value, float):
        return None if math.isnan(value) else value
    return value if isinstance(value, int) and not isinstance(value, bool) else None


def identity(value: object) -> object:
    """Return something hashable that is the same for `1`, `1.0` and `"1"`."""
    number = as_number(value)
    return spelled(value) if number is None else number


def spelled(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _fit(key: str, column: Column) -> tuple[int, ...] | None:
    """Return how well a key fits a column, where less is better, or None if it does not."""
    if key == column.qualified or (key, column.qualified) == ("tags", "tag"):
        return (-1,)
    key, name = key.replace("-", "_"), column.name.replace("-", "_")
    if column.kind == RUN or not key or not name.endswith(key):
        return None
    before = name[: -len(key)][-1:]
    if before.isalnum():
        return None
    is_metric = column.kind == METRIC
    is_near = not before or (plain_name(name) == key if is_metric else before == ".")
    if not is_near:
        return (1,)
    # `lr` means the argument `optimizer.lr` rather than the column that follows its schedule.
    return 0, is_metric and not column.direction, bool(before), is_metric and not before


def _listed(columns: Sequence[Column]) -> str:
    names = list(dict.fromkeys(column.name for column in columns))
    if len(names) == 1:
        names = [column.qualified for column in columns]
    return printable(some_of(names, _MOST_CANDIDATES))
