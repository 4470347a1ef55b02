"""Reads numbers as people and spreadsheets write them: 1234.5, 1,234.5 or 1.234,5."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.importers.frames import LINE, as_numbers, count_of, narrowed
from explog.logging_core.logfile.format import parse_number, unescape

_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}'"
_MINUS = "\N{MINUS SIGN}"
_TENSOR = re.compile(r"tensor\(([^,]+)(?:, .*)?\)")
_NUMBER_LIKE = r"^-?(?:\d[\d.,]*%|\d+(?:[.,]\d+){2,})$"
_MAY_BE_NUMBER = rf"^(?:tensor\(|[-+{_MINUS}\d.,eE{_SPACES}]+$)"


@dataclass(frozen=True)
class Notation:
    """A decimal mark, and the mark between thousands that goes with it."""

    decimal: str
    thousands: str

    def column(self, cells: pl.Series, missing: tuple[str, ...] = ()) -> pl.Series:
        """Return text cells as numbers if all are. Otherwise only respell those that are.

        Cells that are among the `missing` words, in any case, become empty.
        """
        cells = plain = cells.str.strip_chars()
        if self.decimal == ",":  # 1.234 is left to `number`, since its point marks thousands.
            plain = cells.set(cells.str.contains(r"\.\d{3}$").fill_null(False), None)
            plain = plain.str.replace(",", ".", literal=True)
        is_read = as_numbers(plain).is_not_null()
        rest = cells.filter(~is_read).drop_nulls().unique()
        spelt: dict[str, str | None] = dict.fromkeys(
            rest.filter(rest.str.to_lowercase().is_in(missing))
        )
        for cell in rest.filter(rest.str.contains(_MAY_BE_NUMBER)):
            if (number := self.number(cell)) is not None:
                spelt[cell] = str(number)
        return narrowed(plain.zip_with(is_read, cells.replace(spelt) if spelt else cells))

    def number(self, cell: str) -> int | float | None:
        plain = None if self.thousands in cell else parse_number(cell.replace(",", "."))
        if plain is not None:
            return plain
        if tensor := _TENSOR.fullmatch(cell):
            return parse_number(tensor[1])
        whole, mark, fraction = cell.replace(_MINUS, "-").partition(self.decimal)
        if re.fullmatch(rf"-?(?:\d+|[1-9]\d{{0,2}}(?:[{self.thousands}{_SPACES}]\d{{3}})+)", whole):
            return parse_number(re.sub(r"[^-\d]", "", whole) + (f".{fraction}" if mark else ""))
        # A spreadsheet that wants decimal commas leaves as they were the cells it cannot read.
        return parse_number(cell) if self.decimal == "," else None


POINT = Notation(decimal=".", thousands=",")
COMMA = Notation(decimal=",", thousands=".")


def is_number(cell: str) -> bool:
    """Tell whether a cell is a number in either notation."""
    return POINT.number(cell) is not None or COMMA.number(cell) is not None


def text_among_numbers(rows: pl.DataFrame) -> list[str]:
    """Return a note on any text where numbers belong."""
    odd = []
    for cells in (column for column in rows if column.dtype == pl.String):
        is_text = cells.is_not_null() & (numbers := as_numbers(cells)).is_null()
        is_odd = is_text if numbers.count() else cells.str.contains(_NUMBER_LIKE)
        if is_odd.any():
            odd.append((rows[LINE].filter(is_odd), cells.filter(is_odd)))
    if not odd:
        return []
    _, cells = min(odd, key=lambda found: found[0][0])
    count = count_of(pl.concat([lines for lines, _ in odd]).sort(), "cell")
    example = f"{unescape(cells[0])[:40]!r} under {cells.name}"
    return [f"{count} cannot be read as a number, such as {example}."]


def notation_of(path: Path, cells: Iterable[tuple[int, str]], separator: str) -> Notation:
    """Choose the notation that reads more of the cells, which come with their line numbers."""
    marked = [(line, cell) for line, cell in cells if "." in cell or "," in cell]
    if separator != ";" and not any("," in cell for _, cell in marked):
        return POINT
    votes: Counter[Notation] = Counter()
    doubts: dict[str, str] = {}
    for line, cell in marked:
        point, comma = POINT.number(cell), COMMA.number(cell)
        if point is not None and comma is not None and point != comma:
            mark = "," if "," in cell else "."
            doubts.setdefault(mark, f"line {line}: {cell} may mean {point} or {comma}")
        # 1.234.567 proves nothing: it is also what a German spreadsheet makes of 1.234567.
        elif point is not None or (comma is not None and "," in cell):
            votes[COMMA if point is None else POINT] += 1
    chosen = COMMA if votes[COMMA] > votes[POINT] else POINT
    doubt = doubts.get(chosen.thousands) if votes else min(doubts.values(), default=None)
    if doubt and len(votes) != 1:
        raise LogError(
            f"{path}, {doubt}; save the file with commas between cells, decimal points "
            "and no marks between thousands"
        )
    return chosen
