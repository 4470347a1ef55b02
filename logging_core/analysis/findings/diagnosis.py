"""Applies every rule to a run, and puts the findings in order."""

import math

from explog.logging_core.analysis.findings import trends
from explog.logging_core.analysis.findings.bottlenecks import bottlenecks
from explog.logging_core.analysis.findings.finding import Finding
from explog.logging_core.analysis.findings.gpu import idle_gpu
from explog.logging_core.analysis.findings.stalls import stalls
from explog.logging_core.analysis.findings.stragglers import stragglers
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.stats import Metric, Phase
from explog.logging_core.analysis.units import counted

# With fewer steps or rows after the warm-up, one slow step would decide the diagnosis.
_FEWEST_STEPS = 10
_FEWEST_ROWS = 3


def findings_of(run: Run, metrics: dict[str, Metric]) -> tuple[Finding, ...]:
    """Return what spoils the result first, and then what costs time, the most first."""
    found = [*trends.non_finite(metrics), *trends.diverged(run, metrics), *stalls(run)]
    if _long_enough(run):
        costs = sorted(bottlenecks(run), key=lambda finding: -(finding.max_speedup or math.inf))
        if not any(finding.phase in ("data", "other") for finding in costs):
            costs += idle_gpu(run)
        if run.has_true_phases:
            found += [*stragglers(run), *trends.slowdown(run), *costs]
        else:
            found += trends.slowdown(run)
    return (*found, *trends.memory_growth(run))


def _long_enough(run: Run) -> bool:
    return run.steady.steps >= _FEWEST_STEPS and run.steady.rows.height >= _FEWEST_ROWS


def all_clear(run: Run, phases: dict[str, Phase]) -> str:
    """Return the verdict on a run without findings."""
    steps = run.last_step
    if not run.pace.rows.height:
        if steps or run.values.height:
            return "The log has no timings, and its values show no problem."
        return "No step was logged, so the run is too short to tell."
    if not _long_enough(run):
        rows = run.pace.rows.height
        length = counted(rows, "row") if steps > rows + _FEWEST_STEPS else counted(steps, "step")
        return f"With {length}, the run is too short to tell where its time goes."
    if not phases:
        remedy = "" if run.info.facts.get("supervisor") else "; `explog run` times them"
        return f"No problem found, but phases were not timed{remedy}."
    if not run.has_true_phases:
        return "No problem found, but the device's own time was not measured."
    return "No bottleneck found."
