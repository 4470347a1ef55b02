"""Reads a short, plain log without polars, whose import and fixed costs would outweigh the work.

This is how `explog ls` first reads a log. It gives up on anything that needs the loader's rules.
"""

import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explog.logging_core.log import format as fmt
from explog.logging_core.log import step_axis
from explog.logging_core.log.entries import Event, Rows
from explog.logging_core.log.info import RunInfo
from explog.logging_core.log.numbers import loads
from explog.logging_core.log.scanner import scan

# From about here on, polars is faster.
_MOST_BYTES = 2**19
# A first row with this many times the samples of another may count work from before the log.
_INHERITED_FACTOR = 5
_NUMBER_BYTES = b"0123456789.+-e,\n"


@dataclass(frozen=True)
class Skimmed:
    info: RunInfo
    steps: int
    inputs_per_sec: float | None
    columns: dict[str, tuple[Any, ...]]
    """Each has a finite number or None for every row."""


def skim(path: Path) -> Skimmed | None:
    """Return the contents of a format 1 log that has ended, or None if it has to be loaded."""
    if path.stat().st_size > _MOST_BYTES:
        return None
    info, blocks = RunInfo(), []
    for entry in scan(path):
        if isinstance(entry, Rows):
            blocks.append(entry)
        elif isinstance(entry, Event) and entry.kind not in step_axis.EVENTS:
            info.add(entry)
        else:
            return None
    columns = _columns(blocks) if info.end else None
    totals = columns and _totals(columns)
    return Skimmed(info, *totals, columns) if columns and totals else None


def _columns(blocks: list[Rows]) -> dict[str, tuple[Any, ...]] | None:
    data = b"".join(block.data for block in blocks)
    if len({block.columns for block in blocks}) != 1 or data.translate(None, _NUMBER_BYTES):
        return None
    # Rows of plain numbers are JSON, once their empty cells are filled.
    text = b"[[%b]]" % data[:-1].replace(b"\n", b"],[")
    text = text.replace(b",,", b",null,").replace(b",,", b",null,")
    try:
        rows = loads(text.replace(b"[,", b"[null,").replace(b",]", b",null]"))
        columns = dict(zip(blocks[0].columns, zip(*rows, strict=True), strict=True))
    except ValueError:
        return None
    return columns if columns.keys() >= set(fmt.FIXED_COLUMNS) else None


def _totals(columns: dict[str, tuple[Any, ...]]) -> tuple[int, float | None] | None:
    """Return the steps and the samples a second, unless the steps or samples are irregular."""
    rows = zip(columns[fmt.STEP], columns[fmt.TIME], columns[fmt.INPUTS], strict=True)
    steps = columns[fmt.STEP]
    if set(map(type, steps)) != {int}:
        return None
    if not (timed := [row for row in rows if row[1] is not None]):
        return (steps[-1], None) if all(map(operator.le, steps, steps[1:])) else None
    steps, seconds, inputs = zip(*timed, strict=True)
    if not all(map(operator.lt, steps, steps[1:])):
        return None
    if inputs.count(None) == len(inputs):
        return steps[-1], None
    if None in inputs or min(inputs) < 0 or not sum(seconds):
        return None
    is_inherited = inputs[0] > _INHERITED_FACTOR * sorted(inputs)[(len(inputs) - 1) // 2]
    return None if is_inherited else (steps[-1], sum(inputs) / sum(seconds))
