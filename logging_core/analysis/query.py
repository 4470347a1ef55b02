"""Answers a question about runs: which are wanted, in what order, and what their means are.

A mean takes each seed of a setting once, and only from a run that came to its end. What it leaves
out is a part of the answer.
"""

import math
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from explog.logging_core.analysis.conditions import matching
from explog.logging_core.analysis.copies import second_records
from explog.logging_core.analysis.listed import ListedRun
from explog.logging_core.analysis.results import (
    ARGUMENT,
    METRIC,
    Column,
    Results,
    in_order,
    is_score,
)
from explog.logging_core.analysis.settings import as_number, identity, role_of
from explog.logging_core.analysis.units import counted, some_of
from explog.logging_core.analysis.variance import finite_values, partition, squares
from explog.logging_core.errors import UsageError
from explog.logging_core.log.values import dotted
from explog.logging_core.names import parse, plain_name

REPEATED = "repeated"
_MOST_NAMED = 5
_FOLD = re.compile(r"(?i)(?<![a-z])k?(fold|split)")


@dataclass(frozen=True)
class Query:
    """The options of `explog ls`."""

    sort: str | None = None
    reverse: bool = False
    where: Sequence[str] = ()
    group_by: Sequence[str] = ()
    show: Sequence[str] = ()
    takes_all: bool = False
    """Whether unfinished, replaced and repeated runs are ranked and pooled as well."""


@dataclass(frozen=True)
class Group:
    """The runs that agree in some arguments, and the statistics of one figure over them."""

    args: dict[str, object]
    runs: int
    """How many runs are pooled."""
    count: int
    """How many of them have the figure."""
    mean: float | None
    stdev: float | None
    min: float | None
    max: float | None
    best_run: str | None
    unfinished: list[str]
    """The runs that crashed, were stopped or are still going."""
    left_out: dict[str, str]
    """Why each run that is not pooled is not."""


@dataclass(frozen=True)
class Answer:
    table: Results
    """The runs that meet the conditions."""
    order: list[int]
    asked: list[Column]
    """The columns that the query has named."""
    by: list[Column]
    pools: dict[Column, list[Group]]
    """The groups for each figure, all in one order. It is empty without `group_by`."""
    left_out: dict[int, str]
    """Why runs are in no mean, or are not ranked."""
    notes: list[str]
    """What else a reader of the figures has to know."""


def answer(runs: Sequence[ListedRun], query: Query, as_records: bool = False) -> Answer:
    """Records have all of a run's metrics, and its own result unless the query sorts by another."""
    if not runs:
        return as_given(runs)
    whole = Results(runs, takes_all=query.takes_all)
    shows_others = as_records or bool(query.show or query.where)
    whole, first = whole.sorted_by(query.sort or "age", shows_others)
    if first.kind != METRIC and (query.group_by or not as_records):
        whole = whole.judged_alike(shows_others)
    # Keys are looked up among all runs, so that a filter does not change what they mean.
    tests = [matching(whole, condition) for condition in query.where]
    wanted, by = whole.columns(query.show), whole.columns(query.group_by, whole.arguments)
    kept = [index for index in range(len(runs)) if all(index in held for _, held in tests)]
    table = whole.of(kept) if tests else whole
    wanted, by, tested = (
        [table.column(column.qualified) for column in columns]
        for columns in (wanted, by, [column for column, _ in tests])
    )
    own = table.column(first.qualified)
    first = own if own.direction == first.direction else replace(own, direction=first.direction)
    wanted = _distinct([first, *wanted] if query.sort else wanted)
    order = in_order(table, first, query.reverse)
    if by and kept:
        return _pooled(Answer(table, order, wanted, _distinct(by), {}, {}, []), query)
    asked = [*wanted, *(c for c in tested if c.kind != ARGUMENT or c.varies)]
    left_out = table.unranked if is_score(first) else {}
    return Answer(table, order, asked, [], {}, left_out, list(_off_step(table, asked, order)))


def as_given(runs: Sequence[ListedRun]) -> Answer:
    return Answer(Results(runs), list(range(len(runs))), [], [], {}, {}, [])


def _distinct(columns: Iterable[Column]) -> list[Column]:
    by_name: dict[str, Column] = {}
    for column in columns:
        by_name.setdefault(column.qualified, column)
    return list(by_name.values())


def _pooled(found: Answer, query: Query) -> Answer:
    table, grouped = found.table, [column.qualified for column in found.by]
    figures = [c for c in found.asked if c.qualified not in grouped] or [table.result]
    for figure in figures:
        if figure is not table.result and all(as_number(v) is None for v in figure.values):
            raise UsageError(f"--group-by takes means, and {figure.name!r} holds no numbers")
    by_argument = bool(query.sort) and found.asked[0].qualified in grouped
    parts = partition(found.by, found.order if by_argument else range(len(table.runs)))
    left_out = dict(table.unranked)
    for part in () if query.takes_all else parts:
        twice = second_records({index: table.runs[index] for index in part})
        left_out = dict.fromkeys(twice, REPEATED) | left_out
        left_out |= dict.fromkeys(_repeats(table, [i for i in part if i not in left_out]), REPEATED)

    def judge(figure: Column) -> Column:
        """Neither a group nor its best run is picked by its test score, unless that is asked."""
        is_test = figure.kind == METRIC and parse(figure.name).split == "test"
        is_asked = query.sort and figure is found.asked[0]
        return table.result if is_test and not is_asked and table.result.kind == METRIC else figure

    def groups(figure: Column) -> list[Group]:
        return [_group(found, part, left_out, figure, judge(figure)) for part in parts]

    if not by_argument:
        ranking = judge(figures[0])
        sign = -1 if (ranking.direction > 0) != query.reverse else 1
        means = [math.inf if g.mean is None else sign * g.mean for g in groups(ranking)]
        parts = [part for _, part in sorted(zip(means, parts, strict=True))]
    members = [[index for index in part if index not in left_out] for part in parts]
    notes = [*_off_step(table, figures, [index for each in members for index in each])]
    if mixed := [c.name for c in table.differing if _is_mixed(c, members)]:
        notes.append(f"Besides the seed, pooled runs differ in {some_of(mixed, _MOST_NAMED)}")
    pools = {figure: groups(figure) for figure in figures}
    return replace(found, pools=pools, left_out=left_out, notes=notes)


