"""`explog ls`."""

import json
import math
import sys
import time
from pathlib import Path

import click

from explog.cli.views.listing import listing_lines
from explog.cli.views.terminal import console_for, show
from explog.logging_core.analysis.listing import Listed, list_runs
from explog.logging_core.guard import say
from explog.logging_core.logfile.format import printable

# Each order by its field, and whether the largest comes first.
_ORDERS = {
    "age": ("start_time", True),
    "name": ("path", False),
    "status": ("status", False),
    "steps": ("steps", True),
    "throughput": ("inputs_per_sec", True),
    "loss": ("loss", False),
}


@click.command()
@click.argument(
    "folder",
    metavar="[DIR]",
    default=".",
    type=click.Path(path_type=Path, exists=True, file_okay=False),
)
@click.option(
    "--sort",
    type=click.Choice(list(_ORDERS)),
    default="age",
    help="The newest, longest, fastest or lowest loss comes first.  [default: age]",
)
@click.option("-r", "--reverse", is_flag=True, help="Turn the order around.")
@click.option("--json", "json_output", is_flag=True, help="Print strict JSON, for programs.")
def command(folder: Path, sort: str, reverse: bool, json_output: bool) -> None:
    """List the runs of a folder, by default the current one."""
    runs, problems = list_runs(folder)
    runs, now = _in_order(runs, sort, reverse), time.time()
    if json_output:
        click.echo(_as_json(runs, now))
    elif runs:
        console = console_for(sys.stdout)
        show(console, listing_lines(runs, folder, now, console.width))
    else:
        where = printable(folder.resolve())
        say(f"no runs in {where}; name another folder, or start with explog run")
    for problem in problems:
        say(f"left out: {printable(problem)}")


def _in_order(runs: list[Listed], sort: str, reverse: bool) -> list[Listed]:
    """Sort the runs, with those that lack the figure last in either direction."""
    field, falling = _ORDERS[sort]

    def lacks(run: Listed) -> bool:
        value = getattr(run, field)
        return value is None or (isinstance(value, float) and math.isnan(value))

    known = [run for run in runs if not lacks(run)]
    known.sort(key=lambda run: getattr(run, field), reverse=falling != reverse)
    return known + list(filter(lacks, runs))


def _as_json(runs: list[Listed], now: float) -> str:
    def strict(value: object) -> object:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    records = (vars(run) | {"age": now - run.start_time} for run in runs)
    return json.dumps([{k: strict(v) for k, v in record.items()} for record in records], indent=2)
