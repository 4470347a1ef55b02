"""Columns of a run, and small operations on them.

They are fetched one at a time, so that a run need not fit in memory.
"""

import io
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import BinaryIO

import polars as pl

from explog.logging_core.analysis.units import number
from explog.logging_core.importers.frames import EXACT_INTEGERS
from explog.logging_core.log.format import STEP

# A million rows of 16 columns stay in memory. A larger log goes to a temporary file.
# A process that keeps many runs open sets a lower limit.
MEMORY_CELLS = 20_000_000

Fetch = Callable[[str], pl.Series]


class Table:
    """Named columns of one height. Those of a small table are made once, and kept."""

    def __init__(self, names: Iterable[str], height: int, fetch: Fetch) -> None:
        self.names = tuple(names)
        self._known = frozenset(self.names)
        self.height = height
        self._fetch = cache(fetch) if len(self.names) * height <= MEMORY_CELLS else fetch

    def __getitem__(self, name: str) -> pl.Series:
        """Return a column as it was parsed. One that the table lacks is empty cells."""
        return self._fetch(name) if name in self._known else empty_cells(self.height)

    def curve(self, name: str) -> tuple[pl.Series, pl.Series]:
        """Return the steps at which a metric has finite values, and those values."""
        cells = self.numbers(name)
        return self[STEP].filter(cells.is_not_null()), cells.drop_nulls()

    def numbers(self, name: str) -> pl.Series:
        """Return a column as floats, with empty cells for text and for what is not finite."""
        return finite(as_floats(self[name]))

    def counts(self, name: str) -> pl.Series:
        """Return what `numbers` does, except that integers stay so, which saves a copy."""
        column = self[name]
        return column if column.dtype.is_integer() else finite(as_floats(column))

    def replace(self, columns: Mapping[str, pl.Series]) -> "Table":
        def fetch(name: str) -> pl.Series:
            return columns[name] if name in columns else self[name]

        return Table(dict.fromkeys([*self.names, *columns]), self.height, fetch)

    def filter(self, keep: pl.Series) -> "Table":
        height = int(keep.sum())
        if (dropped := self.height - height) == 0:
            return self
        if not keep[:dropped].any():  # Only a warm-up goes, and a slice copies nothing.
            return Table(self.names, height, lambda name: self[name][dropped:])
        return Table(self.names, height, lambda name: self[name].filter(keep))


def empty_cells(height: int, kind: pl.DataType | None = None) -> pl.Series:
    return pl.Series([None], dtype=kind or pl.Float64).new_from_index(0, height)


class Store:
    """The file has no name, so no kill can leave it behind. That rules out polars' own scans."""

    def __init__(self) -> None:
        self.height = 0
        self._cells = 0
        self._pieces: dict[str, dict[int, pl.Series | slice]] = {}
        """Each column's pieces by their first row: the cells, or their bytes in the file."""
        self._in_memory: list[tuple[str, int, pl.Series]] = []
        self._file: BinaryIO | None = None

    def append(self, columns: Mapping[str, pl.Series]) -> None:
        height = max(map(len, columns.values()), default=0)
        for name, column in columns.items():
            if column.null_count() < height:
                self._pieces.setdefault(name, {})[self.height] = column
                self._in_memory.append((name, self.height, column))
                self._cells += height
        self.height += height
        with suppress(OSError):  # With no room on the disk, memory has to do.
            while self._cells > MEMORY_CELLS and self._in_memory:
                name, start, column = self._in_memory.pop()
                self._pieces[name][start] = self._spill(column)

    def table(self) -> Table:
        """Return the rows so far. Columns without any value are left out."""
        return Table(self._pieces, self.height, partial(self._column, self.height))

    def _spill(self, column: pl.Series) -> slice:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        buffer = io.BytesIO()
        column.to_frame("cells").write_ipc_stream(buffer)
        offset, size = self._file.tell(), buffer.tell()
        if self._file.write(buffer.getbuffer()) != size:
            raise OSError("the temporary file is full")
        return slice(offset, offset + size)

    def _cells_of(self, piece: pl.Series | slice) -> pl.Series:
        if isinstance(piece, pl.Series):
            return piece
        assert self._file is not None
        data = os.pread(self._file.fileno(), piece.stop - piece.start, piece.start)
        return pl.read_ipc_stream(data).to_series()

    def _column(self, height: int, name: str) -> pl.Series:
        pieces = {at: self._cells_of(p) for at, p in self._pieces[name].items() if at < height}
        kind = _common_type(list(pieces.values()))
        column = pl.Series(dtype=kind)
        for start, piece in pieces.items():
            if start > len(column):
                column.append(empty_cells(start - len(column), kind))
            column.append(piece if piece.dtype == kind else piece.cast(kind))
        if height > len(column):
            column.append(empty_cells(height - len(column), kind))
        return column


