"""How far one destination has got with one log. It is kept in `.explog/` beside the log."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import orjson

from explog.logging_core.guard import Guard
from explog.logging_core.log.locks import Lock, state_folder

# Keeps the file within one disk block, which is written whole or not at all.
_MAX_GAPS = 100


class SinkCursor:
    """Rows are numbered from 0. Only the holder of the cursor may deliver."""

    def __init__(self, log: Path, experiment_id: str, rank: int, destination: str) -> None:
        self.destination = destination
        self.row = 0
        """The first row that has never been sent."""
        self.extra = 0
        """How many of the other ranks' own rows that come just before `row` have been sent."""
        self.gaps: list[list[int]] = []
        """The ranges `[start, stop)` of earlier rows on which the sink failed."""
        self.closed: str | None = None
        """The state of the run when the sink was last closed in order, if no row has followed."""
        self.alerts: list[str] = []
        """The keys of the alerts that have been sent."""
        self.checkpoints = 0
        """How many checkpoints have been sent."""
        self._identity = {"experiment_id": ascii(experiment_id)[1:-1], "rank": rank}
        self._path = position_file(log, experiment_id, rank, destination)
        self._lock = Lock(self._path.with_suffix(".lock"))
        self._guard = Guard("a sink's position cannot be saved, so a later sync may repeat rows")
        self._fd: int | None = None
        self._size = 0

    def acquire(self, again: bool = False) -> bool:
        """Take the position and, unless all is sent `again`, read it. Return False if in use."""
        if not self._lock.acquire():
            return False
        with suppress(OSError, ValueError, LookupError, TypeError):
            data = self._path.read_bytes()
            self._size, saved = len(data), orjson.loads(data)
            if not again:
                self.row, self.gaps, self.closed = int(saved["row"]), saved["gaps"], saved["closed"]
                self.alerts = saved.get("alerts", [])
                self.extra, self.checkpoints = saved.get("extra", 0), saved.get("checkpoints", 0)
        return True

    def release(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)
        self._lock.release()

    def move_to(self, log: Path) -> None:
        """Keep the position beside a log that has changed folders, or whose folder is new."""
        path = _folder(log) / self._path.name
        if os.path.isfile(log) and (path != self._path or not os.path.exists(self._lock.path)):
            self.release()
            self._path, self._lock = path, Lock(path.with_suffix(".lock"))
            self._lock.acquire()
            self.save()

    def lacks(self, row: int) -> bool:
        return row >= self.row or any(start <= row < stop for start, stop in self.gaps)

    def record(self, start: int, stop: int, arrived: bool) -> None:
        """Note what became of the rows `[start, stop)`, all of which the sink lacked."""
        if arrived and self.gaps:
            parts = (([a, min(b, start)], [max(a, stop), b]) for a, b in self.gaps)
            self.gaps = [part for pair in parts for part in pair if part[0] < part[1]]
        elif not arrived and stop > self.row:
            if self.gaps and (self.gaps[-1][1] >= start or len(self.gaps) >= _MAX_GAPS):
                self.gaps[-1][1] = stop
            else:
                self.gaps.append([start, stop])
        if stop > self.row:
            self.row, self.extra = stop, 0
        self.closed = None
        self.save()

    def forget_from(self, row: int) -> None:
        """Note that the sink lacks every row from this one on."""
        if row < self.row:
            self.row, self.extra, self.closed = row, 0, None
            self.gaps = [[start, min(stop, row)] for start, stop in self.gaps if start < row]
            self.save()

    def save(self) -> None:
        # One write in place is cheap enough for every row, and no kill can divide it.
        state = {"row": self.row, "gaps": self.gaps, "closed": self.closed, "alerts": self.alerts}
        state |= {"extra": self.extra, "checkpoints": self.checkpoints}
        data = orjson.dumps(self._identity | state)
        self._size = max(self._size, len(data))
        with self._guard:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            os.pwrite(self._fd, data.ljust(self._size), 0)


def position_file(log: Path, *key: object) -> Path:
    # A destination may hold a secret, so only its hash is kept.
    return _folder(log) / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.json"


def _folder(log: Path) -> Path:
    return state_folder(log.resolve()) / "positions"
