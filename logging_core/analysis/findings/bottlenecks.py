"""What takes too much of every step: loading, evaluation, saving, a layer, updates, an idle GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from explog.logging_core.analysis import profile
from explog.logging_core.analysis.findings import SMALL_FLOOR, Finding, matters, speedup
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.stats import PAUSES
from explog.logging_core.analysis.table import median, zeroed
from explog.logging_core.analysis.units import counted, duration, number
from explog.logging_core.log.format import GPU_IDLE, GPU_LEAD, GPU_SYNC, GRAPH_PHASE, PHASES, STEP

# The share of the run from which a phase is worth mending. Saving can be all but free, while
# some loading, evaluation and code between the phases belong to every run.
_SHARE = 0.3
_OTHER_SHARES = {"checkpoint": 0.15, "optimizer": 0.5}
# Work that comes only every few steps counts if it takes this long each time. No scheduler holds
# a tiny step up for so long, time after time.
_BURST = 0.015
# One evaluation or checkpoint is a fault only if it takes this long, and half the run.
_LONE_PAUSE = 1.0
# A pause that takes this many times the others is told apart from them.
_OUTLIER = 3
# Above this GPU use, a layer in which the host waits may only be waiting for earlier ones.
_IDLE_GPU_PERCENT = 50
_USUAL_WORKERS = 4
_ENOUGH_SAMPLES = 30
_FUSABLE = ("Adam", "AdamW", "SGD", "Adagrad")

# The shares of a usual step from which the host limits it, and from which a wait is worth mending.
_HOST_BOUND = 0.5
_SYNC_BOUND = 0.2
# Kernels that a pass itself waits for look like idle time, so the GPU's use has a veto.
_BUSY_GPU_PERCENT = 85


@dataclass(frozen=True)
class _Cost:
    phase: str
    times: pl.Series
    """The seconds in each steady row."""
    whole: float
    steps: float

    @property
    def seconds(self) -> float:
        return float(self.times.sum())

    @property
    def share(self) -> str:
        return f"{self.seconds / self.whole:.0%}"

    def finding(self, kind: str, message: str, advice: str) -> Finding:
        own, step = duration(self.seconds / self.steps), duration(self.whole / self.steps)
        evidence, gain = f"It takes {own} of a {step} step.", speedup(self.whole, self.seconds)
        return Finding(kind, message, evidence, advice, gain, phase=self.phase)


def bottlenecks(run: Run) -> Iterator[Finding]:
    """Report what takes too much of the time, the largest gain first."""
    costs = sorted(_heavy_phases(run), key=lambda finding: -(finding.max_speedup or math.inf))
    # Most costs explain an idle GPU. But it is slow launching that makes an optimizer costly.
    is_explained = any(finding.phase not in (*PAUSES, "optimizer") for finding in costs)
    idle = [] if is_explained else list(_idle_gpu(run))
    yield from (finding for finding in costs if not (idle and finding.phase == "optimizer"))
    yield from idle


def _heavy_phases(run: Run) -> Iterator[Finding]:
    if cost := _heavy(run, "data"):
        message = f"Input-bound: {cost.share} of the time goes to waiting for data"
        found = cost.finding("input_bound", message, _loader_advice(run, cost))
        yield _located(found, profile.hotspot(run.info, "data", by_function=True), "function")
    if cost := _heavy(run, "eval"):
        yield _pause(run, cost, "Evaluation takes", "Evaluate", "on a subset, or in larger batches")
    if cost := _heavy(run, "checkpoint"):
        how = "to a faster disk, or from a background thread"
        yield _pause(run, cost, "Checkpoints take", "Save", how)
    # Where forward or backward was not timed, the rest rightly holds the model's own work.
    if {"forward", "backward"} <= set(run.steady.phases):
        yield from _slow_layer(run)
        yield from _untimed(run)
        yield from _heavy_timers(run)
        if cost := _heavy(run, "optimizer"):
            message = f"The optimizer takes {cost.share} of the time."
            yield cost.finding("optimizer_heavy", message, _optimizer_advice(run))


def _heavy(run: Run, phase: str, part: float = 1.0) -> _Cost | None:
    """Return the cost of a `part` of a phase, with the timers inside it, if that is too high."""
    steady, limit = run.steady, _OTHER_SHARES.get(phase, _SHARE)
    if phase not in steady.phases:
        return None
    timers = [t for t, outer in profile.timers_within(run.info).items() if outer == phase]
    seconds = sum((zeroed(steady.seconds(t)) for t in timers), zeroed(steady.seconds(phase))) * part
    total, whole = float(seconds.sum()), float(steady.seconds().sum())
    if total <= 0 or total < limit * whole or whole <= 0:
        return None
    cost = _Cost(phase, seconds, whole, steady.steps)
    # Compiling happens once, so it is left out below as the worst row.
    is_long_pause = phase in PAUSES and total >= max(_LONE_PAUSE, whole / 2)
    if is_long_pause and not profile.is_mostly_compiling(run.info, phase):
        return cost
    if phase not in PAUSES and not _on_every_rank(run, [phase, *timers]):
        return None
    # The worst row is left out: one hiccup, or the script's last chores, is not a bottleneck.
    worst = number(seconds.max()) or 0.0
    if phase in PAUSES:  # These are few, so the worst is only cut down to the next.
        worst -= number(seconds.top_k(2).min()) or 0.0
    least = limit * (whole - worst)
    # A busy machine must not stretch a tiny model's overhead into a fault.
    running = 1 - run.cpu_wait / 100
    if total - worst >= least and matters(running * (total - worst) / steady.steps, steady.steps):
        return cost
    # Bursts of loading are a tiny model's workers starting an epoch, and no fault.
    long = seconds.filter(seconds * running >= _BURST)
    bursts = 0 if phase == "data" else float(long.sum()) - worst
    return cost if bursts >= max(least, SMALL_FLOOR * steady.steps) else None


def _on_every_rank(run: Run, phases: list[str]) -> bool:
    """Tell a fault of the whole run from one rank's delay, and from the wait that it causes."""
    times = [sum(rank.usual.get(p, 0.0) for p in phases) for rank in run.counted if rank.usual]
    return not times or min(times) >= sum(times) / len(times) / 2


