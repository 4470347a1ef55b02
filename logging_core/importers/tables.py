"""Reads a table of metrics from CSV or JSON, as Lightning, Keras, YOLO, SB3, Ray or W&B write it.

Each format is read into a frame, of which `table_columns` makes a run.
"""

import itertools
import json
import re
import statistics
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.importers import console
from explog.logging_core.importers.frames import (
    LINE,
    MAX_NAMES,
    ForeignLog,
    Imported,
    column_key,
    column_name,
    escaped,
    frame_of,
    narrowed,
    stacked,
)
from explog.logging_core.importers.places import HPARAMS
from explog.logging_core.importers.resaved import EXPORT, arguments_above
from explog.logging_core.importers.settings import arguments, read_yaml
from explog.logging_core.importers.table_columns import COUNTERS, counter_of, run_of_table
from explog.logging_core.importers.text import (
    Body,
    CsvFile,
    Header,
    Line,
    Meaning,
    is_number,
    read_blocks,
)
from explog.logging_core.log.entries import CUT_OFF, Cells, Damage, Entry, Event
from explog.logging_core.log.format import STEP, TIME, is_builtin
from explog.logging_core.log.values import plain_args, plain_values

# Console output may split into cells by chance, but a header has no time of day, bar or value.
_PRINTED = re.compile(r"\d\d:\d\d:\d\d|:\t|[:=]\s+-?\d*\.\d|\d%\||\x1b|\b(INFO|DEBUG|WARNING)\b")
# With no column of steps to vouch for a table, no more lines than this may be something else.
_MISFITS_PER_ROW = 0.25
_TOTALS = ("total", "sum", "mean", "average", "avg")
# The list that pycocotools returns for boxes and masks, which DETR and its kin log as it is.
_COCO = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
_TRIPLE = ("Wall time", "Step", "Value")
_PLAIN_TYPES = (pl.Int64, pl.Float64, pl.String, pl.Boolean, pl.Null)
# polars takes quadratic time for ever new keys. A sample of a block with this many gives them away.
_JSON_KEY, _SAMPLE_BYTES, _NEW_KEYS = re.compile(rb'"([^"]*)":'), 8192, 50
_MAX_HEADERS = 200

Record = dict[str, Any]


def read_csv(file: CsvFile) -> Imported:
    header = _find_header(file)
    body = file.read(partial(_meaning, file, header, set()), is_ours=False)
    if body.rows.is_empty():
        damage = next((e for e in body.others.values() if isinstance(e, Damage)), None)
        reason = f": {damage.reason}" if damage else ""
        raise LogError(f"{file.path} has no row of numbers that fits its header{reason}")
    if not counter_of(body.rows) and _is_console_output(body, file):
        raise LogError(
            f"{file.path} is no table of metrics: no column counts steps, and "
            f"{len(body.others):,} lines do not fit the names on line {header.number}"
        )
    rows = body.rows
    if rows.height > 1 and str(rows[-1, 0]).lower() in _TOTALS:
        body.notes.append(f"Line {rows[LINE][-1]} sums up the others, and is left out.")
        rows = pl.DataFrame([narrowed(rows[:-1, 0]), *rows[:-1, 1:]])
    above = [line for line in file.head if line.number < header.number]
    log = ForeignLog(file.path, "CSV table", [*body.others.values()], body.notes)
    args = log.start["args"] = arguments_above(above)
    args |= arguments(read_yaml(file.path.with_name(HPARAMS), log.notes))
    if isinstance(args.get("t_start"), float):  # As in the monitor of Stable-Baselines3.
        log.start["start_time"] = args.pop("t_start")
    return run_of_table(log, rows)


def _is_console_output(body: Body, file: CsvFile) -> bool:
    """Tell whether the rows are only a part of some console output, such as a list of settings."""
    entries = (entry for entry in body.others.values() if isinstance(entry, Damage | Event))
    others = [e.data.decode() if isinstance(e, Damage) else e.fields["text"] for e in entries]
    misfits = len(others) - sum(line.comment is not None for line in file.head)
    is_unclean = misfits > max(1, _MISFITS_PER_ROW * body.rows.height)
    return is_unclean or console.count_metric_lines(others) > 1


def _find_header(file: CsvFile) -> Line:
    """Return the fullest line of the first stretch of names that is about as wide as the table."""
    head = [line for line in file.head if line.cells]
    widths = [_filled(line) for line in head if not _is_names(line)]
    if not widths and head and all(len(list(filter(is_number, h.text.split()))) > 2 for h in head):
        raise LogError(f"{file.path} has no header; save it as CSV, with a line of column names")
    if not widths:
        raise LogError(
            f"{file.path} has no row of numbers and no printed metric; "
            "it is not a log, or has no rows yet"
        )
    # Some names may be numbers, as in `step,loss,1,5`.
    if len(head) > 1 and head[0].width == head[1].width:
        pairs = zip(head[0].cells, head[1].cells, strict=False)
        if any(column_key(name) in COUNTERS and is_number(cell) for name, cell in pairs):
            return head[0]
    typical = statistics.median(widths)
    for is_names, stretch in itertools.groupby(head, _is_names):
        header = max(stretch, key=lambda line: len(set(line.cells) - {""}))
        if is_names and 2 * _filled(header) > typical:
            if not _PRINTED.search(header.text):
                return header
            raise LogError(f"{file.path} is console output, and no line of it holds a metric")
    above = [line for line in file.head if line.number < head[0].number]
    if above and len(cells := (above[-1].comment or "").split(",")) == head[0].width:
        return Line(above[-1].number, above[-1].text, [cell.strip() for cell in cells])  # NumPy's.
    raise LogError(f"{file.path} has no header; put a line of column names above its rows")


