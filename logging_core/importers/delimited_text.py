"""Splits a CSV file into lines and cells, whichever program saved it last."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from explog.logging_core.importers.numbers import Notation, is_number, notation_of
from explog.logging_core.logfile.entries import Damage
from explog.logging_core.logfile.scanner import CUT_OFF

# Titles and comments stand above a header, but not more of them than this.
HEAD_LINES = 200
# In the order that settles a tie: a comma may also be a decimal mark.
_SEPARATORS = ("\t", ";", ",", "|")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?')
# A spreadsheet's errors, such as #DIV/0!, are cells. A spreadsheet also quotes a comment.
_COMMENT = re.compile(r'"?#(?![A-Z][A-Z/0!?]{2,}(?:\W|$))')
# The decimal mark is told from this many cells at the start of the file.
_NOTATION_CELLS = 2_000


class Header(tuple[str, ...]):
    """The names of the columns from this line on."""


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


class DelimitedText:
    """A file, and how its first lines, the `texts`, say that it is to be split."""

    def __init__(self, path: Path, texts: list[str]) -> None:
        self.path, self._texts = path, texts
        self.separator = _separator_of(texts[:HEAD_LINES])
        self.head = list(islice(_split_lines(texts, self.separator), HEAD_LINES))
        """The first lines that are not blank."""
        self._first_lines: dict[str, int] = {}

    def notation(self) -> Notation:
        lines = _split_lines(self._texts, self.separator)
        cells = ((line.number, cell) for line in lines for cell in line.cells)
        return notation_of(self.path, islice(cells, _NOTATION_CELLS), self.separator)

    def damage(self, number: int, reason: str, text: str = "") -> Damage:
        """Return a line as damage. Lines with the same fault share a reason, to be counted."""
        first = self._first_lines.setdefault(reason, number)
        return Damage(f"{reason}, first on line {first}", text.encode())

    def cells_under(self, header: Header, line: Line) -> list[str] | Damage:
        """Return a line's cells if it has one for each column, and otherwise damage."""
        if len(line.cells) <= len(header) <= line.width:
            return line.cells
        is_cut = not line.ended and line.width < len(header)
        misfit = f"{line.width} cells under {len(header)} columns"
        return self.damage(line.number, CUT_OFF if is_cut else misfit, line.text)


def column_key(name: str) -> str:
    """Return what is left of a column's name when case and punctuation do not count."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def line_at(texts: list[str], index: int, separator: str, above: int) -> tuple[Line | None, int]:
    """Return the line at `index` unless it is blank, and the index of the next.

    `above` is how many lines of the file come before `texts`.
    """
    number, text = above + index + 1, texts[index]
    if _COMMENT.match(text):
        pieces = _pieces(text, separator)
        return Line(number, text, [], pieces=pieces, ended=index + 1 < len(texts)), index + 1
    cells, length = _split(texts, index, separator)
    width, cells = len(cells), [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    if not cells or (number == 1 and _SEPARATOR_LINE.fullmatch(text)):
        return None, index + length
    return Line(number, text, cells, width, ended=index + length < len(texts)), index + length


def _split_lines(texts: list[str], separator: str) -> Iterator[Line]:
    index = 0
    while index < len(texts):
        line, index = line_at(texts, index, separator, 0)
        if line:
            yield line


def _separator_of(texts: list[str]) -> str:
    """Choose the separator that gives the most numbers, and then the most cells."""

    def fit(separator: str) -> tuple[int, int]:
        cells = [cell for line in _split_lines(texts, separator) for cell in line.cells]
        return sum(map(is_number, cells)), len(cells) or int(separator == ",")

    if stated := _SEPARATOR_LINE.fullmatch(texts[0]):
        return stated[1]
    return max((s for s in _SEPARATORS if s in "".join(texts) or s == ","), key=fit)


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
