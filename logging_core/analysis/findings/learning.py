"""What spoils the model: values that are not finite, divergence and overfitting."""

import math
import re
from collections.abc import Iterator, Mapping

import polars as pl

from explog.logging_core.analysis.fields import number
from explog.logging_core.analysis.findings.finding import SHORTEST, STRETCHES, Finding, onset
from explog.logging_core.analysis.run import Checkpoint, Run
from explog.logging_core.analysis.series import as_floats, median, windows
from explog.logging_core.analysis.stats import Metric
from explog.logging_core.analysis.units import figure
from explog.logging_core.logfile.format import STEP, TOKENS
from explog.logging_core.logfile.meanings import (
    HELD_OUT,
    LOSS,
    direction,
    is_result,
    loss_column,
    result_column,
)

Metrics = Mapping[str, Metric]

_GRAD_NORM = re.compile(r"grad(ient)?[_ ]?norm", re.IGNORECASE)
_LEARNING_RATE = re.compile(r"(.*/)?(lr|learning_rate)")
_REWARD = re.compile("rew|return|episod", re.IGNORECASE)
# A loss has diverged if it ends this many times above its best, about as high as it began or
# higher, and clear of its own noise. The losses of a GAN rise and fall by design.
_DIVERGED = 3
_DIVERGED_GAN = 100
_BACK_AT_START = 0.9
_NOISE_FACTOR = 4
# A few values this far above the start need no whole stretch to bear them out.
_EXPLODED = 10
# No unlucky first batch, and no value function that is still learning, grows so many times.
_BLOWN_UP = 1000
# A validation value has turned if so many later ones are worse than the best, by this share.
_LATER_VALUES = 3
_WORSE_LOSS, _WORSE_SCORE = 0.1, 0.03


def non_finite(run: Run, metrics: Metrics) -> Iterator[Finding]:
    """Report a loss that ever was NaN or infinite, or another metric that became and stayed so."""
    training = _training_loss(metrics)
    spoiled = [
        (metric.first_non_finite_step, not LOSS.match(name), name)
        for name, metric in metrics.items()
        if metric.first_non_finite_step is not None
        and (LOSS.match(name) or (math.isfinite(metric.first) and not math.isfinite(metric.last)))
        # NaN from the start, with numbers later, only stands for "not evaluated in this step".
        and not (math.isnan(metric.first) and metric.mean is not None and name != training)
        # A scaler skips the updates whose gradients overflow. Any others show in the loss.
        and not (training and _GRAD_NORM.search(name))
    ]
    if not spoiled:
        return
    step, _, name = min(spoiled)
    metric = metrics[name]
    evidence = (
        f"{metric.non_finite:,} of its {metric.count:,} values are not finite; "
        f"the last is {figure(metric.last)}."
    )
    advice = "Check how it is computed, for a division by zero or an empty set."
    if training is None or metrics[training].first_non_finite_step == step:
        before, advice = _before_non_finite(run, metrics, step)
        evidence += before
    message = f"{name} became NaN or infinite at step {step:,}."
    yield Finding("non_finite", message, evidence, advice, step=step, metric=name)


def _before_non_finite(run: Run, metrics: Metrics, step: int) -> tuple[str, str]:
    """Return sentences on what led up to a step, and the advice that fits it."""

    def earlier(pattern: re.Pattern[str]) -> pl.Series:
        cells = as_floats(run.values[next(filter(pattern.search, metrics), "")])
        return cells.filter(run.values[STEP] < step).drop_nulls()

    norms, rates, facts = earlier(_GRAD_NORM), earlier(_LEARNING_RATE), []
    advice = f"{_lower_the_rate(metrics)}, and check that step's batch."
    if len(norms):
        usual = median(norms.filter(norms.is_finite()))
        facts.append(f"the gradient norm was {figure(norms[-1])} (usually {figure(usual)})")
        if len(norms) >= SHORTEST and norms[-1] < _DIVERGED * usual:
            advice = "Nothing led up to it, so check that step's batch, and any log or division."
    if len(rates):
        facts.append(f"the learning rate was {figure(rates[-1])}")
    text = f" Just before, {' and '.join(facts)}." if facts else ""
    # Gradients that were not finite have spoiled the weights one step before the loss.
    last_good = step - 1 - (len(norms) > 0 and not math.isfinite(norms[-1]))
    if saved := _checkpoint_up_to(run, last_good):
        text += f" The last checkpoint before it is {saved.path}, from step {saved.step:,}."
    elif run.checkpoints:
        text += " No checkpoint from before it is left."
    return text, advice


