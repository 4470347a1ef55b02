"""Watches stdout, stderr and `logging`, at the moment that they are written to.

The streams stay the objects and the files that they are. Amid training, a line that differs from an
earlier one only in its digits waits for the next batch of rows: read in a batch, it costs a third.
"""

import functools
import gc
import io
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from explog.logging_core.active import output
from explog.logging_core.active.columns import Columns, Report, Values
from explog.logging_core.console.lines import DIGITS_AS_ZERO, MAX_SHAPE_LENGTH, MAX_SHAPES, Metrics
from explog.logging_core.console.reader import MAX_LINE_LENGTH, LineReader
from explog.logging_core.dynamo import dynamo_skip_frame, dynamo_skip_recursive
from explog.logging_core.guard import Guard, muted, say
from explog.logging_core.patching import FAILED, Around, Depth, Function, Patches, Wrapper

if TYPE_CHECKING:
    from explog.logging_core.active.training import Training
    from explog.logging_core.hooks.clues import Clues

# Of one huge write only the end is read, since a step keeps the last value of each name anyway.
MAX_WRITE_LENGTH = 4 * MAX_LINE_LENGTH
# Room for a line about each of ImageNet's classes.
MAX_COLUMNS = 1500
# More pieces of text than a loop writes between two batches of rows.
_MAX_WAITING = 4096
# A progress bar that has grown says nothing new.
_BAR = " #▏▎▍▌▋▊▉█".encode()

Read = Callable[[str, bool], bool]
"""Takes a whole line, and whether it is a progress bar's. Tells whether the line may wait."""
Listener = Callable[[str], None]

_say_once = functools.cache(say)


