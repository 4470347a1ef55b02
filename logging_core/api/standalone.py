"""The run of a `ModelTrainerLog` that has not joined one of `explog run`."""

import os
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from explog.logging_core.api.recorder import Recorder, moment_of
from explog.logging_core.log.entries import read_start
from explog.logging_core.log.opening import Progress, check_folder, open_log
from explog.logging_core.log.paths import new_experiment_id
from explog.logging_core.log.reader import RunInfo
from explog.logging_core.log.writer import secondary_writer
from explog.logging_core.masking import mask_args, mask_own_command
from explog.logging_core.names import TIMER_PREFIX
from explog.logging_core.provenance import git_state, host_facts
from explog.logging_core.runs import active
from explog.logging_core.timing.clocks import gpu_in_use
from explog.logging_core.timing.phases import Phases, Times
from explog.logging_core.timing.side_timers import SideTimers


class StandaloneRun:
    """Opens and ends the log, and serves `explog.log`, `timer` and `config` meanwhile."""

    def __init__(self, expname: str, args: dict[str, Any], path: Path | None, append: bool) -> None:
        # As in Caffe2, the name may lead with a folder.
        place, name = os.path.split(expname)
        folder = (path.parent if path else Path(place)).absolute()
        check_folder(folder)
        experiment_id = new_experiment_id(name, folder)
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
        writer, progress = open_log(path, facts, append)
        self.recorder = Recorder(writer, progress, started)
        self.timed = False
        """Whether `drain` has anything to give."""
        self._phases = Phases(started)
        self._uses_gpu = False
        self._thread = threading.get_ident()
        self._side_timers = SideTimers()
        active.logs.append(self)

    def drain(self, now: int) -> Times:
        return self._phases.drain(now)

    def end(self, ending: Mapping[str, Any]) -> None:
        active.logs[:] = [log for log in active.logs if log is not self]
        self.recorder.flush()
        self.recorder.writer.event("end", **ending, elapsed=self.recorder.elapsed())
        self.recorder.writer.close()

    def log_values(self, values: Mapping[str, Any]) -> None:
        with self.recorder.writer.lock:  # Steps that went backwards would read as a restart.
            self.recorder.write_values(values, self.recorder.step_for_call())

    def add_args(self, args: dict[str, Any]) -> None:
        self.recorder.add_args(args)

    def add_duration(self, name: str, seconds: float) -> None:
        self.recorder.add_value(f"{TIMER_PREFIX}{name}", seconds, self.recorder.step)

    def enter(self, phase: str) -> None:
        if threading.get_ident() == self._thread:
            if not self._uses_gpu and gpu_in_use() is not None:
                self._uses_gpu = True  # These facts keep findings from resting on the phases.
                self.recorder.event("facts", device="cuda", clock="host")
            self.timed = True
            self._phases.enter(time.perf_counter_ns(), phase)
        else:
            self._side_timers.start(phase)

    def leave(self) -> None:
        if self._side_timers.open:
            self.add_duration(*self._side_timers.stop())
        else:
            self._phases.leave(time.perf_counter_ns())


class SecondaryRun:
    """For a log that was unpickled in another process: it adds rows to the original's file."""

    timed = False

    def __init__(self, path: Path, experiment_id: str, started: float) -> None:
        start = read_start(path)
        if start is None or start.fields.get("experiment_id") != experiment_id:
            path = path.with_name(f"{experiment_id}.log")  # A later run has moved it aside.
        info = RunInfo({"experiment_id": experiment_id, "rank": 0})
        progress = Progress(info, has_rows=True)
        self.recorder = Recorder(secondary_writer(path), progress, moment_of(started))

    def drain(self, now: int) -> Times:
        return {}
