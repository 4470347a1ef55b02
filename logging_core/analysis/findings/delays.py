"""What holds up some steps or ranks and not others: a slowdown, a straggler, or a stall."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import polars as pl

from explog.logging_core.analysis.findings import (
    SHORTEST,
    STRETCHES,
    Finding,
    matters,
    onset,
    speedup,
)
from explog.logging_core.analysis.profile import Location, hotspot, location_of
from explog.logging_core.analysis.run import CPU_WAIT, Rank, Run
from explog.logging_core.analysis.stats import PAUSES, profiled_steps
from explog.logging_core.analysis.table import mean, median, windows
from explog.logging_core.analysis.units import counted, duration, factor
from explog.logging_core.log.format import CAPTURED_LOSS, ELAPSED, INPUTS, STEP, TOKENS, is_metric
from explog.logging_core.names import is_held_out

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

# Even ranks differ by a few percent of a step.
_LAG_SHARE = 0.1
_MAY_WAIT = ("other", "forward", "backward")
_STRAGGLER_ADVICE = {
    "data": "Check that rank's disk, its loader's workers and the size of its shard.",
    "forward": "Check its device for throttling or other jobs, and whether its batches are larger.",
    "other": "Look for work that only this rank does in the loop, such as logging or plotting.",
}


def slowdown(run: Run) -> Iterator[Finding]:
    """Report steps that get slower as the run goes on, without doing more."""
    steady = run.steady
    metrics = list(filter(is_metric, steady.rows.names))
    if "source" in run.info.facts and metrics and all(map(is_held_out, metrics)):
        return  # Results alone, as of a sweep's jobs in one file, need not be steps of a training.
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


def waits(ranks: Sequence[Rank]) -> dict[int, float]:
    """Return the seconds of a usual step that each rank waits for the slowest."""
    work = _work(ranks)
    slowest = [max(stage) for stage in zip(*work.values(), strict=True)]
    return {
        rank: max(most - own for most, own in zip(slowest, stages, strict=True))
        for rank, stages in work.items()
    }


def stragglers(run: Run) -> Iterator[Finding]:
    """Report a rank that holds the others up.

    Ranks keep in step, so what one loses in its own work, the others lose in a collective: mostly
    in backward, but also in forward (DDP sends buffers there) or in the loop's body (a barrier).
    Phases are therefore added up from those that never hold a wait to those that often do. The
    straggler is the rank that gets furthest behind on the way.
    """
    work = _work(run.ranks)
    if not work:
        return
    typical = [statistics.median_low(stage) for stage in zip(*work.values(), strict=True)]
    lags = {
        rank: max((own - typical[stage], stage) for stage, own in enumerate(stages))
        for rank, stages in work.items()
    }
    timed = [rank for rank in run.ranks if rank.number in work]
    slowest = max(timed, key=lambda rank: lags[rank.number])
    (lag, stage), step = lags[slowest.number], sum(slowest.usual.values())
    if lag < _LAG_SHARE * step or not matters(lag, slowest.steps):
        return
    usual = {
        phase: statistics.median_low(rank.usual.get(phase, 0.0) for rank in timed)
        for phase in _order(timed)[: stage + 1]
    }
    phase = max(usual, key=lambda name: slowest.usual.get(name, 0.0) - usual[name])
    if phase not in PAUSES:  # It is normal for one rank to evaluate and save for all.
        also = sum(other >= _LAG_SHARE * step for other, _ in lags.values()) - 1
        found = _straggler(slowest, phase, usual[phase], lag, also)
        yield replace(found, max_speedup=speedup(step, lag))


def _order(ranks: Sequence[Rank]) -> list[str]:
    phases = dict.fromkeys(phase for rank in ranks for phase in rank.usual)
    return [*(phase for phase in phases if phase not in _MAY_WAIT), *_MAY_WAIT[:-1]]


def _work(ranks: Sequence[Rank]) -> dict[int, list[float]]:
    """Return each rank's seconds a step, added up phase by phase, if there are ranks to compare."""
    timed = [rank for rank in ranks if "backward" in rank.usual]
    order = _order(timed)
    work = {r.number: list(accumulate(r.usual.get(phase, 0.0) for phase in order)) for r in timed}
    return work if len(work) > 1 else {}


