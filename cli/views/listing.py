"""The tables of `explog ls`. The report spells its heads and cells the same way."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.text import Span, Text

from explog.cli.views.terminal import SHORTEST_NAME, grid, paragraph, shorten, status_color
from explog.logging_core.analysis.listing import ListedRun
from explog.logging_core.analysis.results import (
    AGE_UNITS,
    ARGUMENT,
    METRIC,
    Column,
    Group,
    Results,
    spelled,
)
from explog.logging_core.analysis.units import UNKNOWN, figure, quantity, some_of
from explog.logging_core.log.format import printable
from explog.logging_core.names import is_held_out, most_telling, parse, plain_name

# Longer ones are cut in the middle, as far as the width needs it.
_LONGEST_LOG = 28
_LONGEST_CELL = 20
_MOST_NAMED = 5


def listing_lines(runs: Sequence[ListedRun], folder: Path, now: float, width: int) -> list[Text]:
    return table_lines(Results(runs, now), range(len(runs)), [], folder, width)


def table_lines(
    table: Results, order: Sequence[int], asked: Sequence[Column], folder: Path, width: int
) -> list[Text]:
    """Show the columns that were asked for, and of the usual ones as many as fit."""
    basics = table.basics
    needed = {c.qualified: c for c in (basics["status"], table.result, *asked)}
    needed.pop("name", None)
    logs = [printable(_relative(run.path, folder)) for run in table.runs]
    room = width - min(max(map(cell_len, ["Log", *logs])), _LONGEST_LOG)
    shown: dict[str, list[str]] = {}
    for column in (*needed.values(), *_usual(table)):
        if column.qualified not in shown:
            texts = [head(table, column), *cells(table, column)]
            if column not in asked:
                texts[1:] = (shorten(text, _LONGEST_CELL) for text in texts[1:])
            size = max(map(cell_len, texts)) + 2
            if column.qualified in needed or size <= room:
                shown[column.qualified], room = texts, room - size
    places = (
        basics["status"],
        *table.differing,
        *table.arguments,
        *table.metrics,
        *basics.values(),
    )
    keys = [key for key in dict.fromkeys(column.qualified for column in places) if key in shown]
    columns = [[shown[key][0], *(shown[key][index + 1] for index in order)] for key in keys]
    # Names give way to the columns that were asked for, but only by half.
    width_for_rows = width - min(room + _LONGEST_LOG // 2, 0)
    lines = _run_lines(["Log", *(logs[index] for index in order)], columns, width_for_rows)
    if left_out := [c.name for c in table.differing if c.qualified not in shown]:
        note = f"Also differing: {some_of(left_out, _MOST_NAMED)} (see --show)"
        lines += paragraph(note, width, style="dim")
    return lines


def _run_lines(logs: list[str], columns: list[list[str]], width: int) -> list[Text]:
    """Lay out the runs as `grid` would. Each column begins with its head; the first is the status.

    This is the one table that is padded by hand. For 1,000 runs all of `explog ls` takes 0.2 s, to
    which rich's `Table` would add 0.2 to 0.7 s, and tabulate 0.1 s.
    """
    widths = [max(map(cell_len, column)) for column in columns]
    room = min(max(map(cell_len, logs)), max(width - sum(widths) - 2 * len(widths), SHORTEST_NAME))
    lines = []
    for log, status, *others in zip(logs, *columns, strict=True):
        name = set_cell_size(shorten(log, room), room + 2)
        figures = (
            " " * (2 + size - cell_len(text)) + text
            for text, size in zip(others, widths[1:], strict=True)
        )
        line = name + set_cell_size(status, widths[0]) + "".join(figures)
        color = Span(len(name), len(name + status), status_color(status))
        lines.append(Text(line.rstrip(), spans=[color]))
    return [Text(lines[0].plain, "dim"), *lines[1:]]


def group_lines(
    groups: Sequence[Group], title: str, influences: Mapping[str, float], folder: Path, width: int
) -> list[Text]:
    """Show each group's statistics of the figure that `title` names."""
    rows = []
    for group in groups:
        values = ", ".join(map(_argument, group.args.values()))
        count = f"{group.count:,} of " * (group.count < group.runs) + f"{group.runs:,}"
        figures = map(figure, (group.mean, group.stdev, group.min, group.max))
        best = shorten(_relative(group.best_run, folder), _LONGEST_CELL) if group.best_run else ""
        rows.append([values, count, *figures, best])
    heads = [", ".join(groups[0].args), "runs", "mean", "stdev", "min", "max", "best run"]
    lines = [*paragraph(title, width, style="bold"), *grid(heads, rows, width, left=[6])]
    if unfinished := [_relative(path, folder) for group in groups for path in group.unfinished]:
        names = printable(some_of(unfinished, _MOST_NAMED))
        lines += paragraph(
            f"Not finished, but pooled: {names} (see --where status=finished)", width
        )
    if shares := [f"{name} {share:.0%}" for name, share in influences.items()]:
        lines += paragraph(f"Variance explained by {' · '.join(shares)}", width, style="dim")
    return lines


