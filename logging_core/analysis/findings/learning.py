"""What spoils the model: values that are not finite, divergence, guessing and overfitting."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from explog.logging_core.analysis import outcome
from explog.logging_core.analysis.findings import SHORTEST, STRETCHES, Finding, onset
from explog.logging_core.analysis.run import Checkpoint, Run
from explog.logging_core.analysis.stats import Metric
from explog.logging_core.analysis.table import as_floats, median, quantile, windows
from explog.logging_core.analysis.units import figure
from explog.logging_core.log.format import STEP, TOKENS
from explog.logging_core.names import is_held_out, is_loss, is_reward, parse
from explog.logging_core.ranking import loss_column

Metrics = Mapping[str, Metric]

# A change is real if it is so many times the usual one from one value to the next.
_NOISE_FACTOR = 4
# Multiples of a loss's best level: one that is worse, and one that is far worse.
_WORSE, _FAR_WORSE = 1.2, 3
# Multiples of its start. The last is more than moving targets ever explain.
_JUMP, _SPIKE, _SUDDEN, _EXPLOSION, _BEYOND_DOUBT = 1.5, 5, 10, 100, 1000
# A loss has nothing to show if it ends above this share of its start.
_NEAR_START = 0.8
# A model that guesses a constant has a flat loss, which is seldom below this share of its start.
_CONSTANT_GUESS, _FLAT = 0.25, 0.95
# With fewer values before a spike, there is no level for the loss to return to.
_EARLY = 50
# A live run whose loss is not far above its start gets so many steps to recover. After an early
# spike, a healthy network can stay at chance for some epochs.
_PATIENCE = 2000
# A validation value has turned if so many later ones are worse than the best, by this share.
_LATER_VALUES = 3
# Each half of a range test raises the rate this much. The second half of a warm-up only doubles it.
_RANGE = 10
_WORSE_LOSS, _WORSE_SCORE = 0.1, 0.03
# An accuracy is that of guessing if its logarithm lies within this share of the loss.
_NEAR_CHANCE = 0.15


def non_finite(run: Run, metrics: Metrics) -> Iterator[Finding]:
    """Report a loss that ever was NaN or infinite, or another metric that became and stayed so."""
    training = _training_loss(metrics)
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
    if training and is_loss(name) and not is_held_out(name) and len(bad) >= _LATER_VALUES:
        # A part of the loss may begin late, but not while there is no other.
        has_no_other = (run.values.curve(training)[0] > steps[_LATER_VALUES - 1]).all()
        if bad[:_LATER_VALUES].all() and has_no_other:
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
    stays = bad[-1] if has_finished else bad[-_LATER_VALUES:].all()
    return int(steps.filter(bad)[0]) if is_loss(name) or stays else None


def _before_non_finite(run: Run, metrics: Metrics, step: int) -> tuple[str, str]:
    """Return sentences on what led up to a step, and the advice that fits it."""

    def earlier(quantity: str) -> pl.Series:
        name = next((name for name in metrics if parse(name).quantity == quantity), "")
        cells = as_floats(run.values[name])
        return cells.filter(run.values[STEP] < step).drop_nulls()

    norms, rates, facts = earlier("grad_norm"), earlier("lr"), []
    advice = f"{_lower_the_rate(metrics)}, and check that step's batch."
    if len(norms):
        usual = median(norms.filter(norms.is_finite()))
        facts.append(f"the gradient norm was {figure(norms[-1])} (usually {figure(usual)})")
        if len(norms) >= SHORTEST and norms[-1] < _FAR_WORSE * usual:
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


@dataclass(frozen=True)
class _Loss:
    """The outline of a loss curve. `levels` are the medians of its stretches."""

    values: pl.Series
    levels: list[float]
    start: float
    end: float
    top: int
    """The row of the highest value."""

    @classmethod
    def of(cls, values: pl.Series) -> "_Loss":
        shortest = SHORTEST if len(values) >= 2 * SHORTEST else 1
        levels = [median(each) for each in windows(values, STRETCHES, shortest)]
        # The first batch may be an easy one, and the second may already have blown up.
        head = values[:shortest]
        calm = median(head.filter(head <= _FAR_WORSE * abs(values[0])))
        start = max(values[0], min(calm, levels[0]))
        # A few values far above the rest need no whole stretch to bear them out.
        latest = median(values[-shortest:])
        end = latest if latest > _SUDDEN * max(abs(start), levels[0]) else levels[-1]
        return cls(values, levels, start, end, values.arg_max() or 0)

    @property
    def best(self) -> float:
        return min(self.levels)

    @property
    def peak(self) -> float:
        return float(self.values[self.top])

    @property
    def usual_high(self) -> float:
        """What its noise reaches, well after the highest value."""
        return quantile(self.values[(self.top + len(self.values)) // 2 :], 0.99)

    def is_stuck(self) -> bool:
        """Tell whether it ends flat and no lower than it began, as when all units have died."""
        is_flat = self.usual_high <= _WORSE * self.end
        return is_flat and self.end >= self.start - _noise(self.values)

    def ends_above(self, level: float) -> bool:
        """Tell whether it ends at `level` or higher, and above its best by more than noise."""
        return self.end >= level and self.end - self.best > _NOISE_FACTOR * _noise(self.values)

    def towers(self, times: float) -> bool:
        """Tell whether its peak is so many times its start, and beyond its usual noise."""
        scale = max(self.start, _NOISE_FACTOR * _noise(self.values))
        return self.peak >= max(times * scale, min(times, _FAR_WORSE) * self.usual_high)

    def has_spike(self, times: float) -> bool:
        """Tell whether the weights made it jump, and not one bad batch."""
        around = self.values[max(self.top - SHORTEST, 0) : self.top + SHORTEST + 1]
        is_lone = (around > _WORSE * max(self.start, self.usual_high)).sum() < 2
        return self.towers(times) and (not is_lone or self.ends_above(_WORSE * self.best))

    def is_cyclic(self) -> bool:
        """Tell whether it has fallen from its present level again and again, as with new tasks."""
        high, low = _NEAR_START * self.end, self.end / 2
        are_high = [level >= high for level in self.levels if not low < level < high]
        return list(pairwise(are_high)).count((True, False)) > 1

    def falls_after(self, row: int, share: float) -> bool:
        """Tell whether, from `row` on, the last third is below `share` of the middle one."""
        thirds = [median(each) for each in windows(self.values[row:], 3, SHORTEST)]
        return len(thirds) > 1 and thirds[-1] < share * thirds[-2]


def diverged(run: Run, metrics: Metrics) -> Iterator[Finding]:
    """Report a loss that went up, in a spike or for good, and has nothing to show at the end."""
    if (name := _training_loss(metrics)) is None:
        return
    steps, values = run.values.curve(name)
    if len(values) < 2:
        return
    loss, is_gan = _Loss.of(values), "loss_2" in metrics
    # A loss that can be negative has no scale, and a few values have no trend.
    is_vague = loss.start <= 0 or (values < 0).any() or len(values) < 2 * SHORTEST
    score = _score(run, metrics)
    if is_vague or _targets_move(run, metrics):
        found = _beyond_doubt(loss) and not _improves(score)
    elif is_gan:
        found = _beyond_doubt(loss) or loss.ends_above(max(_EXPLOSION * loss.best, loss.start))
    else:
        found = _beyond_doubt(loss) or _blew_up(loss, score)
    if not found or _is_range_test(run):
        return
    row = _onset(loss)
    step = steps[row]
    if outcome.status(run) == "running":
        is_high = loss.end > _FAR_WORSE * loss.start
        if loss.falls_after(row, _NEAR_START) or not (is_high or steps[-1] - step >= _PATIENCE):
            return
    has_fallen = row >= SHORTEST and loss.best < _NEAR_START * loss.start
    turns = [f"fell to about {figure(loss.best)}"] * has_fallen
    turns += [f"rose to {figure(loss.peak)}"] * (loss.peak > _FAR_WORSE * loss.end)
    course = ", ".join([f"It began at {figure(loss.start)}", *turns])
    yield Finding(
        "diverged",
        f"{name} diverged from step {step:,} on.",
        f"{course} and ends near {figure(loss.end)}.",
        f"{_lower_the_rate(metrics)}.",
        step=step,
        metric=name,
    )


def _is_range_test(run: Run) -> bool:
    """A search for the rate multiplies it at each step, and is meant to end in divergence."""
    if "lr" not in run.values.names or len(rates := run.values.curve("lr")[1]) < 2 * SHORTEST:
        return False
    first, middle, last = rates[0], rates[len(rates) // 2], rates[-1]
    return bool(rates.is_sorted() and 0 < first * _RANGE < middle < last / _RANGE)


def _targets_move(run: Run, metrics: Metrics) -> bool:
    """Tell whether the loss may rise while the model learns, as in RL."""
    if any(map(is_reward, metrics)):
        return True
    facts = run.info.facts
    has_data_set = (
        facts.get("samples_by") != "the model's input"
        or TOKENS in metrics
        or any(map(is_held_out, metrics))
    )
    # A log that is older than this fact cannot rule it out.
    return not has_data_set and bool(facts.get("rl_signs", True))


def _beyond_doubt(loss: _Loss) -> bool:
    if (scale := max(abs(loss.start), -loss.best)) == 0:
        return False
    at_once = loss.top < _EARLY and loss.peak > _BEYOND_DOUBT**2 * scale
    if at_once and loss.end > _SUDDEN * scale:
        return True
    return loss.end >= _BEYOND_DOUBT * max(scale, loss.levels[0])


def _blew_up(loss: _Loss, score: pl.Series) -> bool:
    """Judge a positive loss whose targets stand still. Higher values of `score` are better."""
    start, best, is_early = loss.start, loss.best, loss.top < _EARLY
    if loss.end < min(_NEAR_START * start, (start + best) / 2):
        # It has fallen, but after an explosion that may only be to a constant guess.
        is_dead = loss.end > _CONSTANT_GUESS * start and not loss.falls_after(loss.top, _FLAT)
        return is_early and is_dead and loss.has_spike(_EXPLOSION) and not _improves(score)
    if loss.ends_above(_EXPLOSION * start):
        return True
    if loss.is_stuck() and loss.has_spike(_JUMP if is_early else _SUDDEN):
        return True
    if _improves(score) or loss.is_cyclic():
        return False
    is_worse = loss.ends_above(_WORSE * best)
    return (
        median(loss.values) > _SUDDEN * start
        # Less is enough for a loss that has only given back what it had gained.
        or loss.ends_above((2 if start >= 2 * best else _FAR_WORSE) * best)
        or ((is_worse or is_early) and loss.has_spike(_SPIKE))
        # And less again if the score has halved.
        or (is_worse and len(score) > 1 and 0 <= score[-1] < quantile(score, 1) / 2)
    )


def _onset(loss: _Loss) -> int:
    """Return the row at which the loss left for good, or else began its spike."""
    values, best = loss.values, loss.best
    if not loss.ends_above(_WORSE * best) or (loss.top < _EARLY and loss.peak > _SPIKE * loss.end):
        calm = (values[: loss.top] <= _JUMP * abs(loss.start)).arg_true()
        return int(calm[-1]) + 1 if len(calm) else loss.top
    middle = (best + loss.end) / 2
    level = min(max(2 * abs(best), loss.levels[0]), middle)
    return onset(values, level, len(values) * loss.levels.index(best) // len(loss.levels))


def _score(run: Run, metrics: Metrics) -> pl.Series:
    """Return the values of the run's result, signed so that higher is better."""
    name = run.judge.deciding(metrics)
    return (
        run.values.curve(name)[1] * metrics[name].direction if name else pl.Series(dtype=pl.Float64)
    )


