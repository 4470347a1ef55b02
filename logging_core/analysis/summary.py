"""Everything that `explog summarize` says about a run: its figures, findings and verdict."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from explog.logging_core.analysis import outcome, stats
from explog.logging_core.analysis.findings import Finding, matters
from explog.logging_core.analysis.findings.bottlenecks import bottlenecks
from explog.logging_core.analysis.findings.bugs import bugs
from explog.logging_core.analysis.findings.delays import slowdown, stalls, stragglers, waits
from explog.logging_core.analysis.findings.divergence import diverged
from explog.logging_core.analysis.findings.fit import at_chance, overfitting
from explog.logging_core.analysis.findings.memory import memory_growth, out_of_memory
from explog.logging_core.analysis.findings.non_finite import non_finite
from explog.logging_core.analysis.judging import episodes_in_mean
from explog.logging_core.analysis.profile import Profile, profile_of
from explog.logging_core.analysis.run import Checkpoint, Run
from explog.logging_core.analysis.stats import Metric, Phase, StepTime
from explog.logging_core.analysis.units import counted, duration, some_of
from explog.logging_core.log import format as fmt
from explog.logging_core.names import is_held_out, may_be_score

_NO_BOTTLENECK = "No bottleneck found."
_NO_SCORE = (
    "The model was evaluated, but no score was seen, so the run has only its training loss to be "
    "ranked by. `explog.log(val_acc=...)` or `explog run --pattern` gives it one."
)
# With fewer steps or rows after the warm-up, one slow step would decide the diagnosis.
_FEWEST_STEPS = 10
_FEWEST_ROWS = 3
_MOST_OF_THE_TIME = 0.5
_NOTICEABLE_SHARE = 0.01


@dataclass(frozen=True)
class RankSummary:
    rank: int
    host: str | None
    status: str
    steps: int
    inputs: float | None
    phases: dict[str, Phase]
    compute: float | None
    """The seconds of a usual step in which the rank waits neither for data nor for a rank."""
    wait: float | None


@dataclass(frozen=True)
class MediaSummary:
    kind: str
    count: int
    last_step: int


@dataclass(frozen=True)
class Summary:
    """Times are in seconds, and None is what was not measured. See docs/summarize.md."""

    name: str
    experiment_id: str | None
    source: str | None
    args: dict[str, Any]
    tags: tuple[str, ...]
    status: str
    stalled: bool
    """Whether the run is live, and has made no step since its last stall."""
    exit_code: int | None
    signal: str | None
    error: str | None
    traceback: str | None
    ending: str | None
    """A sentence on how the run ended, unless it finished or is still going."""
    verdict: str
    steps: int
    inputs: float | None
    tokens: float | None
    wall_time: float | None
    startup_time: float | None
    world_size: int
    steps_by: str | None
    samples_by: str | None
    tokens_by: str | None
    clock: str | None
    losses: dict[str, str]
    """The models of `loss`, `loss_2` and so on, if there are several."""
    inputs_per_sec: float | None
    steady_inputs_per_sec: float | None
    tokens_per_sec: float | None
    steady_tokens_per_sec: float | None
    step_time: StepTime
    phases: dict[str, Phase]
    steady_phases: dict[str, Phase] = field(repr=False)
    """Those of the steps that the findings go by, if the warm-up makes a difference."""
    result: str | None
    """The metric that judges the run, unless it has only those of its training."""
    metrics: dict[str, Metric]
    repeats: frozenset[str] = field(repr=False)
    """The metrics that only repeat another, as `printed/loss` may repeat `loss`."""
    checkpoints: tuple[Checkpoint, ...]
    media: dict[str, MediaSummary]
    ranks: tuple[RankSummary, ...]
    profile: Profile | None
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]

    @property
    def state(self) -> str:
        """The status as it is shown. Another tool's log may not say how its run ended."""
        if self.stalled:
            return "stalled"
        return self.source if self.source and self.status == "incomplete" else self.status

    @property
    def is_all_clear(self) -> bool:
        return self.status == "finished" and self.verdict == _NO_BOTTLENECK

    @property
    def excuse(self) -> str | None:
        """Why a phase that fills most of a tiny step is no bottleneck."""
        phases = (self.steady_phases or self.phases) if self.verdict == _NO_BOTTLENECK else {}
        for name, phase in phases.items():
            is_most = phase.share >= _MOST_OF_THE_TIME and name not in ("forward", "backward")
            if is_most and phase.mean and not matters(phase.mean, self.steps):
                return (
                    f"`{name}` has the largest share, but takes only {duration(phase.mean)} a step."
                )
        return None


