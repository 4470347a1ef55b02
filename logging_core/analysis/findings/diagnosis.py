"""Applies every rule to a run, and puts the findings in order."""

import math
from collections.abc import Iterator

from explog.logging_core.analysis import outcome
from explog.logging_core.analysis.findings import learning
from explog.logging_core.analysis.findings.bottlenecks import bottlenecks
from explog.logging_core.analysis.findings.finding import Finding
from explog.logging_core.analysis.findings.gpu import idle_gpu
from explog.logging_core.analysis.findings.memory import memory_growth, out_of_memory
from explog.logging_core.analysis.findings.slowdown import slowdown
from explog.logging_core.analysis.findings.stalls import stalls
from explog.logging_core.analysis.findings.stragglers import stragglers
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.stats import Metric, Phase
from explog.logging_core.analysis.timings import PAUSES
from explog.logging_core.analysis.units import counted

NO_BOTTLENECK = "No bottleneck found."
# With fewer steps or rows after the warm-up, one slow step would decide the diagnosis.
_FEWEST_STEPS = 10
_FEWEST_ROWS = 3
_MOST_OF_THE_TIME = 0.5


def findings_of(run: Run, metrics: dict[str, Metric]) -> tuple[Finding, ...]:
    """Return what spoils the result first, and then what costs time, the most first."""
    spoiled = [*learning.non_finite(run, metrics), *learning.diverged(run, metrics)]
    found = [*out_of_memory(run), *spoiled, *stalls(run)]
    found += () if spoiled else learning.overfitting(run, metrics)
    slow = list(_about_time(run)) if _long_enough(run) else []
    if outcome.status(run) == "finished":  # The memory was enough, this time.
        return (*found, *slow, *memory_growth(run))
    return (*found, *memory_growth(run), *slow)


def _about_time(run: Run) -> Iterator[Finding]:
    if not run.has_true_phases:
        yield from slowdown(run)
        return
    costs = sorted(bottlenecks(run), key=lambda finding: -(finding.max_speedup or math.inf))
    yield from (*stragglers(run), *slowdown(run), *costs)
    if all(finding.phase in PAUSES for finding in costs):  # Or they are why the GPU is idle.
        yield from idle_gpu(run)


def _long_enough(run: Run) -> bool:
    return run.steady.steps >= _FEWEST_STEPS and run.steady.rows.height >= _FEWEST_ROWS


def all_clear(run: Run, phases: dict[str, Phase]) -> str:
    """Return the verdict on a run without findings."""
    steps, status = run.last_step, outcome.status(run)
    if sum(rank.damage.total() for rank in run.ranks) > max(run.values.height, _FEWEST_ROWS):
        return "Most of the log is damaged, so there is no verdict."
    if status == "failed":
        return "The run failed, and its timings and values do not show why."
    if status == "killed" and _long_enough(run) and phases and run.has_true_phases:
        return "The run was stopped. Up to then, it had no bottleneck."
    if status == "killed":
        return "The run was stopped, and its timings and values do not show why."
    if not run.timings.rows.height:
        if steps or run.values.height:
            return "The log has no timings, and its values show no problem."
        return "No step was logged, so the run is too short to tell."
    if not _long_enough(run):
        rows = run.timings.rows.height
        length = counted(rows, "row") if steps > rows + _FEWEST_STEPS else counted(steps, "step")
        return f"With {length}, the run is too short to tell where its time goes."
    if not phases:
        remedy = "" if run.info.facts.get("supervisor") else "; `explog run` times them"
        return f"No verdict on speed: phases were not timed{remedy}."
    if not run.has_true_phases:
        device = "other GPUs'" if run.model_gpus > 1 else "device's own"
        return f"No verdict on speed: the {device} time was not measured."
    rest = phases["other"].share
    if "steps_by" in run.info.facts and "forward" not in phases and rest >= _MOST_OF_THE_TIME:
        return (
            "No verdict on speed: the forward pass was not seen, "
            f"and {rest:.0%} of the time is in no phase."
        )
    return NO_BOTTLENECK
