"""Writes finished steps as rows."""

import re
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from explog.logging_core.capture.loop.stretch import BY_HAND, Reading, Stretch, Update
from explog.logging_core.capture.process_log import ProcessLog
from explog.logging_core.logfile.format import FIXED_COLUMNS, TOKENS, phase_column
from explog.logging_core.logfile.meanings import CAPTURED_LOSS
from explog.logging_core.logfile.writer import EMPTY, Count
from explog.logging_core.timing.phases import NANOSECONDS, Times

_PLAIN_PHASES = ("data", "forward", "loss", "backward", "optimizer")
_CAPTURED = re.compile(rf"{CAPTURED_LOSS.pattern}|lr(?:_\d+)?|{TOKENS}")


class StepRows:
    """Numbers steps and samples on from where the log stood."""

    def __init__(self, log: ProcessLog) -> None:
        self.resources: dict[str, float] = {}
        """The latest reading, for the next row to take."""
        self.inputs = 0
        """The samples of this process's rows."""
        self.log = log

    def write(self, step: Stretch) -> None:
        log = self.log
        if not step.number:
            if step.values:
                log.open().write_values(read_values(step.values), log.open().step)
            return
        if step.number.bit_count() == 1:  # Now and then is enough.
            log.tell(**_how_counted(step))
        values = _update_values(step.updates)
        if step.tokens:
            values[TOKENS] = int(sum(map(read, step.tokens)))
        values.update(read_values(step.values))
        self.write_row(step.number, step.end, step.times, step.samples, values)

    def write_row(
        self, number: int, end: int, times: Times, samples: int | None, values: dict[str, Any]
    ) -> None:
        log = self.log
        recorder = log.recorder or log.open()
        if recorder.waiting or self.resources:
            values.update(recorder.take_waiting() | self.take_resources())
        phases = {phase: time / NANOSECONDS for phase, time in times.items()}
        seconds = sum(times.values()) / NANOSECONDS
        inputs: Count = EMPTY
        total: Count = EMPTY
        rate: Count = EMPTY
        if samples is not None:
            self.inputs += samples
            inputs, total = samples, log.opened_at.inputs + self.inputs
            if seconds:
                rate = samples / seconds
        step = recorder.step = log.opened_at.step + number
        elapsed = (end - recorder.origin) / NANOSECONDS
        with recorder.writer.lock:
            recorder.writer.write((seconds, elapsed, inputs, total, step, rate), values, phases)

    def take_resources(self) -> dict[str, float]:
        reading, self.resources = self.resources, {}
        return reading


class PlainRows:
    """Writes the row of a step that has only its phases, samples, `lr` and `loss`.

    It gives what `StepRows` gives. Sums are spelled out, since each loop or call costs a
    microsecond when the caches are cold.
    """

    def __init__(self, rows: StepRows, phases: tuple[str, ...]) -> None:
        self._rows, self._recorder, self._opened_at = rows, rows.log.open(), rows.log.opened_at
        timed = (phase_column(phase) if phase in phases else None for phase in _PLAIN_PHASES)
        self._columns = (*FIXED_COLUMNS, *timed, phase_column("other"), "lr", "loss")
        # A phase that these steps lack ends at the stamp at which it begins.
        places = {phase: (2 * index, 2 * index + 1) for index, phase in enumerate(phases)}
        self._edges = itemgetter(*(at for p in _PLAIN_PHASES for at in places.get(p, (0, 0))))

    def write(
        self,
        number: int,
        start: int,
        stamps: list[int],
        end: int,
        samples: int,
        lr: float,
        loss: float,
    ) -> bool:
        """`stamps` begin and end each phase. Return False for a row that `StepRows` must write."""
        rows, recorder = self._rows, self._recorder
        if recorder.waiting or rows.resources or end == start:
            return False
        d0, d1, f0, f1, l0, l1, b0, b1, u0, u1 = self._edges(stamps)
        data, forward, criterion, backward, update = d1 - d0, f1 - f0, l1 - l0, b1 - b0, u1 - u0
        seconds, step = (end - start) / NANOSECONDS, self._opened_at.step + number
        numbers = (
            seconds,
            (end - recorder.origin) / NANOSECONDS,
            samples,
            self._opened_at.inputs + rows.inputs + samples,
            step,
            samples / seconds,
            data / NANOSECONDS,
            forward / NANOSECONDS,
            criterion / NANOSECONDS,
            backward / NANOSECONDS,
            update / NANOSECONDS,
            (end - start - data - forward - criterion - backward - update) / NANOSECONDS,
            lr,
            loss,
            EMPTY,
        )
        if written := recorder.writer.write_numbers(self._columns, numbers):
            rows.inputs += samples
            recorder.step = step
        return written


def read(reading: Reading) -> float:
    return reading() if callable(reading) else reading


def read_values(values: Mapping[str, Reading]) -> dict[str, float]:
    return {key: read(value) for key, value in list(values.items())}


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
            key, loss = f"loss{suffix}", sum(map(read, update.losses)) / update.weight
            count = counts[key] = counts.get(key, 0) + 1
            values[key] = loss if count == 1 else (values[key] * (count - 1) + loss) / count
    return values


def _how_counted(step: Stretch) -> dict[str, Any]:
    optimizers = len({update.optimizer for update in step.updates} - {BY_HAND})
    rules = ("backward passes", "optimizer updates", "turns of all optimizers")
    facts: dict[str, Any] = {"steps_by": rules[min(optimizers, 2)]}
    if step.samples is not None:
        facts["samples_by"] = "DataLoader batches" if step.loader else "the model's input"
    if step.tokens:
        facts["tokens_by"] = "the model's token ids"
    if step.loader:
        facts["loader"] = {k: v for k, v in step.loader._asdict().items() if k != "key"}
    if step.declared:
        given = zip(("steps_by", "samples_by", "tokens_by"), (0, *step.declared), strict=True)
        facts |= {fact: "explog.step" for fact, count in given if count is not None}
    return facts