def summarize(run: Run) -> Summary:
    timings, steady, facts, ending = run.timings, run.steady, run.info.facts, outcome.ending(run)
    phases, metrics = stats.phases(timings), _metrics(run)
    findings = _findings(run, metrics)
    return Summary(
        name=run.name,
        experiment_id=facts.get("experiment_id"),
        source=facts.get("source"),
        args=dict(run.info.args),
        tags=tuple(run.ranks[0].info.tags),
        status=outcome.status(run),
        stalled=outcome.is_stalled(run),
        exit_code=ending.get("exit_code"),
        signal=ending.get("signal"),
        error=ending.get("error"),
        traceback=outcome.first_to_stop(run).ending.get("traceback"),
        ending=outcome.sentence(run),
        verdict=findings[0].message if findings else _all_clear(run, phases),
        steps=run.last_step,
        inputs=None if run.is_partial("samples") else _total(r.inputs for r in run.counted),
        tokens=None if run.is_partial("tokens") else _total(r.tokens for r in run.counted),
        wall_time=max((r.elapsed for r in run.ranks if r.elapsed is not None), default=None),
        startup_time=_startup_time(run),
        world_size=run.world_size,
        steps_by=facts.get("steps_by"),
        samples_by=facts.get("samples_by"),
        tokens_by=facts.get("tokens_by"),
        clock=facts.get("clock"),
        losses=_losses(run, metrics),
        inputs_per_sec=timings.rate(fmt.INPUTS, timings.seconds()),
        steady_inputs_per_sec=steady.rate(fmt.INPUTS, steady.training_seconds()),
        tokens_per_sec=timings.rate(fmt.TOKENS, timings.seconds()),
        steady_tokens_per_sec=steady.rate(fmt.TOKENS, steady.training_seconds()),
        step_time=stats.step_time(timings.unprofiled(run.ranks[0].info)),
        phases=phases,
        steady_phases=_steady_phases(run, phases),
        result=run.judge.deciding(filter(fmt.is_metric, metrics)),
        metrics=metrics | _at_best(run, metrics),
        repeats=stats.repeats(run.steps, metrics),
        checkpoints=run.checkpoints,
        media={
            name: MediaSummary(series.kind, len(series.items), series.items[-1].step)
            for name, series in run.media.items()
        },
        ranks=_ranks(run, phases),
        profile=profile_of(run),
        findings=findings,
        notes=(*outcome.notes(run), *_judging_notes(run, metrics), *_media_notes(run)),
    )


def strict_json(value: Any) -> str:
    return json.dumps(as_json(value), indent=2, allow_nan=False)


def as_json(value: Any) -> Any:
    """Return a summary, or any part of one, as plain values that make strict JSON."""
    if dataclasses.is_dataclass(value):
        shown = (part.name for part in dataclasses.fields(value) if part.repr)
        return {name: as_json(getattr(value, name)) for name in shown}
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _steady_phases(run: Run, phases: dict[str, Phase]) -> dict[str, Phase]:
    steady = stats.phases(run.steady) if _long_enough(run) else {}
    shifts = (abs(steady[name].share - phases[name].share) for name in steady.keys() & phases)
    return steady if max(shifts, default=0) >= _NOTICEABLE_SHARE else {}


def _startup_time(run: Run) -> float | None:
    """Return the seconds before step 1. Only captured rows tell when a step began."""
    rows, facts = run.timings.rows, run.info.facts
    if "steps_by" not in facts or facts.get("joined") or not rows.height or rows[fmt.STEP][0] != 1:
        return None
    ended, spent = (rows.numbers(name)[0] for name in (fmt.ELAPSED, fmt.TIME))
    return None if ended is None else max(float(ended - spent), 0)


def _losses(run: Run, metrics: Mapping[str, Metric]) -> dict[str, str]:
    """Of optimizers that share a backward pass, only the first has a loss."""
    models = {
        name: model for name, model in run.info.facts.get("losses", {}).items() if name in metrics
    }
    return {name: str(model) for name, model in models.items() if model and len(models) > 1}


