"""Reads a log with our own columns that a spreadsheet or an editor has saved again."""

import re
from typing import Any

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.importers.converted import Converted, ForeignLog
from explog.logging_core.importers.csv_rows import Body, Classifier, Meaning, read_body
from explog.logging_core.importers.delimited_text import DelimitedText, Header, Line, column_key
from explog.logging_core.importers.frames import LINE, as_numbers, narrowed
from explog.logging_core.importers.numbers import is_number, text_among_numbers
from explog.logging_core.logfile import format as fmt
from explog.logging_core.logfile.entries import Damage, Entry, Event
from explog.logging_core.logfile.scanner import CUT_OFF, read_comment

_START = fmt.SIGNATURE[2:].decode()
# A key, and a text in a list, that have lost their quotes.
_KEY = re.compile(r'(.*?):(?=["\[{\d-]|true|false|null|NaN|Infinity)')
_ITEM = re.compile(r'(?!["\[{]|(?:-?\d[\d.e+-]*|true|false|null)[\]}]*$)(.*?)(?=[\]}]*$)')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def accepts(text: DelimitedText) -> bool:
    """Tell whether a file has our line 1, or our header with nothing above it."""
    first = text.head[0] if text.head else None
    if first and not first.ended and fmt.SIGNATURE.startswith(first.text.encode()):
        return True
    return _start_line(text) is not None or bool(first and header_of(first))


def read(text: DelimitedText) -> Converted:
    start_line = _start_line(text)

    def meaning_of(line: Line, header: Header) -> Meaning:
        if line.comment is not None:
            return None if line == start_line else _comment(text, line, first=False)
        if names := header_of(line):
            return names
        if not header and not any(map(is_number, line.cells)):
            return None
        is_torn = start_line and not line.ended
        return text.damage(line.number, CUT_OFF) if is_torn else text.cells_under(header, line)

    body = read_counted(text, meaning_of)
    if start_line is None and header_of(text.head[0]):
        source = "table with explog's columns"
        return ForeignLog(text.path, source, [*body.others.values()], body.notes).entries(body.rows)
    start = ({"notes": body.notes} if body.notes else {}) | _start(text, start_line)
    entries: Converted = [Event("start", start)]
    # Events such as `segment` say something about the rows after them, and so keep their place.
    rows, done = body.rows.drop(LINE, strict=False), 0
    for number, entry in body.others.items():
        place = body.rows[LINE].search_sorted(number) if rows.height else 0
        entries += [rows[done:place], entry]
        done = place
    return [*entries, rows[done:]]


def read_counted(text: DelimitedText, meaning_of: Classifier) -> Body:
    """Read the rows under our own columns, provided that their counts and times are numbers."""
    body = read_body(text, meaning_of, is_ours=True)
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
            others[number] = text.damage(number, "a count or time that is no number")
        rows = pl.DataFrame([narrowed(c) if c.name in spoilt else c for c in rows.filter(whole)])
    return Body(rows, dict(sorted(others.items())), body.notes + text_among_numbers(rows))


def header_of(line: Line) -> Header | None:
    """Return the columns of a line that is a header of ours."""
    keys = [column_key(cell) for cell in line.cells if cell[:1].isalpha()]
    if fmt.STEP not in keys:
        return None
    names = [fmt.unescape(cell) for cell in line.cells]
    if fmt.STEP in names:
        return Header(names)
    # Someone has changed the case of the whole line, and lower case is the likeliest original.
    return Header(column_key(n) if fmt.is_builtin(column_key(n)) else n.lower() for n in names)


def _comment(text: DelimitedText, line: Line, first: bool) -> Entry:
    """Read a comment as it is, or else with the quotes that a spreadsheet took from its JSON."""
    entry = read_comment(text.path, f"# {line.comment}".encode(), first)
    for mend in (_after_excel, _after_libreoffice) if isinstance(entry, Damage) else ():
        mended = read_comment(text.path, f"# {mend(line.pieces).lstrip('# ')}".encode(), first)
        if not isinstance(mended, Damage):
            return mended
    return entry


def _start_line(text: DelimitedText) -> Line | None:
    return next((line for line in text.head if (line.comment or "").startswith(_START)), None)


def _start(text: DelimitedText, line: Line | None) -> dict[str, Any]:
    entry = _comment(text, line, first=True) if line else None
    if isinstance(entry, Event):
        if isinstance(command := entry.fields.get("command"), list):
            entry.fields["command"] = list(map(str, command))  # The word "3" lost its quotes too.
        return entry.fields
    if len(text.head) == 1:
        raise LogError(f"{text.path} is cut off in line 1, so it holds no rows")
    name = text.path.stem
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
