"""The outline of a run's loss and of its score, as the findings about learning go by it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from explog.logging_core.analysis.findings import SHORTEST, STRETCHES
from explog.logging_core.analysis.run import Checkpoint, Run
from explog.logging_core.analysis.stats import Metric
from explog.logging_core.analysis.table import median, quantile, windows
from explog.logging_core.log.format import TOKENS
from explog.logging_core.names import is_held_out, is_reward, parse
from explog.logging_core.ranking import loss_column

Metrics = Mapping[str, Metric]

# A change is real if it is so many times the usual one from one value to the next.
NOISE_FACTOR = 4
# Multiples of a loss's best level: one that is worse, and one that is far worse.
WORSE, FAR_WORSE = 1.2, 3
# Multiples of its start. The last is more than moving targets ever explain.
JUMP, SPIKE, SUDDEN, EXPLOSION, BEYOND_DOUBT = 1.5, 5, 10, 100, 1000
# A loss has nothing to show if it ends above this share of its start.
NEAR_START = 0.8
# A model that guesses a constant has a flat loss, which is seldom below this share of its start.
CONSTANT_GUESS, FLAT = 0.25, 0.95
# With fewer values before a spike, there is no level for the loss to return to.
EARLY = 50
# So many evaluations in a row are no accident.
LATER_VALUES = 3


@dataclass(frozen=True)
class LossCurve:
    """`levels` are the medians of its stretches."""

    values: pl.Series
    levels: list[float]
    start: float
    end: float
    top: int
    """The row of the highest value."""

    @classmethod
    def of(cls, values: pl.Series) -> "LossCurve":
        shortest = SHORTEST if len(values) >= 2 * SHORTEST else 1
        levels = [median(each) for each in windows(values, STRETCHES, shortest)]
        # The first batch may be an easy one, and the second may already have blown up.
        head = values[:shortest]
        calm = median(head.filter(head <= FAR_WORSE * abs(values[0])))
        start = max(values[0], min(calm, levels[0]))
        # A few values far above the rest need no whole stretch to bear them out.
        latest = median(values[-shortest:])
        end = latest if latest > SUDDEN * max(abs(start), levels[0]) else levels[-1]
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
        is_flat = self.usual_high <= WORSE * self.end
        return is_flat and self.end >= self.start - noise(self.values)

    def ends_above(self, level: float) -> bool:
        """Tell whether it ends at `level` or higher, and above its best by more than noise."""
        return self.end >= level and self.end - self.best > NOISE_FACTOR * noise(self.values)

    def towers(self, times: float) -> bool:
        """Tell whether its peak is so many times its start, and beyond its usual noise."""
        scale = max(self.start, NOISE_FACTOR * noise(self.values))
        return self.peak >= max(times * scale, min(times, FAR_WORSE) * self.usual_high)

    def has_spike(self, times: float) -> bool:
        """Tell whether the weights made it jump, and not one bad batch."""
        around = self.values[max(self.top - SHORTEST, 0) : self.top + SHORTEST + 1]
        is_lone = (around > WORSE * max(self.start, self.usual_high)).sum() < 2
        return self.towers(times) and (not is_lone or self.ends_above(WORSE * self.best))

    def is_cyclic(self) -> bool:
        """Tell whether it has fallen from its present level again and again, as with new tasks."""
        high, low = NEAR_START * self.end, self.end / 2
        are_high = [level >= high for level in self.levels if not low < level < high]
        return list(pairwise(are_high)).count((True, False)) > 1

    def falls_after(self, row: int, share: float) -> bool:
        """Tell whether, from `row` on, the last third is below `share` of the middle one."""
        thirds = [median(each) for each in windows(self.values[row:], 3, SHORTEST)]
        return len(thirds) > 1 and thirds[-1] < share * thirds[-2]


def targets_move(run: Run, metrics: Metrics) -> bool:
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


def signed_score(run: Run, metrics: Metrics) -> pl.Series:
    """Return the values of the run's result, signed so that higher is better."""
    name = run.judge.deciding(metrics)
    return (
        run.values.curve(name)[1] * metrics[name].direction if name else pl.Series(dtype=pl.Float64)
    )


def improves(score: pl.Series) -> bool:
    """Tell whether the later half holds the best value, and is better by more than noise."""
    if len(halves := windows(score, 2)) < 2 or (score.arg_max() or 0) < len(halves[0]):
        return False
    return median(halves[1]) - median(halves[0]) > noise(score.diff())


def lower_the_rate(metrics: Metrics) -> str:
    if any(parse(name).quantity == "grad_norm" for name in metrics):
        return "Lower the learning rate or warm it up for longer"
    return "Lower the learning rate, warm it up for longer, or clip gradients"


def checkpoint_up_to(run: Run, step: int) -> Checkpoint | None:
    earlier = [saved for saved in run.checkpoints if saved.step is not None and saved.step <= step]
    return next((saved for saved in reversed(earlier) if saved.state != "overwritten"), None)


def training_loss(metrics: Metrics) -> str | None:
    return loss_column(name for name in metrics if not is_held_out(name))


def noise(values: pl.Series) -> float:
    return median(values.diff().abs())
