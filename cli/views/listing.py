"""The table of `explog ls`."""

import os
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from explog.cli.views.terminal import grid, status_color
from explog.logging_core.analysis.listing import Listed
from explog.logging_core.analysis.units import UNKNOWN, figure, quantity
from explog.logging_core.logfile.format import printable

_UNITS = ((86400, "d"), (3600, "h"), (60, "m"))


def listing_lines(runs: Sequence[Listed], folder: Path, now: float, width: int) -> list[Text]:
    rows: list[list[str | Text]] = [
        [
            os.path.relpath(run.path, folder),
            _status(run),
            _age(now - run.start_time),
            str(run.world_size),
            quantity(run.steps),
            quantity(run.inputs_per_sec),
            figure(run.loss),
        ]
        for run in runs
    ]
    heads = ["Log", "status", "age", "ranks", "steps", "samples/s", "loss"]
    if all(run.world_size == 1 for run in runs):
        del heads[3]
        rows = [row[:3] + row[4:] for row in rows]
    return grid(heads, rows, width, left=[1])


def _status(run: Listed) -> Text:
    if run.source and run.status == "incomplete":  # Other tools do not say how a run ended.
        return Text(UNKNOWN)
    return Text(printable(run.status), status_color(run.status))


def _age(seconds: float) -> str:
    ages = (f"{seconds // size:.0f}{unit}" for size, unit in _UNITS if seconds >= size)
    return next(ages, f"{max(seconds, 0):.0f}s")
