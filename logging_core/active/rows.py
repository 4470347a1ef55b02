"""Writes finished steps as rows, many at once."""

import math
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

from explog.logging_core.active.checkpoints import rounded, total_until
from explog.logging_core.active.run import ActiveRun
from explog.logging_core.log.format import (
    CAPTURED_LOSS,
    GPU_IDLE,
    GPU_LEAD,
    GPU_SYNC,
    TOKENS,
)
from explog.logging_core.log.writer import EMPTY, Count, Row
from explog.logging_core.names import is_loss
from explog.logging_core.steps.events import Timestamps
from explog.logging_core.steps.losses import Items
from explog.logging_core.steps.phases import charge, on_device
from explog.logging_core.steps.records import History, Loss, Step
from explog.logging_core.steps.reports import steps_of_curve
from explog.logging_core.timing.phases import NANOSECONDS, Times

_GRAD_NORM, _ENV_STEPS = "grad_norm", "env_steps"

_BALANCE = (GPU_LEAD, GPU_IDLE, GPU_SYNC)
_UNFINISHED = "The GPU was not seen to finish the last steps, so they have no times."
_STRETCHED = (
    "{} was logged after the loop, against neither steps, epochs nor samples. Its values are "
    "spread over the whole run."
)
_SUMMED = (
    "The criterion sums over the batch, so `loss` is that sum divided by the batch's samples or, "
    "for a cross-entropy, by its targets."
)
_NOT_CLIPPED = (
    "`clip_grad_norm_` found no gradient in several steps in a row, and so clipped nothing. "
    "It has to come after `backward`, and a generator such as `model.parameters()` can be used "
    "only once."
)
_IDLE_CLIPS = 5
# A printed loss is rounded.
_PRINTED_TOLERANCE = 0.02
# A fingerprint for each evaluation of a very long run, in a few megabytes.
_MAX_FINGERPRINTS = 50_000
_CAPTURED = re.compile(rf"{CAPTURED_LOSS.pattern}|lr(?:_\d+)?(?:_group\d+)?|{TOKENS}")


