"""`explog ls`."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from explog.cli.log_path import json_option, log_path, runs_below
from explog.cli.views.documents import as_csv, as_latex, as_markdown
from explog.cli.views.listing import answer_lines, remarks
from explog.cli.views.terminal import console_for, show
from explog.logging_core.analysis.query import Answer, Query, answer
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.log.format import printable
from explog.logging_core.log.paths import home

_DOCUMENTS = {"csv": as_csv, "markdown": as_markdown, "latex": as_latex}
# The columns and lines of a pipe or a file, unless $COLUMNS says otherwise.
_PIPE = 240, 0


@click.command()
@click.argument("folders", metavar="[DIR]...", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--sort", metavar="KEY[:min|:max]", help="Put the best or lowest first.  [default: age]"
)
@click.option("-r", "--reverse", is_flag=True, help="Turn the order around.")
@click.option(
    "--where",
    metavar="'KEY OP VALUE'",
    multiple=True,
    help="Keep the runs for which this holds, such as 'lr < 0.01'.",
)
@click.option(
    "--group-by",
    metavar="ARGUMENT,...",
    multiple=True,
    help="Pool the runs by these: the mean and spread of the result, or of the KEYs asked for.",
)
@click.option("--show", "keys", metavar="KEY,...", multiple=True, help="Add columns.")
@click.option(
    "--all", "takes_all", is_flag=True, help="Rank and pool unfinished, replaced and repeated runs."
)
@click.option(
    "--format",
    "kind",
    type=click.Choice(["table", *_DOCUMENTS], case_sensitive=False),
    default="table",
    help="[default: table]",
)
@json_option
def command(
    folders: tuple[Path, ...],
    sort: str | None,
    reverse: bool,
    where: tuple[str, ...],
    group_by: tuple[str, ...],
    keys: tuple[str, ...],
    takes_all: bool,
    kind: str,
    json_output: bool,
) -> None:
    """List the runs in and below folders, with the arguments that differ and each run's result.

    DIR is $EXPLOG_DIR by default, or else the current folder. A KEY is name, status, age, ranks,
    steps, throughput, loss, tag, note, bugs, an argument or a metric. An ending that only one has
    will do, such as val_acc.
    """
    if json_output and kind != "table":
        raise UsageError("give either --json or --format")
    folders = tuple(map(_existing, folders or [home()]))
    runs = runs_below(folders)
    found = answer(runs, Query(sort, reverse, where, group_by, keys, takes_all), json_output)
    base = folders[0] if len(folders) == 1 and folders[0].is_dir() else Path()
    if json_output:
        click.echo(_strict(_records(found)))
    elif not found.table.runs:
        place = printable(", ".join(str(folder.resolve()) for folder in folders))
        if runs:
            say(f"no run in {place} meets --where; there are {len(runs):,} without it")
        else:
            say(f"no runs in {place}; name another folder, or start with explog run")
    elif kind == "table":
        console = console_for(sys.stdout, widest=sys.maxsize)
        width = console.width if console.is_terminal else shutil.get_terminal_size(_PIPE).columns
        show(console, answer_lines(found, base, width, may_cut=console.is_terminal))
    else:
        click.echo(_DOCUMENTS[kind](found, base))
    if json_output or kind != "table":
        for remark in remarks(found, base):
            say(remark)


def _existing(path: Path) -> Path:
    if not os.path.exists(path) and not os.path.exists(path := log_path(path)):
        raise UsageError(f"there is no folder {printable(path)}")
    return path


def _records(found: Answer) -> list[dict[str, object]]:
    if found.pools:
        return [{"key": c.name} | vars(g) for c, groups in found.pools.items() for g in groups]
    runs, ages = found.table.runs, found.table.basics["age"].values
    records = (vars(runs[index]) | {"age": ages[index]} for index in found.order)
    return [{key: record[key] for key in record if key != "traces"} for record in records]


def _strict(records: Sequence[object]) -> str:
    """Return JSON with a line for each record, and `null` for what is not finite."""
    plain = json.loads(json.dumps(records), parse_constant=lambda _: None)
    return "[\n" + ",\n".join(map(json.dumps, plain)) + "\n]" if plain else "[]"