def _straggler(rank: Rank, phase: str, usual: float, lag: float, also: int) -> Finding:
    host = f" on {rank.host}" if rank.host else ""
    seen = hotspot(rank.info, phase) if phase in ("other", "data") else None
    where = "in untimed code" if phase == "other" else f"in {phase}"
    where += f", at {seen.location}" if seen else ""
    evidence = (
        f"It spends {duration(rank.usual.get(phase))} a step there against {duration(usual)} "
        f"on the others, which wait {duration(lag)} for it."
    )
    return Finding(
        "straggler",
        f"Rank {rank.number}{host} holds up the run: it is slow {where}.",
        evidence + (f" The same goes for {counted(also, 'more rank')}." if also else ""),
        _STRAGGLER_ADVICE.get(
            phase, "Check that rank's device and host for throttling or other jobs."
        ),
        rank=rank.number,
        host=rank.host,
        phase=phase,
        location=seen.location if seen else None,
    )


@dataclass(frozen=True)
class _Stall:
    rank: Rank
    step: int
    phase: str
    seconds: float | None
    location: Location | None
    in_worker: bool
    holds_gil: bool

    @property
    def has_ended(self) -> bool:
        return self.rank.status == "finished" or self.rank.steps > self.step + 1

    @property
    def is_after_training(self) -> bool:
        """Whether it was the script's work after its last step."""
        is_last = self.phase == "other" and self.step >= self.rank.steps
        return is_last and self.rank.status == "finished"

    @property
    def is_first_batch(self) -> bool:
        """Whether it was only a long wait for the first batch."""
        return self.phase == "data" and self.step <= 1 <= self.rank.steps


def stalls(run: Run) -> Iterator[Finding]:
    """Report the last stall, at the rank that stood apart from the others."""
    seen = [stall for rank in run.ranks for stall in _stalls_of(run, rank)]
    seen = [stall for stall in seen if not stall.is_first_batch]
    # An evaluation or a checkpoint that came to an end was only long, also for those who waited.
    paused = {stall.step for stall in seen if stall.phase in PAUSES and stall.has_ended}
    if profiled := profiled_steps(run.ranks[0].info):  # The trace is written in the step after.
        paused |= {stall.step for stall in seen if profiled.start <= stall.step <= profiled.stop}
    seen = [s for s in seen if not (s.has_ended and paused & {s.step - 1, s.step})]
    seen = [stall for stall in seen if not stall.is_after_training]
    if not seen:
        return
    latest = max(stall.step for stall in seen)
    seen = [stall for stall in seen if stall.step >= latest - 1]
    places = Counter(stall.location for stall in seen)
    stall = min(seen, key=lambda s: (places[s.location], s.phase == "backward"))
    who = f"Rank {stall.rank.number}" if len(run.ranks) > 1 else "The script"
    where = f", at {stall.location}" if stall.location else ""
    doing = "outside the timed phases" if stall.phase == "other" else f"in the {stall.phase} phase"
    doing = "in C code that holds the GIL" if stall.holds_gil else doing
    advice = "Look there for a blocked read, a lock or an endless loop."
    if stall.in_worker:
        doing = "waiting for a loader's worker, which stood at that line"
    elif run.world_size > 1:
        advice = "Look there for a blocked read, a lock, or a collective that not every rank joins."
    outcome = "It went on afterwards." if stall.has_ended else "It has not gone on."
    yield Finding(
        "stall",
        f"Training stalled at step {stall.step:,}{where}.",
        f"{who} made no step for at least {duration(stall.seconds)}, {doing}. {outcome}",
        advice,
        rank=stall.rank.number,
        host=stall.rank.host,
        step=stall.step,
        phase=stall.phase,
        location=stall.location,
    )


def _stalls_of(run: Run, rank: Rank) -> Iterator[_Stall]:
    for event in rank.info.stalls:
        step, phase = event.get("step") or 0, str(event.get("phase") or "other")
        location = location_of(event.get("location"))
        in_worker, holds_gil = bool(event.get("in_worker")), bool(event.get("holds_gil"))
        if holds_gil:  # It was seen from outside, where the step is not known as well as the time.
            rows = run.timings.rows
            ended = rows[STEP].filter(rows.numbers(ELAPSED) <= (event.get("elapsed") or 0))
            step = max(step, ended[-1] + 1 if len(ended) else 0)
        seconds = event.get("seconds")
        yield _Stall(rank, step, phase, seconds, location, in_worker, holds_gil)
