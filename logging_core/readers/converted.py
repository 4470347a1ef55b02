"""Turns what a reader found into the entries of format 1, with the rows still in frames."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.logfile import format as fmt
from explog.logging_core.logfile.entries import Cells, Damage, Entry, Event, Rows
from explog.logging_core.readers.folders import run_name
from explog.logging_core.readers.frames import LINE

Converted = list[Entry | pl.DataFrame]


def convert(
    path: Path, rows: pl.DataFrame, others: Collection[Entry] = (), *, source: str, **fields: Any
) -> Converted:
    """Return a `start` event, which `fields` add to or override, the rows, and the `others`."""
    reasons = Counter(entry.reason for entry in others if isinstance(entry, Damage))
    if reasons.total() > rows.height:
        raise LogError(
            f"{path} is mostly unreadable: {reasons.total():,} of "
            f"{reasons.total() + rows.height:,} rows are damaged ({reasons.most_common(1)[0][0]})"
        )
    rows, name = rows.drop(LINE, strict=False), run_name(Path(os.path.abspath(path)))
    # The id stays as the file grows, and changes when another run is written over it.
    first = next((sorted(map(_whole, row.items())) for row in _cells(rows[:1])), None)
    digest = hashlib.sha256(ascii((path.resolve(), first)).encode()).hexdigest()[:8]
    start = {"name": name, "experiment_id": f"{name}_{digest}", "args": {}, "source": source}
    return [Event("start", {"format": fmt.VERSION, **start, **fields}), rows, *others]


def as_entries(converted: Iterable[Entry | pl.DataFrame]) -> Iterator[Entry]:
    """Spell each row of the frames as format 1 does, under the names of the values that it has."""
    for item in converted:
        if isinstance(item, pl.DataFrame):
            yield from (Rows(tuple(row), fmt.encode_row(row.values())) for row in _cells(item))
        else:
            yield item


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
