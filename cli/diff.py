"""`explog diff`."""

import sys
from pathlib import Path

import click

from explog.cli.log_path import LOG
from explog.cli.views.diff import diff_lines
from explog.cli.views.terminal import console_for, show
from explog.logging_core.analysis.record import record_of


@click.command()
@click.argument("old", metavar="LOG", type=LOG)
@click.argument("new", metavar="LOG", type=LOG)
def command(old: Path, new: Path) -> None:
    """Show what differs between two runs: config, model, optimizer, packages and code."""
    console = console_for(sys.stdout)
    show(console, diff_lines(record_of(old), record_of(new), console.width))
