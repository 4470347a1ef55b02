"""Reads a log as it grows."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from explog.logging_core.log.entries import Cells, Damage, Entry, Event, Rows
from explog.logging_core.log.moves import LogTracker
from explog.logging_core.log.scanner import Scanner, start_of

# An NFS client shows NUL bytes where data is still on its way. After this long they are damage.
_HOLE_PATIENCE = 5.0
_BOOKMARK_BYTES = 4096
_NO_BOOKMARK = (-1, 0, b"")


class Follower:
    """Gives each event and row of one run once, across a rename and the final rewrite.

    Given a path, it holds no file open between polls, so that any number of ranks can be followed.
    If the log is lost and another run has its name, `superseded` is set and nothing more is read.
    """

    def __init__(self, log: Path | LogTracker) -> None:
        self._tracker = log if isinstance(log, LogTracker) else LogTracker(log, hold=False)
        self.path = self._tracker.path
        self.superseded = False
        self._scanner = Scanner(self.path)
        self._start: Event | None = None
        self._bookmark = _NO_BOOKMARK
        self._seen: Counter[bool] = Counter()
        """How many events (True), and how many rows or damaged lines, have been given."""
        self._skip: Counter[bool] = Counter()
        self._undecoded: Iterator[Event | Cells | Damage] = iter(())
        self._hole_since: float | None = None

    def poll(self) -> Iterator[Event | Cells | Damage]:
        """Yield what is new. What an iterator was not asked for comes with the next one."""
        yield from self._undecoded
        for entry in self.entries():
            self._undecoded = entry.decode() if isinstance(entry, Rows) else iter((entry,))
            yield from self._undecoded

    def entries(self) -> Iterator[Entry]:
        """Do as `poll`, but leave the rows in their blocks, for a data-frame library to parse."""
        self.path = self._tracker.locate()
        try:
            file = self.path.open("rb")
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return
        with file:
            if not self._is_same_run(file):
                return
            if self._bookmark != _bookmark(file, self._bookmark[1]):
                self._scanner, self._skip = Scanner(self.path), self._seen.copy()
            since = self._hole_since
            patient = since is None or time.monotonic() - since < _HOLE_PATIENCE
            try:
                yield from filter(None, map(self._unseen, self._scanner.read(file, patient)))
            finally:
                self._bookmark = _bookmark(file, self._scanner.offset)
        self._hole_since = (since or time.monotonic()) if self.at_hole else None

    @property
    def at_hole(self) -> bool:
        """Whether the last poll stopped at NUL bytes that later polls will pass."""
        tail = self._scanner.tail
        return b"\0" in tail and b"\n" in tail

    def _unseen(self, entry: Entry) -> Entry | None:
        """Return what is left of an entry without the part given before the log was replaced."""
        is_event = isinstance(entry, Event)
        count = entry.count() if isinstance(entry, Rows) else 1
        skipped = min(self._skip[is_event], count)
        self._skip[is_event] -= skipped
        self._seen[is_event] += count - skipped
        if isinstance(entry, Rows) and 0 < skipped < count:
            return entry.last(count - skipped)
        return None if skipped else entry

    def _is_same_run(self, file: BinaryIO) -> bool:
        if (start := start_of(file)) is None:
            return False
        self._start = self._start or start
        self.superseded |= not start.starts_same_log(self._start)
        return not self.superseded


def _bookmark(file: BinaryIO, offset: int) -> tuple[int, int, bytes]:
    """Return what changes when a log is replaced. Its inode alone may be used again at once."""
    size = min(offset, _BOOKMARK_BYTES)
    return os.fstat(file.fileno()).st_ino, offset, os.pread(file.fileno(), size, offset - size)
