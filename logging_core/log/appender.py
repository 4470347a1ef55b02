"""Gets bytes to the end of a file, and holds them while the disk refuses."""

import errno
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from explog.logging_core.guard import describe, raise_if_signalled, say
from explog.logging_core.log.format import encode_event
from explog.logging_core.log.moves import copy_back, is_deleted, path_of
from explog.logging_core.log.paths import located, spare_path
from explog.logging_core.log.rewrite import drafted
from explog.logging_core.threads import start_hidden_thread

SYNC_INTERVAL = 2.0
MAX_HELD_BYTES = 32 * 2**20
# Events are few, and say how the run ended, so they find room when rows no longer do.
_EVENT_RESERVE = 2**20
# The file system cannot sync at all, or the file is closed because writes fail.
_NOTHING_TO_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF)
_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT


class Appender:
    """Appends whole records in order. No method raises because of the disk.

    Callers hold `lock`, which the thread that syncs and retries shares.
    """

    def __init__(self, path: Path, size: int = 0, first_line: bytes = b"", cut: bool = False):
        """Append to `path` after its first `size` bytes. With `cut`, drop what follows them.

        Without any bytes, the file is created with `first_line`, once the disk takes that.
        """
        self.path = path
        self.lock = threading.RLock()
        self.size = size
        self.header = b""
        """With the first line, what a new file must begin with if this one is gone for good."""
        self.on_move: Callable[[], None] | None = None
        """Called when the file has been renamed, or brought back after it was deleted."""
        self._first_line = first_line
        self._cut = cut
        self._fd = -1
        self._opened: os.stat_result | None = None
        self._held = bytearray()
        self._held_rows = self._lost_rows = 0
        self._warned: set[str] = set()
        self._closing = threading.Event()
        with suppress(OSError):
            if first_line and not cut:  # Only an open file can be brought back if it is deleted.
                self._open()
        with suppress(RuntimeError):  # No thread can start while Python shuts down.
            start_hidden_thread(self._sync_often)

    def append(self, data: bytes, rows: int = 1) -> bool:
        """Write or hold `data`, which has this many rows. Return False if it had to be dropped."""
        if not self._held:
            try:
                written = os.write(self._fd, data)
            except OSError as error:
                raise_if_signalled(error)  # A `TimeoutError` is an `OSError` too.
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
        """Sync and close the file. Return whether it has every byte, and still has its name."""
        self._closing.set()
        self._follow()
        if not self._retry():
            lost = self._held_rows + self._lost_rows
            say(f"{self.path} still takes no writes: up to {lost:,} rows are lost")
        self._sync()
        self._close_fd()
        self.on_move = None
        return not self._held and not self._has_moved()

    def abandon(self) -> None:
        """Stop writing in a forked child. The file stays open only for `current_path`."""
        self._held.clear()

    def current_path(self) -> Path:
        """Return the name that the open file has now. If it has none, return `path`."""
        with suppress(OSError):
            if self._opened and self._has_moved() and not is_deleted(self._fd):
                # The system may not know of a new name that another node has given.
                for name in filter(None, [path_of(self._fd), spare_path(self.path)]):
                    if name.exists() and os.path.samestat(self._opened, name.stat()):
                        return name
        return self.path

    def _is_full(self, more: int, rows: int) -> bool:
        return len(self._held) + more > MAX_HELD_BYTES + (0 if rows else _EVENT_RESERVE)

    def _retry(self) -> bool:
        try:
            while self._held:
                if self._fd < 0:
                    self._open()
                self._write_held()
                if not self._held and self._lost_rows:
                    say(f"{self.path} takes writes again; {self._lost_rows:,} rows were lost")
                    self._held += encode_event({"event": "lost", "rows": self._lost_rows})
                    self._held_rows, self._lost_rows = self._lost_rows, 0
        except OSError as error:
            raise_if_signalled(error)
            self._close_fd()  # A stale handle never recovers, but a new one may.
            self._warn("cannot write {}; holding rows until it works", error)
            return False
        self._held_rows = 0
        return True

    def _write_held(self) -> None:
        counts: list[int] = []
        try:
            # A plain call would lose its result to a Ctrl-C, and the rows be written again.
            counts.extend(map(os.write, [self._fd], [self._held]))
        finally:
            for count in counts:
                del self._held[:count]
                self.size += count
        if counts == [0]:
            raise OSError("nothing was written")

    def _open(self) -> None:
        if self._opened is None and not self.size:
            self._create()
        elif self._opened is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path = located(self.path)
        self._fd = os.open(self.path, _FLAGS, 0o666)
        self._opened = os.fstat(self._fd)
        if self.size and not self._opened.st_size:
            say(f"{self.path} was deleted with its rows so far; starting it again")
            self._held[:0], self.size = self._first_line + self.header, 0
        elif self._cut:
            os.ftruncate(self._fd, self.size)
        self._cut = False

    def _create(self) -> None:
        """Neither a kill nor a full disk may leave an empty file, which would be nobody's log."""
        if os.path.lexists(self.path):  # It has been taken while the disk was full.
            self.path = spare_path(self.path)
        with drafted(self.path) as file:
            file.write(self._first_line)
            if os.path.lexists(self.path):
                raise FileExistsError(errno.EEXIST, "another file has its name")
        self.size = len(self._first_line)

    def _has_moved(self) -> bool:
        try:
            return self._opened is not None and not os.path.samestat(self._opened, self.path.stat())
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)

    def _follow(self) -> None:
        """Take a renamed log's new path, or copy a deleted one back from the open file."""
        if not self._has_moved():
            return
        if is_deleted(self._fd):
            try:
                self.path, copy = copy_back(self._fd, self.path)
                self._opened, self._fd, deleted = os.fstat(copy), copy, self._fd
                os.close(deleted)
            except OSError as error:
                self._warn("{} was deleted while in use, and cannot be brought back yet", error)
        else:
            self.path = self.current_path()
        if self.on_move is not None and not self._has_moved():
            self.on_move()

    def _close_fd(self) -> None:
        fd, self._fd = self._fd, -1
        with suppress(OSError):
            os.close(fd)

    def _sync(self) -> None:
        if (fd := self._fd) < 0:  # Writes are failing, or none was ever made.
            return
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in _NOTHING_TO_SYNC:
                self._warn("cannot sync {}; its latest rows may not have reached the disk", error)
        with suppress(OSError):  # A new file's name is safe only once its folder is synced.
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def _sync_often(self) -> None:
        # A signal that the script blocks, to wait for it, must not land on this thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        synced = -1
        while not self._closing.wait(SYNC_INTERVAL):
            if has_moved := self._has_moved():
                # A script that is clearing a folder, or making it anew, fails if a file appears.
                self._closing.wait(SYNC_INTERVAL / 2 if is_deleted(self._fd) else 0)
            if self._held or has_moved:
                with self.lock:
                    if not self._closing.is_set():
                        self._follow()
                        self._retry()
            if synced != self.size:
                synced = self.size
                self._sync()

    def _warn(self, message: str, error: OSError) -> None:
        if message not in self._warned:
            self._warned.add(message)
            say(f"{message.format(self.path)} ({describe(error)})")
