"""Parses the rows of a CSV file with polars. Only odd lines are read one by one."""

from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from explog.logging_core.logfile.entries import Entry
from explog.logging_core.logfile.scanner import CUT_OFF
from explog.logging_core.readers.delimited_text import DelimitedText, Line, line_at, split_lines
from explog.logging_core.readers.frames import LINE, column_name, stacked
from explog.logging_core.readers.numbers import POINT, Notation, is_number
from explog.logging_core.readers.text import read_blocks

# Each call to polars has a fixed cost, so this much is parsed at a time.
_BATCH_BYTES = 8 * 2**20
_NUMERALS = b"0123456789.-+eE "


class Header(tuple[str, ...]):
    """The names of the columns from this line on."""


Meaning = Header | list[str] | Entry | None
"""What a line is: a header, the cells of a row, another entry, or nothing to keep."""


@dataclass(frozen=True)
class Body:
    rows: pl.DataFrame
    """They have the column `LINE`, unless there are none."""
    others: dict[int, Entry]
    """What the other lines hold, by line."""
    notes: list[str]


@dataclass(frozen=True)
class _Stretch:
    """Consecutive lines that are plainly rows, of `width` cells each."""

    lines: range
    width: int
    data: bytes


def read_body(
    text: DelimitedText,
    meaning_of: Callable[[Line, Header], Meaning],
    typed: Callable[[Notation, pl.Series], pl.Series],
) -> Body:
    """Read a file's rows, each under the last header above it.

    `meaning_of` is asked about every line that is not plainly a row under that header. `typed`
    converts the columns that hold more than plain numbers.
    """
    header, notation, separator = Header(), text.notation(), text.separator
    frames: list[pl.DataFrame] = []
    batch: list[_Stretch] = []
    others: dict[int, Entry] = {}
    notes, size = [], 0

    def parse_batch() -> None:
        nonlocal size
        if batch:
            data = b"".join(stretch.data for stretch in batch)
            columns = _parse(data, separator, batch[0].width, notation)
            columns = [typed(notation, c) if c.dtype == pl.String else c for c in columns]
            frames.append(_frame(header, columns, [stretch.lines for stretch in batch]))
        batch.clear()
        size = 0

    def add(stretch: _Stretch) -> None:
        nonlocal size
        batch.append(stretch)
        if (size := size + len(stretch.data)) > _BATCH_BYTES:
            parse_batch()

    for part in _parts(text):
        if isinstance(part, _Stretch) and (fitted := _fitted(part, len(header), separator)):
            add(fitted)
            continue
        for line in [part] if isinstance(part, Line) else _lines_of(part, separator):
            meaning = meaning_of(line, header)
            if isinstance(meaning, Header):
                if meaning != header:
                    parse_batch()
                header = meaning
            elif isinstance(meaning, list):
                add(_as_stretch(line.number, meaning, len(header), separator))
                if not line.ended:
                    notes.append(
                        "The last line has no line end, so its last value may be cut short."
                    )
            elif meaning is not None:
                others[line.number] = meaning
    parse_batch()
    return Body(stacked(frames), others, notes)


def cells_under(header: Header, line: Line, text: DelimitedText) -> Meaning:
    """Return a line's cells if it has one for each column, and otherwise damage."""
    if len(line.cells) <= len(header) <= line.width:
        return line.cells
    is_cut = not line.ended and line.width < len(header)
    misfit = f"{line.width} cells under {len(header)} columns"
    return text.damage(line.number, CUT_OFF if is_cut else misfit, line.text)


def _parts(text: DelimitedText) -> Iterator[_Stretch | Line]:
    above, separator = 0, text.separator.encode()
    for block in read_blocks(text.path):
        # Take the numbers out of a block of plain rows, and the same separators remain of each.
        rest = block.translate(None, _NUMERALS)
        first, count = rest[: rest.find(b"\n") + 1], rest.count(b"\n")
        if not first.strip(separator + b"\n") and rest == first * count and block[-1:] == b"\n":
            yield _Stretch(range(above + 1, above + count + 1), len(first), block)
        else:
            yield from _mixed_parts(block, text.separator, above)
        above += count


