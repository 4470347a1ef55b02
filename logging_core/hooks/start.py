"""Turns capture on in a Python below `explog run`, or for a block of `explog.capture`.

A helper that only parses arguments or uses `logging` gets no further than the taps. The run, whose
modules take longer to import, is made when there is something to log.
"""

import os
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from explog.logging_core import masking
from explog.logging_core.active.project import Project
from explog.logging_core.exiting import keep_dying_of_ctrl_c
from explog.logging_core.guard import Guard
from explog.logging_core.hooks import arguments, libraries, logged, own_log_file, printed
from explog.logging_core.patching import Patches

if TYPE_CHECKING:
    from explog.logging_core.active.run import CapturedRun
    from explog.logging_core.hooks.columns import Values


class Capture:
    """Installs the taps, and passes what they see on to the run, which it makes on demand."""

    def __init__(self, fields: dict[str, Any], written: Mapping[Any, str]) -> None:
        """Take the fields of `Settings`, and the text that stdout and stderr have just taken."""
        self.patches = patches = Patches()
        self._fields = fields
        self._run: CapturedRun | None = None
        self._parsed: list[dict[str, Any]] = []
        self._project = Project(fields["start_folder"])
        self._lock = threading.RLock()
        self._guard = Guard("this process is not captured")
        masking.listeners.append(self._share_secrets)
        patches.on_undo(lambda: masking.listeners.remove(self._share_secrets))
        with self._project.guard:
            self._project.add_named(fields["words"], fields["start_folder"])
            self._project.add_named(sys.orig_argv, os.curdir)
            if fields["snapshot"]:
                self._project.watch_imports(patches)
        own_log_file.install(patches, fields["log"], fields["experiment_id"])
        libraries.install(self, patches)
        patches.when_imported("torch", self._instrument)
        taken = fields["taken"] if os.getppid() == fields["supervisor_pid"] else ()
        arguments.install(patches, self.add_parsed, taken)
        logged.install(patches, self._report)
        report = self._report if fields["printed"] else None
        printed.install(
            patches, report, fields["patterns"], written, fields["snapshot"], self._saw_error
        )

    def run(self) -> "CapturedRun | None":
        if self._run is None and not self._guard.failed:
            with self._guard:
                self._make_run()
        return self._run

    def finish(self) -> None:
        masking.learn_environment()
        if self._run is not None:
            self._run.finish()
        keep_dying_of_ctrl_c()

    def stop(self, error: BaseException | None) -> None:
        """End the log, and leave this process as it was. Patches that others hold do nothing."""
        from explog.logging_core.runs import active

        run, self._run, self._guard.failed = self._run, None, True
        try:
            masking.learn_environment()
            self.patches.undo()
            if run is not None:
                run.finish(error)
        finally:
            active.run = None

    def add_parsed(self, args: dict[str, Any]) -> None:
        self._parsed.append(args)
        if self._run is not None or any(map(masking.may_name_secret, args)):
            self._pass_on_args()

    def add_config(self, source: str, config: Any) -> None:
        from explog.logging_core.log.values import plain_config

        if run := self._drained_run():
            run.log.add_config(source, plain_config(config))

    def add_file(self, path: str) -> None:
        self._project.add_own(path)  # Also without a snapshot, for its secrets and its readers.

    def begin_job(self, config: Any, overrides: list[str] | None) -> None:
        from explog.logging_core.log.values import plain_args

        if run := self._drained_run():
            args = {key: value for key, value in plain_args(config).items() if key != "hydra"}
            run.log.begin_job(args, overrides)

    def end_job(self, error: BaseException | None) -> None:
        if run := self._drained_run():
            run.log.end_job(error)

    def _share_secrets(self) -> None:
        from explog.logging_core.runs.settings import Settings

        Settings(**self._fields).share_secrets()

    def _drained_run(self) -> "CapturedRun | None":
        """Return the run, with its waiting steps written: they may belong to an earlier config."""
        if (run := self.run()) and run.started:
            run.step_in_progress()
        return run

    def _make_run(self) -> None:
        from explog.logging_core.active.run import CapturedRun
        from explog.logging_core.hooks import sudden_exit
        from explog.logging_core.runs import active
        from explog.logging_core.runs.settings import Settings

        with self._lock:
            if self._run is None:
                masking.mask_command(sys.orig_argv)  # From now on its secrets are masked in errors.
                active.run = self._run = run = CapturedRun(Settings(**self._fields))
                run.log.record(self._project)
                self.patches.at_fork("before", run.before_fork)
                self.patches.at_fork("after_in_child", run.restart_after_fork)
                sudden_exit.install(run, self.patches)
                if self._parsed:
                    self._pass_on_args()

    def _instrument(self, torch: object) -> None:
        if run := self.run():
            with Guard("torch could not be instrumented, so steps are not logged"):
                from explog.logging_core.hooks import patches

                self.patches.on_undo(patches.install(run))

    def _report(self, values: "Values") -> None:
        if run := self._run or self.run():
            run.report(values)

    def _saw_error(self, error: BaseException | None) -> None:
        if self._run is not None:
            self._run.look_for_failure(error)

    def _pass_on_args(self) -> None:
        from explog.logging_core.log.values import plain_args

        if run := self.run():
            while self._parsed:
                run.log.add_parsed_args(plain_args(self._parsed.pop(0)))
