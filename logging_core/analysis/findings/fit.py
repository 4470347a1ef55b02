"""Finds a model that fits too little, and only guesses, or too much."""

import math
from collections.abc import Iterator

import polars as pl

from explog.logging_core.analysis import outcome
from explog.logging_core.analysis.findings import SHORTEST, Finding
from explog.logging_core.analysis.findings.curves import (
    EARLY,
    FLAT,
    JUMP,
    LATER_VALUES,
    NOISE_FACTOR,
    LossCurve,
    Metrics,
    checkpoint_up_to,
    improves,
    lower_the_rate,
    noise,
    signed_score,
    targets_move,
    training_loss,
)
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.table import median, quantile
from explog.logging_core.analysis.units import figure
from explog.logging_core.names import is_held_out, is_reward, parse
from explog.logging_core.ranking import loss_column

# A validation value has turned if the later ones are worse than the best by this share.
_WORSE_LOSS, _WORSE_SCORE = 0.1, 0.03
# An accuracy is that of guessing if its logarithm lies within this share of the loss.
_NEAR_CHANCE = 0.15


def at_chance(run: Run, metrics: Metrics) -> Iterator[Finding]:
    """Report a model that ends up guessing. A flat loss alone may be that of a good model."""
    training, name = training_loss(metrics), run.judge.deciding(metrics)
    # A discriminator is meant to end up guessing, and a live run may yet leave its plateau.
    if not training or "loss_2" in metrics or outcome.status(run) == "running":
        return
    steps, losses = run.values.curve(training)
    if len(losses) < 2 * SHORTEST or run.last_step < EARLY:
        return
    loss, scores = LossCurve.of(losses), signed_score(run, metrics)
    evidence = f"{training} began at {figure(loss.start)} and ends near {figure(loss.end)}."
    advice = "Vary the learning rate, and check that the labels belong to their inputs."
    last, step = median(scores[-LATER_VALUES:]), None
    if name and parse(name).quantity in ("accuracy", "top_#") and _is_chance(loss, scores):
        sign = f"{name} is at chance, {figure(last)}"
        if (best := quantile(scores, 1)) > 2 * last:
            step = metrics[name].best_step
            evidence += f" {name} had reached {figure(best)} at step {step:,}."
    elif _answers_alike(run, steps, loss, scores) and not targets_move(run, metrics):
        sign = "it gives all samples much the same answer"
        evidence += f" {name} ends at {figure(metrics[name].last)}." if name else ""
        advice = (
            "Vary the learning rate. Check that the inputs are scaled, that the targets belong "
            "to them and have the output's shape, and whether rare classes need more weight."
        )
    else:
        return
    advice = f"{lower_the_rate(metrics)}." if step or loss.towers(JUMP) else advice
    message = f"The model ends up guessing: {sign}."
    yield Finding("at_chance", message, evidence, advice, step=step, metric=name or training)


def _is_flat(scores: pl.Series) -> bool:
    return len(scores) >= LATER_VALUES and not improves(scores)


def _is_chance(loss: LossCurve, accuracies: pl.Series) -> bool:
    """Among K equal classes, guessing has a cross-entropy of ln K and an accuracy of 1/K."""
    share = median(accuracies[-LATER_VALUES:]) / (100 if quantile(accuracies, 1) > 1 else 1)
    is_near = share > 0 and abs(math.log(share) + loss.end) <= _NEAR_CHANCE * loss.end
    return is_near and _is_flat(accuracies) and loss.end >= FLAT * max(loss.start, math.log(2))


def _answers_alike(run: Run, steps: pl.Series, loss: LossCurve, scores: pl.Series) -> bool:
    """Tell whether the outputs were alike when last looked at, and the loss has stayed since.

    Close outputs are also those of a slow start, and of a benchmark on random data without scores.
    """
    signs = {"same": True, "close": _is_flat(scores)}
    signs["one_class"] = _is_flat(scores) and scores[-LATER_VALUES:].n_unique() == 1
    if not signs.get(run.info.guess.get("outputs", "")):
        return False
    step = run.info.guess.get("step", 0)
    level = loss.levels[len(loss.levels) * int((steps[:-1] < step).sum()) // len(steps)]
    return loss.end >= FLAT * level - noise(loss.values)


def overfitting(run: Run, metrics: Metrics) -> Iterator[Finding]:
    held_out = [name for name in metrics if is_held_out(name) and metrics[name].direction]
    # An agent's loss says nothing of its fit.
    held_out = [name for name in held_out if not is_reward(name)]
    held_out = [name for name in held_out if parse(name).split == "val"] or held_out
    training = training_loss(metrics)
    for name in dict.fromkeys((run.judge.deciding(held_out), loss_column(held_out))):
        if not (training and name) or (step := metrics[name].best_step) is None:
            continue
        best, (steps, values) = metrics[name].best or 0.0, run.values.curve(name)
        share = _WORSE_LOSS if metrics[name].direction < 0 else _WORSE_SCORE
        if not _has_turned(
            (best - values) * metrics[name].direction, steps > step, share * abs(best)
        ):
            continue
        loss_steps, losses = run.values.curve(training)
        count = max((loss_steps > step).sum() // 4, 1)
        then = median(losses.filter(loss_steps <= step)[-int(count) :])
        now = median(losses[-int(count) :])
        if now > then - _WORSE_LOSS * abs(then) or _still_improves(run, metrics, step):
            continue
        saved = checkpoint_up_to(run, step)
        keep = saved.path if saved and saved.step == step else f"the weights of step {step:,}"
        # Picking the weights by a test score would flatter it.
        pick = f"Keep {keep} and stop" if run.judge.has_own_best(name) else "Validate, and stop"
        yield Finding(
            "overfitting",
            f"The model overfits: {name} was best at step {step:,}.",
            f"It went from {figure(best)} there to {figure(values[-1])}, while {training} fell "
            f"from about {figure(then)} to {figure(now)}.",
            f"{pick} earlier, or add data, augmentation or regularisation.",
            step=step,
            metric=name,
        )
        return


def _has_turned(worse: pl.Series, is_later: pl.Series, least: float) -> bool:
    """Tell whether the values after the best stay `worse` than it, by `least` and beyond luck."""
    before, later = worse.filter(~is_later)[-LATER_VALUES:], worse.filter(is_later)
    recent = later[-max(len(later) // 4, LATER_VALUES) :]
    # The best of many noisy values is better than the rest by luck alone. A steady rise is no
    # noise, so that is taken from how the changes differ.
    luck = NOISE_FACTOR * noise(worse.diff())
    if (
        len(before) == LATER_VALUES
        and len(later) >= SHORTEST
        and (later > quantile(before, 1)).all()
    ):
        luck /= 2  # Noise seldom makes all of them worse than those that led up to the best, too.
    return len(later) >= LATER_VALUES and (recent > 0).all() and median(recent) >= max(least, luck)


def _still_improves(run: Run, metrics: Metrics, step: int) -> bool:
    """Tell whether the run's result reached its best long after `step`."""
    name = run.judge.deciding(metrics)
    best_step = metrics[name].best_step if name and metrics[name].count > 1 else None
    return best_step is not None and best_step > (step + run.last_step) / 2