def _common_type(pieces: list[pl.Series]) -> pl.DataType:
    kinds = {piece.dtype for piece in pieces}
    if len(kinds) == 1:
        return kinds.pop()
    inexact = pl.String() in kinds or any(p.dtype.is_integer() and is_huge(p) for p in pieces)
    return pl.String() if inexact else pl.Float64()


def finite(values: pl.Series) -> pl.Series:
    """Return floats with empty cells in place of NaN and the infinities."""
    if math.isfinite(values.sum()):
        return values
    return values.set(~values.is_finite().fill_null(True), None)


def is_huge(column: pl.Series) -> bool:
    """Tell whether a column reaches the size from which floats round integers."""
    ends = (column.min(), column.max())
    return any(isinstance(end, int | float) and abs(end) >= EXACT_INTEGERS for end in ends)


def zeroed(values: pl.Series) -> pl.Series:
    return values.fill_null(0) if values.has_nulls() else values


def mean(values: pl.Series) -> float:
    return number(values.mean()) or 0.0


def quantile(values: pl.Series, share: float) -> float:
    return number(values.quantile(share, "linear")) or 0.0


def median(values: pl.Series) -> float:
    return quantile(values, 0.5)


def ratio(part: float | None, whole: float | None) -> float | None:
    return number(part / whole) if part is not None and whole else None


def increments(counts: pl.Series) -> pl.Series:
    """Return how much a cumulative count has grown in each row that has it."""
    known = counts.forward_fill() if counts.has_nulls() else counts
    before = known.shift(1, fill_value=0) if len(known) else known
    return counts - zeroed(before)


def windows(values: pl.Series, most: int, shortest: int = 1) -> list[pl.Series]:
    """Cut a series into at most `most` even stretches, each of at least `shortest` values."""
    count = min(most, len(values) // shortest)
    edges = [len(values) * index // count for index in range(count + 1)] if count else []
    return [values.slice(start, stop - start) for start, stop in pairwise(edges)]


def as_floats(column: pl.Series) -> pl.Series:
    """Return a column's numbers, with empty cells where it has text."""
    if column.dtype == pl.String:
        column = column.str.strip_chars()
    return column if column.dtype == pl.Float64 else column.cast(pl.Float64, strict=False)


def extremes(values: pl.Series, stretches: int) -> list[int]:
    """Return the rows to draw: both ends, and each stretch's lowest, highest and first non-finite.

    `values` are floats, with no empty cell.
    """
    if len(values) <= 2 * stretches:
        return list(range(len(values)))
    rows = {0, len(values) - 1}
    parts = windows(finite(values), stretches)
    for start, part in zip(accumulate(map(len, parts), initial=0), parts, strict=False):
        non_finite = part.is_null().arg_max() if part.has_nulls() else None
        found = (part.arg_min(), part.arg_max(), non_finite)
        rows.update(start + row for row in found if row is not None)
    return sorted(rows)


def means(values: pl.Series, weights: pl.Series, stretches: int) -> list[float | None]:
    """Return the weighted mean of the finite values of each stretch, or None if it has none."""
    amounts = finite(values * weights)
    weights = weights.set(amounts.is_null(), None) if amounts.has_nulls() else weights
    parts = zip(windows(amounts, stretches), windows(weights, stretches), strict=True)
    return [ratio(float(amount.sum()), float(weight.sum())) for amount, weight in parts]
