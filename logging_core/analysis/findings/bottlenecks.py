"""Phases that take too much of the run: loading, evaluation, checkpoints and untimed code."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from explog.logging_core.analysis.findings.finding import (
    SMALL_FLOOR,
    Finding,
    hotspot,
    matters,
    speedup,
)
from explog.logging_core.analysis.pace import PAUSES
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.series import number
from explog.logging_core.analysis.units import counted, duration

# The share of the run from which each phase is worth mending. Saving can be all but free, while
# some loading, evaluation and code between the phases belong to every run.
_SHARES = {"data": 0.3, "eval": 0.3, "checkpoint": 0.15, "other": 0.3}
# Work that comes only every few steps counts if it takes this long each time. No scheduler holds
# a tiny step up for so long, time after time.
_BURST = 0.015
# One evaluation or checkpoint is a fault only if it takes this long, and half the run.
_LONE_PAUSE = 1.0


@dataclass(frozen=True)
class _Cost:
    phase: str
    seconds: float
    whole: float
    steps: float
    times: int

    @property
    def share(self) -> str:
        return f"{self.seconds / self.whole:.0%}"

    def finding(self, kind: str, message: str, advice: str) -> Finding:
        if self.phase in PAUSES:
            evidence = (
                f"It ran in {self.times:,} of {counted(self.steps, 'step')}, "
                f"for {duration(self.seconds / self.times)} each time."
            )
        else:
            evidence = (
                f"It takes {duration(self.seconds / self.steps)} "
                f"of a {duration(self.whole / self.steps)} step."
            )
        gain = speedup(self.whole, self.seconds)
        return Finding(kind, message, evidence, advice, gain, phase=self.phase)


def bottlenecks(run: Run) -> Iterator[Finding]:
    if cost := _heavy(run, "data"):
        message = f"Input-bound: {cost.share} of the time goes to waiting for data."
        yield cost.finding("input_bound", message, _loader_advice(run))
    if cost := _heavy(run, "eval"):
        advice = "Evaluate less often, on a subset, or with larger batches."
        yield cost.finding("eval_heavy", f"Evaluation takes {cost.share} of the time.", advice)
    if cost := _heavy(run, "checkpoint"):
        advice = "Save less often, to a faster disk, or from a background thread."
        message = f"Checkpoints take {cost.share} of the time."
        yield cost.finding("checkpoint_heavy", message, advice)
    # Where forward or backward was not timed, `other` rightly holds the model's own work.
    if {"forward", "backward"} <= set(run.steady.phases) and (cost := _heavy(run, "other")):
        yield _untimed(run, cost)


def _heavy(run: Run, phase: str) -> _Cost | None:
    steady, limit = run.steady, _SHARES[phase]
    if phase not in steady.phases:
        return None
    seconds = steady.seconds(phase)
    total, whole = float(seconds.sum()), float(steady.seconds().sum())
    if total <= 0 or total < limit * whole or whole <= 0:
        return None
    cost = _Cost(phase, total, whole, steady.steps, int((seconds > 0).sum()))
    if phase in PAUSES and total >= max(_LONE_PAUSE, whole / 2):
        return cost
    if phase not in PAUSES and not _on_every_rank(run, phase):
        return None
    # The worst row is left out: one hiccup, or the script's last chores, is not a bottleneck.
    worst = number(seconds.max()) or 0.0
    least = limit * (whole - worst)
    if total - worst >= least and matters((total - worst) / steady.steps, steady.steps):
        return cost
    # Bursts of loading are a tiny model's workers starting an epoch, and no fault.
    bursts = 0 if phase == "data" else float(seconds.filter(seconds >= _BURST).sum()) - worst
    return cost if bursts >= max(least, SMALL_FLOOR * steady.steps) else None


def _on_every_rank(run: Run, phase: str) -> bool:
    """Tell a fault of the whole run from one rank's delay, and from the wait that it causes."""
    times = [rank.usual.get(phase, 0.0) for rank in run.counted if rank.usual]
    return not times or min(times) >= sum(times) / len(times) / 2


def _loader_advice(run: Run) -> str:
    loader = run.info.facts.get("loader")
    workers = number(loader.get("num_workers")) if isinstance(loader, Mapping) else None
    if not isinstance(loader, Mapping) or workers is None:
        return "Load batches ahead of the step, as a DataLoader with num_workers=4 does."
    if workers == 0:
        return "The DataLoader has num_workers=0, so it loads between steps; try num_workers=4."
    advice = f"Raise the DataLoader's num_workers from {workers:.0f}, or make samples cheaper"
    if not loader.get("persistent_workers"):
        advice += "; persistent_workers=True saves a restart each epoch"
    if run.info.facts.get("clock") == "cuda" and not loader.get("pin_memory"):
        advice += "; pin_memory=True speeds up copies to the GPU"
    return advice + "."


def _untimed(run: Run, cost: _Cost) -> Finding:
    message = f"{cost.share} of the time is outside the model, the loader and the optimizer"
    if (seen := hotspot(run.info)) is None:
        advice = 'Wrap the suspects in `with explog.timer("name"):` to see what each costs.'
        return cost.finding("untimed", f"{message}.", advice)
    location, share = seen
    advice = f"Make line {location.line} cheaper, run it less often, or move it off the loop."
    found = cost.finding("untimed", f"{message}, above all at {location}.", advice)
    evidence = f"{found.evidence} That line was running in {share:.0%} of the samples taken there."
    return replace(found, evidence=evidence, location=location)
