"""A run: the steps of all its ranks together, and what is known of each rank."""

import os
import statistics
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import polars as pl

from explog.logging_core.analysis import stats
from explog.logging_core.analysis.judging import Curve, Judge
from explog.logging_core.analysis.stats import StepTimings, timings_of
from explog.logging_core.analysis.table import Table, mean, windows
from explog.logging_core.analysis.units import number
from explog.logging_core.log import events
from explog.logging_core.log import format as fmt
from explog.logging_core.log.checksums import alike
from explog.logging_core.log.events import Ending
from explog.logging_core.log.format import COUNTS
from explog.logging_core.log.media import MediaSeries
from explog.logging_core.log.reader import RunInfo
from explog.logging_core.names import RESOURCE_PREFIX, TIMER_PREFIX

# The readings of a resource that are kept: enough for a chart, and little for a thousand ranks.
_MOST_READINGS = 500
# The median of this many stretches ignores a hiccup, but not a delay every few steps.
_STRETCHES = 5

CPU_WAIT = "sys/cpu_wait_percent"


@dataclass(frozen=True)
class RankLog:
    """What one file holds."""

    path: Path
    info: RunInfo
    status: str
    damage: Counter[str]
    rows: Table
    """Every row in the order of the file, except those that a later segment has redone."""
    steps: Table
    """One row for each step, in order."""
    starts: tuple[int, ...]
    """The first step of each segment."""
    notes: tuple[str, ...]
    media: dict[str, MediaSeries]


@dataclass(frozen=True)
class Rank:
    number: int
    path: Path
    info: RunInfo
    status: str
    damage: Counter[str]
    notes: tuple[str, ...]
    media: dict[str, MediaSeries]
    steps: int
    inputs: int | float | None
    tokens: int | float | None
    elapsed: float | None
    readings: dict[str, pl.DataFrame]
    """For each resource, `step` and `value` of some of its readings, the last one included."""
    phases: dict[str, stats.Phase]
    """This and the fields below serve to compare ranks, and are empty for a run's only rank."""
    usual: dict[str, float]
    """The seconds that each phase takes in a usual step."""
    gauges: dict[str, stats.Metric]
    """Timers and resources, which are pooled over ranks where other values are averaged."""

    @property
    def host(self) -> str | None:
        return self.info.facts.get("host")

    @property
    def ending(self) -> Ending:
        return self.info.ending


def rank_of(rank: int, log: RankLog, alone: bool) -> Rank:
    """Condense a log. `alone` says that the run has no other rank."""
    steps = log.steps
    timed = steps[fmt.TIME].is_not_null()
    # In another tool's log, a coarse clock can leave the last steps without a time.
    is_timed = timed.any() and "source" not in log.info.facts
    numbers = steps[fmt.STEP].filter(timed) if is_timed else steps[fmt.STEP]
    times = [(event or {}).get("elapsed") for event in (log.info.exit, log.info.end)]
    is_over = log.info.is_evaluating and log.info.end  # Later rows are in no time of the training.
    times.append(None if is_over else number(steps.numbers(fmt.ELAPSED).max()))
    resources = [name for name in steps.names if name.startswith(RESOURCE_PREFIX)]
    gauges = [] if alone else [*resources, *(n for n in steps.names if n.startswith(TIMER_PREFIX))]
    timings = None if alone else timings_of(steps, log.info)
    return Rank(
        number=rank,
        path=log.path,
        info=log.info,
        status=log.status,
        damage=log.damage,
        notes=log.notes,
        media=log.media,
        steps=numbers[-1] if len(numbers) else 0,
        inputs=_count(steps.counts(fmt.TOTAL_INPUTS).max()) or _sum(steps, fmt.INPUTS),
        tokens=_sum(steps, fmt.TOKENS),
        elapsed=max((time for time in map(number, times) if time is not None), default=None),
        readings={name: _readings(steps, name) for name in resources},
        phases=stats.phases(timings) if timings else {},
        usual=_usual(timings.steady(log.starts).unprofiled(log.info)) if timings else {},
        gauges={name: found for name in gauges if (found := stats.metric(log.rows, name))},
    )


def _count(value: object) -> int | float | None:
    count = number(value)
    return int(count) if count is not None and count.is_integer() else count


def _sum(steps: Table, name: str) -> int | float | None:
    amounts = steps.numbers(name)
    return _count(amounts.sum()) if amounts.count() else None


def _usual(steady: StepTimings) -> dict[str, float]:
    usual = {}
    for phase in steady.phases if steady.steps else ():
        times = steady.per_step(steady.seconds(phase)).fill_null(0)
        usual[phase] = statistics.median(map(mean, windows(times, _STRETCHES)))
    return usual


def _readings(steps: Table, name: str) -> pl.DataFrame:
    values = steps.numbers(name)
    every = values.count() // _MOST_READINGS + 1
    readings = pl.LazyFrame({"step": steps[fmt.STEP], "value": values}).drop_nulls()
    return readings.gather_every(every, offset=(values.count() - 1) % every).collect()