def diverged(run: Run, metrics: Metrics) -> Iterator[Finding]:
    if (name := _training_loss(metrics)) is None:
        return
    steps, losses = _curve(run, name)
    stretches = windows(losses, STRETCHES, SHORTEST)
    if len(stretches) < 2:
        return
    # Without a data set the targets may move, as in RL, where a loss rises while the model learns.
    moves = run.info.facts.get("samples_by") == "the model's input" and TOKENS not in metrics
    moves |= any(_REWARD.search(other) and direction(other) > 0 for other in metrics)
    found = _blown_up_at_once(losses, len(stretches[0]), _BLOWN_UP**2 if moves else _BLOWN_UP)
    times = _DIVERGED_GAN if "loss_2" in metrics else _DIVERGED
    found = found or _risen(losses, stretches, times, _BLOWN_UP if moves else _BACK_AT_START)
    if found and not _still_improves(run, metrics, step := steps[found[0]]):
        message, advice = f"{name} diverged from step {step:,} on.", f"{_lower_the_rate(metrics)}."
        yield Finding("diverged", message, found[1], advice, step=step, metric=name)


def _blown_up_at_once(losses: pl.Series, early: int, times: float) -> tuple[int, str] | None:
    first, last = losses[0], median(losses[-SHORTEST:])
    rows = (losses[:early] > times * first).arg_true()
    if first <= 0 or last < _EXPLODED * first or rows.is_empty():
        return None
    peak = figure(number(losses.max()))
    return rows[0], f"It began at {figure(first)}, rose to {peak} and ends near {figure(last)}."


def _risen(
    losses: pl.Series, stretches: list[pl.Series], above_best: float, above_start: float
) -> tuple[int, str] | None:
    first, last, latest = map(median, (stretches[0], stretches[-1], losses[-SHORTEST:]))
    last = latest if latest > _EXPLODED * first else last
    if last < above_start * first:
        return None
    levels = [median(stretch) for stretch in stretches]
    best = min(levels)
    # A loss that can be negative has no scale to judge it by.
    if best <= 0 or last < best * above_best or last - best < _NOISE_FACTOR * _noise(losses):
        return None
    level = max(2 * best, min(first, math.sqrt(best * last)))
    row = onset(losses, level, sum(map(len, stretches[: levels.index(best)])))
    return row, f"It was about {figure(best)} at its best and {figure(last)} at the end."


def overfitting(run: Run, metrics: Metrics) -> Iterator[Finding]:
    held_out = [name for name in metrics if HELD_OUT.search(name) and is_result(name)]
    training = _training_loss(metrics)
    for name in dict.fromkeys((result_column(held_out), loss_column(held_out))):
        if not (training and name) or (step := metrics[name].best_step) is None:
            continue
        best, (steps, values) = metrics[name].best or 0.0, _curve(run, name)
        later = values.filter(steps > step)
        recent = later[-max(len(later) // 4, _LATER_VALUES) :]
        worse = (best - recent) * direction(name)
        share = _WORSE_LOSS if direction(name) < 0 else _WORSE_SCORE
        # The best of many noisy values is better than the rest by luck alone. A steady rise is no
        # noise, so that is taken from how the changes differ.
        least = max(share * abs(best), _NOISE_FACTOR * _noise(values.diff()))
        if len(later) < _LATER_VALUES or (worse <= 0).any() or median(worse) < least:
            continue
        loss_steps, losses = _curve(run, training)
        count = max((loss_steps > step).sum() // 4, 1)
        then = median(losses.filter(loss_steps <= step)[-int(count) :])
        now = median(losses[-int(count) :])
        if now > then - _WORSE_LOSS * abs(then) or _still_improves(run, metrics, step):
            continue
        saved = _checkpoint_up_to(run, step)
        keep = saved.path if saved and saved.step == step else f"the weights of step {step:,}"
        yield Finding(
            "overfitting",
            f"The model overfits: {name} was best at step {step:,}.",
            f"It went from {figure(best)} there to {figure(values[-1])}, while {training} fell "
            f"from about {figure(then)} to {figure(now)}.",
            f"Keep {keep} and stop earlier, or add data, augmentation or regularisation.",
            step=step,
            metric=name,
        )
        return


def _still_improves(run: Run, metrics: Metrics, step: int) -> bool:
    """Tell whether the run's result reached its best long after `step`."""
    name = result_column(filter(is_result, metrics))
    best_step = metrics[name].best_step if name and metrics[name].count > 1 else None
    return best_step is not None and best_step > (step + run.last_step) / 2


def _lower_the_rate(metrics: Metrics) -> str:
    if any(map(_GRAD_NORM.search, metrics)):
        return "Lower the learning rate or warm it up for longer"
    return "Lower the learning rate, warm it up for longer, or clip gradients"


def _checkpoint_up_to(run: Run, step: int) -> Checkpoint | None:
    earlier = [saved for saved in run.checkpoints if saved.step is not None and saved.step <= step]
    return earlier[-1] if earlier else None


def _training_loss(metrics: Metrics) -> str | None:
    return loss_column(name for name in metrics if not HELD_OUT.search(name))


def _curve(run: Run, name: str) -> tuple[pl.Series, pl.Series]:
    """Return the steps at which a metric has finite values, and those values."""
    cells = run.values.numbers(name)
    return run.values[STEP].filter(cells.is_not_null()), cells.drop_nulls()


def _noise(values: pl.Series) -> float:
    return median(values.diff().abs())
