"""Replaces a log by the same rows and comments under one header, for any CSV reader."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from explog.logging_core.errors import LogError
from explog.logging_core.guard import Guard
from explog.logging_core.logfile import format as fmt
from explog.logging_core.logfile.entries import Damage, Event, Rows
from explog.logging_core.logfile.locks import Lock, state_folder
from explog.logging_core.logfile.scanner import encode_damage, scan

_secondary_guard = Guard("a row from outside the log's own process could not be written")
_threads_inside: set[tuple[int, int, Path]] = set()


def rewrite(path: Path) -> None:
    """Replace the log atomically. If this raises, the original stays."""
    path = path.resolve()
    draft = draft_path(path)
    with _no_replacement(path):
        try:
            with draft.open("wb") as file:
                layouts = dict.fromkeys(e.columns for e in scan(path) if isinstance(e, Rows))
                columns = fmt.ordered_columns(name for layout in layouts for name in layout)
                file.writelines(_lines(path, columns))
                file.flush()
                os.fsync(file.fileno())
            draft.chmod(path.stat().st_mode)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def draft_path(path: Path) -> Path:
    """Return where a file is prepared that must appear at `path` whole or not at all."""
    return state_folder(path) / f"{path.name}.draft"


def append_as_secondary(path: Path, lines: bytes) -> None:
    """Append comment lines to a log that this process does not own."""
    with _secondary_guard, _no_replacement(path.resolve()):
        fd = os.open(path, os.O_WRONLY | os.O_APPEND)
        try:
            if (written := os.write(fd, lines)) < len(lines):
                # Half a comment would swallow the owner's next row.
                if (end := os.lseek(fd, 0, os.SEEK_CUR)) == os.fstat(fd).st_size:
                    os.ftruncate(fd, end - written)
                raise OSError("the disk is full")
        finally:
            os.close(fd)


@contextmanager
def _no_replacement(path: Path) -> Iterator[None]:
    thread = (os.getpid(), threading.get_ident(), path)
    if thread in _threads_inside:
        # A signal handler cannot wait for the call that it interrupted, so it calls that off.
        draft_path(path).unlink(missing_ok=True)
        yield
        return
    lock = Lock(state_folder(path) / f"{path.name}.rewrite")
    try:
        _threads_inside.add(thread)
        lock.acquire(wait=True)
        yield
    finally:
        lock.release()
        _threads_inside.discard(thread)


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