class Console:
    def __init__(
        self,
        report: Report | None,
        patterns: Sequence[str] = (),
        saw_error: Callable[[BaseException | None], None] = lambda _: None,
    ) -> None:
        """Both functions are called on the thread that writes.

        Args:
            report: Gets the `printed/...` values of each line.
            saw_error: Gets the exception that the script writes about, or handles as it writes.
        """
        self.training: Training | None = None
        self.clues: Clues | None = None
        self._last = Metrics(), False
        """The last metrics that were read at once, and whether a `logging` record had them."""
        self._columns = report and Columns("printed", MAX_COLUMNS, report)
        self._lines, self._saw_error = LineReader(patterns), saw_error
        self._guard = Guard("printed metrics are no longer captured")
        self._kept: output.Output | None = None
        self._streams: _Streams | None = None
        self._in_handler = Depth()
        """A `logging` handler's record is read, and not its output."""
        self._records: set[weakref.ref[Any]] = set()
        """Those that were read. A `WeakSet` would make four calls of Python for each."""
        self._shapes: dict[bytes, bool] = {}
        """Those that were seen amid training, and whether their lines may wait."""
        self._waiting: dict[int, tuple[str, bool, Values]] = {}
        """The lines that wait, each with the empty values that hold its place in the step."""

    def watch(self, patches: Patches, written: Mapping[Any, str], keeps_output: bool) -> None:
        """`written` has text that a stream has already taken, and that is read first."""
        if keeps_output:
            self._kept = output.install(patches)
        if keeps_output or self._columns:
            self._streams = _Streams(self._listen, patches, written)
            patches.on_undo(lambda: setattr(self, "_streams", None))
            patches.at_fork("after_in_child", self._waiting.clear)

    def follow(self) -> None:
        """Watch a stdout or stderr that the script has replaced."""
        if self._streams is not None:
            self._streams.follow()

    def catch_up(self) -> None:
        """Read and keep the lines that wait."""
        if self._waiting:
            with self._guard:
                self._read_waiting()
        if (kept := self._kept) and kept.queue and not kept.guard.failed:
            with kept.guard:
                kept.write_queue()

    def handle(self, handler: Any, record: Any) -> Around:
        self._in_handler.depth += 1
        try:
            emitted = yield
        finally:
            self._in_handler.depth -= 1
        if not emitted or emitted is FAILED or self._guard.failed:
            return
        # A queue's listener handles copies of records that were read when they were put in.
        reference = weakref.ref(record, self._records.discard)
        if reference in self._records or record.thread not in (None, threading.get_ident()):
            return
        self._records.add(reference)
        if not muted.depth and record.name != "experiment_logger":
            told = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
            if told is not None or sys.exc_info()[1] is not None:
                self._saw_error(told)
            try:
                for line in _end_of(_message(record)).splitlines():
                    self._read(line, False, is_record=True)
            except Exception as error:  # noqa: BLE001
                self._guard.contain(error)

    def _listen(self) -> Listener:
        line, kept, guard, read = _Line(), self._kept, self._guard, self._read

        def listener(text: str) -> None:
            if (handled := sys.exc_info()[1]) is not None:
                self._saw_error(handled)
            if not text:
                return
            may_wait = False
            try:
                if self._in_handler.depth:
                    may_wait = self._may_wait(text)
                elif line.redrawn or len(line.text) > MAX_LINE_LENGTH:
                    may_wait = line.add(text, read)
                elif text == "\n":  # These two spare what `print` writes the general way.
                    whole, line.text = line.text, ""
                    may_wait = read(whole, False)
                elif text.isprintable():
                    line.text, may_wait = line.text + text, True
                else:
                    may_wait = line.add(text, read)
            except Exception as error:  # noqa: BLE001
                guard.contain(error)
            if kept and not kept.guard.failed:
                try:
                    kept.queue.append((line, text))
                    if not may_wait or len(kept.queue) > _MAX_WAITING:
                        kept.write_queue()
                except Exception as error:  # noqa: BLE001
                    kept.guard.contain(error)

        return listener

    def _may_wait(self, text: str) -> bool:
        """Anything new is kept at once, since it may be the last that a crashing script says."""
        if not (self.training and self.training.is_steady()) or len(text) > MAX_SHAPE_LENGTH:
            return False
        shape = text.encode("utf-8", "replace").translate(DIGITS_AS_ZERO, _BAR)
        if (may_wait := self._shapes.get(shape)) is not None:
            return may_wait
        if len(self._shapes) >= MAX_SHAPES:
            self._shapes.clear()
        self._shapes[shape] = True
        return False

    def _read(self, line: str, redrawn: bool, is_record: bool = False) -> bool:
        may_wait = self._may_wait(line)
        if not (line and self._columns) or self._guard.failed:
            return may_wait
        if may_wait and self.training:
            values = Values()
            self._waiting[id(values)] = line, redrawn, values
            self.training.note_values(values)
            return True
        if self._waiting:
            self._read_waiting()
        metrics = self._lines.read(line, redrawn)
        if self.clues and self.clues.add_to_line(line, metrics, redrawn):
            self._shapes[line.encode("utf-8", "replace").translate(DIGITS_AS_ZERO, _BAR)] = False
        if metrics and self._last != (metrics, not is_record):  # A script may log and print it.
            is_repeated = metrics == self._last[0] and self.training and self.training.has_paused()
            if is_repeated and not any(clue.split for clue in metrics.clues.values()):
                metrics.clues = self._last[0].clues  # It is still about the same data.
            self._last = metrics, is_record
            self._columns.report(metrics, line=metrics)
        elif self._lines.left_out:
            _say_once(f"a line of over {MAX_LINE_LENGTH:,} characters is not read for metrics")
        if self.training and self.training.variables and not redrawn:
            self.training.variables.read()
        return False

    def _read_waiting(self) -> None:
        """It needs no lock: a line waits until it has been read, and may be read twice."""
        waiting, columns, clues = self._waiting, self._columns, self.clues
        for key, (line, redrawn, values) in waiting.copy().items():
            if key in waiting and columns:
                metrics = self._lines.read(line, redrawn)
                if clues and clues.repeated:
                    clues.add_again(line, metrics, redrawn)
                if metrics:
                    columns.fill(values, metrics, metrics)
            waiting.pop(key, None)


def as_part_of_logging(wrap: Wrapper) -> Wrapper:
    """Handlers such as loguru's find the caller as the first frame outside `logging`'s own file."""

    def disguise(original: Function, guard: Guard) -> Function:
        wrapper = wrap(original, guard)
        wrapper.__code__ = wrapper.__code__.replace(co_filename=original.__code__.co_filename)
        return dynamo_skip_frame(wrapper)

    return disguise


class _Line(threading.local):
    """The line that this thread is writing to one stream."""

    text = ""
    redrawn = False

    def add(self, piece: str, read: Read) -> bool:
        """Tell whether all that this piece has drawn may wait."""
        if len(piece) > MAX_WRITE_LENGTH:
            self.text, piece = "", _end_of(piece)
        text, redrawn = self.text + piece, self.redrawn
        if "\r" in piece:
            text = text.replace("\r\n", "\n")
            redrawn = redrawn or "\r" in text
            text = text.replace("\r", "\n")
        *lines, rest = text.split("\n")
        wiped = bool(lines) and lines[-1].isspace() and not rest  # To make room for other text.
        if self.redrawn and lines[:1] == [self.text]:  # It was read when it was drawn.
            del lines[0]
        self.text = rest[: MAX_LINE_LENGTH + 1]
        if redrawn:  # A bar's line ends only when the next is drawn, which is in a later step.
            lines.append(rest)
            self.redrawn = not (wiped or piece.endswith("\n"))
        return all([read(line, redrawn) for line in lines])  # noqa: C419


