"""The run that a process logs to: its log, and what the script's own calls write into it.

It is the same under `explog run` and for a `ModelTrainerLog` on its own. Under `explog run` it also
has a `record` of the config and sources, and a `training` that turns the hooks' events into steps.
Moments are nanoseconds of `time.perf_counter_ns`.
"""

import math
import os
import struct
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explog.logging_core.active.media import MediaKeeper
from explog.logging_core.delivery.contained import ContainedSink, SinkSteps
from explog.logging_core.delivery.external_logger import RunLog
from explog.logging_core.dynamo import dynamo_skip_recursive
from explog.logging_core.exiting import (
    at_child_exit,
    is_loader_worker,
    last_signal,
    parent_pid,
)
from explog.logging_core.guard import Guard, muted
from explog.logging_core.log.entries import Event
from explog.logging_core.log.events import Ending, Facts
from explog.logging_core.log.opening import Progress, check_folder, open_log
from explog.logging_core.log.paths import new_experiment_id
from explog.logging_core.log.reader import RunInfo
from explog.logging_core.log.values import Content, NamedMedia
from explog.logging_core.log.writer import EMPTY, Counts, LogWriter, secondary_writer
from explog.logging_core.masking import mask_args, mask_own_command
from explog.logging_core.names import TIMER_PREFIX
from explog.logging_core.provenance import git_state, host_facts
from explog.logging_core.runs.endings import after_signal
from explog.logging_core.runs.scores import StepScores, note_new_scores
from explog.logging_core.timing.clocks import gpu_in_use
from explog.logging_core.timing.phases import NANOSECONDS, PhaseTotals, Times

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from explog.logging_core.active.record import Record
    from explog.logging_core.active.training import Training
    from explog.logging_core.steps.events import Timeline

# The facts that a process's next run has too.
_PROCESS_FACTS = (
    *("clock", "device", "model_gpus", "versions", "hardware"),
    *("goals", "monitor", "tables"),
)


class _OpenTimers(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Timeline | PhaseTotals | None, str, float]] = []
        """A phase's timeline and the phase around it, or None, the timer's name and its start."""


class SharedStep:
    """A small file in which a process tells its loaders' workers its first and present step."""

    _STEPS = struct.Struct("qq")

    def __init__(self, folder: Path, pid: int) -> None:
        self._file = -1  # If there is none, each use fails with an `OSError`.
        with suppress(OSError):
            self._file = os.open(folder / f"{pid}.step", os.O_RDWR | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._file).atexit = False

    def tell(self, first: int, now: int) -> bool:
        """Return whether any worker has asked."""
        with suppress(OSError):
            os.pwrite(self._file, self._STEPS.pack(first, now), 0)
            return bool(os.pread(self._file, 1, self._STEPS.size))
        return False

    def ask(self) -> tuple[int, ...]:
        """Return both steps, which are 0 until they have been told."""
        with suppress(OSError, struct.error):
            if len(told := os.pread(self._file, self._STEPS.size + 1, 0)) <= self._STEPS.size:
                os.pwrite(self._file, b"?", self._STEPS.size)
            return self._STEPS.unpack_from(told)
        return 0, 0


