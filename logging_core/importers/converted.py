"""Turns what a reader found into the entries of format 1, with the rows still in frames."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.importers.folders import run_name
from explog.logging_core.importers.frames import LINE, spread
from explog.logging_core.importers.steps import renumber
from explog.logging_core.logfile import format as fmt
from explog.logging_core.logfile.entries import Cells, Damage, Entry, Event, Rows
from explog.logging_core.logfile.format import ELAPSED, STEP, TIME
from explog.logging_core.logfile.step_axis import metrics_among

Converted = list[Entry | pl.DataFrame]


@dataclass
class ForeignLog:
    """What a reader has found in another tool's log, besides its rows."""

    path: Path
    source: str
    """A phrase for the kind of log."""
    others: list[Entry] = field(default_factory=list)
    """Its events and its damage."""
    notes: list[str] = field(default_factory=list)
    start: dict[str, Any] = field(default_factory=dict)
    """Further fields for the `start` event, such as `args`."""

    def convert(self, rows: pl.DataFrame, epoch: str = "") -> Converted:
        """Put rows on one step axis, time them by the tool's clock, and do as `entries`.

        They come in the order of logging, with the tool's own count, which may start again.
        """
        if rows.is_empty():
            return self.entries(rows)
        metrics = metrics_among(tuple(rows.columns))
        axis = renumber(rows[STEP], metrics, rows.get_column, rows[epoch] if epoch else None)
        self.notes += axis.notes
        rows = rows.with_columns(axis.steps.alias(STEP))
        rows = rows if axis.keep.all() else rows.filter(axis.keep)
        if ELAPSED in rows:
            times = _step_times(rows[STEP], rows[ELAPSED])
            rows = rows.with_columns(rows[TIME].fill_null(times) if TIME in rows else times)
        rows = rows if rows[STEP].is_sorted() else rows.sort(STEP, maintain_order=True)
        if repeated := _repeated(rows, metrics):
            note = f"{repeated:,} values repeat a metric within a step"
            self.notes.append(f"{note}; a table of steps has the last.")
        return self.entries(rows)

    def entries(self, rows: pl.DataFrame) -> Converted:
        """Return a `start` event, the rows, and the other entries."""
        reasons = Counter(entry.reason for entry in self.others if isinstance(entry, Damage))
        if (damaged := reasons.total()) > rows.height:
            raise LogError(
                f"{self.path} is mostly unreadable: {damaged:,} of {damaged + rows.height:,} "
                f"rows are damaged ({reasons.most_common(1)[0][0]})"
            )
        rows, name = rows.drop(LINE, strict=False), run_name(Path(os.path.abspath(self.path)))
        # The id stays as the file grows, and changes when another run is written over it.
        first = next((sorted(map(_whole, row.items())) for row in _cells(rows[:1])), None)
        digest = hashlib.sha256(ascii((self.path.resolve(), first)).encode()).hexdigest()[:8]
        start = {"format": fmt.VERSION, "name": name, "experiment_id": f"{name}_{digest}"}
        start |= {"args": {}, "source": self.source, "notes": self.notes, **self.start}
        return [Event("start", start), rows, *self.others]


def as_entries(converted: Iterable[Entry | pl.DataFrame]) -> Iterator[Entry]:
    """Spell each row of the frames as format 1 does, under the names of the values that it has."""
    for item in converted:
        if isinstance(item, pl.DataFrame):
            yield from (Rows(tuple(row), fmt.encode_row(row.values())) for row in _cells(item))
        else:
            yield item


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


def _cells(rows: pl.DataFrame) -> Iterator[Cells]:
    names = [name for name in fmt.ordered_columns(rows.columns) if name in rows]
    for row in pl.DataFrame([rows[name] for name in names]).iter_rows():
        yield {
            name: fmt.decode_cell(b'"%b"' % cell.replace('"', '""').encode())
            if isinstance(cell, str)
            else cell
            for name, cell in zip(names, row, strict=True)
            if cell is not None
        }


def _whole(item: tuple[str, fmt.Value]) -> tuple[str, fmt.Value]:
    """Spell 3.0 as 3, because later rows decide which of the two a frame holds."""
    name, value = item
    return name, int(value) if isinstance(value, float) and value.is_integer() else value
