"""Writes finished steps as rows."""

import re
from collections.abc import Mapping
from typing import Any

from explog.logging_core.capture.stretch import BY_HAND, Reading, Stretch, Update
from explog.logging_core.logfile.format import TOKENS
from explog.logging_core.logfile.writer import EMPTY, Count
from explog.logging_core.recorder import Recorder
from explog.logging_core.timing.phases import NANOSECONDS

_CAPTURED = re.compile(rf"(?:loss|lr)(?:_\d+)?|{TOKENS}")


class StepRows:
    """Numbers steps and samples on from where the log stood."""

    def __init__(self, recorder: Recorder, step: int, inputs: int) -> None:
        self.recorder = recorder
        self.first_step = step
        """The step before this process's first."""
        self._inputs = inputs

    def write(self, step: Stretch) -> None:
        recorder = self.recorder
        values = _update_values(step.updates)
        if step.tokens:
            values[TOKENS] = int(sum(map(read, step.tokens)))
        if step.values:
            values.update(read_values(step.values))
        if recorder.waiting:
            values.update(recorder.take_waiting())

        phases = {phase: time / NANOSECONDS for phase, time in step.times.items()}
        seconds = sum(step.times.values()) / NANOSECONDS
        inputs: Count = EMPTY
        total: Count = EMPTY
        rate: Count = EMPTY
        if step.samples is not None:
            inputs = step.samples
            total = self._inputs = self._inputs + inputs
            if seconds:
                rate = inputs / seconds
        number = recorder.step = self.first_step + step.number
        elapsed = (step.end - recorder.origin) / NANOSECONDS
        recorder.write((seconds, elapsed, inputs, total, number, rate), values, phases)


def how_counted(step: Stretch) -> dict[str, Any]:
    """Return the facts that say how a step and its samples were determined."""
    optimizers = {update.optimizer for update in step.updates} - {BY_HAND}
    steps_by = "optimizer updates" if optimizers else "backward passes"
    facts: dict[str, Any] = {
        "steps_by": "turns of all optimizers" if len(optimizers) > 1 else steps_by
    }
    if step.samples is not None:
        facts["samples_by"] = "DataLoader batches" if step.loader else "the model's input"
    if step.tokens:
        facts["tokens_by"] = "the model's token ids"
    if step.loader:
        facts["loader"] = {k: v for k, v in step.loader._asdict().items() if k != "key"}
    return facts


def read(reading: Reading) -> float:
    return reading() if callable(reading) else reading


def read_values(values: Mapping[str, Reading]) -> dict[str, float]:
    return {key: read(value) for key, value in values.items()}


def apart_from_captured(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Rename a user's keys that capture writes too, so that the two are not mixed."""
    return {f"user/{k}" if _CAPTURED.fullmatch(str(k)) else k: v for k, v in values.items()}


def _update_values(updates: list[Update]) -> dict[str, Any]:
    """Return each optimizer's last `lr`, and its `loss`: the mean, if it made several updates."""
    values: dict[str, Any] = {}
    counts: dict[str, int] = {}
    for update in updates:
        suffix = f"_{update.optimizer + 1}" if update.optimizer > 0 else ""
        if update.lr is not None:
            values[f"lr{suffix}"] = read(update.lr)
        if update.losses:
            key, loss = f"loss{suffix}", sum(map(read, update.losses)) / update.passes
            count = counts[key] = counts.get(key, 0) + 1
            values[key] = (values.get(key, 0.0) * (count - 1) + loss) / count
    return values
