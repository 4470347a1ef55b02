"""Finds a log that was renamed while in use, and brings back one that was deleted."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from explog.logging_core.guard import say
from explog.logging_core.log.entries import Event
from explog.logging_core.log.locks import is_live, writer_lock
from explog.logging_core.log.paths import spare_path
from explog.logging_core.log.scanner import start_of

# NFS and FUSE give such a name to a file that is deleted while it is open.
_DELETED_NAMES = (".nfs", ".fuse_hidden")
_COPY_BYTES = 2**20


def path_of(fd: int) -> Path | None:
    """Ask the system for the name that an open file has now, or had last."""
    with suppress(OSError, ValueError):
        if sys.platform == "darwin":
            return Path(os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
        return Path(os.readlink(f"/proc/self/fd/{fd}").removesuffix(" (deleted)"))
    return None


def is_deleted(fd: int) -> bool:
    with suppress(OSError):
        return not os.fstat(fd).st_nlink or (path_of(fd) or Path()).name.startswith(_DELETED_NAMES)
    return False


def copy_back(fd: int, path: Path) -> tuple[Path, int]:
    """Copy a deleted log from its open file. Return the copy's path and an open file of it."""
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        start = start_of(file)
    # `explog run` finds its logs by the run's name, and so looks for the spare one too.
    spares = [spare_path(path)] if start and start.fields.get("supervisor") else []
    free = (each for each in [path, *spares] if not os.path.lexists(each))
    target = next(free, path.with_suffix(f".{os.getpid()}{path.suffix}"))
    target.parent.mkdir(parents=True, exist_ok=True)
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL
    copy = os.open(target, flags, os.fstat(fd).st_mode & 0o666)
    try:
        while data := os.pread(fd, _COPY_BYTES, os.fstat(copy).st_size):
            os.write(copy, data)
    except OSError:
        os.close(copy)
        target.unlink()
        raise
    say(f"{path} was deleted while in use; its rows are back in {target.name}")
    return target, copy


class LogTracker:
    """Knows where one run's log is, for a process that does not write it.

    The writer notes a new name in its lock file within seconds. With `hold`, the log is also kept
    open, which shows a new name at once, and after the writer has died.
    """

    def __init__(self, path: Path, hold: bool = True) -> None:
        self.path = self._first_path = path
        self.file: BinaryIO | None = None
        self._hold = hold
        self._start: Event | None = None
        self._status: os.stat_result | None = None
        self.locate()

    def __del__(self) -> None:
        self.close()

    def locate(self) -> Path:
        """Return the log's path now, or its last one if it is nowhere."""
        with suppress(OSError):
            if self._status is not None and os.path.samestat(self._status, self.path.stat()):
                return self.path
        self.path = next(filter(self._take_if_same_run, self._candidates()), self.path)
        return self.path

    def is_live(self) -> bool:
        """Do as `is_live`, also before the writer has noticed a new name."""
        first = self._first_path
        return is_live(self.path) or (not os.path.exists(first) and is_live(first))

    def restore(self) -> None:
        """Bring the log back if it was deleted and its writer did not live to do so."""
        if self.file is not None and is_deleted(self.file.fileno()):
            self.path, copy = copy_back(self.file.fileno(), self.path)
            os.close(copy)

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        self.file = None

    def _candidates(self) -> Iterator[Path]:
        if self.file is not None and (name := path_of(self.file.fileno())):
            yield name
        yield self.path
        yield spare_path(self.path)
        if noted := writer_lock(self.path).holder().get("moved_to"):
            yield Path(noted)
        if self._hold and self._start is not None:  # A later run of its name moves a log here.
            yield self.path.parent / f"{self._start.fields.get('experiment_id')}.log"

    def _take_if_same_run(self, path: Path) -> bool:
        with suppress(OSError, ValueError):
            if path.name.startswith(_DELETED_NAMES) or not path.is_file():
                return False
            with path.open("rb") as file:
                start = start_of(file)
                if start is None or not start.starts_same_log(self._start or start):
                    return False
                self._start, self._status = start, os.fstat(file.fileno())
                if self._hold:
                    self.close()
                    self.file = os.fdopen(os.dup(file.fileno()), "rb", buffering=0)
            return True
        return False
