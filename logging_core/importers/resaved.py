"""Reads files that have explog's six fixed columns, but that explog did not write as they are.

These are its own logs after a spreadsheet or an editor has saved them, its exports, and the logs of
Caffe2's `ModelTrainerLog`, from which the columns come.
"""

import ast
import re
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.importers.frames import (
    LINE,
    ForeignLog,
    Imported,
    as_numbers,
    column_key,
    column_name,
    count_of,
    escaped,
    narrowed,
    stacked,
    text_among_numbers,
)
from explog.logging_core.importers.text import (
    Body,
    Classifier,
    CsvFile,
    Header,
    Line,
    Meaning,
    is_number,
)
from explog.logging_core.log import format as fmt
from explog.logging_core.log.entries import CUT_OFF, Damage, Entry, Event, read_comment
from explog.logging_core.log.values import plain_args

EXPORT = "table with explog's columns"

_START = fmt.SIGNATURE[2:].decode()
# A JSON key, and a string in a list, whose quotes a spreadsheet has removed.
_KEY = re.compile(r'(.*?):(?=["\[{\d-]|true|false|null|NaN|Infinity)')
_ITEM = re.compile(r'(?!["\[{]|(?:-?\d[\d.e+-]*|true|false|null)[\]}]*$)(.*?)(?=[\]}]*$)')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')

