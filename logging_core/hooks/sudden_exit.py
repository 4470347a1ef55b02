"""Sees the ends that raise nothing to be seen at exit: `sys.exit`, signals and `os._exit`."""

import atexit
import functools
import os
import signal
import time
from contextlib import suppress
from typing import Any

from explog.logging_core import exiting
from explog.logging_core.active.run import CapturedRun
from explog.logging_core.dynamo import dynamo_skip_recursive
from explog.logging_core.hooks.taps import Tap
from explog.logging_core.patching import Patches
from explog.logging_core.runs.endings import SIGNAL_NOTE
from explog.logging_core.threads import start_hidden_thread

# Watchdogs call `os._exit` when training hangs, perhaps on the very lock or GPU that is needed.
_PATIENCE = 2.0


def install(run: CapturedRun, patches: Patches) -> None:
    exiting.watch()
    patches.on_undo(exiting.unwatch)
    # Trainer trains on for some seconds before it acts on SIGTERM, which may be most of a run.
    Tap(patches, "a Trainer that was preempted may read as finished").after(
        "transformers.trainer_jit_checkpoint",
        "CheckpointManager.execute_jit_checkpoint",
        lambda *_: exiting.note_signal(signal.SIGTERM),
    )
    _pass_signal_on(run, patches)
    _write_at_os_exit(run, patches)


def _pass_signal_on(run: CapturedRun, patches: Patches) -> None:
    """Tell the supervisor of a signal to a launcher, which may stop its workers without one."""

    def leave_note() -> None:
        if run.settings.is_first_process() and (handled := exiting.last_signal()):
            run.settings.write_note(SIGNAL_NOTE, handled)

    atexit.register(leave_note)
    patches.on_undo(lambda: atexit.unregister(leave_note))


def _write_at_os_exit(run: CapturedRun, patches: Patches) -> None:
    """Write the last steps before `os._exit`, which runs no exit handlers."""
    original = os._exit
    # A second signal or thread may call it again, and must wait for the first call's writing.
    # A `threading.Event` could deadlock there, since a signal's handler interrupts its `wait`.
    deadlines: dict[int, float] = {}

    def finish(status: int) -> None:
        try:
            run.finish(SystemExit(status) if status else None)
        finally:
            deadlines[os.getpid()] = 0.0

    @functools.wraps(original)
    @dynamo_skip_recursive
    def _exit(status: Any) -> None:
        with suppress(BaseException):  # Not even Ctrl-C may keep the process alive.
            if isinstance(status, int) and run.has_unwritten() and os.getpid() not in deadlines:
                deadlines[os.getpid()] = time.monotonic() + _PATIENCE
                try:
                    start_hidden_thread(lambda: finish(status))
                except RuntimeError:  # No thread can start while Python shuts down.
                    finish(status)
            while time.monotonic() < deadlines.get(os.getpid(), 0.0):
                time.sleep(0.002)
        original(status)

    patches.set(os, "_exit", _exit)