def head(table: Results, column: Column) -> str:
    """Return a short name, without leading parts that tell the column from no other."""
    name = column.name
    if column.kind == METRIC:
        alike = [c.name for c in table.metrics if plain_name(c.name) == plain_name(name)]
        short = plain_name(name) if name == min(alike, key=len) else name
        name = f"{column.part} {short}".lstrip()
    elif column.kind == ARGUMENT:
        others = [f".{other.name}" for other in table.differing if other is not column]
        others += (f".{basic}" for basic in table.basics)
        while len(name) > _LONGEST_CELL // 2 and (ending := name.partition(".")[2]):
            if any(other.endswith(f".{ending}") for other in others):
                break
            name = ending
        name = column.qualified if name in table.basics else name
    elif name == "throughput":
        name = "samples/s"
    return shorten(printable(name), _LONGEST_LOG)


def long_head(table: Results, column: Column) -> str:
    return "last loss" if column.qualified == "loss" else head(table, column)


def cells(table: Results, column: Column) -> list[str]:
    if column.kind == ARGUMENT:
        return list(map(_argument, column.values))
    match column.qualified:
        case "status":  # Other tools do not say how a run ended.
            pairs = zip(column.values, table.runs, strict=True)
            return [UNKNOWN if r.source and s == "incomplete" else printable(s) for s, r in pairs]
        case "tag":
            return [printable(",".join(tags or ())) for tags in column.values]
        case "age":
            return list(map(_age, column.values))
        case "ranks" | "steps" | "throughput":
            return list(map(quantity, column.values))
    return list(map(figure, column.values))


def _usual(table: Results) -> Iterator[Column]:
    """Yield the columns that are shown if there is room, the most wanted first."""
    basics = table.basics
    if any(basics["tag"].values):
        yield basics["tag"]
    yield from (column for column in table.differing if not column.is_label)
    yield from _beside_the_result(table)
    yield from (basics[name] for name in ("age", "steps", "loss", "throughput"))
    if any(run.world_size > 1 for run in table.runs):
        yield basics["ranks"]
    yield from table.differing


def _beside_the_result(table: Results) -> Iterator[Column]:
    """Yield the test score, and in want of a result a validation metric that has no direction."""
    tests = {c.name: c for c in table.metrics if c.direction and parse(c.name).split == "test"}
    quantity = parse(table.result.name).quantity
    alike = [name for name in tests if parse(name).quantity == quantity != "loss"]
    if name := most_telling(alike or tests):
        yield tests[name]
    elif table.result.kind != METRIC:
        yield from [column for column in table.metrics if is_held_out(column.name)][:1]


def _argument(value: object) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:.6g}" if isinstance(value, float) else printable(spelled(value))


def _relative(path: str, folder: Path) -> str:
    parent, name = os.path.split(path)
    return name if (parent or ".") == str(folder) else os.path.relpath(path, folder)


def _age(seconds: float) -> str:
    ages = (f"{seconds // size:.0f}{unit}" for unit, size in AGE_UNITS.items() if seconds >= size)
    return next(ages, "0s")
