"""Ranks that hold the others up.

Ranks keep in step, so what one loses in its own work, the others lose in a collective: mostly
in backward, but also in forward (DDP sends buffers there) or in the loop's body (a barrier).
Phases are therefore added up from those that never hold a wait to those that often do. The
straggler is the rank that gets furthest behind on the way.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from explog.logging_core.analysis.findings.finding import Finding, matters, speedup
from explog.logging_core.analysis.findings.hotspots import hotspot
from explog.logging_core.analysis.run import Rank, Run
from explog.logging_core.analysis.timings import PAUSES
from explog.logging_core.analysis.units import counted, duration

# Even ranks differ by a few percent of a step.
_LAG_SHARE = 0.1
_MAY_WAIT = ("other", "forward", "backward")
_ADVICE = {
    "data": "Check that rank's disk, its loader's workers and the size of its shard.",
    "forward": "Check its device for throttling or other jobs, and whether its batches are larger.",
    "other": "Look for work that only this rank does in the loop, such as logging or plotting.",
}


def waits(ranks: Sequence[Rank]) -> dict[int, float]:
    """Return the seconds of a usual step that each rank waits for the slowest."""
    work = _work(ranks)
    slowest = [max(stage) for stage in zip(*work.values(), strict=True)]
    return {
        rank: max(most - own for most, own in zip(slowest, stages, strict=True))
        for rank, stages in work.items()
    }


def stragglers(run: Run) -> Iterator[Finding]:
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
        found = _finding(slowest, phase, usual[phase], lag, also)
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


def _finding(rank: Rank, phase: str, usual: float, lag: float, also: int) -> Finding:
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
        _ADVICE.get(phase, "Check that rank's device and host for throttling or other jobs."),
        rank=rank.number,
        host=rank.host,
        phase=phase,
        location=seen.location if seen else None,
    )