def _improves(score: pl.Series) -> bool:
    """Tell whether the later half holds the best value, and is better by more than noise."""
    if len(halves := windows(score, 2)) < 2 or (score.arg_max() or 0) < len(halves[0]):
        return False
    return median(halves[1]) - median(halves[0]) > _noise(score.diff())


def at_chance(run: Run, metrics: Metrics) -> Iterator[Finding]:
    """Report a model that ends up guessing. A flat loss alone may be that of a good model."""
    training, name = _training_loss(metrics), run.judge.deciding(metrics)
    # A discriminator is meant to end up guessing, and a live run may yet leave its plateau.
    if not training or "loss_2" in metrics or outcome.status(run) == "running":
        return
    steps, losses = run.values.curve(training)
    if len(losses) < 2 * SHORTEST or run.last_step < _EARLY:
        return
    loss, scores = _Loss.of(losses), _score(run, metrics)
    evidence = f"{training} began at {figure(loss.start)} and ends near {figure(loss.end)}."
    advice = "Vary the learning rate, and check that the labels belong to their inputs."
    last, step = median(scores[-_LATER_VALUES:]), None
    if name and parse(name).quantity in ("accuracy", "top_#") and _is_chance(loss, scores):
        sign = f"{name} is at chance, {figure(last)}"
        if (best := quantile(scores, 1)) > 2 * last:
            step = metrics[name].best_step
            evidence += f" {name} had reached {figure(best)} at step {step:,}."
    elif _answers_alike(run, steps, loss, scores) and not _targets_move(run, metrics):
        sign = "it gives all samples much the same answer"
        evidence += f" {name} ends at {figure(metrics[name].last)}." if name else ""
        advice = (
            "Vary the learning rate. Check that the inputs are scaled, that the targets belong "
            "to them and have the output's shape, and whether rare classes need more weight."
        )
    else:
        return
    advice = f"{_lower_the_rate(metrics)}." if step or loss.towers(_JUMP) else advice
    message = f"The model ends up guessing: {sign}."
    yield Finding("at_chance", message, evidence, advice, step=step, metric=name or training)


