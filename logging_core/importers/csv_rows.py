"""Parses the rows of a CSV file with polars. Only odd lines are read one by one."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import polars as pl

from explog.logging_core.importers.delimited_text import DelimitedText, Header, Line, line_at
from explog.logging_core.importers.frames import LINE, column_name, escaped, stacked
from explog.logging_core.importers.numbers import POINT, Notation, is_number
from explog.logging_core.importers.text import read_blocks
from explog.logging_core.logfile.entries import Entry

# Each call to polars has a fixed cost, so this many cells are parsed at a time.
_BATCH_CELLS = 2**20
_NUMERALS = b"0123456789.-+eE "
_MISSING = ("", "-", "na", "n/a", "#n/a", "none", "null")
_NO_LINE_END = "The last line has no line end, so its last value may be cut short."

Meaning = Header | list[str] | Entry | None
"""What a line is: a header, the cells of a row, another entry, or nothing to keep."""
Classifier = Callable[[Line, Header], Meaning]
"""Says what an odd line is, given the header above it."""


@dataclass
class Body:
    rows: pl.DataFrame = field(default_factory=pl.DataFrame)
    """They have the column `LINE`, unless there are none."""
    others: dict[int, Entry] = field(default_factory=dict)
    """What the other lines hold, by line."""
    notes: list[str] = field(default_factory=list)


class _Stretch(NamedTuple):
    """The rows from line `start` up to `stop`, which have a cell for each column of `header`."""

    header: Header
    start: int
    stop: int
    data: bytes


def read_body(text: DelimitedText, meaning_of: Classifier, is_ours: bool) -> Body:
    """Read a file's rows, each under the last header above it.

    If the file `is_ours`, its text is already escaped, and `NA` is text like any other.
    """
    body, notation = Body(), text.notation()
    batches = (list(batch) for _, batch in groupby(_stretches(text, meaning_of, body), _batch_of))
    body.rows = stacked([_frame(batch, text.separator, notation, is_ours) for batch in batches])
    return body


def _stretches(text: DelimitedText, meaning_of: Classifier, body: Body) -> Iterator[_Stretch]:
    """Yield the rows, and put what else the file holds into `body`."""
    header, separator, above = Header(), text.separator, 0
    for block in read_blocks(text.path):
        data, count = _only_numbers(block, separator.encode(), len(header)) if header else (b"", 0)
        if data:
            yield _Stretch(header, above + 1, above + count + 1, data)
            above += count
            continue
        texts, index = block.decode().split("\n"), 0
        plain_rows = cache(partial(_plain_rows, texts, separator, b'"' in block))
        while index < len(texts):
            rows, odd = plain_rows(len(header)) if header else (texts, [index])
            if (stop := odd[bisect_left(odd, index)]) > index:
                data = "\n".join([*rows[index:stop], ""]).encode()
                yield _Stretch(header, above + index + 1, above + stop + 1, data)
            line, index = line_at(texts, stop, separator, above)
            if line is None or (meaning := meaning_of(line, header)) is None:
                continue
            if isinstance(meaning, Header):
                header = meaning
            elif isinstance(meaning, list):
                data = _joined(meaning, separator, len(header))
                yield _Stretch(header, line.number, line.number + 1, data)
                if not line.ended:
                    body.notes.append(_NO_LINE_END)
            else:
                body.others[line.number] = meaning
        above += len(texts) - 1


def _only_numbers(block: bytes, separator: bytes, width: int) -> tuple[bytes, int]:
    """The fast path: return a block's rows and their count, if they are nothing but numbers."""
    rest = block.translate(None, _NUMERALS)
    if (surplus := rest.find(b"\n") + 1 - width) > 0:  # A spreadsheet has padded the rows.
        block = block.replace(separator * surplus + b"\n", b"\n")
        rest = block.translate(None, _NUMERALS)
    count = rest.count(b"\n")
    is_even = rest == (separator * (width - 1) + b"\n") * count
    return (block, count) if is_even and block.endswith(b"\n") else (b"", 0)


