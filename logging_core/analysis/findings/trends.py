"""What gets worse as the run goes on: its speed, its memory and its loss."""

import math
import statistics
from collections.abc import Iterator, Mapping
from itertools import pairwise

import polars as pl

from explog.logging_core.analysis.findings.finding import Finding, matters, speedup
from explog.logging_core.analysis.pace import PAUSES, Pace
from explog.logging_core.analysis.rank import MEMORY_COLUMNS, Rank
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.series import mean, median, windows
from explog.logging_core.analysis.stats import Metric
from explog.logging_core.analysis.units import duration, factor, figure, size
from explog.logging_core.logfile.format import INPUTS, STEP, TOKENS
from explog.logging_core.logfile.meanings import HELD_OUT, LOSS, loss_column

# Trends are read from the medians of stretches, which single slow steps or bad batches leave be.
_STRETCHES = 20
_SHORTEST = 5
_FEWEST = 4
# A shared machine drifts by a tenth or two.
_SLOWDOWN = 1.3
# Allocators fill their pools early in a run, and then grow by a little now and again.
_MEMORY_SETTLING = 0.2
_MEMORY_SAMPLES = 3
_MEMORY_BYTES = 50e6
_MEMORY_SHARE = 0.1
# A loss has diverged if it ends this many times above its best, about as high as it began or
# higher, and clear of its own noise. The losses of a GAN rise and fall by design.
_DIVERGED = 3
_DIVERGED_GAN = 100
_BACK_AT_START = 0.9
_NOISE_FACTOR = 4
# A few values this far above the start need no whole stretch to bear them out.
_EXPLODED = 10


