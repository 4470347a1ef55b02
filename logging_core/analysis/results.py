"""The table of runs behind `explog ls`, `explog.runs` and the report.

It names its columns by short keys, and filters and sorts its runs. A run is given by its
index in the table.
"""

import difflib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, filterfalse
from typing import Any

from explog.logging_core.analysis.judging import WAYS, Choice
from explog.logging_core.analysis.listed import (
    ListedRun,
    common_results,
    in_common_names,
    spellings,
    with_stages_apart,
)
from explog.logging_core.analysis.listing import judged_by
from explog.logging_core.analysis.settings import (
    as_number,
    identity,
    meaning_of,
    names_a_run,
    spelled,
    tell_apart,
)
from explog.logging_core.analysis.units import some_of
from explog.logging_core.errors import UsageError
from explog.logging_core.log.format import printable
from explog.logging_core.log.values import dotted
from explog.logging_core.names import direction, is_held_out, parse, plain_name
from explog.logging_core.ranking import most_telling

RUN, ARGUMENT, METRIC, _PICKED = "run", "args", "metrics", "picked"
_MOST_CANDIDATES = 20
# So few runs may well each try another choice, such as an optimizer.
_MOST_CHOICES = 4
_MOMENT = r"20\d\d\D?\d\d\D?\d\d\D\d\d\D?\d\d"


@dataclass(frozen=True, eq=False)
class Column:
    kind: str
    name: str
    values: list[Any]
    """One for each run, or None."""
    direction: int = 0
    """1 if higher values are better, -1 if lower ones are, or 0."""
    part: str = ""
    """A metric's `best` or `last` value. With neither, it is the one at the run's best step."""
    is_derived: bool = False
    """Whether it is text into which each run has put another of its settings."""

    @property
    def qualified(self) -> str:
        return self.name if self.kind == RUN else f"{self.kind}.{self.name}"

    @property
    def varies(self) -> bool:
        values = self.values
        return values[1:] != values[:-1] and len(set(map(identity, values))) > 1

    @property
    def is_name(self) -> bool:
        """Whether it only says what a run is called, where it writes, or when."""
        are_dated = all(isinstance(v, str) and re.search(_MOMENT, v) for v in self.values)
        return self.is_derived or names_a_run(self.name) or are_dated

    @property
    def is_label(self) -> bool:
        """Whether it is text that no two runs share, and so most likely a name or a path."""
        fewest = 1 if self.is_name else _MOST_CHOICES
        texts = [value for value in self.values if value is not None]
        is_text = all(isinstance(text, str) and as_number(text) is None for text in texts)
        return is_text and len(set(texts)) == len(texts) > fewest


