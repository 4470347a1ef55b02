"""Splits a text file into lines and cells, whichever program saved it last."""

import codecs
import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from explog.logging_core.errors import LogError
from explog.logging_core.logfile.entries import Damage
from explog.logging_core.readers.numbers import Notation, is_number, notation_of

# Titles and comments stand above a header, but not more of them than this.
HEAD_LINES = 200
_HEAD_BYTES = 4096
# In the order that settles a tie: a comma may also be a decimal mark.
_SEPARATORS = ("\t", ";", ",", "|")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n')
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_CONTROL = re.compile("[\0-\x08\x0e-\x19\x1c-\x1f]")
# A spreadsheet's errors, such as #DIV/0!, are cells. A spreadsheet also quotes a comment.
_COMMENT = re.compile(r'"?#(?![A-Z][A-Z/0!?]{2,}(?:\W|$))')
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Line:
    """A comment, or cells without their padding and without empty ones at the end."""

    number: int
    text: str
    cells: list[str]
    width: int = 0
    """How many cells it has, the empty ones included."""
    pieces: tuple[str, ...] = ()
    """A comment, in the cells that a spreadsheet cuts it into at its commas."""
    ended: bool = True
    """Whether a line end follows. Without one, the last cell may be cut short."""

    @property
    def comment(self) -> str | None:
        return ",".join(self.pieces)[1:].strip() if self.pieces else None


@dataclass(frozen=True)
class Sheet:
    """The lines of a file that are not blank."""

    path: Path
    lines: list[Line]
    notation: Notation
    _first_lines: dict[str, int] = field(default_factory=dict)

    def damage(self, line: Line, reason: str) -> Damage:
        """Return a line as damage. Lines with the same fault share a reason, to be counted."""
        first = self._first_lines.setdefault(reason, line.number)
        return Damage(f"{reason}, first on line {first}", line.text.encode())


def column_key(name: str) -> str:
    """Return what is left of a column's name when case and punctuation do not count."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def read_text(path: Path) -> str:
    """Return a file as text with Unix line ends."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        encoding = _encoding(head)
        # A log may hold NUL bytes where a crash left a hole, but it does not begin with one.
        sample = re.sub("(?<=\n)\0+", "", head.decode(encoding, errors="ignore"))
        if len(_CONTROL.findall(sample)) * 20 > len(sample):
            raise LogError(f"{path} is a binary file, not a log; unpack it if it is an archive")
        data = head + file.read()
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:  # What Excel writes as plain "CSV".
        text = data.decode("cp1252" if encoding == "utf-8-sig" else encoding, errors="replace")
    if not text.strip():
        raise LogError(f"{path} is empty; nothing has been logged to it")
    return _CODE_FENCE.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))


def read_sheet(path: Path, text: str) -> Sheet:
    stated = _SEPARATOR_LINE.match(text)
    texts = (text[stated.end() - 1 :] if stated else text).split("\n")
    separator = stated[1] if stated else max(_SEPARATORS, key=lambda s: _fit(texts, s))
    # Console output can be huge, and its head is enough to tell.
    if len(texts) > HEAD_LINES and "#" not in texts[0] and not _fit(texts, separator)[0]:
        raise LogError(f"{path} is not a log: its first {HEAD_LINES} lines hold no row of numbers")
    lines = list(_lines(texts, separator))
    cells = ((line.number, cell) for line in lines for cell in line.cells)
    return Sheet(path, lines, notation_of(path, cells, separator))


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if re.match(rb"(?:[^\0]\0){8}", head):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){8}", head) else "utf-8-sig"


def _fit(texts: list[str], separator: str) -> tuple[int, int]:
    """Rate a separator by the numbers that it sets free, and then by the cells."""
    cells = [cell for line in _lines(texts[:HEAD_LINES], separator) for cell in line.cells]
    return sum(map(is_number, cells)), len(cells) or int(separator == ",")


def _lines(texts: list[str], separator: str) -> Iterator[Line]:
    index = 0
    while index < len(texts):
        start, text = index, texts[index]
        if _COMMENT.match(text):
            index += 1
            yield Line(index, text, [], pieces=_pieces(text, separator), ended=index < len(texts))
            continue
        cells, length = _split(texts, start, separator)
        index += length
        width, cells = len(cells), [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Line(start + 1, text, cells, width, ended=index < len(texts))


def _split(texts: list[str], start: int, separator: str) -> tuple[list[str], int]:
    """Return the cells of the record at `start`, and how many lines it takes."""
    if '"' not in texts[start]:
        return texts[start].split(separator), 1
    rest = (texts[index] + "\n" for index in range(start, len(texts)))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:  # A stray quote must not swallow the lines below it.
        return texts[start].split(separator), 1
    # A spreadsheet that expects another separator takes the whole line for one cell.
    if len(cells) == 1 and cells[0].count(separator) > 1:
        return _split(cells, 0, separator)[0], reader.line_num
    return cells, reader.line_num


def _pieces(comment: str, separator: str) -> tuple[str, ...]:
    text = comment.rstrip(separator + " ")
    if not text.startswith('"'):
        return tuple((text if '"' in text else text.replace(f"{separator} ", ", ")).split(","))
    try:
        return tuple(filter(None, next(csv.reader([text], delimiter=separator))))
    except csv.Error:
        return (text[1:],)
