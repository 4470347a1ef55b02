"""Statistics of step times, phases and metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from explog.logging_core.analysis.pace import Pace
from explog.logging_core.analysis.series import as_floats, finite, number, quantile, ratio, windows
from explog.logging_core.analysis.table import Table
from explog.logging_core.logfile.format import STEP
from explog.logging_core.logfile.meanings import RESOURCE_PREFIX, direction

# Enough for a sparkline.
CURVE_POINTS = 12
# What printing a value to four digits can change.
_SAME_WITHIN = 1e-3
_MOST_DECIMALS = 9
_MOST_READINGS = 500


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
    readings: pl.DataFrame | None = field(default=None, repr=False, compare=False)
    """Of a resource, some of the `step` and `value` pairs, so that ranks can be drawn together."""


def step_time(pace: Pace) -> StepTime:
    seconds = pace.seconds()
    times = pace.per_step(seconds).drop_nulls()
    if times.is_empty():
        return StepTime()
    return StepTime(
        mean=_mean_per_step(seconds, pace),
        stdev=number(times.std()),
        min=number(times.min()),
        p50=quantile(times, 0.5),
        p95=quantile(times, 0.95),
        p99=quantile(times, 0.99),
        max=number(times.max()),
    )


def phases(pace: Pace) -> dict[str, Phase]:
    found = {}
    for name in pace.phases:
        seconds = pace.seconds(name)
        times = pace.per_step(seconds).drop_nulls()
        tails = quantile(times, 0.5), quantile(times, 0.95)
        found[name] = Phase(float(seconds.sum()), 0.0, _mean_per_step(seconds, pace), *tails)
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
    sound = finite(floats)

    def step_of(index: int | None) -> int | None:
        if index is None:
            return None
        return int(
            rows[STEP][cells.is_not_null().arg_true()[index] if cells.has_nulls() else index]
        )

    way = direction(name)
    best_index = (sound.arg_max() if way > 0 else sound.arg_min()) if way else None
    variance = number(sound.var())
    exact = values if values.dtype.is_integer() else sound
    low, high = (end if isinstance(end, int) else number(end) for end in (exact.min(), exact.max()))
    means = (number(stretch.mean()) for stretch in windows(floats, CURVE_POINTS))
    return Metric(
        count=len(values),
        first=values[0],
        last=values[-1],
        min=low,
        max=high,
        mean=number(sound.mean()),
        variance=variance,
        stdev=None if variance is None else math.sqrt(variance),
        best=None if best_index is None else values[best_index],
        best_step=step_of(best_index),
        non_finite=sound.null_count(),
        first_non_finite_step=step_of(sound.is_null().arg_max() if sound.has_nulls() else None),
        curve=tuple(math.nan if mean is None else mean for mean in means),
        readings=_readings(rows, name) if name.startswith(RESOURCE_PREFIX) else None,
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
    sound = [(p.count - p.non_finite, p.mean, p.variance or 0) for p in parts if p.mean is not None]
    if len(parts) == 1 or not sound:
        return parts[0]
    size = sum(count for count, _, _ in sound)
    centre = sum(count * mean for count, mean, _ in sound) / size
    squares = sum((n - 1) * var + n * (mean - centre) * (mean - centre) for n, mean, var in sound)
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


def _readings(rows: Table, name: str) -> pl.DataFrame:
    frame = pl.DataFrame({"step": rows[STEP], "value": rows.numbers(name)}).drop_nulls()
    return frame.gather_every(len(frame) // _MOST_READINGS + 1)


def _mean_per_step(seconds: pl.Series, pace: Pace) -> float | None:
    known = seconds.filter(pace.spans.is_not_null()) if pace.spans.has_nulls() else seconds
    return ratio(float(known.sum()), pace.steps)
