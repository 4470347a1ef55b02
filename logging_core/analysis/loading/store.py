"""Collects the parsed blocks of a log, in memory or in a temporary file."""

import io
import os
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import BinaryIO

import polars as pl

from explog.logging_core.analysis.series import is_huge
from explog.logging_core.analysis.table import MEMORY_CELLS, Table, empty_cells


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
