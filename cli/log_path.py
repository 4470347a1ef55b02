"""The type of a LOG on the command line."""

import os
from pathlib import Path
from typing import Any

import click

from explog.logging_core.errors import LogError
from explog.logging_core.log.entries import read_start
from explog.logging_core.log.paths import located, run_files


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
