"""The one rule by which the ranks' cells of a step become the run's. See docs/steps.md."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

from explog.logging_core.log import format as fmt
from explog.logging_core.log.entries import Cells
from explog.logging_core.log.meanings import COUNTS


class Merge(Enum):
    SUM = auto()
    MEAN = auto()
    """Over the ranks that have the cell. Text is that of the first rank that has any."""
    SHARE = auto()
    """The mean over all ranks that timed the step, so that the phases add up to the step."""


@lru_cache(maxsize=fmt.MAX_COLUMNS)
def merge_of(column: str) -> Merge:
    if column in COUNTS:
        return Merge.SUM
    return Merge.MEAN if fmt.column_phase(column) is None else Merge.SHARE


def merged_row(rows: Sequence[Cells]) -> Cells:
    """Merge one row of each rank. The step, and the time so far, are the first rank's."""
    row: Cells = {}
    for name in dict.fromkeys(name for each in rows for name in each):
        cells = [each[name] for each in rows if name in each]
        numbers = [cell for cell in cells if not isinstance(cell, str)]
        if not numbers or name in (fmt.STEP, fmt.ELAPSED):
            row[name] = cells[0]
        elif (merge := merge_of(name)) is Merge.SUM:
            row[name] = sum(numbers)
        elif merge is Merge.SHARE:
            row[name] = sum(numbers) / len(rows)
        elif numbers.count(numbers[0]) == len(numbers):  # Equal values stay exact.
            row[name] = numbers[0]
        else:
            row[name] = sum(number / len(numbers) for number in numbers)
    if fmt.INPUTS in row and row.get(fmt.TIME):
        row[fmt.RATE] = float(row[fmt.INPUTS]) / float(row[fmt.TIME])
    return row