_CAFFE2_NAME = re.compile(r"(.+)_(\d{8}_\d{6})")
# The repr of a dict or a `Namespace`.
_OPENING = re.compile(r"\{|[\w.]+\(")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|.""")
_ARGUMENT = re.compile(r"""\s*(?:u?(['"])(.*?)\1:|([^=:]+)[=:])\s*(.*)""")


def is_ours(file: CsvFile) -> bool:
    """Tell whether a file has our line 1, or our header with nothing above it."""
    first = file.head[0] if file.head else None
    if first and not first.ended and fmt.SIGNATURE.startswith(first.text.encode()):
        return True
    return _start_line(file) is not None or bool(first and _header_of(first))


def read_ours(file: CsvFile) -> Imported:
    start_line = _start_line(file)

    def meaning_of(line: Line, header: Header) -> Meaning:
        if line.comment is not None:
            return None if line == start_line else _comment(file, line, first=False)
        if names := _header_of(line):
            return names
        if not header and not any(map(is_number, line.cells)):
            return None
        is_torn = start_line and not line.ended
        return file.damage(line.number, CUT_OFF) if is_torn else file.cells_under(header, line)

    body = _read_counted(file, meaning_of)
    if start_line is None and _header_of(file.head[0]):
        return ForeignLog(file.path, EXPORT, [*body.others.values()], body.notes).entries(body.rows)
    start = ({"notes": body.notes} if body.notes else {}) | _start(file, start_line)
    entries: Imported = [Event("start", start)]
    # Events such as `segment` say something about the rows after them, and so keep their place.
    rows, done = body.rows.drop(LINE, strict=False), 0
    for number, entry in body.others.items():
        place = body.rows[LINE].search_sorted(number) if rows.height else 0
        entries += [rows[done:place], entry]
        done = place
    return [*entries, rows[done:]]


def read_parquet(path: Path) -> Imported:
    """Read what `explog export` has written as Parquet."""
    try:
        with path.open("rb") as file:  # polars would take a path for a pattern.
            rows = pl.read_parquet(file)
    except pl.exceptions.PolarsError as error:
        raise LogError(f"{path} is no whole Parquet file ({error}); export it again") from None
    is_plain = all(kind.is_numeric() or kind in (pl.String, pl.Null) for kind in rows.dtypes)
    if not (is_plain and fmt.STEP in rows):
        raise LogError(f"{path} is Parquet, but no export of explog; save it as CSV")
    rows = pl.DataFrame([escaped(cells).alias(column_name(cells.name)) for cells in rows])
    return ForeignLog(path, EXPORT).entries(stacked([rows]))


def _read_counted(file: CsvFile, meaning_of: Classifier) -> Body:
    """Read the rows under our own columns, provided that their counts and times are numbers."""
    body = file.read(meaning_of, is_ours=True)
    rows, others = body.rows, body.others
    if rows.is_empty():
        return body
    whole = (rows[fmt.STEP] if fmt.STEP in rows else rows[LINE].clear(rows.height)).is_not_null()
    spoilt = [
        name for name in rows.columns if fmt.is_builtin(name) and rows[name].dtype == pl.String
    ]
    for name in spoilt:
        whole &= rows[name].is_null() | as_numbers(rows[name]).is_not_null()
    if not whole.all():
        for number in rows[LINE].filter(~whole):
            others[number] = file.damage(number, "a count or time that is no number")
        rows = pl.DataFrame([narrowed(c) if c.name in spoilt else c for c in rows.filter(whole)])
    return Body(rows, dict(sorted(others.items())), body.notes + text_among_numbers(rows))


def _header_of(line: Line) -> Header | None:
    """Return the columns of a line that is a header of ours."""
    keys = [column_key(cell) for cell in line.cells if cell[:1].isalpha()]
    if fmt.STEP not in keys:
        return None
    names = [fmt.unescape(cell) for cell in line.cells]
    if fmt.STEP in names:
        return Header(names)
    # Someone has changed the case of the whole line, and lower case is the likeliest original.
    return Header(column_key(n) if fmt.is_builtin(column_key(n)) else n.lower() for n in names)


def _comment(file: CsvFile, line: Line, first: bool) -> Entry:
    """Read a comment as it is, or else with the quotes that a spreadsheet took from its JSON."""
    entry = read_comment(file.path, f"# {line.comment}".encode(), first)
    for mend in (_after_excel, _after_libreoffice) if isinstance(entry, Damage) else ():
        mended = read_comment(file.path, f"# {mend(line.pieces).lstrip('# ')}".encode(), first)
        if not isinstance(mended, Damage):
            return mended
    return entry


def _start_line(file: CsvFile) -> Line | None:
    return next((line for line in file.head if (line.comment or "").startswith(_START)), None)


def _start(file: CsvFile, line: Line | None) -> dict[str, Any]:
    entry = _comment(file, line, first=True) if line else None
    if isinstance(entry, Event):
        if isinstance(command := entry.fields.get("command"), list):
            entry.fields["command"] = list(map(str, command))  # The word "3" lost its quotes too.
        return entry.fields
    if len(file.head) == 1:
        raise LogError(f"{file.path} is cut off in line 1, so it holds no rows")
    name = file.path.stem
    note = "Line 1 is damaged, so the run's name, arguments and start are unknown."
    return {"format": fmt.VERSION, "name": name, "experiment_id": name, "notes": [note]}


def _after_libreoffice(pieces: tuple[str, ...]) -> str:
    """Put back the quotes of each piece that began and ended with one."""
    rest = (f'"{piece}"' if _ITEM.match(piece) else piece for piece in pieces[1:])
    return ",".join([pieces[0], *rest])


def _after_excel(pieces: tuple[str, ...]) -> str:
    """Put back the quotes of the key or the item that each piece began with."""
    mended, unread, brackets = [pieces[0]], pieces[0], ""
    for piece in pieces[1:]:
        bare = _STRING.sub("", unread)
        if '"' not in bare:  # Else this comma stands inside a string.
            for bracket in re.findall(r"[\[\]{}]", bare):
                brackets = brackets + bracket if bracket in "[{" else brackets[:-1]
            match = (_KEY if brackets.endswith("{") else _ITEM).match(piece)
            if match and not piece.startswith('"'):
                piece = f'"{match[1]}"{piece[match.end(1) :]}'
            unread = ""
        unread += piece
        mended.append(piece)
    return ",".join(mended)


def is_caffe2(file: CsvFile) -> bool:
    """Tell whether a file has the six columns, or else arguments and no row yet."""
    if any(map(_header_of, file.head)):
        return True
    has_rows = any(is_number(cell) for line in file.head for cell in line.cells)
    return bool(file.head and _OPENING.match(file.head[0].comment or "")) and not has_rows


def read_caffe2(file: CsvFile) -> Imported:
    if not file.head[0].ended:
        raise LogError(f"{file.path} is cut off in line 1, so it holds no rows")
    misfits: list[int] = []

    def meaning_of(line: Line, header: Header) -> Meaning:
        cells = _rejoined(line.cells)
        if _is_free_text(cells):
            return _header_of(line) or Event("text", {"text": line.comment or line.text})
        if len(cells) == len(header):
            return cells
        if not line.ended:
            return file.damage(line.number, CUT_OFF)
        if not header or len(cells) < len(fmt.FIXED_COLUMNS):
            return file.damage(line.number, f"{len(cells)} cells under {len(header)} columns")
        # Caffe2 sorts each row's keys anew, so one more or fewer shifts any of the others.
        if len(cells) > len(fmt.FIXED_COLUMNS):
            misfits.append(line.number)
        return cells[: min(len(fmt.FIXED_COLUMNS), len(header))]

    body = _read_counted(file, meaning_of)
    if misfits:
        body.notes.append(
            f"The values of {count_of(misfits, 'row')} are left out: they do not match the "
            "header, and Caffe2 did not record their names. Their times and counts are used."
        )
    start = _caffe2_identity(file.path.stem) | {"args": arguments_above(file.head)}
    log = ForeignLog(file.path, "Caffe2 log", [*body.others.values()], body.notes, start)
    return log.entries(body.rows)


def _is_free_text(cells: list[str]) -> bool:
    """Tell a line of `logstr` from a row, whole or not."""
    counts = cells[: len(fmt.FIXED_COLUMNS)]
    return 2 * sum(map(is_number, counts)) <= len(counts)


def _caffe2_identity(stem: str) -> dict[str, Any]:
    if match := _CAFFE2_NAME.fullmatch(stem):
        with suppress(ValueError, OverflowError):
            start_time = time.mktime(time.strptime(match[2], "%Y%m%d_%H%M%S"))
            return {"name": match[1], "experiment_id": stem, "start_time": start_time}
    return {}


def _rejoined(cells: list[str]) -> list[str]:
    """Join the pieces of values such as `[1, 2]`, which Caffe2 did not quote."""
    whole: list[str] = []
    for cell in cells:
        if whole and sum(map(whole[-1].count, "([{")) > sum(map(whole[-1].count, ")]}")):
            whole[-1] += f", {cell}"
        else:
            whole.append(cell)
    return whole


def arguments_above(lines: list[Line]) -> dict[str, Any]:
    """Return the arguments in the first comment that is the repr of a dict or a `Namespace`."""
    for line in lines:
        if line.comment and (opening := _OPENING.match(line.comment)):
            found = map(_ARGUMENT.fullmatch, _items(line.comment[opening.end() :]))
            return plain_args({m[2] or m[3]: literal(m[4]) for m in found if m})
    return {}


def literal(text: str) -> Any:
    """Return the value of a Python literal. Anything else stays text, and nothing is run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return text


def _items(text: str) -> list[str]:
    """Split the inside of a repr at its own commas, up to the bracket that closes it."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{<") - (token in ")]}>")
        if depth < 0:
            break
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return items