def _plain_rows(
    texts: list[str], separator: str, has_quotes: bool, width: int
) -> tuple[list[str], list[int]]:
    """Return the lines as rows of `width` cells, and the places of the odd ones, which are none.

    Empty cells beyond `width` are cut off. The last line is always odd, as it has no line end.
    """
    lines, mark = pl.Series(texts[:-1], dtype=pl.String), pl.escape_regex(separator)
    number = rf'(?:^|{mark})[ "]*-?\d[\d.,]*(?:[eE][-+]?\d+)?[ "]*(?:{mark}|$)'
    is_row = lines.str.contains(number) & ~lines.str.contains('^"?#')
    bare = lines
    if has_quotes:
        cell = f'(?:"(?:[^"]|"")*"|[^"{mark}]*)'
        is_row &= lines.str.contains(f"^{cell}(?:{mark}{cell})*$")
        bare = lines.str.replace_all('"[^"]*"', "")
    surplus = bare.str.count_matches(separator, literal=True).cast(pl.Int64) + 1 - width
    if (is_row & (surplus > 0)).any():
        length = lines.str.len_chars()
        is_row &= length - lines.str.strip_chars_end(separator).str.len_chars() >= surplus
        texts = pl.select(pl.lit(lines).str.head(length - surplus)).to_series().to_list()
    return texts, [*(~is_row | (surplus < 0)).arg_true(), len(lines)]


def _joined(cells: list[str], separator: str, width: int) -> bytes:
    quoted = ['"' + cell.replace('"', '""') + '"' if cell else "" for cell in cells]
    return (separator.join(quoted) + separator * (width - len(cells)) + "\n").encode()


def _batch_of(stretch: _Stretch) -> tuple[Header, int]:
    return stretch.header, stretch.start * len(stretch.header) // _BATCH_CELLS


def _frame(
    batch: list[_Stretch], separator: str, notation: Notation, is_ours: bool
) -> pl.DataFrame:
    """Parse rows that have one header, and drop those without a value."""
    header, data = batch[0].header, b"".join(stretch.data for stretch in batch)
    columns = {}
    for name, cells in zip(header, _parse(data, separator, len(header), notation), strict=True):
        if cells.dtype == pl.String:
            cells = notation.column(cells) if is_ours else escaped(notation.column(cells, _MISSING))
        columns[column_name(name)] = cells
    bounds = pl.DataFrame({"start": [s.start for s in batch], "stop": [s.stop for s in batch]})
    lines = bounds.select(pl.int_ranges("start", "stop", dtype=pl.UInt32).explode()).to_series()
    rows = pl.DataFrame(columns | {LINE: lines})
    if all(cells.has_nulls() for cells in columns.values()):
        return rows.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null()))
    return rows


def _parse(data: bytes, separator: str, width: int, notation: Notation) -> list[pl.Series]:
    """Parse columns as the types that the first row suggests, or failing that as text."""
    first, _ = line_at([data[: data.index(b"\n")].decode()], 0, separator, 0)
    cells = [*(first.cells if first else ()), *[""] * width][:width]

    def read(types: list[type[pl.DataType]]) -> list[pl.Series]:
        schema = {f"column_{place}": kind for place, kind in enumerate(types, 1)}
        quote = '"' if b'"' in data else None
        return pl.read_csv(
            data, has_header=False, schema=schema, separator=separator, quote_char=quote
        ).get_columns()

    for whole in (pl.Int64, pl.Float64) if notation == POINT else ():
        types = [pl.Float64 if is_number(cell) or not cell else pl.String for cell in cells]
        with suppress(pl.exceptions.PolarsError):
            return read([whole if c.isdigit() else t for c, t in zip(cells, types, strict=True)])
    return read([pl.String] * width)