def _meaning(file: CsvFile, first: Line, seen: set[Header], line: Line, header: Header) -> Meaning:
    if line.number == first.number:
        return _names(first)
    is_above = line.number < first.number
    if line.comment is not None or (is_above and not is_number(line.cells[0])):
        return Event("text", {"text": line.comment or line.text})
    if is_above:
        return file.damage(line.number, "no header above it", line.text)
    if not _is_names(line):
        return file.cells_under(header, line)
    if _is_header(line, header):
        known = {column_key(name): name for name in header}
        seen.add(names := _names(line))
        if len(seen) > _MAX_HEADERS:
            raise LogError(
                f"{file.path} has over {_MAX_HEADERS} different headers; "
                "save it under one, or with the columns name and value"
            )
        respelt = Header(known.get(column_key(name), name) for name in names)
        return respelt if len(set(respelt)) == len(names) else names
    return file.damage(line.number, "a row without a number", line.text)


def _names(line: Line) -> Header:
    names: dict[str, None] = {}
    for place, cell in enumerate(line.cells, 1):
        name = f"user/{cell}" if is_builtin(cell) else cell or f"column {place}"
        names[f"{name} (column {place})" if name in names else name] = None
    return Header(names)


def _filled(line: Line) -> int:
    return sum(map(bool, line.cells))


def _is_names(line: Line) -> bool:
    return not any(map(is_number, line.cells))


def _is_header(line: Line, header: Header) -> bool:
    """Tell whether a line is the header again, perhaps with other columns after a resume."""
    keys = set(map(column_key, line.cells))
    shared = keys & set(map(column_key, header))
    return _filled(line) > len(header) or (len(keys) > 1 and 2 * len(shared) >= len(keys))


def json_record(line: str) -> Record | None:
    """Return the object that a line holds. Python's own JSON is needed for `NaN`."""
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return None


def read_json_lines(path: Path, first: Record) -> Imported:
    log, frames, above = ForeignLog(path, "JSON Lines"), [], 0
    left_out, names = set[str](), set[str]()
    for block in read_blocks(path):
        sampled = set(_JSON_KEY.findall(block[-_SAMPLE_BYTES:]))
        if len(sampled) > len(first) + _NEW_KEYS or (rows := _flat_rows(block, above)) is None:
            rows = _rows_of(numbered_records(block, above, log.others), left_out, log.notes)
        frames.append(rows)
        above += block.count(b"\n")
        names.update(rows.columns)
        if log.notes or len(names) > len(first) + MAX_NAMES:
            # Only the whole file can tell which of so many names to keep.
            log, whole = ForeignLog(path, log.source), b"".join(read_blocks(path))
            frames = [_rows_of(numbered_records(whole, 0, log.others), left_out, log.notes)]
            break
    return _run_of_records(log, stacked(frames), first, left_out)


def read_json_list(path: Path, items: list[Any]) -> Imported:
    """Read a JSON list of records, or of the triples that TensorBoard offers for download."""
    records = [
        dict(zip(_TRIPLE, item, strict=True)) if isinstance(item, list) and len(item) == 3 else item
        for item in items
    ]
    log, left_out = ForeignLog(path, "JSON Lines"), set[str]()
    numbered = ((n, record) for n, record in enumerate(records, 1) if isinstance(record, dict))
    rows = _rows_of(numbered, left_out, log.notes)
    if not counter_of(rows) and f"user/{STEP}" not in rows:
        raise LogError(f"{path} is JSON, but no log: it has no log_history and no records of steps")
    first = records[0] if isinstance(records[0], dict) else {}
    return _run_of_records(log, rows, first, left_out)


def _run_of_records(
    log: ForeignLog, rows: pl.DataFrame, first: Record, left_out: set[str]
) -> Imported:
    """Make a run of the rows of JSON records, of which `first` may hold the arguments."""
    if STEP in first and TIME in first:  # One of explog's exports.
        own = {
            name: name[5:] for name in rows.columns if name[5:] in first and is_builtin(name[5:])
        }
        log.source = EXPORT
        return log.entries(rows.rename(own))
    args = first["config"] if isinstance(first.get("config"), dict) else {}
    # A first record that has no step, and names of its own, holds the settings.
    later = stacked([rows[1:]]) if any(c.count() == 1 for c in rows) else rows
    counter = counter_of(later)
    if counter and rows[counter][0] is None and later.width < rows.width:
        args, rows = first, later
        left_out = {key for key in left_out if key.split("/")[0] not in first}
    if not any(column.dtype.is_numeric() for column in rows if column.name != LINE):
        raise LogError(f"{log.path} holds JSON records, but no numbers, so it is not a log")
    log.note_left_out("Lists and media", left_out)
    log.start["args"] = plain_args(args)
    return run_of_table(log, rows)


def _rows_of(
    records: Iterable[tuple[int, Record]], left_out: set[str], notes: list[str]
) -> pl.DataFrame:
    """Return numbered records as a frame, with nested names joined by a slash."""
    rows = ((line, _cells(record, left_out)) for line, record in records)
    return frame_of([cells | {LINE: line} for line, cells in rows if cells], notes)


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


def numbered_records(block: bytes, above: int, damage: list[Entry]) -> Iterator[tuple[int, Record]]:
    lines = block.decode().split("\n")
    for number, line in enumerate(lines, above + 1):
        if (record := json_record(line)) is not None:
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
