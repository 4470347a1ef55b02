"""Makes a log's counts run one way, and merges the rows that share a step."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import polars as pl

from explog.logging_core.analysis.series import finite
from explog.logging_core.analysis.table import Table, empty_cells
from explog.logging_core.importers.steps import renumber
from explog.logging_core.log import format as fmt
from explog.logging_core.log.entries import Event
from explog.logging_core.log.meanings import is_amount


def resolve_restarts(
    rows: Table, events: Sequence[tuple[int, Event]]
) -> tuple[Table, tuple[int, ...], tuple[str, ...]]:
    """Return the rows that count, the first step of each segment, and notes on what was done.

    `events` are those of `step_axis.EVENTS`, each with the number of rows before it.
    """
    counts = rows[fmt.STEP]
    if counts.dtype != pl.Int64 or counts.has_nulls():
        counts = rows.numbers(fmt.STEP).cast(pl.Int64, strict=False).forward_fill().fill_null(0)
    timed, totals = rows[fmt.TIME].is_not_null(), rows.counts(fmt.TOTAL_INPUTS)
    found = renumber(counts, rows.names, rows.__getitem__, totals, timed, events)
    steps, notes = found.steps, found.notes
    rows = rows.replace({fmt.STEP: steps})
    if found.behind.any():
        # Such rows trained on no samples. Those that a later job put at old steps took no time.
        late = found.behind & (steps < steps.set(~(timed & found.keep), None).cum_max())
        rows = _emptied(rows, (fmt.INPUTS, fmt.TOTAL_INPUTS, fmt.RATE), found.behind)
        rows = _emptied(rows, filter(is_amount, rows.names), late.fill_null(False))
        if (found.behind & ~late).any():
            notes.append("Rows with a count of their own are at the step where they were logged.")
    trains = timed & found.keep & ~found.behind
    edges = [0, *(row for row, event in events if event.kind == "segment"), len(steps)]
    spans = ((start, trains[start:stop]) for start, stop in pairwise(edges))
    starts = tuple(steps[start + (span.arg_max() or 0)] for start, span in spans if span.any())
    rows = rows.filter(found.keep)
    return rows.replace(_carry_inputs(rows)), starts, tuple(notes)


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


def _emptied(rows: Table, names: Iterable[str], where: pl.Series) -> Table:
    present = (name for name in names if name in rows.names)
    return rows.replace({name: rows[name].set(where, None) for name in present})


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
