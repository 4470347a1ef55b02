"""Starts explog's own Python processes, clear of capture, of the user's modules and of signals.

It also sets their priority, and how long they may go on after the run.
"""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.runs import active
from explog.logging_core.runs.settings import without_capture

# A terminal or a scheduler sends these to every process of a job, and its last rows come after.
_JOB_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
# `-c` puts the current folder first, where a user's `random.py` would hide the real one. The
# parent's folders go last, for a sink that only they can supply.
_BOOT = "import sys; sys.path = [p for p in sys.path if p] + sys.argv[1:]; "
_GIVE_WAY = f"from {__name__} import lower_priority; lower_priority(); "
# A tenth of a core that training wants too. With less, W&B would not start within its time limit.
_NICENESS = 10
_AUTOGROUP_TRIES = 10

MAX_RESTARTS = 3

VARIABLE = "EXPLOG_SINK_TIMEOUT"
# Long enough for a slow import or a request that is retried, and short against a job's time limit.
_STUCK_AFTER = 30.0
# A sink that keeps making progress gets this many times as long.
_TOTAL_FACTOR = 10


def borrowed_python() -> str | None:
    """Return the Python of `explog run`, if explog is not installed in this one."""
    if active.training is None or getattr(PathFinder.find_spec("explog"), "origin", None):
        return None
    python = active.training.settings.python
    return None if python == sys.executable else python


def start_child(
    module: str,
    environment: Mapping[str, str],
    awaited: bool = False,
    label: str = "",
    **options: Any,
) -> "subprocess.Popen[bytes]":
    """Run the `main` of `module` in a session of its own. It must call `outlast_job_signals`.

    It gives way to the training, unless its result is `awaited`. `ps` shows the `label`.
    """
    python = borrowed_python()
    # Another Python must not see this one's libraries, only the script's folder.
    paths = [os.path.abspath(path) for path in (sys.path[:1] if python else sys.path)]
    code = f"{_BOOT}{'' if awaited else _GIVE_WAY}import {module}; {module}.main()"
    command = [python or sys.executable, "-u", f"-Xexplog={label}", "-c", code, *paths]
    # The child inherits the mask, which protects it until it has handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    try:
        return subprocess.Popen(
            command, env=without_capture(environment), start_new_session=True, **options
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def lower_priority() -> None:
    """Give way to the training. A sink's imports take seconds, just as the first steps run."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy starts a busy thread on each core.
    with suppress(OSError):
        os.nice(max(_NICENESS - os.nice(0), 0))
        # Linux may share the cores between sessions first, whatever their processes' niceness.
        for _ in range(_AUTOGROUP_TRIES):
            try:
                Path("/proc/self/autogroup").write_text(str(_NICENESS))
                break
            except BlockingIOError:  # It takes one such change in 0.1 s.
                time.sleep(0.1)


def restore_priority(pid: int) -> None:
    """Undo the part of `lower_priority` that needs no privilege. It may take several calls."""
    for folder in _with_descendants(pid):
        with suppress(OSError):
            if (folder / "autogroup").read_text().endswith(f" {_NICENESS}\n"):
                (folder / "autogroup").write_text("0")


def seconds_without_cpu(pid: int) -> float:
    """Return how long a process and its descendants have waited for a core, where Linux tells."""
    seconds = 0.0
    for folder in _with_descendants(pid):
        with suppress(OSError, ValueError, IndexError):
            seconds += int((folder / "schedstat").read_text().split()[1]) / 1e9
    return seconds


def _with_descendants(pid: int) -> Iterator[Path]:
    yield (folder := Path(f"/proc/{pid}"))
    with suppress(OSError):
        for child in (folder / f"task/{pid}/children").read_text().split():
            yield from _with_descendants(int(child))


def outlast_job_signals() -> None:
    for number in _JOB_SIGNALS:
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, a handler is not inherited.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _JOB_SIGNALS)


def stuck_after() -> float:
    """Return the seconds without progress after which a sink counts as stuck."""
    text = os.environ.get(VARIABLE) or _STUCK_AFTER
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"{VARIABLE} must be a number of seconds above 0, not {text!r}")


class Deadline:
    """Runs from its creation, which is when a sink's run has ended.

    `waited` tells for how long the sink has been without a core. With its low priority that can be
    most of the time on a busy machine, and it does not make the sink stuck.
    """

    def __init__(
        self,
        patience: float,
        clock: Callable[[], float] = time.monotonic,
        waited: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self._patience, self._clock, self._waited = patience, clock, waited
        self._began = clock()
        self.note_progress()

    def note_progress(self) -> None:
        self._progressed, self._waited_before = self._clock(), self._waited()

    def overrun(self) -> str | None:
        """Return why the sink must be given up, if it must."""
        now, total = self._clock(), self._patience * _TOTAL_FACTOR
        if now - self._progressed - max(self._waited() - self._waited_before, 0) > self._patience:
            return f"made no progress for {self._patience:g} s"
        return f"was still behind after {total:g} s" if now - self._began > total else None
