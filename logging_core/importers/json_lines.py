"""Reads a JSON object on each line, as DETR, Detectron2, MMEngine, W&B and Ray write them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.importers.columns import convert_table, counter_of
from explog.logging_core.importers.converted import Converted, ForeignLog
from explog.logging_core.importers.frames import (
    LINE,
    column_name,
    escaped,
    frame_of,
    narrowed,
    stacked,
)
from explog.logging_core.importers.text import read_blocks
from explog.logging_core.logfile.entries import Cells, Damage, Entry
from explog.logging_core.logfile.format import is_builtin
from explog.logging_core.logfile.scanner import CUT_OFF
from explog.logging_core.logfile.values import plain_args, plain_values

# The list that pycocotools returns for boxes and masks, which DETR and its kin log as it is.
_COCO = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_TRIPLE = ("Wall time", "Step", "Value")
_PLAIN_TYPES = (pl.Int64, pl.Float64, pl.String, pl.Boolean, pl.Null)

Record = dict[str, Any]


def record_of(line: str) -> Record | None:
    """Return the object that a line holds. Python's own JSON is needed for `NaN`."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return None


def read(path: Path, first: Record) -> Converted:
    log, frames, above = ForeignLog(path, "JSON Lines"), [], 0
    left_out: set[str] = set()
    for block in read_blocks(path):
        if (rows := _flat_rows(block, above)) is None:
            rows = _rows_of(_records(block, above, log.others), left_out)
        frames.append(rows)
        above += block.count(b"\n")
    return _convert(log, stacked(frames), first, left_out)


def read_list(path: Path, items: list[Any]) -> Converted:
    """Read a JSON list of records, or of the triples that TensorBoard offers for download."""
    records = [
        dict(zip(_TRIPLE, item, strict=True)) if isinstance(item, list) and len(item) == 3 else item
        for item in items
    ]
    left_out: set[str] = set()
    rows = _rows_of(((n, r) for n, r in enumerate(records, 1) if isinstance(r, dict)), left_out)
    if not counter_of(rows):
        raise LogError(f"{path} is JSON, but no log: it has no log_history and no records of steps")
    first = records[0] if isinstance(records[0], dict) else {}
    return _convert(ForeignLog(path, "JSON Lines"), rows, first, left_out)


def _convert(log: ForeignLog, rows: pl.DataFrame, first: Record, left_out: set[str]) -> Converted:
    """Make a run of the rows of JSON records, of which `first` may hold the arguments."""
    args = first["config"] if isinstance(first.get("config"), dict) else {}
    # A first record that has no step, and names of its own, holds the settings.
    later = stacked([rows[1:]]) if any(c.count() == 1 for c in rows) else rows
    counter = counter_of(later)
    if counter and rows[counter][0] is None and later.width < rows.width:
        args, rows = first, later
        left_out = {key for key in left_out if key.split("/")[0] not in first}
    if not any(column.dtype.is_numeric() for column in rows if column.name != LINE):
        raise LogError(f"{log.path} holds JSON records, but no numbers, so it is not a log")
    if left_out:
        example = f"{len(left_out):,}, such as {min(left_out)}"
        log.notes.append(f"Lists and media are left out ({example}).")
    log.start["args"] = plain_args(args)
    return convert_table(log, rows)


def _rows_of(records: Iterable[tuple[int, Record]], left_out: set[str]) -> pl.DataFrame:
    """Return numbered records as a frame, with nested names joined by a slash."""
    rows = ((line, _cells(record, left_out)) for line, record in records)
    return frame_of([cells | {LINE: line} for line, cells in rows if cells])


def _flat_rows(block: bytes, above: int) -> pl.DataFrame | None:
    """The fast path, for a block in which every line is an object of plain values."""
    count = block.count(b"\n") + (not block.endswith(b"\n"))
    if block.count(b"{") != count:
        return None
    try:
        rows = pl.read_ndjson(block, infer_schema_length=None)
    except pl.exceptions.PolarsError:
        return None
    is_renamed = any(is_builtin(name) or column_name(name) != name for name in rows.columns)
    if rows.height != count or is_renamed or any(kind not in _PLAIN_TYPES for kind in rows.dtypes):
        return None
    columns = (c.cast(pl.Int64) if c.dtype == pl.Boolean else c for c in rows)
    plain = [escaped(narrowed(c)) if c.dtype == pl.String else c for c in columns]
    lines = pl.int_range(above + 1, above + count + 1, eager=True)
    return pl.DataFrame([*plain, lines.alias(LINE)])


def _records(block: bytes, above: int, damage: list[Entry]) -> Iterator[tuple[int, Record]]:
    lines = block.decode().split("\n")
    for number, line in enumerate(lines, above + 1):
        if (record := record_of(line)) is not None:
            yield number, record
        elif line.strip() and number == above + len(lines):
            damage.append(Damage(CUT_OFF, b""))
        elif line.strip():
            damage += damage[:1] or [Damage(f"not a JSON object, first on line {number}", b"")]


def _cells(record: Record, left_out: set[str]) -> Cells:
    values = {}
    for name, value in record.items():
        if isinstance(value, list) and len(value) == len(_COCO) and "coco" in name:
            values[name] = dict(zip(_COCO, value, strict=True))
        elif isinstance(value, dict) and "_type" in value:  # W&B's images and histograms.
            left_out.add(name)
        elif not (name == "config" and isinstance(value, dict)):  # Ray repeats it in every row.
            values[name] = value
    return plain_values(values, lambda name, _: left_out.add(name))