class _Writes(threading.local):
    count = 0


class _Write(functools.partial[Any]):
    """Stands in for a stream's `write`, and pickles as that method does."""

    stream: Callable[[], Any]

    def __reduce__(self) -> Any:
        return getattr, (self.stream(), "write")


class _Streams:
    """Shadows `write` on each object that the script has as `sys.stdout` or `sys.stderr`."""

    def __init__(
        self, listen: Callable[[], Listener], patches: Patches, written: Mapping[Any, str]
    ) -> None:
        """`listen` makes a stream's listener, which first gets what is `written` to that stream."""
        self._listen = listen
        self._guard = Guard("stdout or stderr is not captured")
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._writes = _Writes()
        self._is_on = True
        patches.on_undo(lambda: setattr(self, "_is_on", False))
        for stream in (sys.stdout, sys.stderr):
            with self._guard:
                if stream is not None and stream not in self._watched:
                    write = self._shadow(stream, stream.write, written.get(stream, ""))
                    patches.set(stream, "write", functools.update_wrapper(write, stream.write))
                    if isinstance(stream, io.TextIOWrapper):
                        self._follow_wrappers(stream.buffer, patches)

    def follow(self) -> None:
        """Watch what the script has put in their place, unless that is to hide its output."""
        for stream in (sys.stdout, sys.stderr):
            if type(stream) is io.TextIOWrapper and stream in self._watched:
                continue
            # These errors say that it is closed, or can take no attribute of ours.
            with self._guard, suppress(AttributeError, StopIteration, TypeError, ValueError):
                is_new = stream not in self._watched and not isinstance(stream, io.StringIO)
                if is_new and getattr(stream, "name", "") != os.devnull:
                    self._watch(stream)

    def _watch(self, stream: Any) -> None:
        # A strong reference would put off a dropped file's closing until a garbage collection.
        reference, attributes, kind = weakref.ref(stream), vars(stream), type(stream)
        method = next(vars(base)["write"] for base in kind.__mro__ if "write" in vars(base))
        bind = getattr(method, "__get__", lambda *_: method)  # It may be a class method.

        @dynamo_skip_frame
        def original(*args: Any, **kwargs: Any) -> Any:
            return 0 if (alive := reference()) is None else bind(alive, kind)(*args, **kwargs)

        attributes["write"] = self._shadow(stream, attributes.get("write", original))

    def _shadow(self, stream: Any, original: Any, written: str = "") -> Callable[..., Any]:
        listener, writes = self._listen(), self._writes
        is_file, is_tee = type(stream) is io.TextIOWrapper, False
        self._watched.add(stream)
        listener(written)

        @dynamo_skip_recursive
        def write(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_tee
            writes.count = count = writes.count + 1
            result = original(*args, **kwargs)
            # What a tee passes on is read in the stream that it passes it to.
            is_tee = not is_file and (is_tee or writes.count != count)
            if self._is_on and not (is_tee or muted.depth) and args and isinstance(args[0], str):
                listener(args[0])
            return result

        shadow = _Write(write)
        shadow.stream = weakref.ref(stream)
        return shadow

    def _follow_wrappers(self, buffer: Any, patches: Patches) -> None:
        """Watch an `io.TextIOWrapper(sys.stdout.buffer)` from its first line on."""
        original = buffer.readable

        @dynamo_skip_recursive
        def readable() -> Any:  # A new wrapper asks this of the buffer that it already refers to.
            with self._guard:
                for each in gc.get_referrers(buffer):
                    if type(each) is io.TextIOWrapper and each not in self._watched:
                        self._watch(each)
            return original()

        patches.set(buffer, "readable", readable)


def _end_of(text: str) -> str:
    if len(text) <= MAX_WRITE_LENGTH:
        return text
    _say_once(f"of one write, only the last {MAX_WRITE_LENGTH:,} characters are read for metrics")
    return "\n" + text[-MAX_WRITE_LENGTH:].partition("\n")[2]


def _message(record: Any) -> str:
    """Return a record's text, if possible without formatting its arguments a second time."""
    try:
        return str(getattr(record, "message", None) or record.getMessage())
    except (TypeError, ValueError, KeyError):  # `logging` has complained of these itself.
        return ""
