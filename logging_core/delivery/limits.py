"""The bounds on sinks: how often they restart, and how long they may go on after the run."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

from explog.logging_core.errors import UsageError

MAX_RESTARTS = 3

VARIABLE = "EXPLOG_SINK_TIMEOUT"
# Long enough for a slow import or a request that is retried, and short against a job's time limit.
_STUCK_AFTER = 30.0
# A sink that keeps making progress gets this many times as long.
_TOTAL_FACTOR = 10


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
