"""Replaces a log by the same rows and comments under one header, for any CSV reader."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path

from explog.logging_core.guard import Guard
from explog.logging_core.logfile import format as fmt
from explog.logging_core.logfile.entries import Damage, Event, Rows
from explog.logging_core.logfile.locks import Lock, state_folder
from explog.logging_core.logfile.scanner import encode_damage, scan

_guest_guard = Guard("a row from outside the log's own process could not be written")


def rewrite(path: Path) -> None:
    """Replace the log atomically. If this raises, the original stays."""
    path = path.resolve()
    draft = state_folder(path) / f"{path.name}.draft"
    with _no_replacement(path):
        layouts = dict.fromkeys(e.columns for e in scan(path) if isinstance(e, Rows))
        columns = fmt.ordered_columns(name for layout in layouts for name in layout)
        try:
            with draft.open("wb") as file:
                file.writelines(_lines(path, columns))
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def append_as_guest(path: Path, lines: bytes) -> None:
    """Append comment lines to a log that this process does not own."""
    with _guest_guard, _no_replacement(path.resolve()), path.open("ab") as file:
        file.write(lines)


@contextmanager
def _no_replacement(path: Path) -> Iterator[None]:
    lock = Lock(state_folder(path) / f"{path.name}.rewrite")
    lock.acquire(wait=True)
    try:
        yield
    finally:
        lock.release()


def _lines(path: Path, columns: tuple[str, ...]) -> Iterator[bytes]:
    header = fmt.encode_header(columns)
    for entry in scan(path):
        if isinstance(entry, Event):
            yield _comment(entry)
        elif isinstance(entry, Damage):
            yield encode_damage(entry)
        else:
            yield header
            header = b""
            yield from _widened(entry, columns)
    yield header


def _comment(event: Event) -> bytes:
    if event.kind == "text":
        return fmt.encode_text(event.fields["text"])
    kind = {} if event.kind == "start" else {"event": event.kind}
    return fmt.encode_event(kind | event.fields)


def _widened(rows: Rows, columns: tuple[str, ...]) -> Iterator[bytes]:
    places = {name: index for index, name in enumerate(rows.columns)}
    arrange = itemgetter(*(places.get(name, -1) for name in columns))
    for record in filter(None, rows.records()):
        cells = fmt.split_cells(record)
        if len(cells) != len(rows.columns) and isinstance(
            bad := rows.decode_record(record), Damage
        ):
            yield encode_damage(bad)
        else:
            yield b",".join(arrange([*cells, b""])) + b"\n"
