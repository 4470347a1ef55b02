"""The type of a LOG on the command line."""

import os
from pathlib import Path
from typing import Any

import click


class _LogPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        """Take `exp1` for `exp1.log`, also beside a folder `exp1` of the script's checkpoints."""
        name = os.fspath(value)
        is_short = not os.path.isfile(name) and os.path.isfile(f"{name}.log")
        return Path(f"{name}.log" if is_short else name)


LOG = _LogPath()
"""A path that may lack its `.log`. `exp1/` is always the folder."""
