"""Keeps what `explog ls` shows of a run beside its log, so that a long log is read only once.

An entry holds the size, inode and change time of each of the run's files, as they were before they
were read, and counts only while all of these are the same. So it cannot be stale.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from explog.logging_core.log.locks import ignore_in_git, side_file
from explog.logging_core.log.paths import located
from explog.logging_core.log.record import mode_for_copy, restrict

# Another release may draw other figures from the same log.
_INSTALLED = os.stat(__file__).st_mtime_ns

Stamp = list[object]


def stamp_of(files: Sequence[Path]) -> Stamp:
    states = ((file.name, file.stat()) for file in sorted(files))
    return [_INSTALLED, *([name, s.st_size, s.st_ino, s.st_ctime_ns] for name, s in states)]


def entry_path(log: Path) -> Path:
    return side_file(log, "listed")


def recall(log: Path, stamp: Stamp) -> Any:
    """Return what was kept under this stamp, or nothing if the stamp was another."""
    kept_stamp, value = json.loads(entry_path(log).read_bytes())
    return value if kept_stamp == stamp else []


def keep(log: Path, stamp: Stamp, value: object) -> None:
    """Write an entry if the folder allows it. Half an entry is no JSON, and counts as none."""
    path = entry_path(log)
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        ignore_in_git(path)
        restrict(path, mode_for_copy(located(log), path.parent))
        path.write_text(json.dumps([stamp, value]))
