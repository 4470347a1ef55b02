"""Values that come before any training.

If none follows, they make the steps themselves. In an evaluation, which is a job that is appended
to a run and does not train, they are scores of that run's steps.
"""

import os
import sys
import time
from types import CodeType
from typing import Any

from explog.logging_core.active.columns import Values
from explog.logging_core.active.record import Record
from explog.logging_core.active.rows import read_values
from explog.logging_core.active.run import ActiveRun
from explog.logging_core.exiting import is_multiprocessing_child, uncaught_error
from explog.logging_core.log.writer import EMPTY
from explog.logging_core.names import parse
from explog.logging_core.runs.claims import leave_values
from explog.logging_core.runs.launchers import find_rank
from explog.logging_core.runs.scores import marked
from explog.logging_core.timing.phases import NANOSECONDS, Times, in_seconds

# After so many rows of reported values, a script that has imported torch is not about to train.
_MAX_WAITING = 1000
# A process that goes on reporting values for so many seconds is a run, and no helper.
_HELPER_SECONDS = 60
_MAX_LEFT = 100_000
_OVERWRITTEN = (
    "An evaluation used {}, which had been overwritten since this run saved it. Its scores are "
    "not this run's, and are kept as other_weights/NAME."
)
_UNKNOWN = (
    "An evaluation used no checkpoint that the log knows, so its scores stand at the last step. "
    "`explog.log(scores, step=N)` says where they belong."
)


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
        self.waiting: list[Values] = []
        """Reported values. They wait, since a launcher may print some and must open no log."""
        self._first_step = Values()
        """Those that came after a forward pass in training mode, and may be the first step's."""
        self._left: list[Values] = []
        """The values that were left with the supervisor while this process seemed a helper."""
        self._first_report = 0.0
        self._run, self._record = run, record
        self._keys_of_step: set[str] = set()
        self._scored: set[str] = set()
        self._doubts: dict[str, None] = {}
        """The notes that are due if this job turns out not to train."""
        self._follow_log = False
        """Whether the waiting values are of the step that `explog.log` last made."""

    def report(self, values: Values, is_learning: bool, follows_log: bool) -> None:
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
        if not _join(self._first_step, values):
            self._queue(self.take_first_step())
            self._first_step = values

    def take_first_step(self) -> Values:
        values, self._first_step = self._first_step, Values()
        return values

    def last_step(self) -> int:
        """Return the step of the latest values, should no training follow."""
        is_numbered = self._keys_of_step or (self._run.is_open and self._run.info.is_evaluating)
        return self._run.step + (0 if is_numbered else len(self.waiting))

    def has_values(self) -> bool:
        return bool(self.waiting or self._first_step)

    def is_launcher(self) -> bool:
        """Tell whether other processes write the logs of this `explog run`, and this one none."""
        return not self._run.is_open and self._record.has_logs()

    def follows_training(self) -> bool:
        """Tell whether this may be a test script that one command runs after the training."""
        settings = self._record.settings
        is_script = not (settings.is_first_process() or is_multiprocessing_child())
        return is_script and find_rank()[1] == 1 and self.is_launcher()

    def is_helper(self) -> bool:
        """Tell whether this process, which has only reported values, must leave the name free."""
        settings = self._record.settings
        if self._run.is_open or settings.is_first_process():
            return False
        if not settings.alone or find_rank()[1] > 1:
            return False
        is_brief = time.monotonic() - self._first_report < _HELPER_SECONDS
        return is_multiprocessing_child() or (is_brief and not uncaught_error())

    def _queue(self, values: Values) -> None:
        if self.waiting and _join(self.waiting[-1], values):
            return
        if len(self.waiting) >= _MAX_WAITING or "torch" not in sys.modules:
            self.flush(trained=False)
        self.waiting.append(values)

    def log(self, values: Values, times: Times, step: int | None) -> None:
        """Write a call of `explog.log` as a step, with the time of any timers since the last."""
        run = self._run.open()
        if self._are_scores(values):
            self.flush(trained=False)
            if step is None:
                self._write_scores(values, values)
            else:  # Reading the log for each of many steps is only worth it after an evaluation.
                is_first = len(run.info.evaluations) == 1
                run.write_values(values if is_first else run.scores_at(step).apart(values), step)
            return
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
        waiting, self.waiting = list(filter(None, [*self.waiting, self.take_first_step()])), []
        if not (waiting or self._left):
            return
        if self.is_launcher() or self.is_helper():
            for values in waiting:
                if values.weights_step or not self.is_launcher():
                    numbers = _named(read_values(values), values.overwritten)
                    leave_values(self._record.settings, numbers, values.weights_step)
            self._left += waiting[: _MAX_LEFT - len(self._left)] if self.is_helper() else []
            return
        waiting, self._left = self._left + waiting, []
        run = self._run.open()
        for values in waiting:
            if (values.weights_step and run.opened_at.has_rows) or self._are_scores(values):
                self._write_scores(read_values(values), values)
                continue
            run.step += not trained and not self._keys_of_step
            step = self._run.opened_at.step if trained else run.step
            run.write_values(read_values(values), step)

    def _are_scores(self, values: Values) -> bool:
        """Tell whether values are an evaluation's, and else go on with the training.

        A training that is known by its values alone goes on if its own script reports some, or if
        one of them comes again.
        """
        info, settings = self._run.info, self._record.settings
        if not info.is_evaluating or "steps_by" in info.facts or values.weights_step:
            return info.is_evaluating
        names = {name for name in map(str, values) if parse(name).split != "test"}
        script = os.path.basename(settings.words[: settings.first_argument][-1])
        is_same = script in map(os.path.basename, info.facts.get("command") or [script])
        if names and (is_same or names & self._scored):
            self._run.open_to_train()
        self._scored |= names
        return info.is_evaluating

    def _write_scores(self, scores: dict[str, Any], of: Values) -> None:
        if of.weights_step is None:
            self._doubts[_OVERWRITTEN.format(of.overwritten) if of.overwritten else _UNKNOWN] = None
        step = of.weights_step or self._run.opened_at.step
        self._run.write_scores(_named(scores, of.overwritten), step)

    def finish(self) -> None:
        self.flush(trained=False)
        for note in self._doubts if self._run.is_open and self._run.info.is_evaluating else ():
            self._run.add_note(note)


def _named(scores: dict[str, Any], overwritten: str | None) -> dict[str, Any]:
    if overwritten is None:
        return scores
    return {marked(str(name), "other_weights"): value for name, value in scores.items()}


def _join(earlier: Values, later: Values) -> bool:
    """Add values to earlier ones, if they may be of the same step."""
    is_alike = (earlier.weights_step, earlier.overwritten) == (
        later.weights_step,
        later.overwritten,
    )
    fits = is_alike and earlier.keys().isdisjoint(later)
    if fits:
        earlier.clues = {**earlier.said(), **later.said()}
        earlier.update(later)
    return fits