def slowdown(run: Run) -> Iterator[Finding]:
    steady = run.steady
    times = steady.per_step(steady.training_seconds())
    stretches = windows(times, _STRETCHES, _SHORTEST)
    if len(stretches) < _FEWEST:
        return
    head, tail = stretches[: len(stretches) // 4], stretches[-max(len(stretches) // 8, 2) :]
    before, after = statistics.median(map(median, head)), min(map(median, tail))
    early, late = slice(sum(map(len, head))), slice(-sum(map(len, tail)), None)
    if before <= 0 or after < _SLOWDOWN * before * _more_work(steady, early, late):
        return
    onset = _onset(times, before + (after - before) / 4)
    if not matters(after - before, float(steady.spans[onset:].sum())):
        return
    step, now = steady.rows[STEP][onset], median(times[late])
    phase = _phase_that_grew(steady, early, late)
    lost = float(((times[onset:] - mean(times[early])) * steady.spans[onset:]).sum())
    yield Finding(
        "slowdown",
        f"Steps got {factor(now / before)} slower from step {step:,} on"
        + (f", mostly in {phase}." if phase else "."),
        f"A step took {duration(before)} at first and {duration(now)} at the end.",
        "Look for something that grows each step, a throttled device or another job on the host.",
        speedup(float(steady.seconds().sum()), lost),
        step=step,
        phase=phase,
    )


def memory_growth(run: Run) -> Iterator[Finding]:
    for name, place in zip(MEMORY_COLUMNS, ("Host", "GPU"), strict=True):
        growths = [(*growth, rank) for rank in run.ranks if (growth := _growth(rank, name))]
        if not growths:
            continue
        grown, (first_step, first), (last_step, last), rank = max(growths, key=lambda g: g[0])
        whose = f" on rank {rank.number}" if len(run.ranks) > 1 else ""
        yield Finding(
            "memory_growth",
            f"{place} memory keeps growing{whose}, "
            f"by {size(grown / (last_step - first_step))} a step.",
            f"It went from {size(first)} at step {first_step:,} to {size(last)} at {last_step:,}.",
            "Look for tensors kept across steps, such as a list of losses without .item().",
            rank=rank.number,
            step=first_step,
            metric=name,
        )


def non_finite(metrics: Mapping[str, Metric]) -> Iterator[Finding]:
    """Report a loss that ever was NaN or infinite, or another metric that became and stayed so."""
    training = _training_loss(metrics)
    spoiled = [
        (metric.first_non_finite_step, not LOSS.match(name), name)
        for name, metric in metrics.items()
        if metric.first_non_finite_step is not None
        and (LOSS.match(name) or (math.isfinite(metric.first) and not math.isfinite(metric.last)))
        # NaN from the start, with numbers later, only stands for "not evaluated in this step".
        and not (math.isnan(metric.first) and metric.mean is not None and name != training)
    ]
    if spoiled:
        step, _, name = min(spoiled)
        metric = metrics[name]
        yield Finding(
            "non_finite",
            f"{name} became NaN or infinite at step {step:,}.",
            f"{metric.non_finite:,} of its {metric.count:,} values are not finite; "
            f"the last is {figure(metric.last)}.",
            "Lower the learning rate or clip gradients, and check that step's batch.",
            step=step,
            metric=name,
        )


def diverged(run: Run, metrics: Mapping[str, Metric]) -> Iterator[Finding]:
    if (name := _training_loss(metrics)) is None:
        return
    cells = run.values.numbers(name)
    losses = cells.drop_nulls()
    stretches = windows(losses, _STRETCHES, _SHORTEST)
    if len(stretches) < 2:
        return
    first, last, latest = map(median, (stretches[0], stretches[-1], losses[-_SHORTEST:]))
    last = latest if latest > _EXPLODED * first else last
    if last < _BACK_AT_START * first:
        return
    levels = [median(stretch) for stretch in stretches]
    best = min(levels)
    # A loss that can be negative has no scale to judge it by.
    if best <= 0 or last < best * (_DIVERGED_GAN if "loss_2" in metrics else _DIVERGED):
        return
    if last - best < _NOISE_FACTOR * median(losses.diff().abs()):
        return
    risen = max(2 * best, min(first, math.sqrt(best * last)))
    onset = _onset(losses, risen, sum(map(len, stretches[: levels.index(best)])))
    step = run.values[STEP].filter(cells.is_not_null())[onset]
    yield Finding(
        "diverged",
        f"{name} diverged from step {step:,} on.",
        f"It was about {figure(best)} at its best and {figure(last)} at the end.",
        "Lower the learning rate, warm it up for longer, or clip gradients.",
        step=step,
        metric=name,
    )


def _training_loss(metrics: Mapping[str, Metric]) -> str | None:
    return loss_column(name for name in metrics if not HELD_OUT.search(name))


def _onset(values: pl.Series, level: float, start: int = 0) -> int:
    """Return the row that best parts the values below `level` from those above it."""
    balance = ((values[start:] > level).cast(pl.Int32) * 2 - 1).cum_sum()
    return min(start + (balance.arg_min() or 0) + 1, len(values) - 1)


def _more_work(steady: Pace, early: slice, late: slice) -> float:
    """Return how many times as much a late step holds, as when batches or sequences grow."""
    amounts = steady.per_step(steady.rows.counts(TOKENS if TOKENS in steady.rows.names else INPUTS))
    before = mean(amounts[early])
    return max(mean(amounts[late]) / before, 1) if before else 1


def _phase_that_grew(steady: Pace, early: slice, late: slice) -> str | None:
    def growth(phase: str) -> float:
        times = steady.per_step(steady.seconds(phase)).fill_null(0)
        return median(times[late]) - median(times[early])

    return max((phase for phase in steady.phases if phase not in PAUSES), key=growth, default=None)


def _growth(rank: Rank, name: str) -> tuple[float, tuple[int, float], tuple[int, float]] | None:
    """Return the growth and its first and last sample, if the floor rose in every quarter."""
    samples = [s for s in rank.memory.get(name, ()) if s[0] >= _MEMORY_SETTLING * rank.steps]
    if (parts := min(len(samples), _FEWEST)) < _MEMORY_SAMPLES:
        return None
    edges = [len(samples) * part // parts for part in range(parts + 1)]
    floors = [min(used for _, used in samples[start:stop]) for start, stop in pairwise(edges)]
    grown = floors[-1] - floors[0]
    steadily = all(later - earlier >= grown / 10 for earlier, later in pairwise(floors))
    if not steadily or grown < max(_MEMORY_BYTES, _MEMORY_SHARE * floors[0]):
        return None
    return samples[-1][1] - samples[0][1], samples[0], samples[-1]
