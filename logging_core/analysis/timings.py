"""The timed rows of a run: how many steps each covers, and which come after the warm-up."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from explog.logging_core.analysis.table import Table, finite, increments, median, ratio, zeroed
from explog.logging_core.log import format as fmt
from explog.logging_core.log.reader import RunInfo

PAUSES = ("eval", "checkpoint")

# A segment's first row is warm-up, and so are those after it while they are this much slower
# than the median, up to a share of the segment.
_WARM_FACTOR = 1.5
_WARM_SHARE = 0.2
# Compiling and tuning kernels can also strike a few steps in, and cost far more.
_COMPILE_ROWS = 5
_COMPILE_FACTOR = 5
# A first row with this many times the usual samples and rate counts work done before the log.
_INHERITED_FACTOR = 10
# A median of this many rows, evenly spread, is as good as that of all.
_SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class StepTimings:
    """Timed rows. Every series here has one cell for each of them."""

    rows: Table
    spans: pl.Series
    """The number of steps that each row covers, where that is known."""

    @cached_property
    def phases(self) -> tuple[str, ...]:
        """The measured phases in the order of a step, with `other` last."""
        found = [phase for phase in map(fmt.column_phase, self.rows.names) if phase is not None]
        named = [p for p in dict.fromkeys([*fmt.PHASES, *found]) if p in found and p != "other"]
        return (*named, "other") if found else ()

    @cached_property
    def steps(self) -> float:
        return float(self.spans.sum())

    @cached_property
    def _single_steps(self) -> bool:
        return not self.spans.has_nulls() and self.steps == len(self.spans)

    def seconds(self, phase: str | None = None) -> pl.Series:
        """Return the time of a phase, or of the whole row."""
        times = self.rows.numbers(fmt.TIME if phase is None else fmt.phase_column(phase))
        if phase == "other" and times.has_nulls():  # In such a row no timer ran.
            return times.zip_with(times.is_not_null(), self._without(self.phases[:-1]))
        return times

    def training_seconds(self) -> pl.Series:
        """Return the time of each row without evaluation and checkpoints."""
        return self._without(phase for phase in PAUSES if phase in self.phases)

    def per_step(self, amounts: pl.Series) -> pl.Series:
        return amounts if self._single_steps else amounts / self.spans

    def rate(self, column: str, seconds: pl.Series) -> float | None:
        """Return the total of a column over the total time of the rows that have it."""
        amounts = self.rows.counts(column)
        if amounts.has_nulls():
            seconds = seconds.filter(amounts.is_not_null())
        return ratio(float(amounts.sum()), float(seconds.sum()))

    def steady(self, starts: tuple[int, ...]) -> "StepTimings":
        """Return the rows after the warm-up of each segment, given the segments' first steps."""
        times = self.per_step(self.training_seconds())
        usual = median(times.gather_every(len(times) // _SAMPLE_ROWS + 1))
        steps = self.rows[fmt.STEP]
        edges = sorted({0, *(int(steps.search_sorted(start)) for start in starts)})
        keep = pl.Series(dtype=pl.Boolean)
        for start, stop in zip(edges, [*edges[1:], len(times)], strict=True):
            warm = min(_warm_rows(times[start:stop], usual), stop - start)
            keep.append(pl.repeat(False, warm, eager=True))
            keep.append(pl.repeat(True, stop - start - warm, eager=True))
        return self._only(keep & self.spans.is_not_null())

    def unprofiled(self, info: RunInfo) -> "StepTimings":
        """Return the rows without the steps that `--profile` made slower."""
        if not (profiled := profiled_steps(info)):
            return self
        steps = self.rows[fmt.STEP]
        rows_begin = steps - self.spans.fill_null(1) + 1
        return self._only((steps < profiled.start) | (rows_begin >= profiled.stop))

    def before_closing_pause(self) -> "StepTimings":
        """Return the rows without the last, if most evaluation and saving came after that one."""
        pauses = self.seconds() - self.training_seconds()
        if len(pauses) < 2 or (pauses[-1] or 0) <= float(pauses.sum()) / 2:
            return self
        return self._only(pl.int_range(len(pauses), eager=True) < len(pauses) - 1)

    def _only(self, keep: pl.Series) -> "StepTimings":
        return StepTimings(self.rows.filter(keep), self.spans.filter(keep))

    def _without(self, phases: Iterable[str]) -> pl.Series:
        times = self.seconds()
        for phase in phases:
            times = (times - zeroed(self.seconds(phase))).clip(0)
        return times


def timings_of(steps: Table, info: RunInfo) -> StepTimings:
    """Return the timed rows of a table that has one row for each step."""
    rows = steps.filter(steps.numbers(fmt.TIME).is_not_null())
    inputs = rows.counts(fmt.INPUTS)
    if "steps_by" in info.facts and not info.facts.get("joined"):
        # Capture writes a row for each step, also after steps that the log does not have.
        return StepTimings(rows, pl.repeat(1, rows.height, dtype=pl.Int64, eager=True))
    spans = _spans(rows, inputs)
    if _counts_earlier_work(inputs, rows.numbers(fmt.TIME)):
        rows = rows.replace({fmt.INPUTS: inputs.clone().scatter(0, None)})
        spans = spans.scatter(0, None)
    return StepTimings(rows, spans)


def profiled_steps(info: RunInfo) -> range:
    match info.facts.get("profiled_steps"):
        case [int(first), int(last)]:
            return range(first, last + 1)
    return range(0)


def _spans(rows: Table, inputs: pl.Series) -> pl.Series:
    # Where the total grew by more than the row's own samples, the rest of the steps were in rows
    # that are lost, or were made before a restart.
    gaps = (increments(rows.counts(fmt.TOTAL_INPUTS)) > zeroed(inputs)).fill_null(False)
    spans = increments(rows.counts(fmt.STEP))
    if gaps.any():
        own = finite(inputs / increments(rows.numbers(fmt.TOTAL_INPUTS)) * spans)
        spans = own.round().cast(spans.dtype, strict=False).zip_with(gaps, spans)
    return spans.clip(1) if (spans < 1).any() else spans


def _counts_earlier_work(inputs: pl.Series, seconds: pl.Series) -> bool:
    usual = median(inputs[1:_SAMPLE_ROWS])
    if not usual or (inputs[0] or 0) < _INHERITED_FACTOR * usual:
        return False
    usual_seconds = median(seconds[1:_SAMPLE_ROWS])
    return bool(inputs[0] * usual_seconds >= _INHERITED_FACTOR * usual * seconds[0])


def _warm_rows(times: pl.Series, usual: float) -> int:
    early = times[: int(len(times) * _WARM_SHARE)]
    compiling = (early[:_COMPILE_ROWS] > _COMPILE_FACTOR * usual).arg_true()
    first = int(compiling[-1]) + 1 if len(compiling) else 1
    slow = (early[first:] > _WARM_FACTOR * usual).fill_null(False)
    return first + (len(slow) if slow.all() else slow.arg_min() or 0)