def over_folds(found: Answer, figures: Sequence[Column]) -> Iterator[tuple[str, list[Group]]]:
    """Yield the name of a command's runs that have the same settings, and each figure over them."""
    table = found.table
    if all(run.traces["training"] == 1 for run in table.runs):
        return
    settings = (c for c in table.differing if not c.is_label and role_of(c.name) == "setting")
    by = [table.basics["name"], *(c for c in settings if not _FOLD.search(c.name))]
    for part in partition(by, (index for index in found.order if index not in table.unranked)):
        if len({table.runs[index].traces["training"] for index in part}) == len(part) > 1:
            yield table.runs[part[0]].name, [_group(found, part, {}, c, c) for c in figures]


def _group(
    found: Answer, part: list[int], left_out: dict[int, str], figure: Column, judge: Column
) -> Group:
    runs, members = found.table.runs, [index for index in part if index not in left_out]
    values, scores = list(finite_values(figure, members).values()), finite_values(judge, members)
    best = max(scores, key=lambda index: judge.direction * scores[index], default=None)
    return Group(
        args={column.name: column.values[part[0]] for column in found.by},
        runs=len(members),
        count=len(values),
        # The page adds in this plain way too. How `sum` rounds depends on the version of Python.
        mean=reduce(operator.add, values) / len(values) if values else None,
        stdev=math.sqrt(squares(values) / (len(values) - 1)) if values[1:] else None,
        min=min(values, default=None),
        max=max(values, default=None),
        best_run=runs[best].path if best is not None and judge.direction else None,
        unfinished=[runs[index].path for index in part if runs[index].is_unfinished],
        left_out={runs[index].path: left_out[index] for index in part if index in left_out},
    )


def _repeats(table: Results, members: Sequence[int]) -> Iterator[int]:
    """Yield the runs that a later one repeats."""
    seen: set[object] = set()
    for index in latest_first(table, members):
        if (marks := repeat_marks(table.runs[index])) & seen:
            yield index
        seen |= marks


def latest_first(table: Results, members: Iterable[int]) -> list[int]:
    """Of a log and its backup, the fuller one comes first."""

    def recency(index: int) -> tuple[float, ...]:
        run = table.runs[index]
        return run.start_time, len(run.traces["jobs"]), run.steps

    return sorted(members, key=recency, reverse=True)


def repeat_marks(run: ListedRun) -> set[object]:
    """Return what a repeat of a run would share: its settings, with its seed or its very figures.

    Without a seed among its settings, a script may well draw a new one each time. The folds of
    one process have one seed, and yet differ.
    """
    given = dotted(run.built) | dotted(run.constants) | dotted(run.args)
    settings = {(k, identity(v)) for k, v in given.items() if role_of(k) != "circumstance"}
    seeds = frozenset((key, value) for key, value in settings if role_of(key) == "seed")
    # None and -1 ask for a random seed.
    is_seeded = any((seed := as_number(value)) is not None and seed >= 0 for _, value in seeds)
    marks: set[object] = {(frozenset(settings), run.traces["training"])} if is_seeded else set()
    if run.loss:  # Any text that differs between such runs only names their files.
        numbers = frozenset(each for each in settings if not isinstance(each[1], str))
        marks.add((seeds, numbers, run.steps, repr(run.metrics)))
    if run.experiment_id and (jobs := run.traces["jobs"]):  # A copy of the log has these too.
        marks.add((run.experiment_id, jobs[0][0]))
    return marks


def _is_mixed(column: Column, groups: Iterable[list[int]]) -> bool:
    if column.is_label or role_of(column.name) != "setting":
        return False
    return any(len(partition([column], members)) > 1 for members in groups)


def _off_step(table: Results, columns: Iterable[Column], runs: Sequence[int]) -> Iterator[str]:
    """Say where a test score is not of the best step, because the run has none there."""
    if table.result.kind != METRIC or table.result.part != "best":
        return
    best = table.parts(table.result.name, "best_step")
    for column in columns:
        if column.kind == METRIC and parse(column.name).split == "test":
            own = table.parts(column.name, "best_step")
            if count := sum(None not in (own[i], best[i]) and own[i] != best[i] for i in runs):
                yield (
                    f"In {counted(count, 'run')}, {plain_name(column.name)} was not measured at "
                    f"the step of the best {plain_name(table.result.name)}; the nearest is taken"
                )
