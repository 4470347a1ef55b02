"""Statistics of step times, phases and metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from explog.logging_core.analysis.fields import number
from explog.logging_core.analysis.table import Table, as_floats, finite, quantile, ratio, windows
from explog.logging_core.analysis.timings import StepTimings
from explog.logging_core.log.format import STEP
from explog.logging_core.names import direction

# Enough for a sparkline.
CURVE_POINTS = 12
# What printing a value to four digits can change.
_SAME_WITHIN = 1e-3
_MOST_DECIMALS = 9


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


def metric(rows: Table, name: str) -> Metric | None:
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

    better = direction(name)
    best_index = (usable.arg_max() if better > 0 else usable.arg_min()) if better else None
    variance = number(usable.var())
    exact = values if values.dtype.is_integer() else usable
    low, high = (end if isinstance(end, int) else number(end) for end in (exact.min(), exact.max()))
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
        best=None if best_index is None else values[best_index],
        best_step=step_of(best_index),
        non_finite=usable.null_count(),
        first_non_finite_step=step_of(usable.is_null().arg_max() if usable.has_nulls() else None),
        curve=tuple(math.nan if mean is None else mean for mean in means),
    )


def is_repeat(steps: Table, name: str, of: str) -> bool:
    """Tell whether each value of a column is that of another at the same step, perhaps rounded."""
    copy = as_floats(steps[name])
    copy, original = copy.drop_nulls(), as_floats(steps[of]).filter(copy.is_not_null())
    decimals = next((d for d in range(1, _MOST_DECIMALS) if copy.round(d).equals(copy)), math.inf)
    is_near = (copy - original).abs() <= original.abs() * _SAME_WITHIN + 0.5 * 10**-decimals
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
