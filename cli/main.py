"""The entry point. Each command is the module of its name, imported only when it is used."""

import gc
import os
import re
import shutil
import sys
from importlib import import_module

import click

import explog
from explog.logging_core.errors import ExplogError, UsageError
from explog.logging_core.guard import say
from explog.logging_core.masking import scrub

COMMANDS = {
    "run": "Run a training script and log it.",
    "summarize": "Say where a run's time went, and what to do about it.",
    "compare": "Set runs side by side.",
    "ls": "List the runs below a folder, or make a table of their means.",
    "show": "Show a run's command, config, code, output and checkpoints.",
    "diff": "Show what differs between two runs.",
    "tag": "Add tags or a note to runs.",
    "rm": "Delete runs.",
    "watch": "Show a live run in the terminal.",
    "ui": "Show all runs, live, in the browser.",
    "report": "Write an HTML report of one run or several.",
    "export": "Write one row per step as CSV, JSON Lines or Parquet.",
    "sync": "Send logs to sinks.",
    "sinks": "List the sinks and their options.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        gc.disable()  # Imports make no garbage, and looking for it costs a third of their time.
        command: click.Command = import_module(f"explog.cli.{cmd_name}").command
        gc.freeze()
        gc.enable()
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(explog.__version__, prog_name="explog")
def cli() -> None:
    """An experiment logger for PyTorch. Start with: explog run train.py --name exp1"""


@cli.result_callback()
def _flush(_: object) -> None:
    """If the reader has gone, as `head` does, click ends quietly. Python's last flush would not."""
    if sys.stdout is not None:
        sys.stdout.flush()


def main() -> None:
    try:
        cli(prog_name="explog")
    except ExplogError as error:
        say(_fitted(str(error)))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        say(f"{place}{error.strerror or error}")
        sys.exit(1)


def _fitted(message: str) -> str:
    """On a terminal, break a long error at its punctuation, so that no name or command is split."""
    if not os.isatty(2):
        return message
    from explog.cli.views.terminal import fill  # `explog run` has no other use for rich.

    indent = " " * len("explog: ")
    clauses = re.split(r"(?<=[,;:]) ", scrub(message))
    return f"\n{indent}".join(fill(clauses, shutil.get_terminal_size().columns - len(indent)))