class Results:
    def __init__(
        self, runs: Sequence[ListedRun], now: float | None = None, takes_all: bool = False
    ) -> None:
        self.runs = with_stages_apart(in_common_names(runs))
        self._takes_all = takes_all
        self._now = time.time() if now is None else now

    @cached_property
    def basics(self) -> dict[str, Column]:
        """The columns that every run has."""
        runs = self.runs
        columns = [
            Column(RUN, "name", [run.name for run in runs]),
            Column(RUN, "status", list(map(_state, runs))),
            Column(RUN, "bugs", [run.bugs or None for run in runs]),
            Column(RUN, "age", [self._now - run.start_time for run in runs]),
            Column(RUN, "ranks", [run.world_size for run in runs]),
            Column(RUN, "steps", [run.steps for run in runs], 1),
            Column(RUN, "throughput", [run.inputs_per_sec for run in runs], 1),
            Column(RUN, "loss", [run.loss for run in runs], -1),
            Column(RUN, "tag", [run.tags or None for run in runs]),
            Column(RUN, "note", [run.note for run in runs]),
        ]
        return {column.name: column for column in columns}

    @cached_property
    def unranked(self) -> dict[int, str]:
        """The status of each run whose scores stand against no other's."""
        runs = enumerate(() if self._takes_all else self.runs)
        return {index: _state(run) for index, run in runs if run.is_unfinished or run.replaced}

    @cached_property
    def arguments(self) -> list[Column]:
        """Where runs have the same arguments, what else tells them apart counts as one too."""
        flat = [dotted(run.args) for run in self.runs]
        constants = [run.constants for run in self.runs]
        tell_apart(flat, constants, lambda key: "()" not in key)
        tell_apart(flat, [run.built for run in self.runs])
        tell_apart(flat, constants)  # As `Dropout()`, which has no better name.
        names = dict.fromkeys(chain.from_iterable(flat))
        # A run that was not given an option may have had a constant of that name in its place.
        flat = [own | args if own else args for own, args in zip(constants, flat, strict=True)]
        columns = [Column(ARGUMENT, name, [args.get(name) for args in flat]) for name in names]
        varying = [column for column in columns if column.varies]
        derived = {c for c in varying if any(_spells_out(c, other) for other in varying)}
        return [replace(c, is_derived=True) if c in derived else c for c in columns]

    @cached_property
    def metrics(self) -> list[Column]:
        names = dict.fromkeys(chain.from_iterable(run.metrics for run in self.runs))
        return list(map(self._metric, names))

    @cached_property
    def distinct_metrics(self) -> list[Column]:
        """The metrics, without those that are another under a second name."""
        return _without_twins(self.metrics)

    @cached_property
    def _having(self) -> dict[str, list[int]]:
        """The runs that have each metric, by its plain name. In a project, most runs lack most."""
        having = defaultdict(list)
        for index, run in enumerate(self.runs):
            for name in set(map(plain_name, run.metrics)):
                having[name].append(index)
        return having

    def _own_names(self, metric: str) -> dict[int, str]:
        return {i: self.runs[i].column(metric) for i in self._having.get(plain_name(metric), ())}

    def _metric(self, name: str) -> Column:
        own = self._own_names(name)
        ways = Counter(filter(None, (self.runs[i].directions.get(n) for i, n in own.items())))
        way = max(ways, key=ways.__getitem__, default=direction(name))
        judges_its_runs = all(self.runs[index].result == each for index, each in own.items())
        decides = judges_its_runs or self._deciding in spellings(name)
        if parse(name).split == "test" or (is_held_out(name) and not decides and way):
            values = self.parts(name, "best")
            for index, own_name in own.items():
                values[index] = self.runs[index].at_best.get(own_name, values[index])
            return Column(METRIC, name, values, way)
        part = "best" if way else "last"
        return Column(METRIC, name, self.parts(name, part), way, part)

    @cached_property
    def differing(self) -> list[Column]:
        """The arguments that differ. Labels, and those that few runs have, come last.

        Of `lr`, `model.lr` and `learning_rate` with the same values, one is enough. So is one of
        several output folders, and a folder that spells out another setting says nothing new.
        Another tool's log that holds no settings differs in none.
        """

        def order(column: Column) -> tuple[int, ...]:
            known = [value for value in column.values if value is not None]
            is_given_once = len(set(map(identity, known))) == 1
            return column.is_label, is_given_once, -len(known), names_a_run(column.name)

        def is_twin(column: Column) -> bool:
            alike = (c for c in meanings[meaning_of(column.name)] if c.values == column.values)
            return min(alike, key=lambda each: len(each.name), default=column) is not column

        told = [bool(run.args or not run.source) for run in self.runs]
        found = [c for c in self.arguments if replace(c, values=[*compress(c.values, told)]).varies]
        found = [c for c in found if not (c.is_derived and names_a_run(c.name))]
        meanings = defaultdict(list)
        for column in found:
            meanings[meaning_of(column.name)].append(column)
        return sorted(filterfalse(is_twin, found), key=order)

    @cached_property
    def result(self) -> Column:
        """The validation metric that judges most runs, or else the training loss."""
        return next((c for c in self.metrics if c.name == self._deciding), self.basics["loss"])

    @cached_property
    def picked_test(self) -> list[Column]:
        """The best of the result, if that is a test score by which scripts pick their weights."""
        name = self.result.name
        values = [
            r.traces["picked_test"] if r.result == r.column(name) else None for r in self.runs
        ]
        is_shown = any(value is not None for value in values) and values != self.result.values
        return [Column(_PICKED, f"best {plain_name(name)}", values)] * is_shown

    @cached_property
    def _deciding(self) -> str | None:
        results = list(filter(None, common_results(self.runs)))
        votes = Counter(map(plain_name, results))
        most = max(votes.values(), default=0)
        return most_telling([n for n in dict.fromkeys(results) if votes[plain_name(n)] == most])

    def sorted_by(self, key: str, shows_others: bool) -> tuple["Results", Column]:
        """Parse `KEY`, `KEY:min` or `KEY:max`. Return the table that it judges, and its column."""
        name, _, goal = key.rpartition(":")
        column = self.column(name if goal in WAYS else key)
        way = WAYS.get(goal, column.direction)
        if column.kind != METRIC:
            return self, replace(column, direction=way)
        if not way:
            raise UsageError(
                f"neither the script nor the name says which way {key!r} is better; "
                f"give --sort {printable(key)}:min or --sort {printable(key)}:max"
            )
        runs = [judged_by(Choice(r.column(column.name), way), r, shows_others) for r in self.runs]
        table = Results(runs, self._now, self._takes_all)
        decides = any(run.result == run.column(column.name) for run in runs)
        table._deciding = column.name if decides else self._deciding
        return table, table.column(column.qualified)

    def judged_alike(self, shows_others: bool) -> "Results":
        """Return the table with each run's other scores at the best step of the table's result."""
        name, runs = self._deciding, self.runs
        if not name or all(runs[i].result == own for i, own in self._own_names(name).items()):
            return self
        return self.sorted_by(self.result.qualified, shows_others)[0]

    def of(self, indices: Sequence[int]) -> "Results":
        """Return the table of some runs, with every column of this one."""
        table = Results([self.runs[index] for index in indices], self._now, self._takes_all)
        table.arguments = [
            replace(c, values=[c.values[i] for i in indices]) for c in self.arguments
        ]
        table.metrics = [table._metric(column.name) for column in self.metrics]
        return table

    def parts(self, metric: str, part: str) -> list[Any]:
        """Return each run's `last`, `best` or `best_step` of a metric."""
        values: list[Any] = [None] * len(self.runs)
        for index, name in self._own_names(metric).items():
            values[index] = self.runs[index].metrics[name].get(part)
        return values

    def columns(self, texts: Iterable[str], among: Sequence[Column] | None = None) -> list[Column]:
        """Return the columns of texts such as `model,lr`. A name may hold a comma itself."""
        keys: list[str] = []
        for text in texts:
            is_whole = "," not in text or any(_fit(text, c) for c in self.arguments + self.metrics)
            keys += [text] if is_whole else filter(None, map(str.strip, text.split(",")))
        return [self.column(key, among) for key in keys]

    def column(self, key: str, among: Sequence[Column] | None = None) -> Column:
        """Return the column that a KEY names, wholly or by an ending that only one has."""
        columns = (
            [*self.basics.values(), *self.arguments, *self.metrics] if among is None else among
        )
        fits = {column: fit for column in columns if (fit := _fit(key, column)) is not None}
        closest = _without_twins([c for c, fit in fits.items() if fit == min(fits.values())])
        if len(closest) == 1:
            return closest[0]
        if closest:
            raise UsageError(f"{key!r} could be any of {_listed(closest)}; give more of the name")

        def unlikeness(column: Column) -> float:
            return -difflib.SequenceMatcher(None, key, plain_name(column.name)).ratio()

        what = "argument or metric" if among is None else "argument"
        known = f"; there are {_listed(sorted(columns, key=unlikeness))}" if columns else ""
        raise UsageError(f"no run has an {what} {key!r}{known}")


