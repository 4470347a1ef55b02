"""What is kept of each rank once its rows have gone into the run's."""

import statistics
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from explog.logging_core.analysis import stats
from explog.logging_core.analysis.fields import number, text
from explog.logging_core.analysis.loading.rank_log import RankLog
from explog.logging_core.analysis.series import mean, windows
from explog.logging_core.analysis.table import Table
from explog.logging_core.analysis.timings import StepTimings, timings_of
from explog.logging_core.log import format as fmt
from explog.logging_core.log.info import RunInfo
from explog.logging_core.log.meanings import RESOURCE_PREFIX, TIMER_PREFIX

# The readings of a resource that are kept: enough for a chart, and little for a thousand ranks.
_MOST_READINGS = 500
# The median of this many stretches ignores a hiccup, but not a delay every few steps.
_STRETCHES = 5


@dataclass(frozen=True)
class Rank:
    number: int
    path: Path
    info: RunInfo
    status: str
    damage: Counter[str]
    notes: tuple[str, ...]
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
        return text(self.info.facts.get("host"))

    @property
    def ending(self) -> dict[str, Any]:
        """The fields of the last `exit` and `end` events."""
        return (self.info.exit or {}) | (self.info.end or {})


def rank_of(rank: int, log: RankLog, alone: bool) -> Rank:
    """Condense a log. `alone` says that the run has no other rank."""
    steps = log.steps
    timed = steps[fmt.TIME].is_not_null()
    # In another tool's log, a coarse clock can leave the last steps without a time.
    is_timed = timed.any() and "source" not in log.info.facts
    numbers = steps[fmt.STEP].filter(timed) if is_timed else steps[fmt.STEP]
    times = [(event or {}).get("elapsed") for event in (log.info.exit, log.info.end)]
    times.append(steps.numbers(fmt.ELAPSED).max())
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
