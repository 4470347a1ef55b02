"""Moments at which `explog run` saw the steps stop."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from explog.logging_core.analysis.fields import integer, number
from explog.logging_core.analysis.findings.finding import Finding, Location, location_of
from explog.logging_core.analysis.run import Rank, Run
from explog.logging_core.analysis.timings import PAUSES, profiled_steps
from explog.logging_core.analysis.units import duration
from explog.logging_core.log.format import ELAPSED, STEP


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
        step, phase = integer(event.get("step")) or 0, str(event.get("phase") or "other")
        location = location_of(event.get("location"))
        in_worker, holds_gil = bool(event.get("in_worker")), bool(event.get("holds_gil"))
        if holds_gil:  # It was seen from outside, where the step is not known as well as the time.
            rows = run.timings.rows
            ended = rows[STEP].filter(rows.numbers(ELAPSED) <= (number(event.get("elapsed")) or 0))
            step = max(step, ended[-1] + 1 if len(ended) else 0)
        seconds = number(event.get("seconds"))
        yield _Stall(rank, step, phase, seconds, location, in_worker, holds_gil)
