"""Gets bytes to the end of a file, and holds them while the disk refuses."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from explog.logging_core.guard import describe, say
from explog.logging_core.logfile.format import encode_event

SYNC_INTERVAL = 2.0
MAX_HELD_BYTES = 32 * 2**20
# Events are few, and say how the run ended, so they find room when rows no longer do.
_EVENT_RESERVE = 2**20


class Appender:
    """Appends whole records in order. No method raises because of the disk.

    Callers hold `lock`, which the thread that syncs and retries shares.
    """

    def __init__(self, path: Path, size: int = 0) -> None:
        """Append to `path` after its first `size` bytes. Whatever follows them is cut off."""
        self.path = path
        self.lock = threading.RLock()
        self.size = size
        self._fd = -1
        self._has_opened = False
        self._held = bytearray()
        self._held_rows = 0
        self._lost_rows = 0
        self._warned = False
        self._closing = threading.Event()
        self._syncer = threading.Thread(target=self._sync_often, name="explog-sync", daemon=True)
        with suppress(RuntimeError):  # No thread can start while Python shuts down.
            self._syncer.start()

    def append(self, data: bytes, rows: int = 1) -> bool:
        """Write or hold `data`, which has this many rows. Return False if it had to be dropped."""
        if not self._held:
            try:
                written = os.write(self._fd, data)
            except OSError:
                written = 0
            self.size += written
            if written == len(data):
                return True
            data = data[written:]
        elif not self._retry() and self._is_full(len(data), rows):
            self._lost_rows += rows
            return False
        self._held += data
        self._held_rows += rows
        self._retry()
        return True

    def close(self) -> bool:
        """Sync and close the file. Return whether all that was held has been written."""
        self._closing.set()
        if not self._retry():
            lost = self._held_rows + self._lost_rows
            say(f"{self.path} still takes no writes: up to {lost:,} rows are lost")
        self._sync()
        self._close_fd()
        return not self._held

    def abandon(self) -> None:
        """Let go of the file in a forked child: what is held is the parent's to write."""
        self._held.clear()
        self._close_fd()

    def _is_full(self, more: int, rows: int) -> bool:
        return len(self._held) + more > MAX_HELD_BYTES + (0 if rows else _EVENT_RESERVE)

    def _retry(self) -> bool:
        try:
            while self._held:
                if self._fd < 0:
                    self._open()
                written = os.write(self._fd, self._held)
                if not written:
                    raise OSError("nothing was written")
                del self._held[:written]
                self.size += written
                if not self._held and self._lost_rows:
                    say(f"{self.path} takes writes again; {self._lost_rows:,} rows were lost")
                    self._held += encode_event({"event": "lost", "rows": self._lost_rows})
                    self._held_rows, self._lost_rows = self._lost_rows, 0
        except OSError as error:
            self._close_fd()  # A stale handle never recovers, but a new one may.
            if not self._warned:
                self._warned = True
                say(f"cannot write {self.path} ({describe(error)}); holding rows until it works")
            return False
        self._held_rows = 0
        return True

    def _open(self) -> None:
        self._fd = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        if not self._has_opened and os.fstat(self._fd).st_size > self.size:
            os.ftruncate(self._fd, self.size)
        self._has_opened = True

    def _close_fd(self) -> None:
        fd, self._fd = self._fd, -1
        with suppress(OSError):
            os.close(fd)

    def _sync(self) -> None:
        with suppress(OSError):  # Not every file system can sync.
            os.fsync(self._fd)

    def _sync_often(self) -> None:
        synced = -1
        while not self._closing.wait(SYNC_INTERVAL):
            if self._held:
                with self.lock:
                    if not self._closing.is_set():
                        self._retry()
            if synced != self.size:
                synced = self.size
                self._sync()
