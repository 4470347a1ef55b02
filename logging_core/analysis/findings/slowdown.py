"""Steps that get slower as the run goes on, without doing more."""

import statistics
from collections.abc import Callable, Iterator

import polars as pl

from explog.logging_core.analysis.findings.finding import (
    SHORTEST,
    STRETCHES,
    Finding,
    matters,
    onset,
    speedup,
)
from explog.logging_core.analysis.run import CPU_WAIT, Run
from explog.logging_core.analysis.table import mean, median, windows
from explog.logging_core.analysis.timings import PAUSES
from explog.logging_core.analysis.units import duration, factor
from explog.logging_core.log.format import CAPTURED_LOSS, INPUTS, STEP, TOKENS

_FEWEST_STRETCHES = 4
# A shared machine drifts by a tenth or two.
_SLOWDOWN = 1.3
# A neighbour that takes this much of the CPU also shares its caches and cores, and so stretches
# even the time that is left.
_BUSY_PERCENT = 10
_SLOWDOWN_IF_BUSY = 2
# Training more parameters makes the optimizer's step at least so many times as long.
_UNFROZEN = 1.5
# The batches that a queue is taken to hold: at least so many, and so many for each worker.
_QUEUE, _QUEUE_A_WORKER = 16, 4
# A CPU use from which the training computes, rather than waits.
_COMPUTING_PERCENT = 50

Levels = Callable[[pl.Series], tuple[float, float]]
"""Gives a column's mean early in the run, and at its end."""


def slowdown(run: Run) -> Iterator[Finding]:
    steady = run.steady
    times = steady.per_step(steady.training_seconds())
    stretches = windows(times, STRETCHES, SHORTEST)
    if len(stretches) < _FEWEST_STRETCHES:
        return
    head, tail = stretches[: len(stretches) // 4], stretches[-max(len(stretches) // 8, 2) :]
    before, after = statistics.median(map(median, head)), min(map(median, tail))
    early, late = slice(sum(map(len, head))), slice(-sum(map(len, tail)), None)

    def levels(cells: pl.Series) -> tuple[float, float]:
        return mean(cells[early]), mean(cells[late])

    if before <= 0 or after < _SLOWDOWN * before * _more_work(run, levels):
        return
    start = onset(times, before + (after - before) / 4)
    if not matters(after - before, float(steady.spans[start:].sum())):
        return
    phases = {
        phase: (median(seconds[early]), median(seconds[late]))
        for phase in steady.phases
        if phase not in PAUSES
        for seconds in [steady.per_step(steady.seconds(phase)).fill_null(0)]
    }
    phase = max(phases, key=lambda name: phases[name][1] - phases[name][0], default=None)
    # While a queue lasts, steps are faster than its loader by no more than the batches in it.
    batches_ahead = float(steady.spans[:start].sum()) * (after - before) / after
    if batches_ahead <= _queue_length(run, phase) or _was_unfrozen(phases):
        return
    if _lost_its_cpu(run, phase, after / before, levels):
        return
    step, now = steady.rows[STEP][start], median(times[late])
    lost = float(((times[start:] - mean(times[early])) * steady.spans[start:]).sum())
    yield Finding(
        "slowdown",
        f"Steps got {factor(now / before)} slower from step {step:,} on"
        + (f", mostly in {phase}." if phase else "."),
        f"A step took {duration(before)} at first and {duration(now)} at the end.",
        "Look for something that grows each step, a slower disk or a throttled device.",
        speedup(float(steady.seconds().sum()), lost),
        step=step,
        phase=phase,
    )


def _more_work(run: Run, levels: Levels) -> float:
    """Return how many times as much a late step holds: more samples, or a second model's update."""
    rows = run.steady.rows
    losses = (levels(rows[n].is_not_null()) for n in rows.names if CAPTURED_LOSS.fullmatch(n))
    if any(not first and last for first, last in losses):
        return float("inf")
    work = rows.counts(TOKENS if TOKENS in rows.names else INPUTS)
    first, last = levels(run.steady.per_step(work))
    return max(last / first, 1) if first else 1


def _queue_length(run: Run, phase: str | None) -> int:
    workers = run.loader_workers
    if workers is None:  # The script may fetch ahead by itself.
        return _QUEUE if phase in ("data", "other") else -1
    return max(_QUEUE, _QUEUE_A_WORKER * workers) if workers and phase == "data" else -1


def _was_unfrozen(phases: dict[str, tuple[float, float]]) -> bool:
    """Tell whether more parameters are trained: the update grew, and `forward` hardly did."""
    growth = {phase: last - first for phase, (first, last) in phases.items()}
    times = {phase: last / first for phase, (first, last) in phases.items() if first > 0}
    updating = growth.get("backward", 0) + growth.get("optimizer", 0)
    has_more = times.get("optimizer", 0) >= _UNFROZEN * max(times.get("forward", 1), 1)
    return has_more and updating > sum(growth.values()) / 2


def _lost_its_cpu(run: Run, phase: str | None, slower: float, levels: Levels) -> bool:
    """Tell whether other processes took the CPU, so that the steps themselves are as before."""
    rows = run.steady.rows
    if CPU_WAIT in rows.names:
        first, last = levels(_between_readings(rows.numbers(CPU_WAIT)))
        least = _SLOWDOWN_IF_BUSY if last >= _BUSY_PERCENT else _SLOWDOWN
        return slower * (100 - last) < least * (100 - first)
    first, last = levels(_between_readings(rows.numbers("sys/cpu_percent")))
    computes = phase in ("forward", "backward", "optimizer") and first >= _COMPUTING_PERCENT
    return computes and last < first - _BUSY_PERCENT and slower * last < _SLOWDOWN_IF_BUSY * first


def _between_readings(cells: pl.Series) -> pl.Series:
    """Give each row the next reading, since a reading covers the time before it."""
    return cells.backward_fill().forward_fill()