def _metrics(run: Run) -> dict[str, Metric]:
    metrics = {}
    for name in run.values.names:
        if gauges := [rank.gauges[name] for rank in run.counted if name in rank.gauges]:
            metrics[name] = stats.pooled(gauges)
        elif not fmt.is_builtin(name):
            judge = run.judge if fmt.is_metric(name) else None
            if metric := stats.metric(run.values, name, judge):
                metrics[name] = metric
    return metrics


def _at_best(run: Run, metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    """Return the metrics whose best is not that of their own curve, such as the test scores."""
    best_steps = {name: metrics[name].best_step for name in filter(fmt.is_metric, metrics)}
    judge = run.judge
    bests = judge.other_bests(judge.at_best(best_steps), judge.deciding(best_steps))
    return {
        name: dataclasses.replace(metrics[name], best=value, best_step=step)
        for name, (step, value) in bests.items()
    }


def _judging_notes(run: Run, metrics: Mapping[str, Metric]) -> Iterator[str]:
    yield from run.judge.notes()
    name = run.judge.deciding(metrics)
    has_evaluated = "steps_by" in run.info.facts and "eval" in run.timings.phases
    if has_evaluated and not (name or any(is_held_out(n) or may_be_score(n) for n in metrics)):
        yield _NO_SCORE
    if name and run.judge.has_own_best(name) and run.judge.record(name, metrics):
        yield (
            f"The script evaluates more often than it reports {name}, so the best is the one that "
            "it reports itself, at the step of that report."
        )
    if name and run.judge.is_one_episode(name):
        count = episodes_in_mean(metrics[name].count - metrics[name].non_finite)
        if count > 1:
            yield f"The best {name} is the mean of {count} in a row, so that no lucky one decides."


def _media_notes(run: Run) -> Iterator[str]:
    if thinned := [series for series in run.media.values() if series.every > 1]:
        names = some_of([f"{series.name} (1 in {series.every:,})" for series in thinned], 3)
        yield f"Media are thinned evenly, with the first and the last kept: {names}."


def _ranks(run: Run, phases: dict[str, Phase]) -> tuple[RankSummary, ...]:
    waited, found = waits(run.ranks), []
    for rank in run.ranks:
        wait = waited.get(rank.number)
        busy = sum(seconds for phase, seconds in rank.usual.items() if phase != "data")
        compute = None if wait is None else max(busy - wait, 0)
        own = phases if len(run.ranks) == 1 else rank.phases
        counts = rank.steps, rank.inputs
        found.append(RankSummary(rank.number, rank.host, rank.status, *counts, own, compute, wait))
    return tuple(found)


def _total(counts: Iterable[float | None]) -> float | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _findings(run: Run, metrics: dict[str, Metric]) -> tuple[Finding, ...]:
    """Return what spoils the result first, and then what costs time, the most first."""
    spoiled = [*non_finite(run, metrics), *diverged(run, metrics)]
    spoiled += () if spoiled else at_chance(run, metrics)
    found = [*out_of_memory(run), *bugs(run), *spoiled, *stalls(run)]
    found += () if spoiled else overfitting(run, metrics)
    slow: list[Finding] = []
    if _long_enough(run) and run.has_true_phases:
        slow = [*stragglers(run), *slowdown(run), *bottlenecks(run)]
    elif _long_enough(run):
        slow = [*slowdown(run)]
    if outcome.status(run) == "finished":  # The memory was enough, this time.
        return (*found, *slow, *memory_growth(run))
    return (*found, *memory_growth(run), *slow)


def _long_enough(run: Run) -> bool:
    return run.steady.steps >= _FEWEST_STEPS and run.steady.rows.height >= _FEWEST_ROWS


def _all_clear(run: Run, phases: dict[str, Phase]) -> str:
    """Return the verdict on a run without findings."""
    steps, status = run.last_step, outcome.status(run)
    if sum(rank.damage.total() for rank in run.ranks) > max(run.values.height, _FEWEST_ROWS):
        return "Most of the log is damaged, so there is no verdict."
    if status == "failed" and outcome.ending(run).get("error"):
        until = (
            ". Up to then, its timings and values show no problem" if steps else " before step 1"
        )
        return f"The run failed on an error{until}."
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
    return _NO_BOTTLENECK