def _is_flat(scores: pl.Series) -> bool:
    return len(scores) >= _LATER_VALUES and not _improves(scores)


def _is_chance(loss: _Loss, accuracies: pl.Series) -> bool:
    """Among K equal classes, guessing has a cross-entropy of ln K and an accuracy of 1/K."""
    share = median(accuracies[-_LATER_VALUES:]) / (100 if quantile(accuracies, 1) > 1 else 1)
    is_near = share > 0 and abs(math.log(share) + loss.end) <= _NEAR_CHANCE * loss.end
    return is_near and _is_flat(accuracies) and loss.end >= _FLAT * max(loss.start, math.log(2))


def _answers_alike(run: Run, steps: pl.Series, loss: _Loss, scores: pl.Series) -> bool:
    """Tell whether the outputs were alike when last looked at, and the loss has stayed since.

    Close outputs are also those of a slow start, and of a benchmark on random data without scores.
    """
    signs = {"same": True, "close": _is_flat(scores)}
    signs["one_class"] = _is_flat(scores) and scores[-_LATER_VALUES:].n_unique() == 1
    if not signs.get(run.info.guess.get("outputs", "")):
        return False
    step = run.info.guess.get("step", 0)
    level = loss.levels[len(loss.levels) * int((steps[:-1] < step).sum()) // len(steps)]
    return loss.end >= _FLAT * level - _noise(loss.values)


def overfitting(run: Run, metrics: Metrics) -> Iterator[Finding]:
    held_out = [name for name in metrics if is_held_out(name) and metrics[name].direction]
    # An agent's loss says nothing of its fit.
    held_out = [name for name in held_out if not is_reward(name)]
    held_out = [name for name in held_out if parse(name).split == "val"] or held_out
    training = _training_loss(metrics)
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
        saved = _checkpoint_up_to(run, step)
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
    before, later = worse.filter(~is_later)[-_LATER_VALUES:], worse.filter(is_later)
    recent = later[-max(len(later) // 4, _LATER_VALUES) :]
    # The best of many noisy values is better than the rest by luck alone. A steady rise is no
    # noise, so that is taken from how the changes differ.
    luck = _NOISE_FACTOR * _noise(worse.diff())
    if (
        len(before) == _LATER_VALUES
        and len(later) >= SHORTEST
        and (later > quantile(before, 1)).all()
    ):
        luck /= 2  # Noise seldom makes all of them worse than those that led up to the best, too.
    return len(later) >= _LATER_VALUES and (recent > 0).all() and median(recent) >= max(least, luck)


def _still_improves(run: Run, metrics: Metrics, step: int) -> bool:
    """Tell whether the run's result reached its best long after `step`."""
    name = run.judge.deciding(metrics)
    best_step = metrics[name].best_step if name and metrics[name].count > 1 else None
    return best_step is not None and best_step > (step + run.last_step) / 2


def _lower_the_rate(metrics: Metrics) -> str:
    if any(parse(name).quantity == "grad_norm" for name in metrics):
        return "Lower the learning rate or warm it up for longer"
    return "Lower the learning rate, warm it up for longer, or clip gradients"


def _checkpoint_up_to(run: Run, step: int) -> Checkpoint | None:
    earlier = [saved for saved in run.checkpoints if saved.step is not None and saved.step <= step]
    return next((saved for saved in reversed(earlier) if saved.state != "overwritten"), None)


def _training_loss(metrics: Metrics) -> str | None:
    return loss_column(name for name in metrics if not is_held_out(name))


def _noise(values: pl.Series) -> float:
    return median(values.diff().abs())
