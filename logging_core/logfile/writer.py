"""Writes rows and events to one log."""

import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orjson import Fragment, dumps

from explog.logging_core.guard import Guard, say
from explog.logging_core.logfile import format as fmt
from explog.logging_core.logfile.appender import Appender
from explog.logging_core.logfile.locks import Lock
from explog.logging_core.logfile.rewrite import append_as_guest, rewrite
from explog.logging_core.values import plain_values

EMPTY = Fragment(b"")
"""Stands for a count that was not measured. orjson writes it as nothing."""

Count = int | float | Fragment
Counts = tuple[Count, Count, Count, Count, Count, Count]

_NUMBER_BYTES = b"0123456789.,-+e"
# A loop that makes a new bad key each step must not flood the terminal.
_MAX_REFUSALS = 20

_open_writers: "weakref.WeakSet[LogWriter]" = weakref.WeakSet()


class LogWriter:
    """The one writer of a log. A row is with the operating system when `write` returns.

    A forked child, a signal handler that interrupts `write`, and a caller after `close` cannot
    know which header is in force. They write as guests: rows that name their own columns.
    """

    def __init__(
        self,
        appender: Appender,
        file_lock: Lock,
        columns: tuple[str, ...] = (),
        ragged: bool = False,
    ) -> None:
        self.path = appender.path
        self.lock = appender.lock
        self._appender = appender
        self._file_lock = file_lock
        self._ragged = ragged
        self._guest = self._busy = False
        self._refused: set[str] = set()
        self._set_columns(fmt.ordered_columns(columns))
        self._header_due = self.columns != columns
        self._headed = bool(columns)
        _open_writers.add(self)

    def write(
        self, counts: Counts, values: Mapping[str, Any], phases: Mapping[str, float] | None = None
    ) -> bytes:
        """Write one row from its six fixed cells, values and seconds by phase. Return its line."""
        with self.lock:
            if self._busy:
                return self._write_as_guest(counts, values, phases)
            try:
                self._busy = True
                # The fast path, for finite numbers under known names: their JSON array is their
                # CSV row, and orjson formats it ten times as fast as `repr`.
                try:
                    cells = self._no_values | values
                    times = self._no_phases | phases if phases else self._no_phases
                    array = dumps([*counts, *times.values(), *cells.values()])
                except TypeError:
                    array = b""
                if (
                    array.translate(None, _NUMBER_BYTES) != b"[]"
                    or len(cells) + len(times) != self._width
                    or self._header_due
                ):
                    return self._write_any(counts, values, phases)
                line = array[1:-1] + b"\n"
                self._appender.append(line)
                return line
            finally:
                self._busy = self._guest

    def cells(
        self, counts: Counts, values: Mapping[str, Any], phases: Mapping[str, float] | None
    ) -> dict[str, fmt.Value]:
        """Return the cells that `write` makes of these arguments, without the empty ones."""
        fixed = zip(fmt.FIXED_COLUMNS, counts, strict=True)
        row: dict[str, fmt.Value] = {k: v for k, v in fixed if not isinstance(v, Fragment)}
        row.update({fmt.phase_column(name): seconds for name, seconds in (phases or {}).items()})
        row.update(sorted(plain_values(values, self.refuse).items()))
        return row

    def event(self, kind: str, **fields: Any) -> None:
        self.comment(fmt.encode_event({"event": kind, **fields}))

    def comment(self, lines: bytes) -> None:
        if len(lines) > fmt.MAX_RECORD_BYTES:
            self.refuse("a comment", f"a line has at most {fmt.MAX_RECORD_BYTES >> 20} MB")
            return
        with self.lock:
            if self._guest:
                append_as_guest(self.path, lines)
            else:
                self._appender.append(lines, rows=0)

    def refuse(self, key: str, reason: str) -> None:
        """Say, once for each key, that it is left out."""
        if key not in self._refused and len(self._refused) < _MAX_REFUSALS:
            self._refused.add(key)
            say(f"{key!r} is not logged: {reason}")

    def close(self, finished: bool = True) -> None:
        """Let go of the log. If it is `finished`, first bring its rows under one header."""
        with self.lock:
            if self._guest:
                return
            if finished and not self._headed:
                self._appender.append(fmt.encode_header(fmt.FIXED_COLUMNS), rows=0)
            self._guest = self._busy = True
            if self._appender.close() and finished:
                with Guard(f"{self.path} is whole, but keeps more than one header line"):
                    had_guests = self.path.stat().st_size != self._appender.size
                    if self._ragged or had_guests:
                        rewrite(self.path)
            self._file_lock.release()

    def _write_any(
        self, counts: Counts, values: Mapping[str, Any], phases: Mapping[str, float] | None
    ) -> bytes:
        row = self.cells(counts, values, phases)
        known = set(self.columns)
        new = [name for name in row if name not in known]
        room = max(fmt.MAX_COLUMNS - len(known), 0)
        for name in new[room:]:
            self.refuse(name, f"a log has at most {fmt.MAX_COLUMNS:,} columns")
        if new[:room]:
            self._header_due = True
            self._set_columns(fmt.ordered_columns([*self.columns, *new[:room]]))
        line = self._encode(row, self.columns)
        if not self._header_due:
            self._appender.append(line)
        elif self._appender.append(fmt.encode_header(self.columns) + line):
            self._ragged |= self._headed
            self._headed, self._header_due = True, False
        return line

    def _write_as_guest(
        self, counts: Counts, values: Mapping[str, Any], phases: Mapping[str, float] | None
    ) -> bytes:
        row = self.cells(counts, values, phases)
        columns = fmt.ordered_columns(row)
        line = self._encode(row, columns)
        self.event("row", columns=columns, cells=line[:-1].decode())
        self._ragged = True
        return line

    def _encode(self, row: dict[str, fmt.Value], columns: tuple[str, ...]) -> bytes:
        line = fmt.encode_row(map(row.get, columns))
        if len(line) <= fmt.MAX_RECORD_BYTES:
            return line
        self.refuse("the text of a row", f"a line has at most {fmt.MAX_RECORD_BYTES >> 20} MB")
        return self._encode({k: v for k, v in row.items() if not isinstance(v, str)}, columns)

    def _set_columns(self, columns: tuple[str, ...]) -> None:
        rest = columns[len(fmt.FIXED_COLUMNS) :]
        phases = (phase for phase in map(fmt.column_phase, rest) if phase is not None)
        self._no_phases: Any = dict.fromkeys(phases, EMPTY)
        self._no_values: Any = dict.fromkeys(rest[len(self._no_phases) :], EMPTY)
        self._width = len(rest)
        self.columns = columns

    def _become_guest(self) -> None:
        self._guest = self._busy = True
        self.lock = threading.RLock()  # Another thread may have held the old one at the fork.
        self._appender.abandon()


def guest_writer(path: Path) -> LogWriter:
    """Return a writer that adds to a log which another process owns."""
    appender = Appender(path)
    appender.close()
    writer = LogWriter(appender, Lock(path))
    writer._become_guest()
    return writer


def _after_fork() -> None:
    for writer in list(_open_writers):
        writer._become_guest()


os.register_at_fork(after_in_child=_after_fork)
