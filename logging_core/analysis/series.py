"""Small operations on a polars series of numbers."""

import math
from itertools import pairwise

import polars as pl

from explog.logging_core.analysis.fields import number
from explog.logging_core.importers.frames import EXACT_INTEGERS


def finite(values: pl.Series) -> pl.Series:
    """Return floats with empty cells in place of NaN and the infinities."""
    if math.isfinite(values.sum()):
        return values
    return values.set(~values.is_finite().fill_null(True), None)


def is_huge(column: pl.Series) -> bool:
    """Tell whether a column reaches the size from which floats round integers."""
    ends = (column.min(), column.max())
    return any(isinstance(end, int | float) and abs(end) >= EXACT_INTEGERS for end in ends)


def zeroed(values: pl.Series) -> pl.Series:
    return values.fill_null(0) if values.has_nulls() else values


def mean(values: pl.Series) -> float:
    return number(values.mean()) or 0.0


def quantile(values: pl.Series, share: float) -> float:
    return number(values.quantile(share, "linear")) or 0.0


def median(values: pl.Series) -> float:
    return quantile(values, 0.5)


def ratio(part: float | None, whole: float | None) -> float | None:
    return number(part / whole) if part is not None and whole else None


def increments(counts: pl.Series) -> pl.Series:
    """Return how much a cumulative count has grown in each row that has it."""
    known = counts.forward_fill() if counts.has_nulls() else counts
    before = known.shift(1, fill_value=0) if len(known) else known
    return counts - zeroed(before)


def windows(values: pl.Series, most: int, shortest: int = 1) -> list[pl.Series]:
    """Cut a series into at most `most` even stretches, each of at least `shortest` values."""
    count = min(most, len(values) // shortest)
    edges = [len(values) * index // count for index in range(count + 1)] if count else []
    return [values.slice(start, stop - start) for start, stop in pairwise(edges)]


def as_floats(column: pl.Series) -> pl.Series:
    """Return a column's numbers, with empty cells where it has text."""
    if column.dtype == pl.String:
        column = column.str.strip_chars()
    return column if column.dtype == pl.Float64 else column.cast(pl.Float64, strict=False)
