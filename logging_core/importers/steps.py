"""Applies the rule for steps, `log.step_axis`, to a whole table at the speed of polars."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from explog.logging_core.log.entries import Event
from explog.logging_core.log.step_axis import Rewind, StepAxis, final_step, metrics_among
from explog.logging_core.ranking import loss_column


@dataclass(frozen=True)
class Renumbered:
    """Each series has a cell for every row that was given."""

    steps: pl.Series
    keep: pl.Series
    """False for the rows that later ones replace."""
    behind: pl.Series
    """True for the rows whose count was behind the training, such as validation by epoch."""
    notes: list[str]
    rewinds: Sequence[Rewind] = ()
    offsets: Sequence[tuple[int, int]] = ()
    """What is added to the counts from some rows on, in the order of those rows."""

    def step_at(self, row: int, count: int) -> int | None:
        """Return the step of a count that was written beside a row, or None if it is replaced."""
        before = bisect_right(self.offsets, (row, math.inf))
        return final_step(self.rewinds, row, count + (self.offsets[before - 1][1] if before else 0))


def renumber(
    counts: pl.Series,
    names: Iterable[str],
    column: Callable[[str], pl.Series],
    progress: pl.Series | None = None,
    timed: pl.Series | None = None,
    events: Sequence[tuple[int, Event]] = (),
) -> Renumbered:
    """Give `StepAxis` the few rows of a table that it needs, and number the rest from those.

    `counts` are integers in the order of the file, with no empty cell. Of each named `column`,
    only which cells are empty matters. For another tool's log, give the epoch as `progress`, if it
    never falls. For our own, give the samples, which rows are `timed`, and the `events`, each with
    the number of rows before it.
    """
    names, notes = metrics_among(tuple(names)), list[str]()
    if timed is None and not counts.is_sorted():
        counts, notes = _at_training_steps(counts, names, column)
    everywhere = pl.repeat(True, len(counts), eager=True)
    trained = counts if timed is None or timed.all() else counts.filter(timed)
    if not events and trained.is_sorted() and (timed is not None or not _repeats(counts, progress)):
        return Renumbered(counts, everywhere, ~everywhere, notes)

    kinds, metrics = _kinds(len(counts), names, column)
    rows = pl.DataFrame({"count": counts, "kind": kinds}).with_row_index("row")
    rows = rows.with_columns(progress=pl.lit(None) if progress is None else progress)
    rows = rows if timed is None or timed.all() else rows.filter(timed)
    axis = StepAxis(foreign=timed is None)
    needed = _needed_rows(rows, [row for row, _ in events], foreign=timed is None)
    offsets, behind = _run_axis(axis, rows, needed, metrics, events)
    steps, keep = counts, everywhere
    if any(offsets.values()):
        steps = counts + _spread(offsets, len(counts)).forward_fill().fill_null(0)
    own = _spread(behind, len(counts))
    steps = own.fill_null(steps) if behind else steps
    for rewind in axis.rewinds:
        stays = steps[: rewind.kept_from] <= rewind.step
        keep = keep & stays.append(everywhere[rewind.kept_from :])
        early = range(rewind.kept_from, rewind.row)
        moved = {row: rewind.apply(row, steps[row]) for row in early}
        steps = _spread(moved, len(counts)).fill_null(steps) if moved else steps
    notes += _notes(axis, int((~keep).sum()))
    return Renumbered(steps, keep, own.is_not_null(), notes, axis.rewinds, sorted(offsets.items()))


def _repeats(counts: pl.Series, progress: pl.Series | None) -> bool:
    """Tell whether an epoch ever ends without moving the count."""
    return progress is not None and ((counts.diff() == 0) & (progress.diff() > 0)).any()


def _at_training_steps(
    counts: pl.Series, names: Sequence[str], column: Callable[[str], pl.Series]
) -> tuple[pl.Series, list[str]]:
    """Give the training's step to the metrics that have a count of their own. Say so in a note.

    Such a metric, like validation by epoch, gives a count that the training had passed before the
    metric's previous value, and the training then goes on. An evaluation that only lags does not.
    """
    if (loss := loss_column(names)) is None or not column(loss).has_nulls():
        return counts, []
    others = column(loss).is_null()
    trained = counts.set(others, None)
    before = trained.forward_fill()
    is_between = (counts < before) & (trained.backward_fill() > before)
    steps, notes = counts, []
    for name in names:
        own = others & column(name).is_not_null()
        if (is_between.filter(own) & (counts.filter(own) < before.filter(own).shift(1))).any():
            steps = before.fill_null(0).zip_with(own, steps)
            notes.append(f"{name} has a count of its own; it is at the step where it was logged.")
    return steps, notes[:1]


def _kinds(
    height: int, names: Sequence[str], column: Callable[[str], pl.Series]
) -> tuple[pl.Series, dict[int, list[str]]]:
    """Return each row's kind, which is a number for its set of metrics, and those sets by kind."""
    filled = {name: column(name).is_not_null() for name in names}
    kinds = pl.repeat(0, height, dtype=pl.UInt64, eager=True)
    for cells in filled.values():
        kinds = kinds if cells.all() else (kinds ^ cells.cast(pl.UInt64)).hash()
    firsts = kinds.arg_unique()
    distinct = kinds.gather(firsts)
    metrics: dict[int, list[str]] = {kind: [] for kind in distinct}
    for name, cells in filled.items():
        for kind in distinct.filter(cells.gather(firsts)):
            metrics[kind].append(name)
    return kinds, metrics