def _located(found: Finding, seen: profile.Hotspot | None, subject: str) -> Finding:
    """End a finding's message, with the place of the cause if one stands out."""
    if seen is None:
        return replace(found, message=f"{found.message}.")
    return replace(
        found,
        message=f"{found.message}, {'above all' if seen.share > 0.5 else 'partly'} "
        f"at {seen.location}.",
        evidence=f"{found.evidence} {seen.evidence(subject)}",
        location=seen.location,
    )


def _pause(run: Run, cost: _Cost, subject: str, verb: str, how: str) -> Finding:
    times = cost.times.filter(cost.times > 0).sort()
    longest, usual = times[-1], median(times[:-1])
    once = f"{duration(longest)} at step {run.steady.rows[STEP][cost.times.arg_max() or 0]:,}"
    evidence = f"It ran in {len(times):,} of {counted(cost.steps, 'step')}, for "
    if len(times) == 1:
        evidence = f"It ran once, for {once}."
    elif longest >= _OUTLIER * usual:
        evidence += f"{once}, and otherwise for about {duration(usual)}."
    else:
        evidence += f"{duration(cost.seconds / len(times))} on average."
    is_lone = len(times) == 1 or (longest >= _OUTLIER * usual and longest > cost.seconds / 2)
    advice = f"{verb} {how}." if is_lone else f"{verb} less often, {how}."
    found = cost.finding(f"{cost.phase}_heavy", f"{subject} {cost.share} of the time.", advice)
    return replace(found, evidence=evidence)


def _loader_advice(run: Run, cost: _Cost) -> str:
    loader, workers, rows = run.info.facts.get("loader", {}), run.loader_workers, run.steady.rows
    if GPU_IDLE in rows.names and float(rows.numbers(GPU_IDLE).sum()) < cost.seconds / 2:
        return "The GPU is busy meanwhile, with work that the loader queues. Make that cheaper."
    if workers is None:
        return "Load batches ahead of the step, as a DataLoader with num_workers=4 does."
    cpus = run.info.facts.get("hardware", {}).get("cpus") or 1000
    if workers == 0 and cpus > 1:
        more = f"num_workers={min(_USUAL_WORKERS, cpus)}"
        return f"The DataLoader has num_workers=0, so it loads between steps; try {more}."
    advice = f"Raise the DataLoader's num_workers from {workers}, or make samples cheaper"
    if workers >= cpus or cpus == 1:
        advice = f"Make samples cheaper; on {counted(cpus, 'CPU')}, more workers only hide I/O"
    if workers and not loader.get("persistent_workers"):
        advice += "; persistent_workers=True saves a restart each epoch"
    if run.info.facts.get("clock") == "cuda" and not loader.get("pin_memory"):
        advice += "; pin_memory=True speeds up copies to the GPU"
    return advice + "."


