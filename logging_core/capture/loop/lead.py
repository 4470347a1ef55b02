"""What leads up to a backward pass: batches that are fetched, and modules that are called."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from explog.logging_core.capture.loop.stretch import Loader, Reading, Stretch, summed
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
    chained: bool = False
    """Whether it is given the output of an earlier call, as a recurrent cell is."""
    ordered: bool = False
    """Whether the module has a sequence layer, which tells the batch dimension for certain."""


@dataclass(slots=True, eq=False)
class Source:
    """One pass over a DataLoader."""

    loader: Loader
    waiting: deque[Sizes] = field(default_factory=lambda: deque(maxlen=_MAX_WAITING))
    feeds: bool = False
    """Whether a batch of it has been trained on."""
    evaluated: bool = False
    exhausted: bool = False

    def take(self, batch: "Batch") -> int | None:
        """Give up the waiting batch that fits the model's input, or else the oldest."""
        self.feeds = True
        # Two could be one batch that was fetched ahead, and two passes over the one before it.
        if len(self.waiting) > 2 and batch.total == sum(s[0] for s in self.waiting if s):
            self.waiting.clear()
            return batch.total
        for sizes in self.waiting:
            if batch.samples in sizes:
                self.waiting.remove(sizes)
                return batch.samples
        sizes = self.waiting.popleft()
        return sizes[0] if sizes else batch.samples


@dataclass(slots=True)
class Batch:
    """What the model was given, with gradients on, since the last fetch."""

    sources: tuple[Source, ...]
    """Those that were fetched from since the batch before."""
    call: Call | None = None
    """The call that shows the number of samples, if the forward pass could be seen."""
    earlier: int = 0
    """The samples of earlier calls of the same module."""
    singly: bool = True
    """Whether each of those had one sample."""
    tokens: tuple[Reading, ...] = ()

    @property
    def total(self) -> int:
        return self.earlier + (self.call.samples or 0) if self.call else 0

    @property
    def samples(self) -> int | None:
        """Those of the last call: earlier ones chose actions, or saw other views of the batch."""
        samples = self.call.samples if self.call else None
        return self.total if samples == 1 and self.singly else samples

    def add(self, call: Call) -> None:
        last = self.call
        is_again = last is not None and last.mode == call.mode
        if call.tokens is not None and (is_again or not self.tokens):
            self.tokens = summed(self.tokens, (call.tokens,))
        if last is None or (call.ordered and not last.ordered):
            self.call = call
        elif not call.chained and (is_again or (last.samples == 1 and (call.samples or 0) > 1)):
            self.call, self.earlier = call, self.total if is_again else 0
            self.singly &= last.samples == 1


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
