"""Reads a JSON object on each line, as DETR, Detectron2, MMEngine, W&B and Ray write them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.logfile.entries import Cells, Damage
from explog.logging_core.logfile.format import is_builtin
from explog.logging_core.logfile.scanner import CUT_OFF
from explog.logging_core.logfile.values import plain_args, plain_values
from explog.logging_core.readers.columns import convert_table, counter_of
from explog.logging_core.readers.converted import Converted
from explog.logging_core.readers.frames import (
    LINE,
    column_name,
    escaped,
    frame_of,
    narrowed,
    stacked,
)
from explog.logging_core.readers.text import read_blocks

# The list that pycocotools returns for boxes and masks, which DETR and its kin log as it is.
_COCO = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_TRIPLE = ("Wall time", "Step", "Value")
_PLAIN_TYPES = (pl.Int64, pl.Float64, pl.String, pl.Boolean, pl.Null)


def record_of(line: str) -> dict[str, Any] | None:
    """Return the object that a line holds. Python's own JSON is needed for `NaN`."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return None


def read(path: Path, first: dict[str, Any]) -> Converted:
    frames, above = [], 0
    damage: list[Damage] = []
    left_out: dict[str, str] = {}
    for block in read_blocks(path):
        if (rows := _flat_rows(block, above)) is None:
            rows = _rows_of(_records(block, above, damage), left_out)
        frames.append(rows)
        above += block.count(b"\n")
    return _as_run(path, stacked(frames), first, damage, left_out)


def read_list(path: Path, items: list[Any]) -> Converted:
    """Read a JSON list of records, or of the triples that TensorBoard offers for download."""
    records = [
        dict(zip(_TRIPLE, item, strict=True)) if isinstance(item, list) and len(item) == 3 else item
        for item in items
    ]
    left_out: dict[str, str] = {}
    rows = _rows_of(((n, r) for n, r in enumerate(records, 1) if isinstance(r, dict)), left_out)
    if not counter_of(rows):
        raise LogError(f"{path} is JSON, but no log: it has no log_history and no records of steps")
    return _as_run(path, rows, records[0] if isinstance(records[0], dict) else {}, [], left_out)


def _as_run(
    path: Path,
    rows: pl.DataFrame,
    first: dict[str, Any],
    damage: list[Damage],
    left_out: dict[str, str],
) -> Converted:
    """Make a run of the rows of JSON records, of which `first` may hold the arguments."""
    args = first["config"] if isinstance(first.get("config"), dict) else {}
    # A first record that has no step, and names of its own, holds the settings.
    later = stacked([rows[1:]]) if any(c.count() == 1 for c in rows) else rows
    counter = counter_of(later)
    if counter and rows[counter][0] is None and later.width < rows.width:
        args, rows = first, later
        left_out = {key: why for key, why in left_out.items() if key.split("/")[0] not in first}
    if not any(column.dtype.is_numeric() for column in rows if column.name != LINE):
        raise LogError(f"{path} holds JSON records, but no numbers, so it is not a log")
    notes = []
    if left_out:
        notes.append(f"Lists and media are left out ({len(left_out):,}, such as {min(left_out)}).")
    return convert_table(path, rows, damage, "JSON Lines", notes, args=plain_args(args))


def _rows_of(
    records: Iterable[tuple[int, dict[str, Any]]], left_out: dict[str, str]
) -> pl.DataFrame:
    """Return numbered records as a frame, with nested names joined by a slash."""
    rows = ((line, _cells(record, left_out)) for line, record in records)
    return frame_of(cells | {LINE: line} for line, cells in rows if cells)


def _flat_rows(block: bytes, above: int) -> pl.DataFrame | None:
    """The fast path, for a block in which every line is an object of plain values."""
    count = block.count(b"\n") + (not block.endswith(b"\n"))
    if block.count(b"{") != count:
        return None
    try:
        rows = pl.read_ndjson(block, infer_schema_length=None)
    except pl.exceptions.PolarsError:
        return None
    if rows.height != count or not all(map(_is_plain, rows)):
        return None
    columns = (c.cast(pl.Int64) if c.dtype == pl.Boolean else c for c in rows)
    plain = [escaped(narrowed(c)) if c.dtype == pl.String else c for c in columns]
    return pl.DataFrame(
        [*plain, pl.int_range(above + 1, above + count + 1, eager=True).alias(LINE)]
    )


def _is_plain(cells: pl.Series) -> bool:
    keeps_name = not is_builtin(cells.name) and column_name(cells.name) == cells.name
    return keeps_name and cells.dtype in _PLAIN_TYPES


def _records(block: bytes, above: int, damage: list[Damage]) -> list[tuple[int, dict[str, Any]]]:
    records, lines = [], block.decode().split("\n")
    for number, line in enumerate(lines, above + 1):
        if (record := record_of(line)) is not None:
            records.append((number, record))
        elif line.strip():
            misfit = damage[0].reason if damage else f"not a JSON object, first on line {number}"
            damage.append(Damage(CUT_OFF if number == above + len(lines) else misfit, b""))
    return records


def _cells(record: dict[str, Any], left_out: dict[str, str]) -> Cells:
    values = {}
    for name, value in record.items():
        if isinstance(value, list) and len(value) == len(_COCO) and "coco" in name:
            values[name] = dict(zip(_COCO, value, strict=True))
        elif isinstance(value, dict) and "_type" in value:  # W&B's images and histograms.
            left_out[name] = "media"
        elif not (name == "config" and isinstance(value, dict)):  # Ray repeats it in every row.
            values[name] = value
    return plain_values(values, left_out.__setitem__)
