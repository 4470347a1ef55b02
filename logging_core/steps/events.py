"""What the hooks record: events, and the facts that they carry.

An event is the tuple `(time, phase, kind, fact)`. From `time` on, in nanoseconds, the script is in
`phase`, until the next event that has one. Events hold no tensors.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from time import perf_counter_ns
from typing import Any, NamedTuple, Protocol, SupportsFloat

Event = tuple[int, str | None, int, Any]

with_facts: Callable[[Iterable[Event]], Iterator[Event]] = partial(filter, itemgetter(3))
"""Passes over the events that carry no fact, which are half of all."""

# The kinds of event, each with its fact.
END = 0  # None. A phase has ended.
FETCH = 1  # None. `iter` or `next` of a DataLoader has begun.
BATCH = 2  # A `Batch`. That `next` has ended.
CALL = 3  # A `Call`. A model's forward pass has begun.
OTHER_CALL = 4  # None. A loss module has begun, or other work that says nothing about steps.
BACKWARD = 5  # A `Backward`. A backward pass has begun.
UPDATE = 6  # None. An optimizer's step has begun.
UPDATED = 7  # An `Update`. That step has ended.
TIMER = 8  # None. An `explog.timer` has begun.
DECLARED = 9  # The samples and tokens that `explog.step` was given.
# These have no time and no phase.
CLEARED = 10  # True. `zero_grad` has dropped gradients that no update had used.
OPTIMIZERS = 11  # How many optimizers there are now, and whether one has just been made.
VALUES = 12  # A dict of what the script has printed or given to another logger.
STACK = 13  # When the stack was sampled, and the script's line that was running.
WEIGHTS = 14  # The fingerprint of a trained model that is being evaluated.
FAILURE = 15  # The ending of the run, if the training does not go on after this exception.

SETUP = ""
"""The phase in which explog opens the log. Its time is in no row."""
OVERHEAD = " "
"""The phase in which explog writes rows. Its time counts as `other`."""
MAX_EVENTS = 60_000
"""The most events that are kept while no backward pass shows what they were for."""

Scalar = SupportsFloat
"""A number, or the copy of one that a GPU has yet to deliver."""
Site = tuple[tuple[int, int, bool], ...]
"""A place in the script: the loops and calls that lead to it, from the outermost in.

Each is a function's number, an offset in its bytecode, and whether a loop begins there.
"""


class Loader(NamedTuple):
    """A DataLoader's identity, and the settings that advice about it needs."""

    key: int
    num_workers: int = 0
    batch_size: int | None = None
    pin_memory: bool = False
    persistent_workers: bool = False


class Source(NamedTuple):
    """One pass over a DataLoader."""

    key: int
    loader: Loader
    others: tuple[int, ...] = ()
    """The keys of the passes whose iterators still existed when this one gave its first batch."""
    wrapped: bool = False
    """Whether a generator or another iterator fetches from it, and so may be a batch ahead."""
    iterable: bool = False
    """Whether its data set is iterable, so that its last batch may be short of `items`."""


class Optimizer(NamedTuple):
    """An optimizer, as it was at its first update."""

    key: int
    name: str = ""
    """The models that it trains, in words."""
    models: tuple[int, ...] = ()
    others: tuple[int, ...] = ()
    """The keys of the optimizers that still existed."""
    twins: tuple[int, ...] = ()
    """Those of them that have the same parameters."""
    related: bool = False
    """Whether its parameters have been trained before, or are copies of a model's."""
    record: dict[str, list[Any]] | None = None
    """For the log: its class and settings as `optimizers`, its `models`, and torch's `seeds`."""


class LossDivisor(NamedTuple):
    """The last operation of a loss, if it scaled that loss or summed it over the batch."""

    by: Scalar | None
    """None if it cannot be seen."""
    is_factor: bool = False
    """Whether it was written as a multiplication."""
    is_sum: bool = False
    """Whether a criterion has summed, and nothing divided. `by` is then its number of targets."""
    terms: int | None = None
    """How many elements were summed just before the division."""


@dataclass(slots=True)
class Batch:
    source: Source
    items: int | None
    """How many indices the sampler gave for it, if it gave a list."""
    sizes: tuple[int, ...] | None
    """The numbers of samples that its shapes allow, the likeliest first. None ends the pass."""
    site: Site | None = None


@dataclass(slots=True, eq=False)
class Call:
    """An outermost call of a module that has parameters."""

    model: int
    training: bool
    grad: bool
    has_sequence_layer: bool = False
    """Such a layer tells the batch dimension for certain."""
    rows: int | None = None
    """The size of its input's batch dimension."""
    tokens: Scalar | None = None
    named_tokens: bool = False
    """Whether the token ids were passed as `input_ids`, and so are text for certain."""
    chained: bool = False
    """Whether its input was computed from an earlier call's output."""
    input_grad: bool = False
    """Whether its input requires gradients, as for an attack or a saliency map."""
    site: Site | None = None
    trained: bool = False
    """Whether it was trained on. The step logic sets this, not the hooks."""
    in_evaluation: bool = False
    """Whether it acts on one sample, for a function that is named as an evaluation."""


@dataclass(slots=True)
class Backward:
    calls: Sequence[Call]
    """The calls that its loss depends on, and that no earlier backward pass had reached."""
    loss: Scalar | None = None
    divisor: LossDivisor | None = None
    in_closure: bool = False


@dataclass(slots=True)
class Update:
    optimizer: Optimizer
    lr: Scalar | None = None
    group: int = 0
    """Identifies the first parameter group. Sharded optimizers take one step for each."""
    site: Site | None = None
    grad_norm: Scalar | None = None
    """The norm of its gradients before the script clipped them."""
    env_steps: tuple[tuple[int, int], ...] = ()
    """The key of each RL environment that was stepped since the last update, and how often."""
    rates: Sequence[object] = ()
    """The learning rate of each parameter group, if there are several."""


class Timestamps(Protocol):
    """A device that supplies later times for the same events."""

    failed: bool

    def poll(self) -> None: ...
    def poll_from_the_side(self) -> None: ...
    def is_busy(self) -> bool | None: ...
    def wait(self, interrupted: bool) -> None: ...
    def has_reached(self, moment: int) -> bool: ...
    def has_timed(self, moment: int) -> bool: ...
    def device_time(self, moment: int) -> int: ...
    def forget_before(self, moment: int) -> None: ...


class Timeline:
    """The events of one thread, which only that thread adds timed events to."""

    __slots__ = ("append", "clock", "events", "phase", "span", "thread")

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.append: Callable[[Event], None] = self.events.append
        """Takes the timed events. While a CUDA graph is being captured, they go to the graph."""
        self.clock: Callable[[], int] = perf_counter_ns
        """On a GPU it also queues a timestamp."""
        self.phase = "other"
        self.span = ""
        """The innermost call into torch that is open: the phase, if it were not for timers."""

    def add(self, phase: str, kind: int = END, fact: Any = None) -> int:
        """Add an event, and return its time."""
        self.phase = phase
        self.append((now := self.clock(), phase, kind, fact))
        return now

    def begin_timer(self, name: str) -> None:
        self.add(name, TIMER)

    def note(self, kind: int, fact: Any) -> None:
        """Add an event that has no time. Any thread may."""
        self.events.append((0, None, kind, fact))

    def keep_all(self) -> None:
        """Lift the limit on its events, now that something drains them."""
        self.events = deque(self.events)
        self.append = self.events.append

    def use_host_clock(self) -> None:
        self.clock = perf_counter_ns
