"""Makes a log's counts run one way, and merges the rows that share a step."""

from itertools import pairwise

import polars as pl

from explog.logging_core.analysis.series import finite, median
from explog.logging_core.analysis.table import Table, empty_cells
from explog.logging_core.logfile import format as fmt
from explog.logging_core.logfile.meanings import is_amount, loss_column


def straighten(
    rows: Table, segment_rows: list[int]
) -> tuple[Table, tuple[int, ...], tuple[str, ...]]:
    """Return the rows that count, the first step of each segment, and notes on what was done.

    A segment that goes back redoes those steps, so their earlier rows are left out. A count that
    goes back within a segment, as one does that starts again each epoch, is carried on.
    """
    steps = rows[fmt.STEP]
    if steps.dtype != pl.Int64 or steps.has_nulls():
        steps = rows.numbers(fmt.STEP).cast(pl.Int64, strict=False).forward_fill().fill_null(0)
    # Rows that only carry values may be out of order, so they say nothing about restarts.
    anchors = rows[fmt.TIME].is_not_null()
    steps, keep, firsts, notes = _not_redone(rows, steps, anchors, segment_rows)
    rows = rows.filter(keep)
    if not keep.all():
        steps, anchors = steps.filter(keep), anchors.filter(keep)
    if not steps.filter(anchors).is_sorted():
        steps = _carry_steps(steps, anchors)
        notes.append("The step count starts again within the log; steps are numbered straight on.")
    starts = tuple(steps[int(keep[:row].sum())] for row in firsts if keep[row])
    return rows.replace({fmt.STEP: steps, **_carry_inputs(rows)}), starts, tuple(notes)


def by_step(rows: Table) -> Table:
    """Return one row for each step: amounts add up, and of other values the last one stands."""
    steps = rows[fmt.STEP]
    if (steps[1:] > steps[:-1]).all():
        return rows
    slots = (steps.rle_id() if steps.is_sorted() else steps.rank("dense") - 1).alias("slot")
    height = slots.n_unique()

    def merge(name: str) -> pl.Series:
        if name == fmt.RATE:
            return finite(merged.numbers(fmt.INPUTS) / merged.numbers(fmt.TIME))
        cells = pl.DataFrame({"slot": slots, "cell": rows[name]}).drop_nulls()
        if not (cells["slot"][1:] > cells["slot"][:-1]).all():
            adds = is_amount(name) and cells["cell"].dtype.is_numeric()
            cell = pl.col("cell")
            cells = cells.group_by("slot").agg(cell.sum() if adds else cell.last()).sort("slot")
        return empty_cells(height, cells["cell"].dtype).scatter(cells["slot"], cells["cell"])

    merged = Table(rows.names, height, merge)
    return merged


def _not_redone(
    rows: Table, steps: pl.Series, anchors: pl.Series, segment_rows: list[int]
) -> tuple[pl.Series, pl.Series, list[int], list[str]]:
    """Return the steps, which rows to keep, the first anchor row of each segment, and notes."""
    keep = pl.repeat(True, len(steps), eager=True)
    firsts: list[int] = []
    notes = []
    for start, stop in pairwise([*segment_rows, len(steps)]):
        if not anchors[start:stop].any():
            continue
        firsts.append(row := start + (anchors[start:stop].arg_max() or 0))
        earlier, first = (anchors & keep)[:start], steps[row]
        if not earlier.any():
            continue
        reached = steps[earlier.arg_true()[-1]]
        redone = _redone(rows, steps, earlier, row)
        if (redone & earlier).any():
            keep &= (~redone).append(keep[start:])
            # Values ahead of a segment's first step were numbered from where the last one ended.
            stale = (steps[start:row] > first).arg_true() + start
            steps = steps.clone().scatter(stale, max(first - 1, 0))
            notes.append(
                f"The run went back from step {reached:,} to {first:,}; "
                f"only the later values are shown."
            )
    return steps, keep, firsts, notes[-1:]


def _redone(rows: Table, steps: pl.Series, earlier: pl.Series, row: int) -> pl.Series:
    """Return which rows before a segment it does again, given its first anchor and theirs."""
    places, totals, end = steps, rows.counts(fmt.TOTAL_INPUTS), len(earlier)
    counted, seen = steps[:end].filter(earlier), totals[:end].filter(earlier).drop_nulls()
    rising = totals[row] is not None and len(seen) > 0 and seen.is_sorted()
    # Where the step count starts again each epoch, only the samples can tell.
    if not counted.is_sorted() or (rising and steps[row] <= counted[0] and totals[row] > seen[-1]):
        if not rising:
            return earlier & False
        places = totals.forward_fill().fill_null(0)
    same: pl.Series = places[:end] == places[row]
    later: pl.Series = places[:end] > places[row]
    # A first row without the loss that its step had, such as an evaluation, only adds to it.
    if same.any() and (loss := loss_column(rows.names)):
        same &= rows[loss][row] is not None or not rows[loss][:end].filter(same & earlier).count()
    return same | later


def _carry_steps(steps: pl.Series, anchors: pl.Series) -> pl.Series:
    moves = steps.set(~anchors, None).forward_fill().diff().fill_null(0)
    stride = max(round(median(moves.filter(moves > 0))), 1)
    return steps + ((stride - moves) * (moves < 0)).cum_sum()


def _carry_inputs(rows: Table) -> dict[str, pl.Series]:
    """Return the columns of samples that a restart of their count has spoiled, mended."""
    mended = {}
    totals = rows.counts(fmt.TOTAL_INPUTS)
    if not totals.drop_nulls().is_sorted():
        before = totals.forward_fill().shift(1)
        mended[fmt.TOTAL_INPUTS] = totals + (before * (totals < before)).fill_null(0).cum_sum()
    if (negative := rows.counts(fmt.INPUTS) < 0).any():
        for name in (fmt.INPUTS, fmt.RATE):
            mended[name] = rows.numbers(name).set(negative.fill_null(False), None)
    return mended
