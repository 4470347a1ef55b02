"""Opens any log, ours or another tool's, as the entries of format 1."""

from collections.abc import Iterator
from pathlib import Path

from explog.logging_core.errors import LogError
from explog.logging_core.logfile.entries import Entry
from explog.logging_core.logfile.scanner import read_start, scan


def read_entries(path: Path) -> Iterator[Entry]:
    """Yield the entries of the log at `path`, beginning with a `start` event."""
    if read_start(path) is None:
        raise LogError(f"{path} is not a log")
    return scan(path)
