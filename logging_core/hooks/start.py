"""Turns capture on in a Python below `explog run`, or for a block of `explog.capture`.

A helper that only parses arguments or uses `logging` gets no further than the patches of libraries.
The training, whose modules take longer to import, is made when there is something to log.
"""

import os
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from explog.logging_core import dynamo, masking
from explog.logging_core.active.columns import Values
from explog.logging_core.active.project import Project
from explog.logging_core.exiting import keep_dying_of_ctrl_c
from explog.logging_core.guard import Guard
from explog.logging_core.hooks import exits, table
from explog.logging_core.hooks.config import Configs, Parsers
from explog.logging_core.hooks.console import Console
from explog.logging_core.hooks.goals import Declarations
from explog.logging_core.hooks.loggers import Loggers
from explog.logging_core.hooks.own_log_file import OwnLogFile
from explog.logging_core.hooks.pictures import SavedPictures
from explog.logging_core.imports import forget, when_imported
from explog.logging_core.patching import Patches
from explog.logging_core.runs import active

if TYPE_CHECKING:
    from explog.logging_core.active.training import Training
    from explog.logging_core.hooks.torch_state import TorchState
    from explog.logging_core.log.values import Content


class Capture:
    """Applies the patches, and passes what they see on to the training."""

    def __init__(self, fields: dict[str, Any], written: Mapping[Any, str]) -> None:
        """Take the fields of `Settings`, and the text that stdout and stderr have just taken."""
        self.patches = patches = Patches()
        self._fields = fields
        self._training: Training | None = None
        self._torch: TorchState | None = None
        self._parsed: list[tuple[Any, ...]] = []
        self._project = project = Project(fields["start_folder"])
        self._declarations = Declarations(self._drained)
        self._lock = threading.RLock()
        self._guard = Guard("this process is not captured")
        masking.listeners.append(self._share_secrets)
        patches.on_undo(lambda: masking.listeners.remove(self._share_secrets))
        with project.guard:
            project.add_named(fields["words"], fields["start_folder"])
            project.add_named(sys.orig_argv, os.curdir)
            if fields["snapshot"]:
                project.add_imported()
                patches.apply(table.of_sources(project))
        configs = Configs(self._drained, self._add_parsed, project)
        self._will_open = will_open = [configs.will_open]
        if (own := OwnLogFile(fields["log"])).stem != fields["experiment_id"]:  # No script's name.
            patches.apply(table.of_own_log_file(own))
            will_open.append(own.will_open)
        patches.apply(table.of_opened_files(will_open))
        taken = fields["taken"] if os.getppid() == fields["supervisor_pid"] else ()
        patches.apply(table.of_parsers(Parsers(self._add_parsed, taken)))
        patches.apply(table.of_configs(configs))
        patches.apply(table.of_loggers(Loggers(self._report, self._keep_media)))
        patches.apply(table.of_pictures(SavedPictures(self.training)))
        patches.apply(table.of_goals(self._declarations))
        report = self._report if fields["printed"] else None
        self._console = Console(report, fields["patterns"], self._saw_error)
        self._console.watch(patches, written, keeps_output=fields["snapshot"])
        if report:
            patches.apply(table.of_console(self._console))
        patches.on_undo(lambda: forget("torch", self._instrument))
        when_imported("torch", self._instrument)
        # It may be the first to import torch, and its patches must then wait until it has run.
        patches.on_undo(lambda: forget("safetensors.torch", id))
        when_imported("safetensors.torch", id)

    def training(self) -> "Training | None":
        if self._training is None and not self._guard.failed:
            with self._guard:
                self._make_training()
        return self._training

    def finish(self) -> None:
        masking.learn_environment()
        if self._training is not None:
            self._training.finish()
        keep_dying_of_ctrl_c()

    def stop(self, error: BaseException | None) -> None:
        """End the log, and leave this process as it was."""
        training, self._training, self._guard.failed = self._training, None, True
        try:
            masking.learn_environment()
            self.patches.undo()
            if training is not None:
                training.finish(error)
        finally:
            active.training = None

    def _make_training(self) -> None:
        from explog.logging_core.active.record import Record
        from explog.logging_core.active.training import Training
        from explog.logging_core.hooks.clues import Clues
        from explog.logging_core.hooks.script_stack import ScriptStack
        from explog.logging_core.hooks.variables import Variables
        from explog.logging_core.runs.settings import Settings

        with self._lock:
            if self._training is None:
                masking.mask_command(sys.orig_argv)  # From now on its secrets are masked in errors.
                record = Record(Settings(**self._fields), self._project)
                training = Training(record, self._console.follow, self._console.catch_up)
                active.training = self._training = self._console.training = training
                stack, declare = ScriptStack(self._project), self._declarations.found_in_source
                clues = self._console.clues = Clues(stack, declare)
                if training.settings.printed:
                    training.variables = Variables(training, stack, declare, clues.traced)
                self.patches.at_fork("before", training.before_fork)
                self.patches.at_fork("after_in_child", training.restart_after_fork)
                self.patches.apply(table.of_exits(training))
                exits.watch(training, self.patches)
                self._pass_on_args()

    def _instrument(self, torch: object) -> None:
        if not (training := self.training()):
            return
        with Guard("this torch cannot hide explog from torch.compile, which may break more graphs"):
            dynamo.use_torch(torch)
        with Guard("torch could not be instrumented, so steps are not logged"):
            from explog.logging_core.hooks.torch_state import TorchState

            self._torch = TorchState(training, self.patches)
            self._will_open.append(self._torch.files.will_open)
            self.patches.at_fork("after_in_child", self._torch.restart_after_fork)
            self.patches.apply(table.of_torch(self._torch), training.new_guard)
        if training.settings.profile:
            with training.new_guard("there is no profile"):
                from explog.logging_core.sampling.profiler import Profiler

                training.profiler = Profiler(training)
                self.patches.at_fork("after_in_child", training.profiler.leave_to_parent)
                self.patches.apply(table.of_profiler(training.profiler))

    def _drained(self) -> "Training | None":
        """Return the training, with its waiting steps written: they may be of an earlier config."""
        if (training := self.training()) and training.started:
            training.step_in_progress()
        return training

    def _add_parsed(self, args: dict[str, Any], *more: Any) -> None:
        self._parsed.append((args, *more))
        if self._training is not None or any(map(masking.may_name_secret, args)):
            self._pass_on_args()

    def _pass_on_args(self) -> None:
        if training := self.training():
            while self._parsed:
                training.record.add_parsed(training.run, *self._parsed.pop(0))

    def _report(self, values: Values) -> None:
        self._declarations.see(values)
        if training := self._training or self.training():
            if values.line is None and (clues := self._console.clues):
                clues.add_to_call(values, training.is_steady())
            training.report(values)

    def _keep_media(self, name: str, content: "Content") -> None:
        if training := self.training():
            training.keep_media(name, content)

    def _saw_error(self, error: BaseException | None) -> None:
        if self._torch is not None:
            self._torch.failures.look(error)

    def _share_secrets(self) -> None:
        from explog.logging_core.runs.settings import Settings

        Settings(**self._fields).share_secrets()
