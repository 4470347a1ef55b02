"""Few points that look like many: every stretch of a curve keeps its extremes."""

from itertools import accumulate

import polars as pl

from explog.logging_core.analysis.series import finite, ratio, windows


def extremes(values: pl.Series, stretches: int) -> list[int]:
    """Return the rows to draw: both ends, and each stretch's lowest, highest and first non-finite.

    `values` are floats, with no empty cell.
    """
    if len(values) <= 2 * stretches:
        return list(range(len(values)))
    rows = {0, len(values) - 1}
    parts = windows(finite(values), stretches)
    for start, part in zip(accumulate(map(len, parts), initial=0), parts, strict=False):
        non_finite = part.is_null().arg_max() if part.has_nulls() else None
        found = (part.arg_min(), part.arg_max(), non_finite)
        rows.update(start + row for row in found if row is not None)
    return sorted(rows)


def means(values: pl.Series, weights: pl.Series, stretches: int) -> list[float | None]:
    """Return the weighted mean of the finite values of each stretch, or None if it has none."""
    amounts = finite(values * weights)
    weights = weights.set(amounts.is_null(), None) if amounts.has_nulls() else weights
    parts = zip(windows(amounts, stretches), windows(weights, stretches), strict=True)
    return [ratio(float(amount.sum()), float(weight.sum())) for amount, weight in parts]
