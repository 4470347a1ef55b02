"""Finds a loss that went up, in a spike or for good, and has nothing to show at the end."""

from collections.abc import Iterator

import polars as pl

from explog.logging_core.analysis import outcome
from explog.logging_core.analysis.findings import SHORTEST, Finding, onset
from explog.logging_core.analysis.findings.curves import (
    BEYOND_DOUBT,
    CONSTANT_GUESS,
    EARLY,
    EXPLOSION,
    FAR_WORSE,
    FLAT,
    JUMP,
    NEAR_START,
    SPIKE,
    SUDDEN,
    WORSE,
    LossCurve,
    Metrics,
    improves,
    lower_the_rate,
    signed_score,
    targets_move,
    training_loss,
)
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.table import median, quantile
from explog.logging_core.analysis.units import figure

# A live run whose loss is not far above its start gets so many steps to recover. After an early
# spike, a healthy network can stay at chance for some epochs.
_PATIENCE = 2000
# Each half of a range test raises the rate this much. The second half of a warm-up only doubles it.
_RANGE = 10


def diverged(run: Run, metrics: Metrics) -> Iterator[Finding]:
    if (name := training_loss(metrics)) is None:
        return
    steps, values = run.values.curve(name)
    if len(values) < 2:
        return
    loss, is_gan = LossCurve.of(values), "loss_2" in metrics
    # A loss that can be negative has no scale, and a few values have no trend.
    is_vague = loss.start <= 0 or (values < 0).any() or len(values) < 2 * SHORTEST
    score = signed_score(run, metrics)
    if is_vague or targets_move(run, metrics):
        found = _beyond_doubt(loss) and not improves(score)
    elif is_gan:
        found = _beyond_doubt(loss) or loss.ends_above(max(EXPLOSION * loss.best, loss.start))
    else:
        found = _beyond_doubt(loss) or _blew_up(loss, score)
    if not found or _is_range_test(run):
        return
    row = _onset(loss)
    step = steps[row]
    if outcome.status(run) == "running":
        is_high = loss.end > FAR_WORSE * loss.start
        if loss.falls_after(row, NEAR_START) or not (is_high or steps[-1] - step >= _PATIENCE):
            return
    has_fallen = row >= SHORTEST and loss.best < NEAR_START * loss.start
    turns = [f"fell to about {figure(loss.best)}"] * has_fallen
    turns += [f"rose to {figure(loss.peak)}"] * (loss.peak > FAR_WORSE * loss.end)
    course = ", ".join([f"It began at {figure(loss.start)}", *turns])
    yield Finding(
        "diverged",
        f"{name} diverged from step {step:,} on.",
        f"{course} and ends near {figure(loss.end)}.",
        f"{lower_the_rate(metrics)}.",
        step=step,
        metric=name,
    )


def _is_range_test(run: Run) -> bool:
    """A search for the rate multiplies it at each step, and is meant to end in divergence."""
    if "lr" not in run.values.names or len(rates := run.values.curve("lr")[1]) < 2 * SHORTEST:
        return False
    first, middle, last = rates[0], rates[len(rates) // 2], rates[-1]
    return bool(rates.is_sorted() and 0 < first * _RANGE < middle < last / _RANGE)


def _beyond_doubt(loss: LossCurve) -> bool:
    if (scale := max(abs(loss.start), -loss.best)) == 0:
        return False
    at_once = loss.top < EARLY and loss.peak > BEYOND_DOUBT**2 * scale
    if at_once and loss.end > SUDDEN * scale:
        return True
    return loss.end >= BEYOND_DOUBT * max(scale, loss.levels[0])


def _blew_up(loss: LossCurve, score: pl.Series) -> bool:
    """Judge a positive loss whose targets stand still. Higher values of `score` are better."""
    start, best, is_early = loss.start, loss.best, loss.top < EARLY
    if loss.end < min(NEAR_START * start, (start + best) / 2):
        # It has fallen, but after an explosion that may only be to a constant guess.
        is_dead = loss.end > CONSTANT_GUESS * start and not loss.falls_after(loss.top, FLAT)
        return is_early and is_dead and loss.has_spike(EXPLOSION) and not improves(score)
    if loss.ends_above(EXPLOSION * start):
        return True
    if loss.is_stuck() and loss.has_spike(JUMP if is_early else SUDDEN):
        return True
    if improves(score) or loss.is_cyclic():
        return False
    is_worse = loss.ends_above(WORSE * best)
    return (
        median(loss.values) > SUDDEN * start
        # Less is enough for a loss that has only given back what it had gained.
        or loss.ends_above((2 if start >= 2 * best else FAR_WORSE) * best)
        or ((is_worse or is_early) and loss.has_spike(SPIKE))
        # And less again if the score has halved.
        or (is_worse and len(score) > 1 and 0 <= score[-1] < quantile(score, 1) / 2)
    )


def _onset(loss: LossCurve) -> int:
    """Return the row at which the loss left for good, or else began its spike."""
    values, best = loss.values, loss.best
    if not loss.ends_above(WORSE * best) or (loss.top < EARLY and loss.peak > SPIKE * loss.end):
        calm = (values[: loss.top] <= JUMP * abs(loss.start)).arg_true()
        return int(calm[-1]) + 1 if len(calm) else loss.top
    middle = (best + loss.end) / 2
    level = min(max(2 * abs(best), loss.levels[0]), middle)
    return onset(values, level, len(values) * loss.levels.index(best) // len(loss.levels))
