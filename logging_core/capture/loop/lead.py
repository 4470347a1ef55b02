"""What leads up to a backward pass: batches that are fetched, and modules that are called."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from explog.logging_core.capture.loop.stretch import Loader, Reading, Stretch
from explog.logging_core.timing.phases import Times

Sizes = tuple[int, ...]
"""The numbers of samples that a batch may have, the likeliest first."""
Mode = tuple[int, bool]
"""A module, and whether it was in training mode."""

# More batches than any loop fetches ahead of training on them.
_MAX_WAITING = 4096
_EVALUATION = frozenset(("data", "forward", "loss", "backward", "other"))


@dataclass(slots=True)
class Call:
    """An outermost call of a module that has parameters."""

    mode: Mode
    grad: bool
    samples: int | None = None
    tokens: Reading | None = None


@dataclass(slots=True, eq=False)
class Source:
    """One pass over a DataLoader."""

    loader: Loader
    waiting: deque[Sizes] = field(default_factory=lambda: deque(maxlen=_MAX_WAITING))
    feeds: bool = False
    """Whether a batch of it has been trained on."""
    evaluated: bool = False
    exhausted: bool = False

    def take(self, samples: int | None) -> int | None:
        """Give up the waiting batch that fits the model's input, or else the oldest."""
        self.feeds = True
        for sizes in self.waiting:
            if samples in sizes:
                self.waiting.remove(sizes)
                return samples
        sizes = self.waiting.popleft()
        return sizes[0] if sizes else samples


@dataclass(slots=True)
class Batch:
    """What the model was given since the last fetch."""

    source: Source | None
    """Set if a fetch has come since the batch before."""
    call: Call | None = None
    """The first, if the forward pass could be seen."""
    tokens: tuple[Reading, ...] = ()


@dataclass(slots=True)
class Lead:
    """What has happened since the last backward pass or update, while its purpose is open."""

    start: int
    times: Times = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    source: Source | None = None
    """Where the last fetch was from."""
    first: int | None = None
    """The first module that was called."""
    batches: list[Batch] = field(default_factory=list)
    learning: bool = False
    """Whether a module was called as it is for training."""
    inferred: set[Mode] = field(default_factory=set)
    """The modules that were called as for inference since the last fetch."""

    def fold_into(self, stretch: Stretch, evaluation: bool) -> None:
        if evaluation:
            spent = sum(self.times.pop(phase, 0) for phase in _EVALUATION)
            self.times["eval"] = self.times.get("eval", 0) + spent
        stretch.add_times(self.times)
        stretch.values.update(self.values)
