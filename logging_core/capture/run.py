"""The part of a run that lives in one process: it takes events, and writes them to its log."""

import os
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from explog.logging_core.capture.claims import open_own_log, read_claims
from explog.logging_core.capture.joined import JoinedRun
from explog.logging_core.capture.patching import bookkeeping
from explog.logging_core.capture.rounds import Rounds
from explog.logging_core.capture.rows import StepRows, apart_from_captured, how_counted, read_values
from explog.logging_core.capture.settings import Settings
from explog.logging_core.capture.stretch import Stretch
from explog.logging_core.capture.watcher import Watcher
from explog.logging_core.guard import Guard
from explog.logging_core.logfile.locks import supervisor_lock
from explog.logging_core.logfile.opening import Progress
from explog.logging_core.logfile.writer import EMPTY, guest_writer
from explog.logging_core.recorder import Recorder, ending_of, uncaught_error
from explog.logging_core.timing.phases import NANOSECONDS, in_seconds
from explog.logging_core.timing.side_timers import SideTimers

# Reported values wait for the log to open. So many rows of them mean that no step is coming.
_MAX_EARLY_ROWS = 1000


class CapturedRun:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._args: dict[str, Any] = {}
        self._has_parser = False
        self._reset()

    def _reset(self) -> None:
        self.rounds = Rounds(perf_counter_ns())
        """Answers questions about the present."""
        self.events: Rounds = self.rounds
        """Takes events. On a GPU it is a `DeviceRounds`, whose steps come later."""
        self.thread = threading.get_ident()
        """The training thread."""
        self.read_later: Any = float
        self.joined: JoinedRun | None = None
        self._rows: StepRows | None = None
        self._guest: Recorder | None = None
        self._watcher: Watcher | None = None
        self._facts: dict[str, Any] = {}
        self._declared: dict[str, str] = {}
        self._early: list[dict[str, Any]] = []
        self._keys_of_step: set[str] = set()
        self._lock = threading.RLock()
        self._side_timers = SideTimers()
        self._has_timers = self._finished = False
        self._guard = Guard("a row could not be made")

    # What the hooks call.

    def begin_training(self) -> None:
        """Open the log. Only now is it sure that this is no launcher, and its rank known."""
        rows = self._open()
        if self._watcher is None:
            rows.recorder.has_steps = True
            self._watcher = Watcher(self, rows.recorder)
            self._watcher.start()

    def write_steps(self) -> None:
        done = self.events.steps.done
        while done:
            with self._guard:
                self._write(done.pop(0))

    def tell(self, **facts: Any) -> None:
        """Record how the run is measured, when that is new."""
        if new := {key: value for key, value in facts.items() if self._facts.get(key) != value}:
            self._facts.update(new)
            if self._rows is not None:
                self._rows.recorder.writer.event("facts", **new)

    def report(self, values: dict[str, Any]) -> None:
        """Take values that the script has printed, or given to another logger."""
        values = {k: self.read_later(v) if hasattr(v, "device") else v for k, v in values.items()}
        if self.rounds.started and threading.get_ident() == self.thread:
            self.events.note(0, values)
        elif self.rounds.started or self.joined:
            self._open().recorder.waiting.update(values)
        elif self._early and not self._early[-1].keys() & values.keys():
            self._early[-1].update(values)
        else:
            self._early.append(values)
            if len(self._early) > _MAX_EARLY_ROWS or self._rows:
                self._write_early(keep=1)

    def add_parsed_args(self, args: dict[str, Any]) -> None:
        self._has_parser = True
        self.add_args(args)

    def step_in_progress(self) -> int:
        rows = self._open()
        if self.joined is not None:
            return rows.recorder.step
        started = self.rounds.started
        return rows.first_step + self.rounds.step_in_progress() if started else rows.recorder.step

    def take_resources(self) -> dict[str, float]:
        if self._watcher is None or (reading := self._watcher.resources) is None:
            return {}
        self._watcher.resources = None
        return reading

    # What the script's own calls reach.

    @bookkeeping
    def log_values(self, values: Mapping[str, Any]) -> None:
        with self._guard:
            if (guest := self._as_guest()) is not None:
                guest.write_values(values, guest.step)
            elif self._is_loader_worker():
                self._early.append(dict(values))
            elif self.joined is not None:
                recorder = self.joined.recorder
                recorder.write_values(values, recorder.step_for_call())
            elif self.rounds.started:
                step = self.step_in_progress()
                self._open().recorder.write_values(apart_from_captured(values), step)
            else:
                self._log_as_step(values)

    def add_args(self, args: dict[str, Any]) -> None:
        self._args.update(args)
        if self._rows is not None:
            self._rows.recorder.add_args(args)

    @bookkeeping
    def add_duration(self, name: str, seconds: float) -> None:
        if not self._is_loader_worker():
            with self._guard:
                self._open().recorder.add_value(f"timer/{name}", seconds, self.step_in_progress())

    @bookkeeping
    def enter(self, phase: str) -> None:
        if threading.get_ident() == self.thread:
            self._has_timers = True
            self.events.time(perf_counter_ns(), phase)
        else:
            self._side_timers.start(phase)

    @bookkeeping
    def leave(self) -> None:
        if self._side_timers.open:
            self.add_duration(*self._side_timers.stop())
        else:
            self.events.leave(perf_counter_ns())

    @bookkeeping
    def begin_step(self, samples: float | None, tokens: float | None) -> None:
        with self._guard:
            self.thread = threading.get_ident()
            self.begin_training()
            counts = [None if count is None else int(count) for count in (samples, tokens)]
            self.events.declare_step(perf_counter_ns(), *counts)
            given = {"steps_by": 1, "samples_by": samples, "tokens_by": tokens}
            self._declared = {fact: "explog.step" for fact, n in given.items() if n is not None}
            self.write_steps()

    def join(self, args: dict[str, Any]) -> JoinedRun | None:
        """Hand the run's log to a `ModelTrainerLog`, unless one has had it."""
        if self.joined is not None or self._is_loader_worker():
            return None
        self.add_args(args)
        self.joined = JoinedRun(self, self._open().recorder)
        self.events = self.rounds  # Its rows are written at once, so they cannot wait for a GPU.
        self.tell(joined=True)
        return self.joined

    # The process's life.

    def restart_after_fork(self) -> None:
        """A forked child adds to its parent's log, until it trains and gets one of its own."""
        guest = self._guest
        if self._rows is not None:
            guest = self._rows.recorder
            guest.step = self.step_in_progress()
        self._reset()
        self._guest = guest

    @bookkeeping
    def finish(self) -> None:
        if self._finished or (self._rows is None and not self._speaks_for_run()):
            return
        self._finished = True
        with Guard("the last steps could not be timed"):
            self.events.finish(perf_counter_ns())
        with Guard("the log could not be closed"):
            recorder = self._open().recorder
            self.write_steps()
            self._write_early(keep=0)
            recorder.flush()
            if self._watcher is not None:
                self._watcher.stop()
            ending = ending_of(uncaught_error()) | {"elapsed": recorder.elapsed()}
            settings = self.settings
            orphaned = not supervisor_lock(Path(settings.log), settings.supervisor).is_held()
            recorder.writer.event("end" if orphaned else "exit", **ending)
            recorder.writer.close(finished=orphaned)

    def _speaks_for_run(self) -> bool:
        """Tell whether this process, which has opened no log, has what no other process has."""
        is_script = self.settings.alone and os.getppid() == self.settings.supervisor_pid
        return bool(is_script or self._early) and not read_claims(self.settings)

    def _open(self) -> StepRows:
        with self._lock:
            if self._rows is None:
                guessed = {} if self._has_parser else self.settings.args
                writer, progress = open_own_log(self.settings, guessed | self._args)
                age = time.time() - progress.info.facts["start_time"]
                recorder = Recorder(writer, progress, perf_counter_ns() - round(age * NANOSECONDS))
                self._rows, self._guest = StepRows(recorder, progress.step, progress.inputs), None
                if self._facts:
                    writer.event("facts", **self._facts)
                if (multiprocessing := sys.modules.get("multiprocessing.util")) is not None:
                    # A child that multiprocessing has forked runs no `atexit` function.
                    if sys.modules["multiprocessing"].parent_process():
                        multiprocessing.Finalize(None, self.finish, exitpriority=-100)
            return self._rows

    def _write(self, stretch: Stretch) -> None:
        if self.joined is not None:
            self.joined.add(stretch)
        elif stretch.number:
            if self._early:
                self._write_early(keep=0)
            if stretch.number.bit_count() == 1:  # Now and then is enough.
                self.tell(**how_counted(stretch) | self._declared)
            stretch.values.update(self.take_resources())
            self._open().write(stretch)
        elif stretch.values:
            recorder = self._open().recorder
            recorder.write_values(read_values(stretch.values), recorder.step)

    def _write_early(self, keep: int) -> None:
        """Write what was reported before any step. Without steps, each row of it is one."""
        early, self._early = self._early[: len(self._early) - keep], self._early[-1:][:keep]
        if self._rows is None and read_claims(self.settings):
            return  # This is a launcher, which passes on what its workers print.
        rows = self._open()
        for values in early:
            if self.rounds.started:
                rows.recorder.write_values(read_values(values), rows.first_step)
            elif self._keys_of_step:
                rows.recorder.write_values(read_values(values), rows.recorder.step)
            else:
                rows.recorder.write_values(read_values(values), rows.recorder.step_for_call())

    def _log_as_step(self, values: Mapping[str, Any]) -> None:
        with self._lock:
            recorder = self._open().recorder
            # Training may still come. Until a key repeats, these calls are taken to precede it.
            if "torch" not in sys.modules or not self._keys_of_step.isdisjoint(values):
                self._keys_of_step.clear()
            recorder.step += not self._keys_of_step
            self._keys_of_step.update(values)
            now = perf_counter_ns()
            times = self.rounds.drain(now)
            spent = sum(times.values())
            phases = in_seconds(times, spent) if self._has_timers else None
            seconds = spent / NANOSECONDS if phases else EMPTY
            elapsed = (now - recorder.origin) / NANOSECONDS
            recorder.write((seconds, elapsed, EMPTY, EMPTY, recorder.step, EMPTY), values, phases)

    def _as_guest(self) -> Recorder | None:
        if self._guest is None and self._is_loader_worker():
            for claim in read_claims(self.settings):
                if claim.pid == os.getppid():
                    age = round((time.time() - self.settings.start_time) * NANOSECONDS)
                    writer = guest_writer(Path(claim.log))
                    self._guest = Recorder(writer, Progress(), perf_counter_ns() - age)
        while self._guest is not None and self._early and self._is_loader_worker():
            self._guest.write_values(self._early.pop(0), self._guest.step)
        return self._guest

    def _is_loader_worker(self) -> bool:
        data = sys.modules.get("torch.utils.data")
        return data is not None and data.get_worker_info() is not None
