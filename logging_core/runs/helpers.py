"""Keeps what a helper process has printed, in case nothing else of the run logs anything.

A Python below the script that only prints metrics may be scoring a baseline before the training,
or it may be all the training there is. Only the end of the run tells which.
"""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from explog.logging_core.log.values import plain_values
from explog.logging_core.log.writer import EMPTY, LogWriter
from explog.logging_core.runs.settings import Settings


def leave_values(settings: Settings, values: Mapping[str, Any]) -> None:
    line = json.dumps([time.time() - settings.start_time, plain_values(values, lambda *_: None)])
    with suppress(OSError), (settings.folder / f"{os.getpid()}.values").open("a") as file:
        print(line, file=file)


def adopted_args(settings: Settings) -> dict[str, Any]:
    """Return what the helper that has left the most values had parsed, or else the guess."""
    note = _longest_note(settings)
    return dict(settings.read_note(f"{note.stem}.args", settings.args)) if note else settings.args


def adopt_values(settings: Settings, writer: LogWriter) -> bool:
    """Write the rows of the helper that has left the most. Tell whether there was one."""
    if (note := _longest_note(settings)) is None:
        return False
    rows = map(json.loads, note.read_bytes().splitlines())
    with writer.lock, suppress(ValueError):  # A kill may have cut the last line off.
        for step, (elapsed, values) in enumerate(rows, 1):
            writer.write((EMPTY, elapsed, EMPTY, EMPTY, step, EMPTY), values)
    return True


def _longest_note(settings: Settings) -> Path | None:
    return max(settings.folder.glob("*.values"), key=os.path.getsize, default=None)
