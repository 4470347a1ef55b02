"""Parses blocks of rows with polars, to the same values that `Rows.decode` gives."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice

import polars as pl

from explog.logging_core.analysis.series import as_floats, finite, is_huge
from explog.logging_core.importers.frames import narrowed
from explog.logging_core.log.entries import Rows
from explog.logging_core.log.format import FIXED_COLUMNS, split_cells

# The columns that hold text are looked for in this many of the rows that have any.
_SAMPLE_ROWS = 100
_WRONG_WIDTH = "the wrong number of cells"

Parsed = tuple[dict[str, pl.Series], list[str]]


def parse(blocks: Sequence[Rows]) -> Parsed:
    """Return the columns of blocks, and a reason for each damaged row.

    A column that holds text, or an integer that no number type can, is of type `String`, with
    its cells still escaped.
    """
    blocks, reasons = _under_one_header(blocks)
    if not blocks:
        return {}, reasons
    names = blocks[0].columns
    columns = _parse_whole(blocks)
    if columns is None:
        records = [record for block in blocks for record in block.records() if record]
        columns, more_reasons = _parse_anything(records, names)
        reasons += more_reasons
    # The series never bear these names, some of which polars would take for patterns.
    return dict(zip(names, columns, strict=True)), reasons


def _under_one_header(blocks: Sequence[Rows]) -> tuple[Sequence[Rows], list[str]]:
    """Pad unlike blocks, because a call to polars has a fixed cost for each of its columns."""
    headers = dict.fromkeys(block.columns for block in blocks)
    if len(headers) == 1:
        return blocks, []
    names = tuple(dict.fromkeys(chain.from_iterable(headers)))
    places = {name: place for place, name in enumerate(names)}
    lines = [line for block in blocks for line in block.widened(places)]
    padded = [Rows(names, line) for line in lines if isinstance(line, bytes)]
    return padded, [_WRONG_WIDTH] * (len(lines) - len(padded))


def _parse_whole(blocks: Sequence[Rows]) -> list[pl.Series] | None:
    """The fast path, for whole rows whose types a few of them show. Return None for any others."""
    data, names = b"".join(block.data for block in blocks), blocks[0].columns
    quoted = islice((block.data for block in blocks if b'"' in block.data), _SAMPLE_ROWS)
    texts = {i for row in quoted for i, cell in enumerate(split_cells(row)) if cell[:1] == b'"'}
    first = split_cells(data[: data.index(b"\n")])
    if len(first) != len(names) or any(i >= len(names) or names[i] in FIXED_COLUMNS for i in texts):
        return None
    for digits in (pl.Int64(), pl.Float64()):
        types = [digits if cell.isdigit() else pl.Float64() for cell in first]
        with suppress(pl.exceptions.PolarsError):
            columns = _read(data, [pl.String() if i in texts else t for i, t in enumerate(types)])
            if _has_short_rows(data, columns) or any(map(_may_be_rounded, columns)):
                return None
            return [narrowed(c) if i in texts else c for i, c in enumerate(columns)]
    return None


def _has_short_rows(data: bytes, columns: list[pl.Series]) -> bool:
    # polars refuses a long row, but pads a short one, and so leaves its last cell empty.
    if not columns[-1].has_nulls():
        return False
    in_text = sum(c.str.count_matches(",").sum() for c in columns if c.dtype == pl.String)
    return data.count(b",") - in_text != len(columns[0]) * (len(columns) - 1)


def _may_be_rounded(column: pl.Series) -> bool:
    return column.dtype.is_float() and is_huge(column) and is_huge(finite(column))


def _parse_anything(
    records: list[bytes], names: tuple[str, ...]
) -> tuple[list[pl.Series], list[str]]:
    lines = pl.Series([record.decode(errors="replace") for record in records], dtype=pl.String)
    widths = lines.str.replace_all('"[^"]*"', "").str.count_matches(",", literal=True) + 1
    fits = (widths == len(names)) & (lines.str.count_matches('"', literal=True) % 2 == 0)
    reasons = [_WRONG_WIDTH] * int((~fits).sum())
    data = f"{lines.filter(fits).str.join(chr(10)).item()}\n".encode()
    cells = _read(data, [pl.String()] * len(names)) if fits.any() else [lines[:0]] * len(names)
    whole = pl.repeat(True, len(cells[0]), eager=True)
    for name, column in zip(names, cells, strict=True):
        if name in FIXED_COLUMNS:
            whole &= column.is_null() | as_floats(column).is_not_null()
    reasons += ["a count or time that is no number"] * int((~whole).sum())
    return [narrowed(column.filter(whole)) for column in cells], reasons


def _read(data: bytes, types: Sequence[pl.DataType]) -> list[pl.Series]:
    schema = {f"column_{number}": kind for number, kind in enumerate(types, 1)}
    quote = '"' if pl.String() in types else None
    return pl.read_csv(data, has_header=False, schema=schema, quote_char=quote).get_columns()
