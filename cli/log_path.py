"""What the commands share: finding and loading a LOG, and `--json`."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from explog.logging_core.errors import LogError
from explog.logging_core.log.entries import read_start
from explog.logging_core.log.paths import located, run_files

if TYPE_CHECKING:
    from explog.logging_core.analysis.run import Run

# Fewer files than this are read before a progress bar could be.
_MANY_RANKS = 16

json_option = click.option(
    "--json", "json_output", is_flag=True, help="Print strict JSON, for programs."
)


def log_path(path: str | os.PathLike[str]) -> Path:
    """Take `exp1` for `exp1.log`, also beside a folder `exp1` of the script's checkpoints."""
    name = os.fspath(path)
    log = located(Path(f"{name}.log"))
    return log if not os.path.isfile(name) and os.path.isfile(log) else Path(name)


class _LogPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return log_path(value)


LOG = _LogPath()
"""A path that may lack its `.log`. `exp1/` is always the folder."""


def own_files(log: Path) -> list[Path]:
    """Return the logs of all of a run's ranks, for a command that changes only explog's own."""
    if read_start(log) is None:
        problem = "is not a log that explog wrote" if os.path.lexists(log) else "does not exist"
        raise LogError(f"{log} {problem}; `explog ls` lists the runs")
    return list(run_files(log).values())


def load_with_progress(path: Path) -> "Run":
    """Load a run, with a bar on stderr if that is a terminal."""
    # Imported late, since `tag`, `rm` and `sync` have no use for polars.
    from explog.logging_core.analysis.loading import load

    return load(path, _track)


def _track(ranks: list[int]) -> Iterable[int]:
    if len(ranks) < _MANY_RANKS or not sys.stderr.isatty():
        return ranks
    from rich.progress import track  # Short runs do not pay for this import.

    from explog.cli.views.terminal import console_for

    return track(ranks, "Reading ranks", console=console_for(sys.stderr), transient=True)
