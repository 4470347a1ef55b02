"""What is kept of each rank once its rows have gone into the run's."""

import statistics
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from explog.logging_core.analysis import stats
from explog.logging_core.analysis.loading.rank_log import RankLog
from explog.logging_core.analysis.pace import Pace, pace_of
from explog.logging_core.analysis.series import mean, number, windows
from explog.logging_core.analysis.table import Table
from explog.logging_core.logfile import format as fmt
from explog.logging_core.logfile.info import RunInfo
from explog.logging_core.logfile.meanings import RESOURCE_PREFIX, TIMER_PREFIX

HOST_BYTES, WORKER_BYTES, GPU_BYTES = "sys/rss_bytes", "sys/worker_bytes", "sys/gpu_memory_bytes"
# Enough to see a trend, and little for a thousand ranks.
_MEMORY_SAMPLES = 100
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
    phases: dict[str, stats.Phase]
    usual: dict[str, float]
    """The seconds that each phase takes in a usual step. Both are empty for a run's only rank."""
    gauges: dict[str, stats.Metric]
    """Timers and resources, which are pooled over ranks where other values are averaged."""
    memory: dict[str, list[tuple[int, float]]]
    """Steps and bytes, by column."""

    @property
    def host(self) -> str | None:
        host = self.info.facts.get("host")
        return None if host is None else str(host)

    @property
    def ending(self) -> dict[str, Any]:
        """The fields of the last `exit` and `end` events."""
        return (self.info.exit or {}) | (self.info.end or {})


def rank_of(rank: int, log: RankLog, alone: bool) -> Rank:
    """Condense a log. The phases of a rank that is `alone` are the run's, and are left to it."""
    steps = log.steps
    timed = steps[fmt.TIME].is_not_null()
    # In another tool's log, a coarse clock can leave the last steps without a time.
    is_timed = timed.any() and "source" not in log.info.facts
    numbers = steps[fmt.STEP].filter(timed) if is_timed else steps[fmt.STEP]
    times = [(event or {}).get("elapsed") for event in (log.info.exit, log.info.end)]
    times.append(steps.numbers(fmt.ELAPSED).max())
    gauges = (name for name in steps.names if name.startswith((TIMER_PREFIX, RESOURCE_PREFIX)))
    pace = None if alone else pace_of(steps, log.info)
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
        phases=stats.phases(pace) if pace else {},
        usual=_usual(pace.steady(log.starts).unprofiled(log.info)) if pace else {},
        gauges={name: found for name in gauges if (found := stats.metric(log.rows, name))},
        memory={name: _samples(steps, name) for name in (HOST_BYTES, WORKER_BYTES, GPU_BYTES)},
    )


def _count(value: object) -> int | float | None:
    count = number(value)
    return int(count) if count is not None and count.is_integer() else count


def _sum(steps: Table, name: str) -> int | float | None:
    amounts = steps.numbers(name)
    return _count(amounts.sum()) if amounts.count() else None


def _usual(steady: Pace) -> dict[str, float]:
    usual = {}
    for phase in steady.phases if steady.steps else ():
        times = steady.per_step(steady.seconds(phase)).fill_null(0)
        usual[phase] = statistics.median(map(mean, windows(times, _STRETCHES)))
    return usual


def _samples(steps: Table, name: str) -> list[tuple[int, float]]:
    if name not in steps.names:
        return []
    samples = pl.DataFrame({"step": steps[fmt.STEP], "bytes": steps.numbers(name)}).drop_nulls()
    every = len(samples) // _MEMORY_SAMPLES + 1
    return samples.gather_every(every, offset=(len(samples) - 1) % every).rows()  # With the last.
