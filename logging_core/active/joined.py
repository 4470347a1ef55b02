"""Capture's side of a `ModelTrainerLog` that has joined the run."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from explog.logging_core.active.pipeline import Pipeline
from explog.logging_core.api.recorder import Recorder
from explog.logging_core.timing.phases import Times


class JoinedRun:
    """Adds up the phases of the steps between two calls of `log`, which writes the rows."""

    timed = True

    def __init__(self, pipeline: Pipeline, recorder: Recorder, on_log: Callable[[], None]) -> None:
        self.recorder = recorder
        self.rows = 0
        self._pipeline, self._on_log = pipeline, on_log
        self._times: Counter[str] = Counter()
        self._step_at_log = 0

    def collect(self) -> None:
        """Take the steps that have ended. Their reported values cannot wait for the next row."""
        with self._pipeline.lock:
            self._pipeline.drain()
            done = self._pipeline.tracker.done
            while done:
                step = done.pop(0)
                step.losses, step.tokens = (), ()
                times, values = self._pipeline.rows.measure(step, None)
                self._times.update(times)
                if step.is_part:
                    self.recorder.waiting.update(values)
                elif values:
                    ahead = max(step.number - self._step_at_log, 0)
                    self.recorder.write_values(values, self.recorder.step + ahead)
            self._pipeline.rows.write_earlier(self._pipeline.tracker.history)

    def drain(self, now: int) -> Times:
        pipeline = self._pipeline
        if self.rows:  # The first call only starts the clock.
            self._on_log()
        with pipeline.lock:
            pipeline.hand_over_time()
            self.collect()
            self.rows += 1
            self._step_at_log = pipeline.tracker.step_in_progress() - (
                not pipeline.tracker.history.trained
            )
            self.recorder.waiting.update(pipeline.rows.take_resources())
            times, self._times = self._times, Counter()
        return dict(times)

    def end(self, ending: Mapping[str, Any]) -> None:
        """The supervisor ends the log, once it knows the script's status."""
        self.recorder.flush()
