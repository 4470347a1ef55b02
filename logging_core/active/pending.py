"""Values that come before any training. If none follows, they make the steps themselves."""

import sys
import time
from collections.abc import Mapping
from types import CodeType
from typing import Any

from explog.logging_core.active.record import Record
from explog.logging_core.active.rows import read_values
from explog.logging_core.active.run import ActiveRun
from explog.logging_core.exiting import is_multiprocessing_child, uncaught_error
from explog.logging_core.log.writer import EMPTY
from explog.logging_core.runs.claims import leave_values
from explog.logging_core.runs.launchers import find_rank
from explog.logging_core.timing.phases import NANOSECONDS, Times, in_seconds

# After so many rows of reported values, a script that has imported torch is not about to train.
_MAX_WAITING = 1000
# A process that goes on reporting values for so many seconds is a run, and no helper.
_HELPER_SECONDS = 60
_MAX_LEFT = 100_000


class LastLogCall:
    """Where the script last logged by hand. What it reports further down is of the same step."""

    def __init__(self) -> None:
        self._stack: list[tuple[CodeType, int]] = []
        self._reported_first = False

    def mark(self) -> None:
        self._stack = _stack()

    def precedes_caller(self) -> bool:
        """Tell whether the loop has come from that call to here without going round."""
        if not self._stack:
            self._reported_first = True
            return False
        for (logging, before), (code, now) in zip(self._stack, _stack(), strict=False):
            if code is not logging:  # Two callbacks, which keep the order of their first calls.
                break
            if now != before:
                return now > before
        return not self._reported_first


def _stack() -> list[tuple[CodeType, int]]:
    """Return each function under way with the place that it has reached, the outermost first."""
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return frames[::-1]


class PendingValues:
    def __init__(self, run: ActiveRun, record: Record) -> None:
        self._waiting: list[dict[str, Any]] = []
        """Reported values. They wait, since a launcher may print some and must open no log."""
        self._first_step: dict[str, Any] = {}
        """Those that came after a forward pass in training mode, and may be the first step's."""
        self._left: list[dict[str, Any]] = []
        """The values that were left with the supervisor while this process seemed a helper."""
        self._first_report = 0.0
        self._run, self._record = run, record
        self._keys_of_step: set[str] = set()
        self._follow_log = False
        """Whether the waiting values are of the step that `explog.log` last made."""

    def report(self, values: dict[str, Any], is_learning: bool, follows_log: bool) -> None:
        """Take values. `is_learning` says that a model has been called in training mode."""
        self._first_report = self._first_report or time.monotonic()
        if self._follow_log and not follows_log:
            self.flush(trained=False)
        self._follow_log = follows_log
        if not is_learning:
            self._queue(values)
            if follows_log and "torch" not in sys.modules:  # No training can follow.
                self.flush(trained=False)
            return
        if self._first_step.keys() & values.keys():
            self._queue(self.take_first_step())
        self._first_step.update(values)

    def take_first_step(self) -> dict[str, Any]:
        values, self._first_step = self._first_step, {}
        return values

    def has_values(self) -> bool:
        return bool(self._waiting or self._first_step)

    def is_launcher(self) -> bool:
        """Tell whether other processes write the logs of this `explog run`, and this one none."""
        return not self._run.is_open and self._record.has_logs()

    def is_helper(self) -> bool:
        """Tell whether this process, which has only reported values, must leave the name free."""
        settings = self._record.settings
        if self._run.is_open or settings.is_first_process():
            return False
        if not settings.alone or find_rank()[1] > 1:
            return False
        is_brief = time.monotonic() - self._first_report < _HELPER_SECONDS
        return is_multiprocessing_child() or (is_brief and not uncaught_error())

    def _queue(self, values: dict[str, Any]) -> None:
        if self._waiting and not self._waiting[-1].keys() & values.keys():
            self._waiting[-1].update(values)
            return
        if len(self._waiting) >= _MAX_WAITING or "torch" not in sys.modules:
            self.flush(trained=False)
        self._waiting.append(values)

    def log(self, values: Mapping[str, Any], times: Times, step: int | None) -> None:
        """Write a call of `explog.log` as a step, with the time of any timers since the last."""
        run = self._run.open()
        with run.writer.lock:
            if self._follow_log:
                self._follow_log = False
                self.flush(trained=False)
            # With torch imported, training may follow, so calls share a step until a key repeats.
            if "torch" not in sys.modules or not self._keys_of_step.isdisjoint(values):
                self._keys_of_step.clear()
            if step is None:
                step = run.step + (not self._keys_of_step)
            elif step > run.step:
                self._keys_of_step.clear()
            run.step = max(run.step, step)
            self._keys_of_step.update(values)
            spent = sum(times.values())
            phases = in_seconds(times, spent)
            seconds = spent / NANOSECONDS if phases else EMPTY
            counts = (seconds, run.elapsed(), EMPTY, EMPTY, step, EMPTY)
            run.write(counts, values, phases)
            self.flush(trained=False)

    def flush(self, trained: bool) -> None:
        """Write the waiting values: before the first step if `trained`, or else each as a step."""
        waiting, self._waiting = list(filter(None, [*self._waiting, self.take_first_step()])), []
        if not (waiting or self._left) or self.is_launcher():
            return
        if self.is_helper():
            for values in waiting:
                leave_values(self._record.settings, read_values(values))
            self._left += waiting[: _MAX_LEFT - len(self._left)]
            return
        waiting, self._left = self._left + waiting, []
        run = self._run.open()
        for values in waiting:
            run.step += not trained and not self._keys_of_step
            step = self._run.opened_at.step if trained else run.step
            run.write_values(read_values(values), step)
