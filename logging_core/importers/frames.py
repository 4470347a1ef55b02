"""The polars frame in which every reader holds a log's rows.

A column with any text is of type `String`, and its cells are escaped as in format 1.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import polars as pl

from explog.logging_core.logfile.format import ELAPSED, STEP, Value, encodable

LINE = "\nline"
"""The column that says on which line of the file a row stands. No header can have this name."""

# From here on a float cannot hold every integer.
EXACT_INTEGERS = 2**53


def frame_of(rows: Sequence[Mapping[str, Value]]) -> pl.DataFrame:
    """Return rows of plain values as a frame."""
    columns: dict[str, dict[int, Value]] = defaultdict(dict)
    for place, row in enumerate(rows):
        for name, value in row.items():
            columns[name][place] = value
    return pl.DataFrame({column_name(name): _column(c, len(rows)) for name, c in columns.items()})


def frame_of_scalars(scalars: pl.DataFrame) -> pl.DataFrame:
    """Join single values into rows: neighbours of one step share a row, until a name repeats.

    `scalars` has the columns `STEP`, `ELAPSED`, `name` and `value`, and is in the order of time.
    """
    scalars = scalars.with_columns(group=pl.col(STEP).rle_id())
    repeat = pl.int_range(pl.len()).over("group", "name")
    if scalars.select(pl.struct("group", "name").is_duplicated().any()).item():
        scalars = scalars.with_columns(repeat=repeat).sort("group", "repeat", maintain_order=True)
        scalars = scalars.with_columns(group=pl.struct("group", "repeat").rle_id())
    if scalars["group"].max() and scalars[STEP].n_unique() == 1:  # The script gave no steps.
        scalars = scalars.with_columns((pl.col("group") + 1).cast(pl.Int64).alias(STEP))
    rows = scalars.filter(scalars["group"].is_last_distinct()).select(STEP, ELAPSED)
    parts = scalars.select("name", "value", "group").partition_by("name")
    by_name = {part["name"][0]: spread(part["value"], part["group"], rows.height) for part in parts}
    return rows.hstack([values.alias(column_name(name)) for name, values in by_name.items()])


def stacked(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Return frames one below the other, without the columns that have no value."""
    rows = pl.concat(frames, how="diagonal_relaxed") if frames else pl.DataFrame()
    return pl.DataFrame([column for column in rows if column.count()])


def column_name(name: str) -> str:
    """Return a name that polars takes for itself, and not for a pattern of names."""
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))
    return encodable(f"user/{name}" if is_pattern else name)


def spread(values: pl.Series, places: pl.Series, height: int) -> pl.Series:
    """Return a column that has `values` at `places`, which rise, and is otherwise empty."""
    return values if len(values) == height else values.clear(height).scatter(places, values)


def as_numbers(cells: pl.Series) -> pl.Series:
    """Return a column's numbers, with empty cells where it has text."""
    return cells.cast(pl.Float64, strict=False) if cells.dtype == pl.String else cells


def narrowed(cells: pl.Series) -> pl.Series:
    """Return text cells in the narrowest type that holds every one of them exactly."""
    integers = cells.cast(pl.Int64, strict=False)
    if integers.null_count() == cells.null_count():
        return integers
    floats = as_numbers(cells.str.strip_chars())
    rounded = (floats.abs() >= EXACT_INTEGERS) & cells.str.contains(r"^-?\d+$")
    return floats if floats.null_count() == cells.null_count() and not rounded.any() else cells


def escaped(cells: pl.Series) -> pl.Series:
    """Mark the text that begins with format 1's own mark, so that it reads back as it was."""
    return cells.str.replace("^'", "''") if cells.dtype == pl.String else cells


def count_of(lines: Sequence[int] | pl.Series, noun: str) -> str:
    """Return, say, `3 rows (the first on line 7)`."""
    if len(lines) == 1:
        return f"1 {noun} (line {lines[0]})"
    return f"{len(lines):,} {noun}s (the first on line {lines[0]})"


def _column(cells: dict[int, Value], height: int) -> pl.Series:
    if all(isinstance(value, float) for value in cells.values()):
        values = pl.Series([*cells.values()], dtype=pl.Float64)
    else:
        values = escaped(narrowed(pl.Series([encodable(str(value)) for value in cells.values()])))
    return spread(values, pl.Series([*cells]), height)
