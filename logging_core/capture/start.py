"""Turns capture on in this process. torch is instrumented when the script imports it."""

import atexit
import os
from types import ModuleType

from explog.logging_core import active
from explog.logging_core.capture.patching import when_imported
from explog.logging_core.capture.reported import arguments, logged, printed
from explog.logging_core.capture.run import CapturedRun
from explog.logging_core.capture.settings import Settings
from explog.logging_core.guard import Guard


def start() -> None:
    settings = Settings.from_environment()
    active.run = run = CapturedRun(settings)
    atexit.register(run.finish)
    os.register_at_fork(after_in_child=run.restart_after_fork)

    def instrument(torch: ModuleType) -> None:
        with Guard("torch could not be instrumented, so steps are not logged"):
            from explog.logging_core.capture import torch_hooks

            torch_hooks.install(run)

    when_imported("torch", instrument)
    arguments.install(run.add_parsed_args, settings.taken)
    logged.install(run.report)
    if settings.printed:
        printed.install(run.report, settings.patterns)
