"""How much a figure varies among the runs of a table, and which settings explain that."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from explog.logging_core.analysis import units
from explog.logging_core.analysis.results import Column, Results
from explog.logging_core.analysis.settings import as_number, identity

_MOST_INFLUENCES = 4


def influences(table: Results, figure: Column, left_out: Container[int] = ()) -> dict[str, float]:
    """Return the shares of a figure's variance that the most telling arguments explain.

    Each is judged on what those before it leave. Its share is epsilon squared, which gives an
    argument no credit for merely having many values.
    """
    runs = (i for i in range(len(table.runs)) if i not in left_out and i not in table.unranked)
    left = finite_values(figure, runs)
    total, freedom = squares(list(left.values())), len(left) - 1
    candidates = {column.name: partition([column], left) for column in table.differing}
    shares: dict[str, float] = {}

    def share(name: str) -> float:
        within = sum(squares([left[index] for index in part]) for part in candidates[name])
        unexplained = within * freedom / (freedom - len(candidates[name]) + 1)
        return (squares(list(left.values())) - unexplained) / total

    while 0 < total < math.inf and len(shares) < _MOST_INFLUENCES:
        names = [
            n for n, parts in candidates.items() if n not in shares and 1 < len(parts) <= freedom
        ]
        if not names:
            break
        best = max(names, key=share)
        shares[best] = max(share(best), 0)
        freedom -= len(candidates[best]) - 1
        for part in candidates[best]:
            mean = sum(left[index] for index in part) / len(part)
            left.update({index: left[index] - mean for index in part})
    return shares


def partition(by: Sequence[Column], runs: Iterable[int]) -> list[list[int]]:
    """Return the groups of runs that agree in some columns."""
    parts = defaultdict(list)
    for index in runs:
        parts[tuple(identity(column.values[index]) for column in by)].append(index)
    return list(parts.values())


def finite_values(column: Column, runs: Iterable[int]) -> dict[int, float]:
    numbers = ((index, units.number(as_number(column.values[index]))) for index in runs)
    return {index: value for index, value in numbers if value is not None}


def squares(values: Sequence[float]) -> float:
    """Return the sum of the squared distances from the mean."""
    mean = sum(values) / max(len(values), 1)
    return sum((value - mean) * (value - mean) for value in values)
