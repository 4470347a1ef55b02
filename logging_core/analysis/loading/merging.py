"""Merges the steps of any number of ranks, in the memory of a few."""

import polars as pl

from explog.logging_core.analysis.series import as_floats, finite, increments, zeroed
from explog.logging_core.analysis.table import Table
from explog.logging_core.log import format as fmt
from explog.logging_core.log.merging import Merge, merge_of


class Merger:
    """Does for whole columns what `logfile.merging.merged_row` does for a row."""

    def __init__(self) -> None:
        self._steps = pl.Series(dtype=pl.Int64)
        self._bases: dict[str, pl.Series] = {}
        """The first value seen. Means are taken from it, so that equal values stay exact."""
        self._sums: dict[str, pl.Series] = {}
        self._counts: dict[str, pl.Series] = {}
        self._texts: dict[str, pl.Series] = {}

    def add(self, table: Table) -> None:
        if not self._steps.equals(table[fmt.STEP]):
            self._widen(table[fmt.STEP])
        table = aligned(table, self._steps)
        for name in table.names:
            if name in (fmt.STEP, fmt.RATE):
                continue
            cells = table[name]
            if cells.dtype == pl.String:
                self._texts[name] = _either(self._texts.get(name), cells)
            values = as_floats(cells)
            self._add(name, increments(values) if name == fmt.TOTAL_INPUTS else values)

    def table(self) -> Table:
        columns = {fmt.STEP: self._steps, **{name: self._column(name) for name in self._sums}}
        if fmt.INPUTS in columns and fmt.TIME in columns:
            columns[fmt.RATE] = finite(as_floats(columns[fmt.INPUTS]) / columns[fmt.TIME])
        return Table(columns, len(self._steps), columns.__getitem__)

    def _add(self, name: str, values: pl.Series) -> None:
        present = values.is_not_null().cast(pl.UInt32)
        if merge_of(name) is Merge.MEAN and not fmt.is_builtin(name):
            self._bases[name] = _either(self._bases.get(name), finite(values))
            values = values - zeroed(self._bases[name])
        if name in self._sums:
            self._sums[name] = zeroed(self._sums[name]) + zeroed(values)
            self._counts[name] = zeroed(self._counts[name]) + present
        else:
            self._sums[name], self._counts[name] = zeroed(values), present

    def _column(self, name: str) -> pl.Series:
        counts = zeroed(self._counts[name])
        values = self._sums[name].set(counts == 0, None)
        if name == fmt.TOTAL_INPUTS:
            values = values.cum_sum()
        elif merge_of(name) is Merge.SHARE and fmt.TIME in self._counts:
            values = values / self._counts[fmt.TIME]
        elif merge_of(name) is not Merge.SUM:
            values = values / counts
        if name in self._bases:
            values = values + zeroed(self._bases[name])
        if name in self._texts:
            return _either(values.cast(pl.String), self._texts[name])
        return values

    def _widen(self, steps: pl.Series) -> None:
        union = pl.concat([self._steps, steps]).unique().sort()
        if len(union) > len(self._steps):
            rows = _rows_at(self._steps, union)
            for columns in (self._bases, self._sums, self._counts, self._texts):
                columns.update({name: column.gather(rows) for name, column in columns.items()})
            self._steps = union


def aligned(table: Table, steps: pl.Series) -> Table:
    """Return a table with a row for each of `steps`, empty where it had none."""
    if table[fmt.STEP].equals(steps):
        return table
    rows = _rows_at(table[fmt.STEP], steps)
    moved = Table(table.names, len(steps), lambda name: table[name].gather(rows))
    return moved.replace({fmt.STEP: steps})


def _rows_at(steps: pl.Series, wanted: pl.Series) -> pl.Series:
    """Return the row of each wanted step, or an empty cell. Both series are sorted."""
    if steps.is_empty():
        return pl.Series(dtype=pl.UInt32).clear(len(wanted))
    rows = steps.search_sorted(wanted).clip(upper_bound=len(steps) - 1)
    return rows.set(steps.gather(rows) != wanted, None)


def _either(first: pl.Series | None, second: pl.Series) -> pl.Series:
    if first is None:
        return second
    return first.zip_with(first.is_not_null(), second) if first.has_nulls() else first
