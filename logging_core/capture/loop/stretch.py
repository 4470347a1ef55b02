"""A piece of a run, and what is known about it. Steps are put together from these."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from explog.logging_core.timing.phases import Times

Reading = float | Callable[[], float]
"""A number, or a function that gives it once the device has caught up."""

BY_HAND = -1
"""Stands for the optimizer of a round whose update was skipped, or made without one."""


class Loader(NamedTuple):
    """A DataLoader's identity, and the settings that advice about it needs."""

    key: int
    num_workers: int = 0
    batch_size: int | None = None
    pin_memory: bool = False
    persistent_workers: bool = False


class PlainStep(NamedTuple):
    """What a step looks like that has one batch, one model and one optimizer."""

    phases: tuple[str, ...]
    iterator: int | None
    module: int


class Division(NamedTuple):
    """The last operation of a loss, if it scaled that loss."""

    by: float | None
    """None if it cannot be seen."""
    is_factor: bool = False
    """Whether it was written as a multiplication."""


@dataclass(slots=True)
class Update:
    """One optimizer's update, with the losses that were backpropagated for it."""

    optimizer: int
    """Its number from 0, or `BY_HAND`."""
    lr: Reading | None
    losses: list[Reading]
    weight: float
    """The sum of `losses` is divided by this: by 1 if the script has divided them already."""


@dataclass(slots=True)
class Stretch:
    times: Times = field(default_factory=dict)
    end: int = 0
    values: dict[str, Any] = field(default_factory=dict)
    trained: bool = False
    samples: int | None = None
    tokens: tuple[Reading, ...] = ()
    loader: Loader | None = None
    """Where the samples came from. Without one, they were counted in the model's input."""
    updates: list[Update] = field(default_factory=list)
    declared: tuple[int | None, int | None] | None = None
    """The samples and tokens that `explog.step` gave, if it began this step."""
    number: int = 0
    """Its place among the steps, from 1. It stays 0 for what is no step."""

    def add_times(self, times: Times) -> None:
        mine = self.times
        for phase, time in times.items():
            mine[phase] = mine.get(phase, 0) + time

    def add_samples(self, samples: int | None, tokens: tuple[Reading, ...]) -> None:
        if samples is not None:
            self.samples = (self.samples or 0) + samples
        self.tokens = summed(self.tokens, tokens)

    def extend(self, later: "Stretch") -> None:
        """Take in the time, values and updates of the stretch that follows, but not its samples."""
        self.add_times(later.times)
        self.end = later.end
        self.values.update(later.values)
        self.trained |= later.trained
        self.updates += later.updates


def summed(readings: tuple[Reading, ...], more: tuple[Reading, ...]) -> tuple[Reading, ...]:
    """Join the terms of a sum. Numbers are added at once, so that it stays short."""
    if len(readings) == len(more) == 1 and not (callable(readings[0]) or callable(more[0])):
        return (readings[0] + more[0],)
    return readings + more