def _needed_rows(rows: pl.DataFrame, event_rows: list[int], foreign: bool) -> list[int]:
    """Return the places of the rows that the axis needs while the others keep up with the training.

    Within a stretch the count does not fall, and there is no event. Of each stretch, the axis needs
    the first and the last row of each kind, and the row before the count's last rise.
    """
    if rows.is_empty():
        return []
    moves, kinds = rows["count"].diff(), rows["kind"]
    turns = moves < 0
    if foreign and rows["progress"].dtype.is_numeric():
        turns |= (moves == 0) & (rows["progress"].diff() > 0)
    after_events = rows["row"].search_sorted(pl.Series(event_rows, dtype=pl.UInt32))
    starts = pl.concat([turns.arg_true(), after_events]).sort()
    starts = starts.filter((starts > 0) & (starts < len(rows)))
    ends = pl.concat([starts - 1, pl.Series([len(rows) - 1], dtype=pl.UInt32)])
    rises = (moves > 0).arg_true()
    before = rises.search_sorted(ends, side="right")
    last_rises = rises.gather(before.filter(before > 0) - 1)
    # Only these rows can be the first or last of a kind, and searching all rows is twice as slow.
    changes = (kinds[1:] != kinds[:-1]).arg_true()
    edges = pl.concat([starts, ends, changes, changes + 1]).unique().sort()
    groups = kinds.gather(edges) ^ starts.search_sorted(edges, side="right").cast(pl.UInt64)
    needed = edges.filter(groups.is_first_distinct() | groups.is_last_distinct())
    return sorted({*needed, *(last_rises - 1)})


def _run_axis(
    axis: StepAxis,
    rows: pl.DataFrame,
    needed: list[int],
    metrics: Mapping[int, list[str]],
    events: Sequence[tuple[int, Event]],
) -> tuple[dict[int, int], dict[int, int]]:
    """Return the offset from each row on where it may change, and the step of each row behind."""
    needed, due = [*needed, len(rows)], deque(events)
    numbers, counts, progress, kinds = (rows[n] for n in ("row", "count", "progress", "kind"))
    offsets, behind, index = {}, {}, 0
    while index < len(rows) or due:
        if due and (index == len(rows) or due[0][0] <= numbers[index]):
            axis.row, event = due.popleft()
            axis.note(event)
            offsets[axis.row] = axis.offset
            continue
        axis.row = row = numbers[index]
        so_far = math.nan if progress[index] is None else progress[index]
        step = axis.place(counts[index], metrics[kinds[index]], so_far)
        offsets[row] = axis.offset
        if axis.is_behind:
            behind[row] = step
        is_settled = not (axis.is_behind or axis.is_resuming)
        index = needed[bisect_right(needed, index)] if is_settled else index + 1
    return offsets, behind


def _spread(cells: Mapping[int, int | None], height: int) -> pl.Series:
    """Return a column that is empty except in the given rows."""
    inside = {row: cell for row, cell in cells.items() if row < height}
    column = pl.repeat(None, height, dtype=pl.Int64, eager=True)
    return column.scatter(list(inside), list(inside.values())) if inside else column


def _notes(axis: StepAxis, replaced: int) -> list[str]:
    notes = []
    if restarts := len(axis.restarts):
        times = "once" if restarts == 1 else f"{restarts:,} times"
        notes.append(f"The count starts afresh {times}; the steps are numbered on.")
    if replaced:
        last = max(axis.rewinds, key=lambda rewind: (rewind.reached > rewind.step, rewind.row))
        notes.append(
            f"The run went back from step {max(last.reached, last.step + 1):,} to "
            f"{last.step + 1:,}; later values replace {replaced:,} earlier "
            f"{'row' if replaced == 1 else 'rows'}."
        )
    return notes
