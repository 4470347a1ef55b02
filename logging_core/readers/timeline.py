"""Puts the rows of another tool's log on one step axis, and times them by the tool's clock."""

import polars as pl

from explog.logging_core.logfile.format import ELAPSED, STEP, TIME
from explog.logging_core.logfile.step_axis import metrics_among
from explog.logging_core.readers.frames import column_name, spread
from explog.logging_core.readers.steps import renumber


def on_timeline(rows: pl.DataFrame, notes: list[str], epoch: str = "") -> pl.DataFrame:
    """Return rows in the order of their steps, given them as logged, with the tool's own count."""
    metrics = metrics_among(tuple(rows.columns))
    axis = renumber(rows[STEP], metrics, rows.get_column, rows[epoch] if epoch else None)
    notes += axis.notes
    rows = rows.with_columns(axis.steps.alias(STEP))
    rows = rows if axis.keep.all() else rows.filter(axis.keep)
    if ELAPSED in rows:
        times = _step_times(rows[STEP], rows[ELAPSED])
        rows = rows.with_columns(rows[TIME].fill_null(times) if TIME in rows else times)
    rows = rows if rows[STEP].is_sorted() else rows.sort(STEP, maintain_order=True)
    if repeated := _repeated(rows, metrics):
        notes.append(
            f"{repeated:,} values repeat a metric within a step; a table of steps has the last."
        )
    return rows


def rows_of_scalars(scalars: pl.DataFrame) -> pl.DataFrame:
    """Join single values into rows: neighbours of one step share a row, until a name repeats.

    `scalars` has the columns `STEP`, `ELAPSED`, `name` and `value`, and is in the order of time.
    """
    scalars = scalars.with_columns(group=pl.col(STEP).rle_id())
    repeat = pl.int_range(pl.len()).over("group", "name")
    if scalars.select(pl.struct("group", "name").is_duplicated().any()).item():
        scalars = scalars.with_columns(repeat=repeat).sort("group", "repeat", maintain_order=True)
        scalars = scalars.with_columns(group=pl.struct("group", "repeat").rle_id())
    if scalars["group"].max() and scalars[STEP].n_unique() == 1:  # The script gave no steps.
        scalars = scalars.with_columns((pl.col("group") + 1).cast(pl.Int64).alias(STEP))
    rows = scalars.filter(scalars["group"].is_last_distinct()).select(STEP, ELAPSED)
    return rows.hstack(
        [
            spread(part["value"], part["group"], rows.height).alias(column_name(part["name"][0]))
            for part in scalars.select("name", "value", "group").partition_by("name")
        ]
    )


def _repeated(rows: pl.DataFrame, metrics: tuple[str, ...]) -> int:
    """Count the values that have the same step as their metric's value before."""
    shared = rows[STEP].diff() == 0
    if not shared.any():
        return 0
    rows = rows.filter(shared | shared.shift(-1))
    return sum(int((rows[STEP].filter(rows[n].is_not_null()).diff() == 0).sum()) for n in metrics)


def _step_times(steps: pl.Series, elapsed: pl.Series) -> pl.Series:
    """Give each row that moves both the step and the clock on the time since the last such row."""
    timed = pl.DataFrame({"step": steps, "at": elapsed}).with_row_index("row").drop_nulls()
    step, at = pl.col("step"), pl.col("at")
    reached = step.cum_max().shift(fill_value=0)
    timed = timed.filter((step > reached) | (reached <= 0))
    timed = timed.with_columns(at - at.shift(fill_value=0)).filter((at > 0) & (step > 0))
    return spread(timed["at"], timed["row"], len(steps)).alias(TIME)
