"""The log of one process below `explog run`. It opens at its first use, when the rank is known."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from explog.logging_core.active import output, snapshot
from explog.logging_core.active.config_files import ConfigFiles
from explog.logging_core.active.jobs import Job
from explog.logging_core.active.project import Project
from explog.logging_core.api.recorder import Recorder, moment_of
from explog.logging_core.exiting import (
    at_child_exit,
    is_multiprocessing_child,
    is_pool_worker,
    parent_pid,
)
from explog.logging_core.guard import Guard
from explog.logging_core.log.locks import supervisor_lock
from explog.logging_core.log.opening import Progress
from explog.logging_core.log.paths import record_folder
from explog.logging_core.log.record import PUBLIC, restrict
from explog.logging_core.log.writer import secondary_writer
from explog.logging_core.masking import learn_environment, mask_args, mask_own_command
from explog.logging_core.runs.endings import FINISHED, ending_of
from explog.logging_core.runs.log_registry import open_own_log, read_claims
from explog.logging_core.runs.settings import Settings
from explog.logging_core.timing.phases import NANOSECONDS

# The facts that a process's next run has too.
_PROCESS_FACTS = ("clock", "device", "model_gpus", "versions", "hardware")

_JOBS_WITHOUT_LOG = (
    "{} of Hydra's {} jobs began no training of their own. What they logged, if anything, is in "
    "another job's log."
)


class ProcessLog:
    def __init__(self, settings: Settings, at_exit: Callable[[], None]) -> None:
        self.settings = settings
        self.recorder: Recorder | None = None
        self.opened_at = Progress()
        self._at_exit = at_exit
        self._jobs = [Job()]
        self._job = self._jobs[0]
        """The job of the open log. A later job takes over only when its steps begin a new run."""
        self._project: Project | None = None
        self._config_files: ConfigFiles | None = None
        self._args_of_run: dict[str, Any] = {}
        self._runs = 0
        self._has_parser = False
        self._facts: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._parent_log: Recorder | None = None
        self._for_parent: list[Mapping[str, Any]] = []

    def record(self, project: Project) -> None:
        """Keep the project's files, and the settings in them, with each log of this process."""
        self._project = project
        with project.guard:
            # A notebook's command line names the kernel's connection file.
            words = [] if "ipykernel" in sys.modules else mask_own_command(sys.argv[1:])
            self._config_files = ConfigFiles(project, words)

    def open(self, start_time: float | None = None) -> Recorder:
        with self._lock:
            if self.recorder is None:
                self._job = self._jobs[-1]
                self._job.has_log = True
                self._learn_secrets()
                self._args_of_run = args = mask_args(self._all_args())
                writer, self.opened_at = open_own_log(self.settings, args, self._runs, start_time)
                self._keep_private(writer.path, args)
                started = moment_of(self.opened_at.info.facts["start_time"])
                self.recorder = Recorder(writer, self.opened_at, started)
                if self._facts:
                    writer.event("facts", **self._facts)
                if is_pool_worker():
                    writer.event("facts", pool_worker=True)
                at_child_exit(self._at_exit, last=True)
                self._keep_record(self.recorder)
            return self.recorder

    def add_args(self, args: dict[str, Any]) -> None:
        self._jobs[-1].args.update(args)
        if self.recorder is not None and self._job is self._jobs[-1]:
            self._keep_private(self.recorder.writer.path, args)
            self.recorder.add_args(args)

    def add_config(self, source: str, config: dict[str, Any]) -> None:
        self.add_args(self._jobs[-1].beside_parsed(source, config))

    def add_parsed_args(self, args: dict[str, Any]) -> None:
        self._has_parser = True
        self._jobs[-1].parsed.update(args)
        self.add_args(args)
        if self._config_files is not None and len(self._jobs) == 1:
            self._config_files.read(args)
        self.settings.write_note(f"{os.getpid()}.args", self._jobs[-1].args)

    def begin_job(self, args: dict[str, Any], overrides: list[str] | None) -> None:
        """Take the config of a Hydra job, and its overrides if it is one of several."""
        self._jobs.append(Job(dict(self._jobs[0].args), overrides))
        if self._job is self._jobs[0]:  # The script has logged before it called Hydra.
            self._job = self._jobs[-1]
            self._job.has_log = self.recorder is not None
        elif self.recorder is not None:
            self._keep_output(self.recorder)
            output.hold()
        self.add_parsed_args(args)

    def end_job(self, error: BaseException | None) -> None:
        job = self._jobs[-1]
        if error is not None:
            job.ending = ending_of(error)
        elif job.overrides is not None:  # A sweep exits with an error if any of its jobs had one.
            job.ending = FINISHED

    def has_job_ended(self) -> bool:
        return self._jobs[-1].ending is not None

    def add_facts(self, **facts: Any) -> None:
        """Write those facts about the run that are new, at once or when the log opens."""
        if new := {key: value for key, value in facts.items() if self._facts.get(key) != value}:
            self._facts.update(new)
            if self.recorder is not None:
                self.recorder.writer.event("facts", **new)

    def add_note(self, note: str) -> None:
        """Record something that was assumed or lost, for the summary to say."""
        if note not in (notes := self._facts.get("notes", [])):
            self.add_facts(notes=[*notes, note])

    def add_partial(self, count: str) -> None:
        """Record that some steps lack their `samples` or `tokens`, so that the sum is no total."""
        self.add_facts(partial=sorted({*self._facts.get("partial", ()), count}))

    def begin_next_run(self, moment: int, first_step_end: float) -> None:
        """End this log, and open the next one for a training that began at `moment`."""
        with self._lock:
            recorder = self.open()
            if self._job is self._jobs[-1]:
                # The script has set up its next training since, perhaps with other arguments.
                recorder.add_args(self._args_of_run)
            ended = (moment - recorder.origin) / NANOSECONDS
            self._close((self._job.ending or FINISHED) | {"elapsed": ended}, first_step_end)
            self._facts = {key: self._facts[key] for key in _PROCESS_FACTS if key in self._facts}
            self._runs, self.recorder = self._runs + 1, None
            began = time.time() - (time.perf_counter_ns() - moment) / NANOSECONDS
            self.open(began).has_steps = True

    def is_launcher(self) -> bool:
        """Tell whether other processes write this run's logs, and this one none."""
        return self.recorder is None and bool(read_claims(self.settings))

    def pass_to_parent(self, values: Mapping[str, Any]) -> bool:
        """Add values to the parent's log if this is its forked child or DataLoader worker."""
        if self.recorder is not None or (self._parent_log is None and not is_loader_worker()):
            return False
        self._for_parent.append(values)
        # Workers start before the first step opens that log, and may log nothing after it.
        if not self._flush_to_parent() and len(self._for_parent) == 1:
            at_child_exit(self._flush_to_parent)
        return True

    def _flush_to_parent(self) -> bool:
        self._parent_log = log = self._parent_log or self._find_parent_log()
        while log is not None and self._for_parent:
            log.write_values(self._for_parent.pop(0), log.step)
        return log is not None

    def restart_after_fork(self) -> None:
        self._parent_log, self.recorder = self.recorder or self._parent_log, None
        self._lock = threading.RLock()
        self._facts, self._for_parent, self._runs = {}, [], 0

    def close(self, error: BaseException | None) -> None:
        """Leave the log to the supervisor, or end it if that has died."""
        elapsed = self.open().elapsed()
        if self._job is not self._jobs[-1]:
            self._keep_output(self.open())
        if others := sum(not job.has_log for job in self._jobs[1:]):
            self.add_note(_JOBS_WITHOUT_LOG.format(others, len(self._jobs) - 1))
        self._close((self._job.ending or ending_of(error)) | {"elapsed": elapsed})

    def _close(self, ending: dict[str, Any], signals_until: float = math.inf) -> None:
        recorder, settings = self.open(), self.settings
        recorder.flush()
        if recorder.failure:
            ending = recorder.failure | {"elapsed": ending["elapsed"]}
        ending = recorder.with_signals(ending, moment_of(settings.start_time), signals_until)
        orphaned = not supervisor_lock(Path(settings.log), settings.supervisor).is_held()
        recorder.writer.event("end" if orphaned else "exit", **ending)
        recorder.writer.close(finished=orphaned)

    def _all_args(self) -> dict[str, Any]:
        args = ({} if self._has_parser else self._inherited_args()) | self._job.args
        if self._config_files is not None and len(self._jobs) == 1:
            with Guard("the settings in the config file are not recorded"):
                args = self._config_files.merged_with(args)
        return args

    def _learn_secrets(self) -> None:
        """Learn all there is to learn before line 1 is written, which sinks cannot take back."""
        learn_environment()
        self.settings.share_secrets()
        if self._project is not None:
            with self._project.guard:
                snapshot.learn_secrets(self._project, Path(self.settings.log))

    def _keep_private(self, log: Path, args: dict[str, Any]) -> None:
        with Guard(f"{log} may be readable by more people than its config file"):
            files = self._config_files
            if files and (mode := files.mode_for_log(args, log.parent)) != PUBLIC and log.exists():
                restrict(log, mode)

    def _keep_output(self, recorder: Recorder) -> None:
        output.keep_with(recorder.writer.path, recorder.info.facts, self.settings.share_secrets)

    def _keep_record(self, recorder: Recorder) -> None:
        facts = recorder.info.facts
        self._keep_output(recorder)
        if self._project is None or facts["rank"] != 0:
            return
        with self._project.guard:
            record = record_folder(recorder.writer.path, facts["experiment_id"])
            snapshot.store(self._project, record, self.settings.snapshot)
            command = self._job.own_command(self.settings, facts["world_size"])
            found = {"job_command": command, "import_path": snapshot.import_path(self._project)}
            if found := {name: value for name, value in found.items() if value}:
                recorder.writer.event("facts", **found)

    def _inherited_args(self) -> dict[str, Any]:
        """Return what the parent of an `mp.spawn` worker has parsed, or else the guess."""
        if is_multiprocessing_child():
            return dict(self.settings.read_note(f"{parent_pid()}.args", self.settings.args))
        return self.settings.args

    def _find_parent_log(self) -> Recorder | None:
        for claim in read_claims(self.settings):
            if claim.pid == parent_pid():
                writer = secondary_writer(Path(claim.log))
                return Recorder(writer, Progress(), moment_of(self.settings.start_time))
        return None


def is_loader_worker() -> bool:
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return worker_info is not None and worker_info() is not None
