"""Reads numbers as people and spreadsheets write them: 1234.5, 1,234.5 or 1.234,5."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from explog.logging_core.errors import LogError
from explog.logging_core.logfile.format import Value

_MISSING = {"", "-", "na", "n/a", "#n/a", "none", "null"}
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}'"
_MINUS = "\N{MINUS SIGN}"
_TENSOR = re.compile(r"tensor\(([^,]+)(?:, .*)?\)")
_NUMBER_LIKE = re.compile(rf"[-+{_MINUS}(]?\d[\d.,{_SPACES}]*[-)%]?")


@dataclass(frozen=True)
class Notation:
    """A decimal mark, and the mark between thousands that goes with it."""

    decimal: str
    thousands: str

    def value(self, cell: str) -> Value | None:
        """Return a cell as a number or else as text, or None if it says that there is no value."""
        number = self.number(cell)
        if number is not None:
            return number
        return None if cell.lower() in _MISSING else cell

    def number(self, cell: str) -> int | float | None:
        if self.thousands not in cell and "_" not in cell:
            number = _plain(cell.replace(self.decimal, "."))
            if number is not None:
                return number
        if tensor := _TENSOR.fullmatch(cell):
            return _plain(tensor[1])
        whole, mark, fraction = cell.replace(_MINUS, "-").partition(self.decimal)
        if re.fullmatch(rf"-?(?:\d+|[1-9]\d{{0,2}}(?:[{self.thousands}{_SPACES}]\d{{3}})+)", whole):
            return _plain(re.sub(r"[^-\d]", "", whole) + (f".{fraction}" if mark else ""))
        return None


POINT = Notation(decimal=".", thousands=",")
COMMA = Notation(decimal=",", thousands=".")


def is_number(cell: str) -> bool:
    """Tell whether a cell is a number in either notation."""
    return POINT.number(cell) is not None or COMMA.number(cell) is not None


def looks_like_number(text: str) -> bool:
    """Tell whether text is probably meant as a number, as `12%` and `(0.5)` are."""
    return bool(_NUMBER_LIKE.fullmatch(text))


def notation_of(path: Path, cells: Iterable[tuple[int, str]], separator: str) -> Notation:
    """Choose the notation that reads more of the cells, which come with their line numbers."""
    marked = [(line, cell) for line, cell in cells if "." in cell or "," in cell]
    if separator != ";" and not any("," in cell for _, cell in marked):
        return POINT
    lead, doubt = 0, None
    for line, cell in marked:
        point, comma = POINT.number(cell), COMMA.number(cell)
        if point is not None and comma is not None:
            doubt = doubt or (
                f"{path}, line {line}: {cell} may mean {point} or {comma}; "
                "save the file with decimal points, commas between cells and no thousands marks"
            )
        elif point is not None:
            lead += 1
        # 1.234.567 proves nothing: it is also what a German spreadsheet makes of 1.234567.
        elif comma is not None and "," in cell:
            lead -= 1
    if doubt and not lead:
        raise LogError(doubt)
    return COMMA if lead < 0 else POINT


def _plain(text: str) -> int | float | None:
    try:
        number = float(text)
        return int(text) if number.is_integer() and text.lstrip("-").isdecimal() else number
    except ValueError:
        return None
