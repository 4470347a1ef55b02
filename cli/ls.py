"""`explog ls`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from explog.cli.log_path import json_option
from explog.cli.views.listing import group_lines, long_head, table_lines
from explog.cli.views.terminal import console_for, sections, show
from explog.logging_core.analysis.listing import list_runs
from explog.logging_core.analysis.results import (
    ARGUMENT,
    Column,
    Results,
    as_number,
    groups,
    in_order,
    influences,
    matching,
)
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.log.format import printable


@click.command()
@click.argument(
    "folder",
    metavar="[DIR]",
    default=".",
    type=click.Path(path_type=Path, exists=True, file_okay=False),
)
@click.option(
    "--sort", metavar="KEY[:min|:max]", help="Put the best or lowest first.  [default: age]"
)
@click.option("-r", "--reverse", is_flag=True, help="Turn the order around.")
@click.option(
    "--where",
    "conditions",
    metavar="'KEY OP VALUE'",
    multiple=True,
    help="Keep the runs for which this holds, such as 'lr < 0.01'.",
)
@click.option(
    "--group-by",
    "grouping",
    metavar="ARGUMENT",
    multiple=True,
    help="Pool the runs by this argument: the mean and spread of the result, or of --sort's KEY.",
)
@click.option("--show", "keys", metavar="KEY", multiple=True, help="Add a column.")
@json_option
def command(
    folder: Path,
    sort: str | None,
    reverse: bool,
    conditions: tuple[str, ...],
    grouping: tuple[str, ...],
    keys: tuple[str, ...],
    json_output: bool,
) -> None:
    """List the runs of a folder, with the arguments that differ and each run's best result.

    A KEY is name, status, age, ranks, steps, throughput, loss, tag, an argument or a metric. An
    ending that only one has will do, such as val_acc.
    """
    runs, problems = list_runs(folder)
    for problem in problems:
        say(f"left out: {printable(problem)}")
    whole = Results(runs)
    shows_others = bool(keys or conditions or json_output)
    whole, first = whole.sorted_by("age" if sort is None or not runs else sort, shows_others)
    # Keys are looked up among all runs, so that a filter does not change what they mean.
    tests = [matching(whole, condition) for condition in conditions if runs]
    wanted = [whole.column(key) for key in keys if runs]
    by = [whole.column(key, whole.arguments) for key in grouping if runs]
    kept = [index for index in range(len(runs)) if all(index in held for _, held in tests)]
    table = whole.of(kept) if tests else whole
    if not table.runs:
        where = printable(folder.resolve())
        if json_output:
            click.echo("[]")
        elif runs:
            say(f"no run in {where} meets --where; there are {len(runs):,} without it")
        else:
            say(f"no runs in {where}; name another folder, or start with explog run")
        return
    wanted, by = ([table.column(c.qualified) for c in columns] for columns in (wanted, by))
    own = table.column(first.qualified)
    first = own if own.direction == first.direction else replace(own, direction=first.direction)
    wanted = wanted if sort is None else [first, *wanted]
    if by:
        _print_groups(table, by, wanted, sort is not None, reverse, folder, json_output)
        return
    order = in_order(table, first, reverse)
    if json_output:
        ages = table.basics["age"].values
        click.echo(_strict([vars(table.runs[index]) | {"age": ages[index]} for index in order]))
    else:
        tested = (table.column(column.qualified) for column, _ in tests)
        asked = [*wanted, *(c for c in tested if c.kind != ARGUMENT or c in table.differing)]
        console = console_for(sys.stdout, widest=sys.maxsize)
        show(console, table_lines(table, order, asked, folder, console.width))


def _print_groups(
    table: Results,
    by: Sequence[Column],
    wanted: Sequence[Column],
    is_sorted: bool,
    reverse: bool,
    folder: Path,
    json_output: bool,
) -> None:
    """Print a table for the result, or for each figure that was asked for."""
    grouped = [column.qualified for column in by]
    figures = [column for column in wanted if column.qualified not in grouped] or [table.result]
    order = in_order(table, wanted[0]) if is_sorted and wanted[0].qualified in grouped else None
    console, tables = console_for(sys.stdout), []
    records: list[object] = []
    for figure in figures:
        if figure is not table.result and all(as_number(v) is None for v in figure.values):
            raise UsageError(f"--group-by takes means, and {figure.name!r} holds no numbers")
        pooled = groups(table, by, figure, order)[:: -1 if reverse else 1]
        records += ({"key": figure.name} | vars(group) for group in pooled)
        shares = influences(table, figure)
        tables.append(group_lines(pooled, long_head(table, figure), shares, folder, console.width))
    if json_output:
        click.echo(_strict(records))
    else:
        show(console, sections(*tables))


def _strict(records: Sequence[object]) -> str:
    """Return JSON with a line for each record, and `null` for what is not finite."""
    plain = json.loads(json.dumps(records), parse_constant=lambda _: None)
    return "[\n" + ",\n".join(map(json.dumps, plain)) + "\n]"
