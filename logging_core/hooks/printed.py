"""Watches stdout, stderr and `logging` for metrics, at the moment that they are written."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from explog.logging_core.active import output
from explog.logging_core.console.reader import MAX_LINE_LENGTH, LineReader
from explog.logging_core.dynamo import dynamo_skip_recursive
from explog.logging_core.guard import Guard, muted, say
from explog.logging_core.hooks.columns import Columns, Report
from explog.logging_core.hooks.streams import Listener, Streams
from explog.logging_core.hooks.taps import Depth, Function, Tap
from explog.logging_core.patching import Patches

# Of one huge write only the end is read, since a step keeps the last value of each name anyway.
MAX_WRITE_LENGTH = 4 * MAX_LINE_LENGTH
# Room for a line about each of ImageNet's classes.
MAX_COLUMNS = 1500

Read = Callable[[str, bool], None]
"""Takes a whole line, and whether it is a progress bar's."""
SawError = Callable[[BaseException | None], None]
"""Takes the exception that the script writes about, or handles as it writes."""

_say_once = functools.cache(say)
_installed: list[Streams] = []
_logging = Depth()
"""Whether this thread is in a `logging` handler. Its record is read, and not its output."""


def install(
    patches: Patches,
    report: Report | None,
    patterns: Sequence[str],
    written: Mapping[Any, str],
    keeps_output: bool,
    saw_error: SawError = lambda _: None,
) -> None:
    """Call `report` with the `printed/...` values of each line, on the thread that writes it.

    `written` has text that a stream has already taken, and that is read first.
    """
    tap = Tap(patches, "printed metrics are no longer captured")
    guard = tap.guard
    read = _reader(report, patterns) if report else None
    kept = output.install(patches) if keeps_output else None

    def listen() -> Listener:
        line = _Line()

        def listener(text: str) -> None:
            if (error := sys.exc_info()[1]) is not None:
                saw_error(error)
            if kept and not kept.guard.failed:
                with kept.guard:
                    kept.add(line, text)
            if read and not (_logging.depth or guard.failed):
                with guard:
                    line.add(text, read)

        return listener

    if read or kept:
        _installed.append(Streams(listen, patches, written))
        patches.on_undo(_installed.clear)
    if read:
        tap.wrap("logging", "Handler.handle", lambda f: _wrap_handle(f, read, saw_error, guard))


def watch_reopened() -> None:
    """Watch a stdout or stderr that the script has replaced."""
    for streams in _installed:
        streams.follow()


def _reader(report: Report, patterns: Sequence[str]) -> Read:
    columns, lines = Columns("printed", MAX_COLUMNS, report), LineReader(patterns)

    def read(line: str, redrawn: bool) -> None:
        if line and (metrics := lines.read(line, redrawn)):
            columns.report(metrics, line=metrics)
        elif lines.left_out:
            _say_once(f"a line of over {MAX_LINE_LENGTH:,} characters is not read for metrics")

    return read


class _Line(threading.local):
    """The line that this thread is writing to one stream."""

    text = ""
    redrawn = False

    def add(self, piece: str, read: Read) -> None:
        if len(piece) > MAX_WRITE_LENGTH:
            self.text, piece = "", _end_of(piece)
        text, redrawn = self.text + piece, self.redrawn
        if "\r" in piece:
            text = text.replace("\r\n", "\n")
            redrawn = redrawn or "\r" in text
            text = text.replace("\r", "\n")
        lines = text.split("\n")
        rest = lines.pop()
        self.text = rest[: MAX_LINE_LENGTH + 1]
        for line in lines:
            read(line, redrawn)
        if redrawn:  # A bar's line ends only when the next is drawn, which is in a later step.
            read(rest, redrawn)
            wiped = lines and lines[-1].isspace() and not rest  # To make room for ordinary text.
            self.redrawn = not (wiped or piece.endswith("\n"))


def _wrap_handle(original: Function, read: Read, saw_error: SawError, guard: Guard) -> Function:
    seen: weakref.WeakSet[Any] = weakref.WeakSet()

    @dynamo_skip_recursive
    def read_record(record: Any) -> None:
        with guard:
            # A queue's listener handles copies of records that were read when they were put in.
            if record in seen or record.thread not in (None, threading.get_ident()):
                return
            seen.add(record)
            if not muted.depth and record.name != "experiment_logger":
                saw_error(record.exc_info[1] if isinstance(record.exc_info, tuple) else None)
                for line in _end_of(_message(record)).splitlines():
                    read(line, False)

    def handle(self: Any, record: Any) -> Any:
        _logging.depth += 1
        try:
            emitted = original(self, record)
        finally:
            _logging.depth -= 1
        if emitted and not guard.failed:
            read_record(record)
        return emitted

    # Handlers such as loguru's find the caller as the first frame outside `logging`'s own file.
    handle.__code__ = handle.__code__.replace(co_filename=original.__code__.co_filename)
    return handle


def _end_of(text: str) -> str:
    if len(text) <= MAX_WRITE_LENGTH:
        return text
    _say_once(f"of one write, only the last {MAX_WRITE_LENGTH:,} characters are read for metrics")
    return "\n" + text[-MAX_WRITE_LENGTH:].partition("\n")[2]


def _message(record: Any) -> str:
    """Return a record's text, if possible without formatting its arguments a second time."""
    with suppress(TypeError, ValueError, KeyError):  # `logging` has complained of these itself.
        return str(getattr(record, "message", None) or record.getMessage())
    return ""
