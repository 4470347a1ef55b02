"""Changes a log from outside its writer: the final rewrite under one header, and comments."""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from explog.logging_core.errors import LogError
from explog.logging_core.guard import Guard
from explog.logging_core.log import format as fmt
from explog.logging_core.log.entries import Damage, Event, Rows
from explog.logging_core.log.locks import Lock, side_file, writer_lock
from explog.logging_core.log.paths import located
from explog.logging_core.log.scanner import CUT_OFF, Scanner, encode_damage, scan

# A row that is half written is whole after this many seconds, unless the disk is full.
_WRITE_SECONDS = 0.2

_secondary_guard = Guard("a row from outside the log's own process could not be written")
_threads_inside: set[tuple[int, int, Path]] = set()


def rewrite(path: Path) -> None:
    """Replace the log by the same rows and comments under one header, or else leave it."""
    with exclusively(path), drafted(path := located(path).resolve()) as file:
        layouts = dict.fromkeys(e.columns for e in scan(path) if isinstance(e, Rows))
        columns = fmt.ordered_columns(name for layout in layouts for name in layout)
        file.writelines(_lines(path, columns))
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def drafted(path: Path) -> Iterator[BinaryIO]:
    """Give a file that appears at `path` whole, after the block, or not at all."""
    draft = draft_path(path)
    try:
        draft.unlink(missing_ok=True)  # A kill may have left one, and it may be a teammate's.
        with draft.open("wb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), path.stat().st_mode)
            yield file
        draft.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def draft_path(path: Path) -> Path:
    """Return a hidden name beside `path`. `.explog/` may be on another disk, or a teammate's."""
    return path.with_name(f".{path.name}.draft")


def append_as_secondary(path: Path, lines: bytes) -> None:
    """Append comment lines to a log that this process does not own. A fault is only reported."""
    with _secondary_guard, exclusively(path):
        _append(located(path), lines)


def append_after_whole_line(path: Path, lines: bytes) -> None:
    """Append comment lines to a log in any state. If this raises, the log is as it was."""
    with exclusively(path):
        if not writer_lock(path).is_held():
            scanner = Scanner(path)
            with path.open("rb") as file:
                deque(scanner.read(file), maxlen=0)
            if scanner.tail:
                _replace_tail(scanner, encode_damage(Damage(CUT_OFF, scanner.tail)) + lines)
                return
        deadline = time.monotonic() + _WRITE_SECONDS
        while not _ends_a_line(path):
            if time.monotonic() > deadline:
                raise _disk_full()
            time.sleep(_WRITE_SECONDS / 20)
        _append(path, lines)


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Keep other threads and processes from replacing, renaming or commenting on a log."""
    lock = Lock(side_file(path := path.resolve(), "rewrite"))
    thread = (os.getpid(), threading.get_ident(), lock.path)
    if thread in _threads_inside:
        # A signal handler cannot wait for the call that it interrupted, so it calls that off.
        draft_path(path).unlink(missing_ok=True)
        yield
        return
    try:
        _threads_inside.add(thread)
        lock.acquire(wait=True)
        yield
    finally:
        lock.release()
        _threads_inside.discard(thread)


def _append(path: Path, lines: bytes) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        if (written := os.write(fd, lines)) < len(lines):
            # Half a comment would swallow the owner's next row.
            if (end := os.lseek(fd, 0, os.SEEK_CUR)) == os.fstat(fd).st_size:
                os.ftruncate(fd, end - written)
            raise _disk_full()
    finally:
        os.close(fd)


def _replace_tail(scanner: Scanner, lines: bytes) -> None:
    fd, size = os.open(scanner.path, os.O_WRONLY), scanner.offset + len(scanner.tail)
    try:
        if os.pwrite(fd, lines, scanner.offset) < len(lines):
            os.ftruncate(fd, size)
            os.pwrite(fd, scanner.tail, scanner.offset)
            raise _disk_full()
        os.ftruncate(fd, scanner.offset + len(lines))
    finally:
        os.close(fd)


def _ends_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) == b"\n"


def _disk_full() -> OSError:
    return OSError(errno.ENOSPC, "the disk is full")


def _lines(path: Path, columns: tuple[str, ...]) -> Iterator[bytes]:
    header = fmt.encode_header(columns)
    if len(header) > fmt.MAX_RECORD_BYTES:
        raise LogError(fmt.LINE_LIMIT)
    places = {name: place for place, name in enumerate(columns)}
    for entry in scan(path):
        if isinstance(entry, Event):
            yield _comment(entry)
        elif isinstance(entry, Damage):
            yield encode_damage(entry)
        else:
            yield header
            header = b""
            for line in entry.widened(places):
                yield encode_damage(line) if isinstance(line, Damage) else line
    yield header


def _comment(event: Event) -> bytes:
    if event.kind == "text":
        return fmt.encode_text(event.fields["text"])
    kind = {} if event.kind == "start" else {"event": event.kind}
    return fmt.encode_event(kind | event.fields)
