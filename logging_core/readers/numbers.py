"""Reads numbers as people and spreadsheets write them: 1234.5, 1,234.5 or 1.234,5."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from explog.logging_core.errors import LogError
from explog.logging_core.logfile.format import Value
from explog.logging_core.readers.converted import Item, count_of

_MISSING = {"", "-", "na", "n/a", "#n/a", "none", "null"}
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}'"
_MINUS = "\N{MINUS SIGN}"
_TENSOR = re.compile(r"tensor\(([^,]+)(?:, .*)?\)")
_NUMBER_LIKE = re.compile(r"-?\d[\d.,]*%|-?\d+(?:[.,]\d+){2,}")


@dataclass(frozen=True)
class Notation:
    """A decimal mark, and the mark between thousands that goes with it."""

    decimal: str
    thousands: str

    def value(self, cell: str) -> Value | None:
        """Return a cell as a number or else as text, or None if it says that there is no value."""
        number = self.number(cell) if cell else None
        if number is not None:
            return number
        return None if cell.lower() in _MISSING else cell

    def number(self, cell: str) -> int | float | None:
        if self.thousands not in cell:
            number = _plain(cell.replace(",", "."))
            if number is not None:
                return number
        if tensor := _TENSOR.fullmatch(cell):
            return _plain(tensor[1])
        whole, mark, fraction = cell.replace(_MINUS, "-").partition(self.decimal)
        if re.fullmatch(rf"-?(?:\d+|[1-9]\d{{0,2}}(?:[{self.thousands}{_SPACES}]\d{{3}})+)", whole):
            return _plain(re.sub(r"[^-\d]", "", whole) + (f".{fraction}" if mark else ""))
        # A spreadsheet that wants decimal commas leaves as they were the cells it cannot read.
        return _plain(cell) if self.decimal == "," else None


POINT = Notation(decimal=".", thousands=",")
COMMA = Notation(decimal=",", thousands=".")


def is_number(cell: str) -> bool:
    """Tell whether a cell is a number in either notation."""
    return POINT.number(cell) is not None or COMMA.number(cell) is not None


def text_among_numbers(items: Mapping[int, Item]) -> list[str]:
    """Return a note on any text where numbers belong, given the items by line."""
    rows = {line: item for line, item in items.items() if isinstance(item, dict)}
    numeric = {name for row in rows.values() for name in row if not isinstance(row[name], str)}
    odd = [
        (line, name, value)
        for line, row in rows.items()
        for name, value in row.items()
        if isinstance(value, str) and (name in numeric or _NUMBER_LIKE.fullmatch(value))
    ]
    if not odd:
        return []
    _, name, value = odd[0]
    cells = count_of([line for line, _, _ in odd], "cell")
    return [f"{cells} cannot be read as a number, such as {value[:40]!r} under {name}."]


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


def _plain(text: str) -> int | float | None:
    try:
        number = float(text.replace("_", "?"))  # Python alone reads 1_0 as 10.
        return int(text) if number.is_integer() and text.lstrip("-").isdecimal() else number
    except ValueError:
        return None
