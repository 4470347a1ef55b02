"""The rules of diagnosis, each a function from a run to its findings. See docs/findings.md.

Here are what a rule reports and the limits that all rules share. `summary` applies the rules.
"""

from dataclasses import dataclass

import polars as pl

from explog.logging_core.analysis.profile import Location
from explog.logging_core.log.events import BUG_KINDS

# Python itself takes a large share of a tiny model's step, and a busy machine stretches it. A
# loss below this many seconds a step is no fault,
_FLOOR = 0.004
# unless it is above this, and comes to a minute over the run.
SMALL_FLOOR = 0.001
_LONG_LOSS = 60
# Trends are read from the medians of stretches, which single slow steps or bad batches leave be.
STRETCHES = 20
SHORTEST = 5


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    evidence: str
    advice: str
    max_speedup: float | None = None
    """How many times as fast the run would be, at most, without this fault."""
    rank: int | None = None
    host: str | None = None
    step: int | None = None
    phase: str | None = None
    metric: str | None = None
    location: Location | None = None

    @property
    def is_error(self) -> bool:
        """Whether it spoils the result. The other findings are warnings."""
        return self.kind in (
            "non_finite",
            "diverged",
            "at_chance",
            "stall",
            "out_of_memory",
            *BUG_KINDS,
        )


def onset(values: pl.Series, level: float, start: int = 0) -> int:
    """Return the row that best parts the values below `level` from those above it."""
    balance = ((values[start:] > level).cast(pl.Int32) * 2 - 1).cum_sum()
    return min(start + (balance.arg_min() or 0) + 1, len(values) - 1)


def matters(seconds_a_step: float, steps: float) -> bool:
    """Tell whether a loss of time is worth a user's attention."""
    long = seconds_a_step >= SMALL_FLOOR and seconds_a_step * steps >= _LONG_LOSS
    return seconds_a_step >= _FLOOR or long


def speedup(seconds: float, lost: float) -> float | None:
    return seconds / (seconds - lost) if seconds > lost >= 0 else None