@dataclass(frozen=True)
class Checkpoint:
    path: str
    step: int | None
    bytes: int | None
    saved: events.Checkpoint = field(repr=False, compare=False)

    @cached_property
    def state(self) -> str:
        """`present`, `gone` or `overwritten`, as of now."""
        if not os.path.exists(self.path):
            return "gone"
        is_known = "checksum" in self.saved and os.access(self.path, os.R_OK)
        return "overwritten" if is_known and not alike(self.path, [self.saved]) else "present"


@dataclass(frozen=True)
class Run:
    ranks: tuple[Rank, ...]
    """Every rank whose log was found, in order."""
    counted: tuple[Rank, ...]
    """The ranks that totals come from: if some joined with a `ModelTrainerLog`, those alone."""
    steps: Table
    """One row for each step, global over the counted ranks."""
    values: Table
    """The rows that metrics come from: each row of a single rank, or else `steps`."""
    starts: tuple[int, ...]
    """The first step of each segment."""
    eval_rank_steps: Table | None = None
    """If one rank evaluates or saves while the rest wait, `steps` with that rank's times."""

    @property
    def info(self) -> RunInfo:
        return self.counted[0].info

    @property
    def name(self) -> str:
        return str(self.info.facts.get("name") or self.counted[0].path.stem)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.info.facts, None, self.info.args, partial(_curve, self.values))

    @property
    def world_size(self) -> int:
        declared = (rank.info.facts.get("world_size") or 1 for rank in self.ranks)
        return max(*declared, self.ranks[-1].number + 1)

    @property
    def last_step(self) -> int:
        return max(rank.steps for rank in self.counted)

    @property
    def has_true_phases(self) -> bool:
        """False if a device that runs behind the host was not timed by its own clock."""
        facts = self.info.facts
        if self.model_gpus > 1:
            return False
        return facts.get("device", "cpu") == "cpu" or facts.get("clock") != "host"

    @property
    def model_gpus(self) -> int:
        """The number of GPUs that hold one process's models."""
        return self.info.facts.get("model_gpus") or 0

    @property
    def loader_workers(self) -> int | None:
        """The `num_workers` of the DataLoader that was trained on, if there was one."""
        return self.info.facts.get("loader", {}).get("num_workers")

    @property
    def cpu_wait(self) -> float:
        """The percentage of the time in which the training could have run, but had no CPU."""
        return mean(self.steady.rows.numbers(CPU_WAIT))

    def is_partial(self, count: str) -> bool:
        """Tell whether some steps lack their `samples` or `tokens`, so that there is no total."""
        return any(count in (rank.info.facts.get("partial") or ()) for rank in self.counted)

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        """What any rank has saved, by step."""
        saved = {
            path: Checkpoint(path, fields.get("step"), fields.get("bytes"), fields)
            for rank in reversed(self.ranks)
            for path, fields in rank.info.checkpoints.items()
        }
        return tuple(sorted(saved.values(), key=lambda checkpoint: checkpoint.step or 0))

    @cached_property
    def media(self) -> dict[str, MediaSeries]:
        """The series of pictures, histograms, text and tables, each from its lowest rank."""
        found: dict[str, MediaSeries] = {}
        for rank in self.ranks:
            found |= {name: series for name, series in rank.media.items() if name not in found}
        return found

    @cached_property
    def timings(self) -> StepTimings:
        return timings_of(self.steps, self.info)

    @cached_property
    def steady(self) -> StepTimings:
        """The timed rows after warm-up, with times in which evaluation and checkpoints show."""
        rows = self.eval_rank_steps
        timings = timings_of(rows, self.info) if rows else self.timings
        return timings.steady(self.starts).unprofiled(self.ranks[0].info)


def _curve(rows: Table, name: str) -> Curve:
    steps, values = rows.curve(name)
    return steps.to_list(), values.to_list()


def step_frame(run: Run) -> pl.DataFrame:
    """Return one row for each step, global over ranks, with every column that has a value."""
    present = {*fmt.FIXED_COLUMNS, *run.steps.names}
    names = (name for name in fmt.ordered_columns(run.steps.names) if name in present)
    return pl.DataFrame({fmt.encodable(name): _readable(run.steps, name) for name in names})


def _readable(steps: Table, name: str) -> pl.Series:
    cells = steps[name]
    if name in COUNTS and cells.dtype.is_float():
        integers = cells.cast(pl.Int64, strict=False)
        return integers if integers.eq_missing(cells).all() else cells
    if name not in COUNTS and name != fmt.STEP and fmt.is_builtin(name):
        return steps.numbers(name)
    if cells.dtype == pl.String and len(marked := cells.filter(cells.str.starts_with("'"))):
        return cells.replace({cell: fmt.encodable(fmt.unescape(cell)) for cell in marked.unique()})
    return cells
