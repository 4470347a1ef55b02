"""Sees the ends of a process that raise nothing to be seen at exit: signals and `os._exit`."""

import atexit
import os
import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from explog.logging_core import exiting
from explog.logging_core.patching import Patches
from explog.logging_core.threads import start_hidden_thread

if TYPE_CHECKING:
    from explog.logging_core.active.training import Training

# Watchdogs call `os._exit` when training hangs, perhaps on the very lock or GPU that is needed.
_PATIENCE = 2.0

# A second signal or thread may call it again, and must wait for the first call's writing.
# A `threading.Event` could deadlock there, since a signal's handler interrupts its `wait`.
_deadlines: dict[int, float] = {}


def watch(training: "Training", patches: Patches) -> None:
    from explog.logging_core.runs.endings import SIGNAL_NOTE

    def leave_note() -> None:
        """Tell the supervisor of a signal to a launcher, which may stop its workers without one."""
        if training.settings.is_first_process() and (handled := exiting.last_signal()):
            training.settings.write_note(SIGNAL_NOTE, handled)

    exiting.watch()
    patches.on_undo(exiting.unwatch)
    atexit.register(leave_note)
    patches.on_undo(lambda: atexit.unregister(leave_note))


def was_preempted(*_: Any, **__: Any) -> None:
    exiting.note_signal(signal.SIGTERM)


def finish_now(training: "Training", status: Any) -> None:
    """Write the last steps before `os._exit`, which runs no exit handlers."""

    def finish() -> None:
        try:
            training.finish(SystemExit(status) if status else None)
        finally:
            _deadlines[os.getpid()] = 0.0

    with suppress(BaseException):  # Not even Ctrl-C may keep the process alive.
        if isinstance(status, int) and training.has_unwritten() and os.getpid() not in _deadlines:
            _deadlines[os.getpid()] = time.monotonic() + _PATIENCE
            try:
                start_hidden_thread(finish)
            except RuntimeError:  # No thread can start while Python shuts down.
                finish()
        while time.monotonic() < _deadlines.get(os.getpid(), 0.0):
            time.sleep(0.002)
