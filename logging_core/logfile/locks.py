"""Locks that say who writes a log. The kernel frees them when their holder dies.

They are files of their own in `.explog/`, because the log itself may be replaced.
"""

import fcntl
import json
import os
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

# A reader holds a lock for an instant to test it, so a writer tries for a little longer than that.
_ATTEMPTS = 10
_PAUSE = 0.02
_STATE = ".explog"

_held: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def state_folder(log: Path) -> Path:
    """Return the folder for the locks, sink positions and records of the logs beside `log`."""
    return log.parent / _STATE


def ignore_in_git(path: Path) -> None:
    """Keep the `.explog/` that holds `path` out of the user's repository."""
    folder = next((parent for parent in path.parents if parent.name == _STATE), None)
    if folder is not None and not os.path.exists(folder / ".gitignore"):
        with suppress(OSError):
            (folder / ".gitignore").write_text("*\n")


def supervisor_folder(log: Path, supervisor: str) -> Path:
    """Return the folder that one `explog run` shares with its children while it lasts."""
    return state_folder(log) / "supervisors" / supervisor


def writer_lock(log: Path) -> "Lock":
    return Lock(state_folder(log) / f"{log.name}.lock")


def supervisor_lock(log: Path, supervisor: str) -> "Lock":
    return Lock(supervisor_folder(log, supervisor) / "lock")


def is_live(log: Path) -> bool:
    """Tell whether a process writes this log, or its supervisor has yet to end it."""
    lock = writer_lock(log)
    supervisor = lock.holder().get("supervisor")
    return lock.is_held() or bool(supervisor and supervisor_lock(log, supervisor).is_held())


class Lock:
    """An exclusive lock. Where `flock` does not work, the holder's process id stands in for it."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.fd: int | None = None
        self.notes: dict[str, Any] = {}
        self._taken = False

    def acquire(self, wait: bool = False, **notes: Any) -> bool:
        """Take the lock, and leave `notes` for `holder`. Return False only if another has it."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            ignore_in_git(self.path)
            self.fd = fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            return True  # A run that cannot lock is better than no run.
        _held.add(self)
        if not self._take(fd, wait):
            self._drop()
            return False
        self._taken = True
        self.notes = {"pid": os.getpid(), "host": os.uname().nodename}
        self.note(**notes)
        return True

    def note(self, **notes: Any) -> None:
        """Add to what `holder` returns, if the lock is held."""
        self.notes.update(notes)
        if self.fd is not None and self._taken:
            with suppress(OSError):
                os.ftruncate(self.fd, 0)
                os.lseek(self.fd, 0, os.SEEK_SET)
                os.write(self.fd, json.dumps(self.notes).encode())

    def release(self) -> None:
        self.note(pid=None)
        self._drop()

    def holder(self) -> dict[str, Any]:
        """Return the `pid`, `host` and notes of whoever took the lock last."""
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def is_held(self, wait: bool = False) -> bool:
        """Tell whether anyone has the lock; with `wait`, after waiting for them to let go."""
        try:
            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return True
        except OSError:
            return self._holder_is_alive()
        return False

    def _take(self, fd: int, wait: bool) -> bool:
        for _ in range(_ATTEMPTS):
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                time.sleep(_PAUSE)
            except OSError:
                return not self._holder_is_alive()
            else:
                return True
        return False

    def _holder_is_alive(self) -> bool:
        holder = self.holder()
        if not holder.get("pid") or holder.get("host") != os.uname().nodename:
            return False
        if holder["pid"] == os.getpid():  # A restarted container hands out the same ids again.
            return any(lock.path == self.path and lock._taken for lock in list(_held))
        try:
            os.kill(holder["pid"], 0)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True

    def _drop(self) -> None:
        fd, self.fd, self._taken = self.fd, None, False
        if fd is not None:
            with suppress(OSError):
                os.close(fd)


def _drop_inherited_locks() -> None:
    # An orphaned DataLoader worker would otherwise keep a dead run looking alive.
    for lock in list(_held):
        lock._drop()


os.register_at_fork(after_in_child=_drop_inherited_locks)