class StepRows:
    """Numbers one run's steps and samples on from where its log stood."""

    def __init__(self, run: ActiveRun) -> None:
        self.run = run
        self.resources: dict[str, float] = {}
        """The latest reading, for the next row to take."""
        self.places: Counter[Any] = Counter()
        """The stack samples of finished steps, each with its phase."""
        self.shared: set[str] = set()
        """The counts that another rank has too, and that this one leaves empty."""
        self.optional = {_GRAD_NORM, _ENV_STEPS}
        """The columns that are captured until the script logs a value of that name itself."""
        self.evaluated: dict[float, int | None] = {}
        """The step of each fingerprint of the weights, or None if several steps had it."""
        self._fingerprints: list[float] = []
        """Those of the step that is yet to be written."""
        self._inputs = self._idle_clips = 0
        self._earlier_env_steps: int | None = None
        self._keeps_sums: bool | None = None
        """Whether the script itself reports a summed loss as it is. Its first such step tells."""
        self._carried: list[tuple[Times, dict[str, Any]]] = []
        self._counted: set[tuple[bool, bool]] = set()
        """Whether a step had samples and whether it had tokens, in each way that was seen."""

    def write(self, steps: list[Step], count: int, gpu: Timestamps | None) -> None:
        """Write the first `count` of some steps with one call to the system, and remove them."""
        run, opened_at = self.run.open(), self.run.opened_at
        rows: list[Row] = []
        inputs, number = self._inputs, run.step
        for step in steps[:count]:
            is_timed = gpu is None or gpu.has_timed(step.end)
            times, values = self.measure(step, gpu)
            if step.carried:
                self._carried.append((times, values if step.is_part else {}))
            if step.is_part:
                continue
            while self._carried and not step.carried:
                earlier_times, earlier_values = self._carried.pop()
                times = dict(Counter(earlier_times) + Counter(times))
                values = earlier_values | values
            elapsed = (step.end - run.origin) / NANOSECONDS
            if not step.number:
                if values:
                    rows.append(((EMPTY, run.elapsed(), EMPTY, EMPTY, number, EMPTY), values, None))
                continue
            if run.waiting or self.resources:
                values |= run.take_waiting() | self.take_resources()
            seconds, number = sum(times.values()) / NANOSECONDS, opened_at.step + step.number
            if self._fingerprints:
                self._keep_fingerprints(number)
            samples: Count = EMPTY
            total: Count = EMPTY
            rate: Count = EMPTY
            if step.samples is not None and "samples" not in self.shared:
                inputs += step.samples
                samples, total = step.samples, opened_at.inputs + inputs
                rate = step.samples / seconds if seconds else EMPTY
            phases = {phase: time / NANOSECONDS for phase, time in times.items()}
            if is_timed:
                rows.append(((seconds, elapsed, samples, total, number, rate), values, phases))
            else:  # A row with an empty time would be no step.
                known = {key: value for key, value in values.items() if key not in _BALANCE}
                rows.append(((math.nan, elapsed, samples, total, number, EMPTY), known, None))
                self.run.add_note(_UNFINISHED)
            self._counted.add((step.samples is None, not step.tokens))
            if step.number.bit_count() == 1:  # Now and then is enough.
                self.run.add_facts(**_how_counted(step))
        history, run.failure = steps[count - 1].history, steps[count - 1].failure
        self._tell_history(history)
        with run.writer.lock:
            before = run.writer.rows_written
            try:
                run.writer.write_rows(rows)
            except BaseException:  # After a Ctrl-C, too, each row is written, and only once.
                run.writer.write_rows(rows[run.writer.rows_written - before :])
                raise
            finally:
                self._inputs, run.step = inputs, number
                del steps[:count]
        self.write_earlier(history, is_readable=gpu is None or not gpu.failed)

    def write_earlier(self, history: History, is_readable: bool = True) -> None:
        """Write the reported values that belong to steps before the one in which they came."""
        reports, run = history.reports, self.run.open()
        by_step: dict[int, dict[str, Any]] = {}
        samples = self.run.opened_at.inputs + self._inputs
        while reports.curves:
            name, points = reports.curves.popitem()
            numbers, values = zip(*points, strict=True)
            steps, is_certain = steps_of_curve(numbers, run.step, samples)
            if not is_certain:
                self.run.add_note(_STRETCHED.format(name))
            for step, value in zip(steps, values, strict=True):
                if name in by_step.setdefault(step, {}):  # It has more points than the run steps.
                    run.write_values(read_values(by_step.pop(step), is_readable), step)
                by_step.setdefault(step, {})[name] = value
        for step in sorted(by_step):
            run.write_values(read_values(by_step[step], is_readable), step)
        while reports.scores:
            step, scores = reports.scores.popitem()
            run.write_scores(read_values(scores, is_readable), step)

    def measure(self, step: Step, gpu: Timestamps | None) -> tuple[Times, dict[str, Any]]:
        """Return a step's time by phase, and its values."""
        values: dict[str, Any] = {}
        is_readable = gpu is None or gpu.has_reached(step.end)
        balance = gpu and on_device(step, gpu.device_time)
        times, reported, places = charge(step)
        if reported:
            reported = read_values(reported, is_readable)
        if is_readable:
            values = self._update_values(step.losses, reported)
            if step.tokens and "tokens" not in self.shared:
                values[TOKENS] = int(sum(map(float, step.tokens)))
        if step.env_steps is not None and _ENV_STEPS in self.optional:
            values[_ENV_STEPS] = self._env_steps_before() + step.env_steps
        if balance and step.number:
            values.update(zip(_BALANCE, (time / NANOSECONDS for time in balance), strict=True))
        if reported:
            values |= reported
        if step.fingerprints and is_readable:
            self._fingerprints += (rounded(float(norm)) for norm in step.fingerprints)
        if places and (step.number or step.carried):
            self.places.update(places)
        return times, values

    def take_resources(self) -> dict[str, float]:
        reading, self.resources = self.resources, {}
        return reading

    def _update_values(self, updates: Sequence[Loss], reported: dict[str, Any]) -> dict[str, Any]:
        """Return each optimizer's last `lr`, and its `loss`: the mean of several updates."""
        values: dict[str, Any] = {}
        counts: dict[int, int] = {}
        for column, update, losses, divisor in updates:
            suffix = _suffix(column) if column else ""
            if update and update.lr is not None:
                values["lr" + suffix] = float(update.lr)
                if update.rates:
                    values |= _group_rates(update.rates, suffix)
            if update and update.grad_norm is not None and _GRAD_NORM in self.optional:
                # torch also gives 0 for no gradients at all, which measures nothing.
                if (norm := float(update.grad_norm)) or not any(map(float, losses)):
                    values[_GRAD_NORM + suffix], self._idle_clips = norm, 0
                elif (idle := self._idle_clips + 1) < _IDLE_CLIPS:
                    self._idle_clips = idle
                else:
                    self.run.add_note(_NOT_CLIPPED)
            if losses:
                key, loss = "loss" + suffix, sum(map(float, losses))
                if type(divisor) is not Items or self._divides_sum(loss, reported):
                    loss /= float(divisor)
                count = counts[column] = counts.get(column, 0) + 1
                values[key] = loss if count == 1 else (values[key] * (count - 1) + loss) / count
        return values

    def _divides_sum(self, loss: float, reported: dict[str, Any]) -> bool:
        if self._keeps_sums is None:
            own = (value for name, value in reported.items() if is_loss(name))
            self._keeps_sums = any(math.isclose(x, loss, rel_tol=_PRINTED_TOLERANCE) for x in own)
            if not self._keeps_sums:
                self.run.add_note(_SUMMED)
        return not self._keeps_sums

    def _env_steps_before(self) -> int:
        """Return those of the jobs that this one goes on from."""
        if self._earlier_env_steps is None:
            step, path = self.run.opened_at.step, self.run.writer.path
            self._earlier_env_steps = step and total_until(path, _ENV_STEPS, step)
        return self._earlier_env_steps

    def _keep_fingerprints(self, step: int) -> None:
        while self._fingerprints:
            if self.evaluated.setdefault(fingerprint := self._fingerprints.pop(), step) != step:
                self.evaluated[fingerprint] = None
        if len(self.evaluated) > _MAX_FINGERPRINTS:
            self.evaluated = dict(list(self.evaluated.items())[_MAX_FINGERPRINTS // 2 :])

    def _tell_history(self, history: History) -> None:
        lacking = zip(("samples", "tokens"), zip(*self._counted, strict=True), strict=False)
        # The sum of a count that only some steps have is no total.
        self.run.add_facts(partial=[name for name, lacks in lacking if len(set(lacks)) > 1] or None)
        for note in (*history.notes.values(), *history.reports.picking.notes.values()):
            self.run.add_note(note)
        after_eval, scores = history.reports.after_eval, history.reports.kinds
        self.run.add_facts(**history.record, after_eval=after_eval or None, scores=scores or None)
        if len(optimizers := history.optimizers) > 1:
            self.run.add_facts(
                losses={f"loss{_suffix(n)}": each.name for n, each in optimizers.items()}
            )


def read_values(values: Mapping[str, Any], is_readable: bool = True) -> dict[str, float]:
    """Return reported values as numbers. Unless `is_readable`, a GPU has not delivered its own."""
    return {
        key: value if isinstance(value, int | float) else float(value)
        for key, value in list(values.items())
        if isinstance(value, int | float) or (is_readable and value is not None)
    }


def apart_from_captured(values: Mapping[Any, Any], kept: Container[str] = ()) -> dict[Any, Any]:
    """Rename a user's keys that capture writes too, so that the two are not mixed."""
    return {
        f"user/{k}" if _CAPTURED.fullmatch(str(k)) and k not in kept else k: v
        for k, v in values.items()
    }


def _group_rates(rates: Sequence[object], suffix: str) -> dict[str, float]:
    """Name each rate that no earlier group has. One in a tensor is left out: it may be on a GPU."""
    first: dict[float, int] = {}
    for number, rate in enumerate(rates, 1):
        if isinstance(rate, int | float):
            first.setdefault(rate, number)
    return {f"lr{suffix}_group{n}": float(rate) for rate, n in first.items() if n > 1}


def _suffix(column: int) -> str:
    return f"_{column + 1}" if column else ""


def _how_counted(step: Step) -> dict[str, Any]:
    optimizers = len({loss[0] for loss in step.losses}) if step.history.columns else 0
    rules = ("backward passes", "optimizer updates", "turns of all optimizers")
    facts: dict[str, Any] = {"steps_by": rules[min(optimizers, 2)]}
    if step.samples is not None:
        facts["samples_by"] = "DataLoader batches" if step.history.queues else "the model's input"
    if step.tokens:
        facts["tokens_by"] = "the model's token ids"
    if step.loader:
        facts["loader"] = {k: v for k, v in step.loader._asdict().items() if k != "key"}
    if step.declared:
        given = zip(("steps_by", "samples_by", "tokens_by"), (0, *step.declared), strict=True)
        facts |= {fact: "explog.step" for fact, count in given if count is not None}
    return facts