class ActiveRun:
    writer: LogWriter
    info: RunInfo
    origin: int
    """The moment at which the log's cumulative time would have been 0."""

    def __init__(self, record: "Record | None" = None, parent: "ActiveRun | None" = None) -> None:
        """Make a run whose log opens at its first use, when the process's rank is known."""
        self.record = record
        self.training: Training | None = None
        self.is_open = False
        self.opened_at = Progress()
        self.step = 0
        self.has_steps = False
        """Whether anything but calls of `explog.log` makes steps."""
        self.has_phases = False
        """Whether `take_times` has anything to give."""
        self.waiting: dict[str, Any] = {}
        """Values that go into the next timed row."""
        self.failure: Ending | None = None
        """How the training ended, if badly. It holds though the script goes on and exits with 0."""
        self.sinks: list[ContainedSink] = []
        """The sink objects, which are called in line."""
        self.media = MediaKeeper(self)
        self._sink_steps = SinkSteps()
        self._facts: dict[str, Any] = {}
        self._trains = False
        self._scores: dict[int, StepScores] = {}
        self._timers, self._totals = _OpenTimers(), PhaseTotals()
        self._parent = parent
        self._for_parent: list[tuple[Mapping[str, Any], int | None]] = []
        """Values with their steps. None stands for the parent's first."""
        self._parents_step: SharedStep | None = None
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._opening = threading.RLock()

    # Opening and ending.

    @classmethod
    def alone(
        cls, expname: str, args: dict[str, Any], path: Path | None, append: bool
    ) -> "ActiveRun":
        """Open a run that has no supervisor. As in Caffe2, the name may lead with a folder."""
        place, name = os.path.split(expname)
        folder = (path.parent if path else Path(place)).absolute()
        check_folder(folder)
        experiment_id = new_experiment_id(name, folder, as_caffe2=folder == Path.cwd())
        facts = {
            "name": name,
            "experiment_id": experiment_id,
            "command": mask_own_command(sys.orig_argv),
            "args": mask_args(args),  # Again, with the secrets that only the command names.
            **host_facts(),
            "git": git_state(os.getcwd()),
            "rank": 0,
            "start_time": time.time(),
        }
        started = time.perf_counter_ns()
        path = folder / (path.name if path else f"{experiment_id}.log")
        return cls()._attach(*open_log(path, facts, append), started)

    @classmethod
    def beside(cls, path: Path, experiment_id: str, start_time: float) -> "ActiveRun":
        """Add rows to a log that another process has opened, and will end."""
        progress = Progress(RunInfo({"experiment_id": experiment_id, "rank": 0}), has_rows=True)
        return cls()._attach(secondary_writer(path), progress, moment_of(start_time))

    def open(self, start_time: float | None = None) -> "ActiveRun":
        with self._opening:
            if not self.is_open and self.record and self.training:
                writer, progress = self.record.open_log(start_time, self._trains)
                self._attach(writer, progress, moment_of(progress.info.job.facts["start_time"]))
                if self._facts:
                    self.event("facts", **self._facts)
                at_child_exit(self.training.finish, last=True)
                self.record.keep(self)
        return self

    def open_to_train(self, start_time: float | None = None) -> "ActiveRun":
        """Do as `open`. A job that has so far counted as an evaluation becomes a segment."""
        with self._opening:
            self._trains = True
            if self.open(start_time).info.is_evaluating and self.record:
                self.event("segment", trains_after_all=True)
                self.record.keep_sources(self)
        return self

    def _attach(self, writer: LogWriter, progress: Progress, started: int) -> "ActiveRun":
        self.writer, self.info, self.opened_at = writer, progress.info, progress
        writer.on_media = self.add_media
        self.origin = started - round(progress.elapsed * NANOSECONDS)
        self.step, self.has_steps, self.is_open = progress.step, progress.has_timed_rows, True
        return self

    def end(self, ending: Ending, moment: int | None = None) -> None:
        """End the log. A supervisor, which learns the exit status, has the last word."""
        self.flush()
        elapsed = self.elapsed() if moment is None else (moment - self.origin) / NANOSECONDS
        is_supervised = self.record is not None and self.record.is_supervised()
        self.writer.event("exit" if is_supervised else "end", **ending, elapsed=elapsed)
        self.writer.close(finished=not is_supervised)

    def with_signals(self, ending: Ending, since: int, until: float = math.inf) -> Ending:
        """Return an ending with what the signals between two moments make of it."""
        if (handled := last_signal()) is None or not since <= handled.moment <= until:
            return ending
        elapsed = (handled.moment - self.origin) / NANOSECONDS
        return after_signal(ending, self.writer.path, handled.name, elapsed)

    def successor(self, moment: int) -> "ActiveRun":
        """Open the run of this process's next training, which began at `moment`."""
        run = ActiveRun(self.record)
        run.training = self.training
        run._facts = {key: self._facts[key] for key in _PROCESS_FACTS if key in self._facts}
        run._facts["training"] = self._facts.get("training", 1) + 1
        started = time.time() - (time.perf_counter_ns() - moment) / NANOSECONDS
        run.open_to_train(started).has_steps = True
        return run

    def for_forked_child(self) -> "ActiveRun":
        """Return the child's run. It adds to this log, until it trains and gets one of its own."""
        child = ActiveRun(self.record, self if self.is_open else self._parent)
        self.record, self.training, self.has_phases = None, None, False
        return child

    # Rows and events.

    def elapsed(self) -> float:
        return (time.perf_counter_ns() - self.origin) / NANOSECONDS

    def write(
        self, counts: Counts, values: Mapping[str, Any], phases: Mapping[str, float] | None = None
    ) -> bytes:
        """Write a row and hand it to the sink objects. Return its line."""
        with self.writer.lock:
            # A sink that logs is muted, or it would call itself for ever.
            if has_sinks := self.sinks and self._pid == os.getpid() and not muted.depth:
                # The row's media, which follow it in the log, go by its step.
                self._sink_steps.place(self.writer.cells(counts, values, phases), time.time())
            line = self.writer.write(counts, values, phases)
            if has_sinks:
                self._sink_steps.send_to_objects(self.sinks, self.writer.path)
        return line

    def write_values(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Write a row without timings. With no `step`, it begins one if nothing else does."""
        with self.writer.lock:  # Steps that went backwards would read as a restart.
            if step is None:
                step = self.step = self.step + (not self.has_steps)
            if self.info.is_evaluating:
                note_new_scores(self.writer, self.info, values)
            self.write((EMPTY, self.elapsed(), EMPTY, EMPTY, step, EMPTY), values)

    def write_scores(self, scores: Mapping[Any, Any], step: int) -> None:
        """Write the scores of an earlier step's weights, beside any others of the same names."""
        if values := self.scores_at(step).beside(scores):
            self.write_values(values, step)

    def scores_at(self, step: int) -> StepScores:
        if step not in self._scores:
            self._scores[step] = StepScores(self.open().writer.path, step)
        return self._scores[step]

    def take_waiting(self) -> dict[str, Any]:
        with self.writer.lock:
            waiting, self.waiting = self.waiting, {}
        return waiting if self._pid == os.getpid() else {}

    def flush(self) -> None:
        if waiting := self.take_waiting():
            self.write_values(waiting, self.step)
        with self.writer.lock:
            self.media.flush()

    def add_media(self, media: NamedMedia, step: int, is_saved: bool = False) -> None:
        with self.writer.lock:
            self.media.begin()
            for name, content in media:
                self.media.add(name, content, step, is_saved)

    def add_early_media(self, name: str, content: Content, step: int, is_saved: bool) -> None:
        """Take a picture or the like from before any training. It opens no log, but waits."""
        if self._parent and not self.is_open:
            self._parent.add_media([(name, content)], self._parent.step, is_saved)
        elif self.media.has_begun or (self.is_open and self.step > self.opened_at.step):
            self.add_media([(name, content)], step, is_saved)
        else:
            self.media.add(name, content, step, is_saved)

    def event(self, kind: str, /, **fields: Any) -> None:
        """Write an event, and keep `info` and the sink objects up to date with it."""
        self.writer.event(kind, **fields)
        self.info.add(event := Event(kind, fields))
        if self.sinks and self._pid == os.getpid():
            with self.writer.lock:  # A checkpoint may be saved on another thread.
                self._sink_steps.tell(event, self.sinks)

    def add_facts(self, **facts: "Unpack[Facts]") -> None:
        """Write those facts about the run that are new, at once or when the log opens."""
        if new := {key: value for key, value in facts.items() if self._facts.get(key) != value}:
            self._facts.update(new)
            if self.is_open:
                self.writer.event("facts", **new)

    def add_note(self, note: str) -> None:
        """Record something that was assumed or lost, for the summary to say."""
        if note not in (notes := self._facts.get("notes", [])):
            self.add_facts(notes=[*notes, note])

    # The script's own calls.

    def add_args(self, args: dict[str, Any]) -> None:
        if self.record is None or self.record.take_args(self, args):
            self.write_args(args)

    def write_args(self, args: dict[str, Any]) -> None:
        if any(self.info.job.args.get(key, ...) != value for key, value in args.items()):
            self.event("args", args=args)
            for sink in self.sinks if self._pid == os.getpid() else ():
                sink.update_runtime_args(self.info.sink_args())

    @dynamo_skip_recursive
    def log_values(self, values: Mapping[str, Any], step: int | None = None) -> None:
        if self.training is None:
            if step is not None and not self.has_steps:
                self.step = max(self.step, step)
            self.write_values(values, step)
            return
        with self.training.guard:
            if not self._pass_to_parent(values, step):
                self.training.log_values(values, step)

    @dynamo_skip_recursive
    def add_duration(self, name: str, seconds: float) -> None:
        """Log a duration that may overlap others, as the value `timer/NAME` of the next row."""
        key = TIMER_PREFIX + name
        if self.training is None:
            self._add_to_next_row(key, seconds, self.step)
            return
        with self.training.guard:
            if not self._pass_to_parent({key: seconds}):
                step = self.training.step_in_progress()  # It may begin the next run.
                self.training.run._add_to_next_row(key, seconds, step)

    @dynamo_skip_recursive
    def enter(self, name: str) -> None:
        """Start a timer. On the training thread it is a phase, and on any other a duration."""
        timeline = self.training.timeline_for_timer() if self.training else self._own_totals()
        if timeline is None:
            self._timers.stack.append((None, name, time.perf_counter()))
        else:
            self._timers.stack.append((timeline, timeline.phase, 0))
            timeline.begin_timer(name)

    @dynamo_skip_recursive
    def leave(self) -> None:
        if self._timers.stack:
            timeline, name, started = self._timers.stack.pop()
            if timeline is None:
                self.add_duration(name, time.perf_counter() - started)
            else:
                timeline.add(name)

    def take_times(self, now: int) -> Times:
        """Return the time by phase since the last call, for a `ModelTrainerLog`'s row."""
        return self.training.take_times() if self.training else self._totals.take(now)

    def _own_totals(self) -> PhaseTotals | None:
        if threading.get_ident() != self._thread:
            return None
        if "device" not in self._facts and gpu_in_use() is not None:
            self.add_facts(device="cuda", clock="host")  # No finding then rests on the phases.
        self.has_phases = True
        return self._totals

    def _add_to_next_row(self, key: str, value: float, step: int) -> None:
        """If that row has such a value already, the earlier one is written now."""
        if self._pid != os.getpid():  # A forked child may never write another row.
            self.write_values({key: value}, step)
            return
        with self.writer.lock:
            if key in self.waiting:
                self.write_values(self.take_waiting(), step)
            self.waiting[key] = value

    def _pass_to_parent(self, values: Mapping[str, Any], step: int | None = None) -> bool:
        """Add values to the parent's log if this is its forked child or DataLoader worker."""
        if self.is_open or (self._parent is None and not is_loader_worker()):
            return False
        if step is None and self.record and is_loader_worker():
            if self._parents_step is None:
                self._parents_step = SharedStep(self.record.settings.folder, parent_pid())
            step = self._parents_step.ask()[1] or None
        self._for_parent.append((values, step))
        # Workers start before the first step opens that log, and may log nothing after it.
        if not self._flush_to_parent() and len(self._for_parent) == 1:
            at_child_exit(self._flush_to_parent)
        return True

    def _flush_to_parent(self) -> bool:
        if not self._parent and self.record and (log := self.record.log_of(parent_pid())):
            settings = self.record.settings
            self._parent = ActiveRun.beside(log, settings.experiment_id, settings.start_time)
        while self._parent and self._for_parent:
            values, step = self._for_parent.pop(0)
            if step is None:
                step = (self._parents_step and self._parents_step.ask()[0]) or self._parent.step
            self._parent.write_values(values, step)
        return self._parent is not None

    # Sink objects.

    def add_sink(self, sink: object) -> None:
        if not self.sinks:
            self._sink_steps = SinkSteps()
            with Guard("sinks may number the steps otherwise than the summary"):
                self._sink_steps.catch_up(self.writer.path)
        contained = ContainedSink(sink, RunLog(self.writer.path, self._sink_steps.start_time))
        contained.set_runtime_args(self.info.sink_args())
        self.sinks.append(contained)

    def close_sinks(self, ending: Ending) -> None:
        with self.writer.lock:  # Another thread may be inside a sink.
            sinks, self.sinks = self.sinks, []
            self._sink_steps.send_last_media(sinks, self.writer.path)
        for sink in sinks:
            sink.set_status(ending["status"], ending["exit_code"])
            sink.close()


def moment_of(unix_time: float) -> int:
    return time.perf_counter_ns() - round((time.time() - unix_time) * NANOSECONDS)
