"""Opens any log, ours or another tool's, as the entries of format 1. See docs/other-logs.md."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from explog.logging_core.errors import LogError
from explog.logging_core.logfile.entries import Damage, Entry
from explog.logging_core.logfile.format import FIXED_COLUMNS, SIGNATURE
from explog.logging_core.logfile.scanner import CUT_OFF, read_comment, read_start, scan

if TYPE_CHECKING:
    import polars as pl

# The header and the first row as our writer spells them, or as much of them as was written.
_HEADER = ",".join(FIXED_COLUMNS).encode()
_ROW = re.compile(rb"(?:[-+.\deinfa]*,){4}-?\d+,")
# A column's name may hold line ends, and a row may be damaged, so more than one line is tried.
_LINES_TRIED = 20


def read_entries(path: Path) -> Iterator[Entry]:
    """Yield the entries of the log at `path`, beginning with a `start` event.

    For a log of another tool, that event has `source`, a phrase naming the kind of log. It has
    `notes` wherever the reader had to choose or to leave something out.
    """
    if is_as_written(path):
        return (_mended_end(path, entry) for entry in scan(path))
    from explog.logging_core.importers.converted import as_entries

    return as_entries(read_parsed(path))


def read_parsed(path: Path) -> "Iterator[Entry | pl.DataFrame]":
    """Do as `read_entries`, but leave rows that had to be parsed in their frames."""
    if is_as_written(path):
        return read_entries(path)
    from explog.logging_core.importers.detect import read_other  # Our own logs need none of it.

    try:
        return iter(read_other(path))
    except OSError as error:
        raise LogError(f"{error.filename or path} cannot be read: {error.strerror}") from None


def is_as_written(path: Path) -> bool:
    """Tell whether a file is a format 1 log that no other program has saved again."""
    if not path.is_file() or read_start(path) is None:
        return False
    with path.open("rb") as file:
        lines = (line for line in file if not line.startswith(b"#"))
        header, row = next(lines, b""), next(lines, b"")
        tried = chain([row], islice(lines, _LINES_TRIED))
        is_spelt_so = not row.endswith(b"\n") or any(map(_ROW.match, tried))
    return _HEADER.startswith(header[: len(_HEADER)]) and is_spelt_so


def _mended_end(path: Path, entry: Entry) -> Entry:
    """Keep a last event that lacks only its line end, which some editors take off a file."""
    if isinstance(entry, Damage) and entry.reason == CUT_OFF and entry.data.startswith(b"# {"):
        whole = read_comment(path, entry.data, first=entry.data.startswith(SIGNATURE))
        return entry if isinstance(whole, Damage) else whole
    return entry