def _optimizer_advice(run: Run) -> str:
    advice = "Update less often, with larger batches or by accumulating gradients"
    for optimizer in run.info.facts.get("optimizers", []):
        if optimizer.get("class") in _FUSABLE and not optimizer.get("settings", {}).get("fused"):
            return f"{advice}, or give {optimizer['class']} fused=True."
    return f"{advice}."


def _slow_layer(run: Run) -> Iterator[Finding]:
    if run.info.facts.get("clock") == "cuda":
        use = run.steady.rows.numbers("sys/gpu_percent")
        if not use.count() or median(use) >= _IDLE_GPU_PERCENT:
            return
    total = max(profile.sample_count(run.info, "forward"), 1)
    # One layer is a better answer than the same layer of every block.
    for name, kind, seen in sorted(profile.layers(run.info), key=lambda layer: "*" in layer[0]):
        is_sure = _heavy(run, "forward", profile.at_least(seen) / total)
        if is_sure and (cost := _heavy(run, "forward", min(seen / total, 1))):
            message = (
                f"The layer {name} ({kind}) takes {cost.share} of the time in its forward pass"
            )
            advice = "Make that layer cheaper. `explog run --profile` lists the operators."
            place = profile.hotspot(run.info, "forward", by_function=True)
            found = cost.finding("slow_layer", f"{message}.", advice)
            if place is not None and place.share > 0.5 and seen > total / 2:
                evidence = f"{found.evidence} Most of that is at {place.location}."
                found = replace(found, evidence=evidence, location=place.location)
            yield found
            return


def _heavy_timers(run: Run) -> Iterator[Finding]:
    for timer in run.steady.phases:
        is_outside = timer not in (*PHASES, GRAPH_PHASE, *profile.timers_within(run.info))
        if is_outside and (cost := _heavy(run, timer)):
            message = f'The timer "{timer}" takes {cost.share} of the time'
            found = cost.finding("timer_heavy", message, "Make it cheaper or run it less often.")
            yield _located(found, profile.hotspot(run.info, timer), "line")


def _untimed(run: Run) -> Iterator[Finding]:
    # A script that calls `forward` itself runs its model in `other`.
    outside, inside = (profile.sample_count(run.info, p) for p in ("other", "untimed_forward"))
    if cost := _heavy(run, "other", outside / (outside + inside) if inside > 0 else 1):
        message = f"{cost.share} of the time is outside the model, the loader and the optimizer"
        advice = 'Wrap the suspects in `with explog.timer("name"):` to see what each costs.'
        if seen := profile.hotspot(run.info, "other"):
            advice = "Make that line cheaper, run it less often, or move it off the loop."
        elif lines := profile.busiest_lines(run.info, "other"):
            advice = f"No one line has most of it. Begin with {' and '.join(lines)}."
        elif outside >= _ENOUGH_SAMPLES:
            advice = (
                "It is spread over many lines, so do more in each pass, as with larger batches."
            )
        yield _located(cost.finding("untimed", message, advice), seen, "line")


def _idle_gpu(run: Run) -> Iterator[Finding]:
    """Report a GPU that waits for the host: to launch its kernels, or after a synchronisation."""
    rows = run.steady.rows
    if GPU_IDLE not in rows.names:
        return
    step = median(run.steady.training_seconds())
    idle, waited, lead = (median(rows.numbers(name)) for name in (GPU_IDLE, GPU_SYNC, GPU_LEAD))
    if median(rows.numbers("sys/gpu_percent")) >= _BUSY_GPU_PERCENT or not step:
        return
    if min(idle, waited) >= _SYNC_BOUND * step:
        yield Finding(
            "sync_bound",
            f"A synchronisation in each step leaves the GPU idle for {idle / step:.0%} of it.",
            f"The host waits {duration(waited)} for the GPU, and the GPU then {duration(idle)} "
            f"for the host, in a {duration(step)} step.",
            "Call .item(), .cpu() and print on tensors less often, and copy batches with "
            "non_blocking=True from pinned memory.",
            speedup(step, min(idle, waited)),
        )
    elif idle >= _HOST_BOUND * step:
        yield Finding(
            "host_bound",
            f"The host limits the step: the GPU has caught up with it {min(idle / step, 1):.0%} "
            "of the time.",
            f"The host gets at most {duration(lead)} ahead in a {duration(step)} step, so kernels "
            "end as fast as they are launched.",
            'Use larger batches, a fused optimizer, or torch.compile(mode="reduce-overhead").',
        )
