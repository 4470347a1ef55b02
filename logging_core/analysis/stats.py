"""The figures of a run's rows: which steps are steady, their times and phases, and the metrics."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

import polars as pl

from explog.logging_core.analysis.judging import Judge
from explog.logging_core.analysis.table import (
    Table,
    as_floats,
    finite,
    increments,
    median,
    quantile,
    ratio,
    windows,
    zeroed,
)
from explog.logging_core.analysis.units import number
from explog.logging_core.log import format as fmt
from explog.logging_core.log.format import STEP
from explog.logging_core.log.reader import RunInfo
from explog.logging_core.names import plain_name

PAUSES = ("eval", "checkpoint")

# A segment's first row is warm-up, and so are those after it while they are this much slower
# than the median, up to a share of the segment.
_WARM_FACTOR = 1.5
_WARM_SHARE = 0.2
# Compiling and tuning kernels can also strike a few steps in, and cost far more.
_COMPILE_ROWS = 5
_COMPILE_FACTOR = 5
# A first row with this many times the usual samples and rate counts work done before the log.
_INHERITED_FACTOR = 10
# A median of this many rows, evenly spread, is as good as that of all.
_SAMPLE_ROWS = 20_000

# Enough for a sparkline.
CURVE_POINTS = 12
# What printing a value to four digits can change.
_SAME_WITHIN = 1e-3
_FEW_DIGITS = 3  # Tables such as those of Stable-Baselines3 show so many.
_MOST_DECIMALS = 9


@dataclass(frozen=True)
class StepTimings:
    """Timed rows. Every series here has one cell for each of them."""

    rows: Table
    spans: pl.Series
    """The number of steps that each row covers, where that is known."""

    @cached_property
    def phases(self) -> tuple[str, ...]:
        """The measured phases in the order of a step, with `other` last."""
        found = [phase for phase in map(fmt.column_phase, self.rows.names) if phase is not None]
        named = [p for p in dict.fromkeys([*fmt.PHASES, *found]) if p in found and p != "other"]
        return (*named, "other") if found else ()

    @cached_property
    def steps(self) -> float:
        return float(self.spans.sum())

    @cached_property
    def _single_steps(self) -> bool:
        return not self.spans.has_nulls() and self.steps == len(self.spans)

    def seconds(self, phase: str | None = None) -> pl.Series:
        """Return the time of a phase, or of the whole row."""
        times = self.rows.numbers(fmt.TIME if phase is None else fmt.phase_column(phase))
        if phase == "other" and times.has_nulls():  # In such a row no timer ran.
            return times.zip_with(times.is_not_null(), self._without(self.phases[:-1]))
        return times

    def training_seconds(self) -> pl.Series:
        """Return the time of each row without evaluation and checkpoints."""
        return self._without(phase for phase in PAUSES if phase in self.phases)

    def per_step(self, amounts: pl.Series) -> pl.Series:
        return amounts if self._single_steps else amounts / self.spans

    def rate(self, column: str, seconds: pl.Series) -> float | None:
        """Return the total of a column over the total time of the rows that have it."""
        amounts = self.rows.counts(column)
        if amounts.has_nulls():
            seconds = seconds.filter(amounts.is_not_null())
        return ratio(float(amounts.sum()), float(seconds.sum()))

    def steady(self, starts: tuple[int, ...]) -> "StepTimings":
        """Return the rows after the warm-up of each segment, given the segments' first steps."""
        times = self.per_step(self.training_seconds())
        usual = median(times.gather_every(len(times) // _SAMPLE_ROWS + 1))
        steps = self.rows[fmt.STEP]
        edges = sorted({0, *(int(steps.search_sorted(start)) for start in starts)})
        keep = pl.Series(dtype=pl.Boolean)
        for start, stop in zip(edges, [*edges[1:], len(times)], strict=True):
            warm = min(_warm_rows(times[start:stop], usual), stop - start)
            keep.append(pl.repeat(False, warm, eager=True))
            keep.append(pl.repeat(True, stop - start - warm, eager=True))
        return self._only(keep & self.spans.is_not_null())

    def unprofiled(self, info: RunInfo) -> "StepTimings":
        """Return the rows without the steps that `--profile` made slower."""
        if not (profiled := profiled_steps(info)):
            return self
        steps = self.rows[fmt.STEP]
        rows_begin = steps - self.spans.fill_null(1) + 1
        return self._only((steps < profiled.start) | (rows_begin >= profiled.stop))

    def before_closing_pause(self) -> "StepTimings":
        """Return the rows without the last, if most evaluation and saving came after that one."""
        pauses = self.seconds() - self.training_seconds()
        if len(pauses) < 2 or (pauses[-1] or 0) <= float(pauses.sum()) / 2:
            return self
        return self._only(pl.int_range(len(pauses), eager=True) < len(pauses) - 1)

    def _only(self, keep: pl.Series) -> "StepTimings":
        return StepTimings(self.rows.filter(keep), self.spans.filter(keep))

    def _without(self, phases: Iterable[str]) -> pl.Series:
        times = self.seconds()
        for phase in phases:
            times = (times - zeroed(self.seconds(phase))).clip(0)
        return times


def timings_of(steps: Table, info: RunInfo) -> StepTimings:
    """Return the timed rows of a table that has one row for each step."""
    rows = steps.filter(steps.numbers(fmt.TIME).is_not_null())
    inputs = rows.counts(fmt.INPUTS)
    if "steps_by" in info.facts and not info.facts.get("joined"):
        # Capture writes a row for each step, also after steps that the log does not have.
        return StepTimings(rows, pl.repeat(1, rows.height, dtype=pl.Int64, eager=True))
    spans = _spans(rows, inputs)
    if _counts_earlier_work(inputs, rows.numbers(fmt.TIME)):
        rows = rows.replace({fmt.INPUTS: inputs.clone().scatter(0, None)})
        spans = spans.scatter(0, None)
    return StepTimings(rows, spans)


def profiled_steps(info: RunInfo) -> range:
    match info.facts.get("profiled_steps"):
        case [int(first), int(last)]:
            return range(first, last + 1)
    return range(0)


def _spans(rows: Table, inputs: pl.Series) -> pl.Series:
    # Where the total grew by more than the row's own samples, the rest of the steps were in rows
    # that are lost, or were made before a restart.
    gaps = (increments(rows.counts(fmt.TOTAL_INPUTS)) > zeroed(inputs)).fill_null(False)
    spans = increments(rows.counts(fmt.STEP))
    if gaps.any():
        own = finite(inputs / increments(rows.numbers(fmt.TOTAL_INPUTS)) * spans)
        spans = own.round().cast(spans.dtype, strict=False).zip_with(gaps, spans)
    return spans.clip(1) if (spans < 1).any() else spans


def _counts_earlier_work(inputs: pl.Series, seconds: pl.Series) -> bool:
    usual = median(inputs[1:_SAMPLE_ROWS])
    if not usual or (inputs[0] or 0) < _INHERITED_FACTOR * usual:
        return False
    usual_seconds = median(seconds[1:_SAMPLE_ROWS])
    return bool(inputs[0] * usual_seconds >= _INHERITED_FACTOR * usual * seconds[0])


def _warm_rows(times: pl.Series, usual: float) -> int:
    early = times[: int(len(times) * _WARM_SHARE)]
    compiling = (early[:_COMPILE_ROWS] > _COMPILE_FACTOR * usual).arg_true()
    first = int(compiling[-1]) + 1 if len(compiling) else 1
    slow = (early[first:] > _WARM_FACTOR * usual).fill_null(False)
    return first + (len(slow) if slow.all() else slow.arg_min() or 0)


@dataclass(frozen=True)
class StepTime:
    mean: float | None = None
    stdev: float | None = None
    min: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class Phase:
    """`mean` is over all steps, so that means add up. The percentiles are of those it ran in."""

    total: float
    share: float
    mean: float | None
    p50: float
    p95: float


@dataclass(frozen=True)
class Metric:
    """`count`, `first` and `last` take in values that are not finite; the statistics do not."""

    count: int
    first: float
    last: float
    min: float | None
    max: float | None
    mean: float | None
    variance: float | None
    stdev: float | None
    best: float | None
    """`min` or `max`, or None where the name does not tell which way is better."""
    best_step: int | None
    direction: int = field(repr=False)
    """1 if higher values are better, -1 if lower ones are, or 0."""
    non_finite: int
    first_non_finite_step: int | None
    curve: tuple[float, ...] = field(repr=False)
    """The means of even stretches, NaN where a stretch holds a value that is not finite."""


def step_time(timings: StepTimings) -> StepTime:
    seconds = timings.seconds()
    times = timings.per_step(seconds).drop_nulls()
    if times.is_empty():
        return StepTime()
    return StepTime(
        mean=_mean_per_step(seconds, timings),
        stdev=number(times.std()),
        min=number(times.min()),
        p50=quantile(times, 0.5),
        p95=quantile(times, 0.95),
        p99=quantile(times, 0.99),
        max=number(times.max()),
    )


def phases(timings: StepTimings) -> dict[str, Phase]:
    found = {}
    for name in timings.phases:
        seconds = timings.seconds(name)
        times = timings.per_step(seconds).drop_nulls()
        tails = quantile(times, 0.5), quantile(times, 0.95)
        found[name] = Phase(float(seconds.sum()), 0.0, _mean_per_step(seconds, timings), *tails)
    whole = sum(phase.total for phase in found.values())
    return {name: replace(p, share=ratio(p.total, whole) or 0.0) for name, p in found.items()}


def metric(rows: Table, name: str, judge: Judge | None = None) -> Metric | None:
    """Return the statistics of a column, or None if it holds no number."""
    column = rows[name]
    cells = column if column.dtype.is_numeric() else as_floats(column)
    values = cells.drop_nulls()
    if values.is_empty():
        return None
    floats = as_floats(values)
    usable = finite(floats)

    def step_of(index: int | None) -> int | None:
        if index is not None and cells.has_nulls():
            index = cells.is_not_null().arg_true()[index]
        return None if index is None else int(rows[STEP][index])

    variance = number(usable.var())
    exact = values if values.dtype.is_integer() else usable
    low, high = (end if isinstance(end, int) else number(end) for end in (exact.min(), exact.max()))
    direction = judge.direction(name) if judge else 0
    best = high if direction > 0 else low if direction else None
    place = None if best is None else (values == best).arg_max()
    if judge and best is not None and judge.is_training_reward(name):
        place, best = judge.best_of(name, usable.drop_nulls().to_list())
        place = usable.is_not_null().arg_true()[place]
    means = (number(stretch.mean()) for stretch in windows(floats, CURVE_POINTS))
    return Metric(
        count=len(values),
        first=values[0],
        last=values[-1],
        min=low,
        max=high,
        mean=number(usable.mean()),
        variance=variance,
        stdev=None if variance is None else math.sqrt(variance),
        best=best,
        best_step=step_of(place),
        direction=direction,
        non_finite=usable.null_count(),
        first_non_finite_step=step_of(usable.is_null().arg_max() if usable.has_nulls() else None),
        curve=tuple(math.nan if mean is None else mean for mean in means),
    )


def repeats(steps: Table, names: Collection[str]) -> frozenset[str]:
    """Return the metrics that only repeat another, as `printed/loss` may repeat `loss`."""
    by_plain_name: dict[str, list[str]] = {}
    for name in sorted(names, key=len):
        by_plain_name.setdefault(plain_name(name), []).append(name)
    pairs = (pair for group in by_plain_name.values() for pair in combinations(group, 2))
    copies = [copy for name, copy in pairs if _is_repeat(steps, copy, of=name)]
    rates = (name for name in names if "lr" in names and re.fullmatch(r"lr_\d+", name))
    return frozenset([*copies, *(name for name in rates if steps[name].equals(steps["lr"]))])


def _is_repeat(steps: Table, name: str, of: str) -> bool:
    """Tell whether each value of a column is that of another at the same step, perhaps rounded."""
    copy = as_floats(steps[name])
    copy, original = copy.drop_nulls(), as_floats(steps[of]).filter(copy.is_not_null())
    decimals = next((d for d in range(1, _MOST_DECIMALS) if copy.round(d).equals(copy)), math.inf)
    is_short = ((copy - copy.round_sig_figs(_FEW_DIGITS)).abs() <= copy.abs() * 1e-9).all()
    within = 5.1 * 10**-_FEW_DIGITS if is_short else _SAME_WITHIN
    is_near = (copy - original).abs() <= original.abs() * within + 0.5 * 10**-decimals
    # polars takes NaN for equal to itself, and for greater than any number.
    return bool(((copy == original) | (is_near & original.is_finite())).fill_null(False).all())


def pooled(parts: Sequence[Metric]) -> Metric:
    """Return the statistics of all the values of several ranks taken together."""
    known = [(p.count - p.non_finite, p.mean, p.variance or 0) for p in parts if p.mean is not None]
    if len(parts) == 1 or not known:
        return parts[0]
    size = sum(count for count, _, _ in known)
    centre = sum(count * mean for count, mean, _ in known) / size
    squares = sum((n - 1) * var + n * (mean - centre) * (mean - centre) for n, mean, var in known)
    variance = ratio(squares, size - 1)
    return replace(
        parts[0],
        count=sum(part.count for part in parts),
        min=min(part.min for part in parts if part.min is not None),
        max=max(part.max for part in parts if part.max is not None),
        mean=centre,
        variance=variance,
        stdev=None if variance is None else math.sqrt(variance),
        non_finite=sum(part.non_finite for part in parts),
    )


def _mean_per_step(seconds: pl.Series, timings: StepTimings) -> float | None:
    known = seconds.filter(timings.spans.is_not_null()) if timings.spans.has_nulls() else seconds
    return ratio(float(known.sum()), timings.steps)
