"""Reads any CSV table of metrics, such as those of Lightning, Keras, YOLO, timm, SB3 and Ray."""

import itertools
import re
import statistics
from functools import partial

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.importers import console
from explog.logging_core.importers.columns import COUNTERS, convert_table, counter_of
from explog.logging_core.importers.converted import Converted, ForeignLog
from explog.logging_core.importers.csv_rows import Body, Meaning, read_body
from explog.logging_core.importers.delimited_text import DelimitedText, Header, Line, column_key
from explog.logging_core.importers.frames import LINE, narrowed
from explog.logging_core.importers.numbers import is_number
from explog.logging_core.importers.reprs import arguments_above
from explog.logging_core.logfile.entries import Damage, Event
from explog.logging_core.logfile.format import is_builtin

# Console output may split into cells by chance, but a header has no time of day, bar or value.
_PRINTED = re.compile(r"\d\d:\d\d:\d\d|[:=]\s+-?\d*\.\d|\d%\||\x1b|\b(INFO|DEBUG|WARNING)\b")
# With no column of steps to vouch for a table, no more lines than this may be something else.
_MISFITS_PER_ROW = 0.25
_TOTALS = ("total", "sum", "mean", "average", "avg")


def read(text: DelimitedText) -> Converted:
    header = _find_header(text)
    body = read_body(text, partial(_meaning, text, header), is_ours=False)
    if body.rows.is_empty():
        damage = next((e for e in body.others.values() if isinstance(e, Damage)), None)
        reason = f": {damage.reason}" if damage else ""
        raise LogError(f"{text.path} has no row of numbers that fits its header{reason}")
    if not counter_of(body.rows) and _is_console_output(body, text):
        raise LogError(
            f"{text.path} is no table of metrics: no column counts steps, and "
            f"{len(body.others):,} lines do not fit the names on line {header.number}"
        )
    rows = body.rows
    if rows.height > 1 and str(rows[-1, 0]).lower() in _TOTALS:
        body.notes.append(f"Line {rows[LINE][-1]} sums up the others, and is left out.")
        rows = pl.DataFrame([narrowed(rows[:-1, 0]), *rows[:-1, 1:]])
    above = [line for line in text.head if line.number < header.number]
    log = ForeignLog(text.path, "CSV table", [*body.others.values()], body.notes)
    args = log.start["args"] = arguments_above(above)
    if isinstance(args.get("t_start"), float):  # As in the monitor of Stable-Baselines3.
        log.start["start_time"] = args.pop("t_start")
    return convert_table(log, rows)


def _is_console_output(body: Body, text: DelimitedText) -> bool:
    """Tell whether the rows are only a part of some console output, such as a list of settings."""
    entries = (entry for entry in body.others.values() if isinstance(entry, Damage | Event))
    others = [e.data.decode() if isinstance(e, Damage) else e.fields["text"] for e in entries]
    misfits = len(others) - sum(line.comment is not None for line in text.head)
    is_unclean = misfits > max(1, _MISFITS_PER_ROW * body.rows.height)
    return is_unclean or len(console.read_rows(others)[0]) > 1


def _find_header(text: DelimitedText) -> Line:
    """Return the fullest line of the first stretch of names that is about as wide as the table."""
    head = [line for line in text.head if line.cells]
    widths = [_filled(line) for line in head if not _is_names(line)]
    if not widths:
        raise LogError(
            f"{text.path} has no row of numbers and no printed metric; "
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
            raise LogError(f"{text.path} is console output, and no line of it holds a metric")
    above = [line for line in text.head if line.number < head[0].number]
    if above and len(cells := (above[-1].comment or "").split(",")) == head[0].width:
        return Line(above[-1].number, above[-1].text, [cell.strip() for cell in cells])  # NumPy's.
    raise LogError(f"{text.path} has no header; put a line of column names above its rows")


def _meaning(text: DelimitedText, first: Line, line: Line, header: Header) -> Meaning:
    if line.number == first.number:
        return _names(first)
    is_above = line.number < first.number
    if line.comment is not None or (is_above and not is_number(line.cells[0])):
        return Event("text", {"text": line.comment or line.text})
    if is_above:
        return text.damage(line.number, "no header above it", line.text)
    if not _is_names(line):
        return text.cells_under(header, line)
    if _is_header(line, header):
        known = {column_key(name): name for name in header}
        names = _names(line)
        respelt = Header(known.get(column_key(name), name) for name in names)
        return respelt if len(set(respelt)) == len(names) else names
    return text.damage(line.number, "a row without a number", line.text)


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
