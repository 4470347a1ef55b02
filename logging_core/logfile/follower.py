"""Reads a log as it grows."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from explog.logging_core.logfile.entries import Cells, Damage, Event, Rows
from explog.logging_core.logfile.scanner import Scanner, read_start

# An NFS client shows NUL bytes where data is still on its way. After this long they are damage.
_HOLE_PATIENCE = 5.0


class Follower:
    """Gives each event and row of one run once, also across the log's final rewrite.

    It holds no file open between polls, so that any number of ranks can be followed. If another
    run takes the log's name, `superseded` is set and nothing more is read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.superseded = False
        self._scanner = Scanner(path)
        self._start: Event | None = None
        self._inode = self._seen = self._skip = 0
        self._hole_since: float | None = None

    def poll(self) -> Iterator[Event | Cells | Damage]:
        """Yield what is new. Use the iterator up before the next call."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return
        with file:
            if not self._is_same_run(os.fstat(file.fileno()).st_ino):
                return
            since = self._hole_since
            patient = since is None or time.monotonic() - since < _HOLE_PATIENCE
            for entry in self._scanner.read(file, stop_at_hole=patient):
                for item in entry.decode() if isinstance(entry, Rows) else (entry,):
                    if self._skip:
                        self._skip -= 1
                    else:
                        self._seen += 1
                        yield item
        self._hole_since = (since or time.monotonic()) if self.at_hole else None

    @property
    def at_hole(self) -> bool:
        """Whether the last poll stopped at NUL bytes that later polls will pass."""
        tail = self._scanner.tail
        return b"\0" in tail and b"\n" in tail

    def _is_same_run(self, inode: int) -> bool:
        if inode != self._inode and not self.superseded:
            start = read_start(self.path)
            if start is None:
                return False
            self._start = self._start or start
            self.superseded = start != self._start
            self._inode, self._scanner, self._skip = inode, Scanner(self.path), self._seen
        return not self.superseded
