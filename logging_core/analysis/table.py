"""Columns that are fetched one at a time, so that a run need not fit in memory."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import polars as pl

from explog.logging_core.analysis.series import as_floats, finite

# A million rows of 16 columns stay in memory. A larger log goes to a temporary file.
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
