"""An open log in this process: it numbers rows, and passes them on to in-line sinks."""

import math
import os
import time
from collections.abc import Mapping
from typing import Any

from explog.logging_core.delivery.contained import ContainedSink, SinkSteps
from explog.logging_core.delivery.external_logger import RunLog
from explog.logging_core.exiting import last_signal
from explog.logging_core.guard import Guard, muted
from explog.logging_core.log.entries import Event
from explog.logging_core.log.opening import Progress
from explog.logging_core.log.writer import EMPTY, Counts, LogWriter
from explog.logging_core.runs.endings import Ending, after_signal
from explog.logging_core.timing.phases import NANOSECONDS


def moment_of(unix_time: float) -> int:
    return time.perf_counter_ns() - round((time.time() - unix_time) * NANOSECONDS)


class Recorder:
    """What a `ModelTrainerLog` and automatic capture have in common.

    Moments are nanoseconds of `time.perf_counter_ns`.
    """

    def __init__(self, writer: LogWriter, progress: Progress, started: int) -> None:
        self.writer = writer
        self.info = progress.info
        self.origin = started - round(progress.elapsed * NANOSECONDS)
        """The moment at which the log's cumulative time would have been 0."""
        self.resumed = progress.has_rows
        self.step = progress.step
        self.has_steps = progress.has_timed_rows
        """Whether anything but calls of `explog.log` makes steps."""
        self.sinks: list[ContainedSink] = []
        self._sink_steps = SinkSteps()
        self.waiting: dict[str, Any] = {}
        """Values that go into the next timed row."""
        self.failure: Ending | None = None
        """How the training ended, if badly. It holds though the script goes on and exits with 0."""
        self._pid = os.getpid()

    def elapsed(self) -> float:
        return (time.perf_counter_ns() - self.origin) / NANOSECONDS

    def write(
        self, counts: Counts, values: Mapping[str, Any], phases: Mapping[str, float] | None = None
    ) -> bytes:
        """Write a row and hand it to the in-line sinks. Return its line."""
        with self.writer.lock:
            line = self.writer.write(counts, values, phases)
            # A sink that logs is muted, or it would call itself for ever.
            if self.sinks and self._pid == os.getpid() and not muted.depth:
                self._sink_steps.place(self.writer.cells(counts, values, phases), time.time())
                for sink in self.sinks:
                    sink.log.path = self.writer.path
                    self._sink_steps.send_to_object(sink)
        return line

    def write_values(self, values: Mapping[str, Any], step: int) -> None:
        """Write a row that has no timings."""
        self.write((EMPTY, self.elapsed(), EMPTY, EMPTY, step, EMPTY), values)

    def event(self, kind: str, /, **fields: Any) -> None:
        """Write an event, and keep `info` up to date with it."""
        self.writer.event(kind, **fields)
        self.info.add(event := Event(kind, fields))
        if self.sinks and self._pid == os.getpid():
            with self.writer.lock:  # A checkpoint may be saved on another thread.
                self._sink_steps.tell(event, self.sinks)

    def step_for_call(self) -> int:
        """Return the step of an `explog.log` call, which begins one if nothing else does."""
        with self.writer.lock:
            self.step += not self.has_steps
            return self.step

    def add_value(self, key: str, value: float, step: int) -> None:
        """Put a value into the next row. If that row has one already, write the earlier one now."""
        if self._pid != os.getpid():  # A forked child may never write another row.
            self.write_values({key: value}, step)
            return
        with self.writer.lock:
            if key in self.waiting:
                self.write_values(self.take_waiting(), step)
            self.waiting[key] = value

    def take_waiting(self) -> dict[str, Any]:
        with self.writer.lock:
            waiting, self.waiting = self.waiting, {}
        return waiting if self._pid == os.getpid() else {}

    def add_sink(self, sink: object) -> None:
        if not self.sinks:
            self._sink_steps = SinkSteps()
            with Guard("sinks may number the steps otherwise than the summary"):
                self._sink_steps.catch_up(self.writer.path)
        contained = ContainedSink(sink, RunLog(self.writer.path, self._sink_steps.start_time))
        contained.set_runtime_args(self.info.sink_args())
        self.sinks.append(contained)

    def add_args(self, args: dict[str, Any]) -> None:
        if any(self.info.args.get(key, ...) != value for key, value in args.items()):
            self.event("args", args=args)
            for sink in self.sinks if self._pid == os.getpid() else ():
                sink.update_runtime_args(self.info.sink_args())

    def flush(self) -> None:
        if waiting := self.take_waiting():
            self.write_values(waiting, self.step)

    def with_signals(self, ending: Ending, since: int, until: float = math.inf) -> Ending:
        """Return an ending with what the signals between two moments make of it."""
        if (handled := last_signal()) is None or not since <= handled.moment <= until:
            return ending
        elapsed = (handled.moment - self.origin) / NANOSECONDS
        return after_signal(ending, self.writer.path, handled.name, elapsed)

    def close_sinks(self, ending: Mapping[str, Any]) -> None:
        with self.writer.lock:  # Another thread may be inside a sink.
            sinks, self.sinks = self.sinks, []
        for sink in sinks:
            sink.set_status(ending["status"], ending["exit_code"])
            sink.close()