def _mixed_parts(block: bytes, separator: str, above: int) -> Iterator[_Stretch | Line]:
    texts, mark = block.decode().split("\n"), pl.escape_regex(separator)
    lines = bare = pl.Series(texts[:-1], dtype=pl.String)
    number = rf'(?:^|{mark})[ "]*-?\d[\d.,]*(?:[eE][-+]?\d+)?[ "]*(?:{mark}|$)'
    is_row = lines.str.contains(number) & ~lines.str.contains('^"?#')
    if b'"' in block:
        cell = f'(?:"(?:[^"]|"")*"|[^"{mark}]*)'
        is_row &= lines.str.contains(f"^{cell}(?:{mark}{cell})*$")
        bare = lines.str.replace_all('"[^"]*"', "")
    # A line that is not plainly a row has the width 0, and so has one without a line end.
    widths = (bare.str.count_matches(separator, literal=True) + 1) * is_row
    runs = widths.extend_constant(0, 1).rle().struct.unnest()
    stops, run_widths = runs["len"].cum_sum().to_list(), runs["value"].to_list()
    index = 0
    while index < len(texts):
        run = bisect(stops, index)
        if run_widths[run]:
            data = "\n".join([*texts[index : stops[run]], ""]).encode()
            yield _Stretch(range(above + index + 1, above + stops[run] + 1), run_widths[run], data)
            index = stops[run]
        else:
            line, index = line_at(texts, index, separator, above)
            yield from [line] if line else []


def _fitted(stretch: _Stretch, width: int, separator: str) -> _Stretch | None:
    """Return a stretch with `width` cells in each row, if any further ones are all empty."""
    if stretch.width == width:
        return stretch
    end = (separator * (stretch.width - width) + "\n").encode()
    if not 0 < width < stretch.width or stretch.data.count(end) < len(stretch.lines):
        return None
    return _Stretch(stretch.lines, width, stretch.data.replace(end, b"\n"))


def _lines_of(stretch: _Stretch, separator: str) -> Iterator[Line]:
    return split_lines(stretch.data.decode().split("\n"), separator, stretch.lines[0] - 1)


def _as_stretch(number: int, cells: list[str], width: int, separator: str) -> _Stretch:
    quoted = ['"' + cell.replace('"', '""') + '"' if cell else "" for cell in cells]
    row = separator.join(quoted) + separator * (width - len(cells)) + "\n"
    return _Stretch(range(number, number + 1), width, row.encode())


def _parse(data: bytes, separator: str, width: int, notation: Notation) -> list[pl.Series]:
    """Parse columns as the types that the first row suggests, or failing that as text."""

    def read(types: list[type[pl.DataType]]) -> list[pl.Series]:
        schema = {f"column_{place}": kind for place, kind in enumerate(types, 1)}
        quote = '"' if b'"' in data else None
        return pl.read_csv(
            data, has_header=False, schema=schema, separator=separator, quote_char=quote
        ).get_columns()

    first, _ = line_at([data[: data.index(b"\n")].decode()], 0, separator, 0)
    cells = [*(first.cells if first else ()), *[""] * width][:width]
    for whole in (pl.Int64, pl.Float64) if notation == POINT else ():
        types = [pl.Float64 if is_number(cell) or not cell else pl.String for cell in cells]
        with suppress(pl.exceptions.PolarsError):
            return read([whole if c.isdigit() else t for c, t in zip(cells, types, strict=True)])
    return read([pl.String] * width)


def _frame(header: Header, columns: list[pl.Series], lines: list[range]) -> pl.DataFrame:
    """Name the columns, and drop the rows that have no value."""
    bounds = pl.DataFrame({"start": [r.start for r in lines], "stop": [r.stop for r in lines]})
    numbers = bounds.select(pl.int_ranges("start", "stop", dtype=pl.UInt32).explode()).to_series()
    rows = pl.DataFrame(
        {**dict(zip(map(column_name, header), columns, strict=True)), LINE: numbers}
    )
    if all(column.has_nulls() for column in columns):
        return rows.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null()))
    return rows