def _spells_out(column: Column, other: Column) -> bool:
    """Tell whether each text has the other column's value among its words, as `net_lr_0.1` does."""
    return all(
        isinstance(text, str)
        and text != (part := spelled(value))
        and re.search(rf"(?<![^\W_])(?<!\d\.){re.escape(part)}(?![^\W_]|\.\d)", text)
        for text, value in zip(column.values, other.values, strict=True)
    )


def _state(run: ListedRun) -> str:
    return "stalled" if run.stalled else "replaced" if run.replaced else run.status


def _without_twins(columns: Sequence[Column]) -> list[Column]:
    names = {column.name for column in columns if column.kind == METRIC}
    firsts = {next(filter(names.__contains__, spellings(name)), name) for name in names}
    return [column for column in columns if column.kind != METRIC or column.name in firsts]


def is_score(column: Column) -> bool:
    return column.kind == METRIC or column.qualified == "loss"


def _fit(key: str, column: Column) -> tuple[int, ...] | None:
    """Return how well a key fits a column, where less is better, or None if it does not."""
    if key == column.qualified == "note" and not any(column.values):
        return (2,)  # A script may have an argument of that name.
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


def in_order(table: Results, column: Column, reverse: bool = False) -> list[int]:
    """Return the runs with the best or else the lowest first, and those without a value last.

    By a score, the unranked runs follow all the others.
    """
    values = [run.path for run in table.runs] if column.qualified == "name" else column.values
    keys = {}
    for index, value in enumerate(values):
        if value is not None and value == value:  # NaN is not equal to itself.
            number = None if column.kind == RUN and isinstance(value, str) else as_number(value)
            keys[index] = (1, 0.0, spelled(value)) if number is None else (0, number, "")
    known = sorted(keys, key=keys.__getitem__, reverse=(column.direction > 0) != reverse)
    order = known + [index for index in range(len(values)) if index not in keys]
    return sorted(order, key=table.unranked.__contains__) if is_score(column) else order
