"""Finds a loss or a metric that became NaN or infinite, and what led up to it."""

import math
from collections.abc import Iterator

import polars as pl

from explog.logging_core.analysis import outcome
from explog.logging_core.analysis.findings import SHORTEST, Finding
from explog.logging_core.analysis.findings.curves import (
    FAR_WORSE,
    LATER_VALUES,
    Metrics,
    checkpoint_up_to,
    lower_the_rate,
    training_loss,
)
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.table import as_floats, median
from explog.logging_core.analysis.units import figure
from explog.logging_core.log.format import STEP
from explog.logging_core.names import is_held_out, is_loss, parse


def non_finite(run: Run, metrics: Metrics) -> Iterator[Finding]:
    """Report a loss that ever was NaN or infinite, or another metric that became and stayed so."""
    training = training_loss(metrics)
    spoiled = [
        (step, not is_loss(name), name)
        for name, metric in metrics.items()
        if metric.first_non_finite_step is not None
        # A scaler skips the updates whose gradients overflow. Any others show in the loss.
        and not (training and parse(name).quantity == "grad_norm")
        and (step := _spoiled_at(run, name, training)) is not None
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
    if not math.isfinite(metric.first) and is_loss(name) and not is_held_out(name):
        advice = "It began so. Check the inputs and targets for NaN, and any log or division."
    elif training is None or metrics[training].first_non_finite_step == step:
        before, advice = _before_non_finite(run, metrics, step)
        evidence += before
    message = f"{name} became NaN or infinite at step {step:,}."
    yield Finding("non_finite", message, evidence, advice, step=step, metric=name)


def _spoiled_at(run: Run, name: str, training: str | None) -> int | None:
    """Return the step from which NaN in a metric is a fault, and not "no evaluation yet"."""
    cells = as_floats(run.values[name])
    steps, bad = run.values[STEP].filter(cells.is_not_null()), ~cells.drop_nulls().is_finite()
    if not bad.any():
        return None
    if name == training and run.last_step:
        return int(steps.filter(bad)[0])
    if training and is_loss(name) and not is_held_out(name) and len(bad) >= LATER_VALUES:
        # A part of the loss may begin late, but not while there is no other.
        has_no_other = (run.values.curve(training)[0] > steps[LATER_VALUES - 1]).all()
        if bad[:LATER_VALUES].all() and has_no_other:
            return int(steps[0])
    # Another tool's log does not say how its run ended.
    has_finished = outcome.status(run) == "finished" or "source" in run.info.facts
    if bad.all():
        return int(steps[0]) if is_loss(name) and has_finished else None
    first_number = bad.arg_min() or 0
    steps, bad = steps[first_number:], bad[first_number:]
    if not bad.any():
        return None
    if bad[1]:  # Numbers that come one at a time have NaN for the steps between evaluations.
        has_gaps = not bad[1:].all() and 2 * bad.sum() >= len(bad)
        if first_number or has_gaps or not has_finished:
            return None
    # A score may be 0/0 in one evaluation, and a number again in the next.
    stays = bad[-1] if has_finished else bad[-LATER_VALUES:].all()
    return int(steps.filter(bad)[0]) if is_loss(name) or stays else None


def _before_non_finite(run: Run, metrics: Metrics, step: int) -> tuple[str, str]:
    """Return sentences on what led up to a step, and the advice that fits it."""

    def earlier(quantity: str) -> pl.Series:
        name = next((name for name in metrics if parse(name).quantity == quantity), "")
        cells = as_floats(run.values[name])
        return cells.filter(run.values[STEP] < step).drop_nulls()

    norms, rates, facts = earlier("grad_norm"), earlier("lr"), []
    advice = f"{lower_the_rate(metrics)}, and check that step's batch."
    if len(norms):
        usual = median(norms.filter(norms.is_finite()))
        facts.append(f"the gradient norm was {figure(norms[-1])} (usually {figure(usual)})")
        if len(norms) >= SHORTEST and norms[-1] < FAR_WORSE * usual:
            advice = "Nothing led up to it, so check that step's batch, and any log or division."
    if len(rates):
        facts.append(f"the learning rate was {figure(rates[-1])}")
    text = f" Just before, {' and '.join(facts)}." if facts else ""
    # Gradients that were not finite have spoiled the weights one step before the loss.
    last_good = step - 1 - (len(norms) > 0 and not math.isfinite(norms[-1]))
    if saved := checkpoint_up_to(run, last_good):
        text += f" The last checkpoint before it is {saved.path}, from step {saved.step:,}."
    elif run.checkpoints:
        text += " No checkpoint from before it is left."
    return text, advice
