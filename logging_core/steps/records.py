"""What the step logic collects, gives out, and remembers from one step to the next."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from explog.logging_core.log.events import Ending
from explog.logging_core.steps.events import (
    Batch,
    Call,
    Event,
    Loader,
    Optimizer,
    Scalar,
    Site,
    Source,
    Update,
)
from explog.logging_core.steps.reports import Reports

Mode = tuple[int, bool]
"""A model, and whether it was in training mode."""
Loss = tuple[int, Update | None, list[Scalar], Scalar]
"""A column number from 0, the update if there was one, and losses with what divides their sum."""

# More batches than any loop fetches ahead of training on them.
_MAX_WAITING = 4096


@dataclass(slots=True)
class Window:
    """The events from the training that began a step to its last backward pass or update."""

    events: list[Event] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    unapplied: bool = False
    """Whether it has gradients that no update has used."""
    cleared: bool = False
    """Whether those gradients have been dropped."""
    has_batch: bool = False
    has_inference: bool = False
    """Whether a call or a fetch in it, or after it, may be evaluation."""
    is_setup: bool = False
    """Whether it is no step, unless an update still follows."""
    declared: tuple[int | None, int | None] | None = None

    # These are set once training has been seen again.
    gap: list[Event] = field(default_factory=list)
    """The events between its last action and that training."""
    end: int = 0
    loop: Site | None = None
    """The loop that went round in the gap. None if only the next update can tell."""


@dataclass(slots=True, eq=False)
class Step:
    """A step or, with the number 0, a piece of the run that is none."""

    events: list[Event]
    end: int
    history: "History"
    samples: int | None = None
    loader: Loader | None = None
    """Where the samples came from. Without one, they were counted in the model's input."""
    micro_batches: Sequence[bool] = ()
    """Whether each backward pass brought new data. Any other only adds to the loss."""
    counted: Sequence[Call] = ()
    """The calls that were given that data."""
    number: int = 0
    tokens: Sequence[Scalar] = ()
    env_steps: int | None = None
    """Those of the run so far, in this process."""
    losses: Sequence[Loss] = ()
    declared: tuple[int | None, int | None] | None = None
    """The samples and tokens that `explog.step` gave, if it began this step."""
    fingerprints: Sequence[Scalar] = ()
    """Those of the trained models that it evaluated."""
    has_closure: bool = False
    carried: bool = False
    """Whether this is no step, but its time belongs to the next one."""
    is_part: bool = False
    """Whether it is a part of that step, so that its values belong there too."""
    is_last: bool = False
    """Whether no step of its run follows."""
    failure: Ending | None = None
    """The ending of its run, if that is the last step and a caught exception left the loop."""
    ends_run: bool = False
    """Whether the process goes on to train an unrelated model."""


@dataclass(slots=True, eq=False)
class Queue:
    """The batches of one pass over a DataLoader that have not been trained on."""

    source: Source
    waiting: deque[Batch] = field(default_factory=lambda: deque(maxlen=_MAX_WAITING))
    received: int = 0
    in_a_row: int = 0
    """How many batches have been fetched since one was last taken."""
    left_to_take: int = 0
    """How many more batches the step may take: no more than it has asked for."""
    used_for_training: bool = False


@dataclass(slots=True)
class Accumulation:
    """How one optimizer's gradients are accumulated."""

    micro_batches: int = 1
    """Those of the last update. The next may have fewer, at the end of an epoch."""
    divisor: float = 1
    """What the script divides each micro-batch's loss by, once that has matched their number."""
    has_own_means: bool = False
    """Whether the micro-batches of one update have had different divisors, as masks give."""


@dataclass(slots=True)
class EnvSteps:
    """Counts the steps of the environments that are trained on.

    Those are stepped before the first update, and again in the next roll-out. One for evaluation
    seldom is in both. If none is, the script makes new ones as it goes, and all count.
    """

    total: int | None = None
    _first: dict[int, int] = field(default_factory=dict)
    _own: set[int] | None = None

    def add(self, rollout: dict[int, int]) -> None:
        if not self._first:
            self._first = rollout
            self.total = sum(rollout.values()) if len(rollout) == 1 else None
            return
        if self._own is None:
            self._own = self._first.keys() & rollout.keys()
            self.total = self._count(self._first)
        self.total = (self.total or 0) + self._count(rollout)

    def _count(self, rollout: dict[int, int]) -> int:
        return sum(steps for key, steps in rollout.items() if not self._own or key in self._own)


@dataclass(slots=True)
class History:
    """What the steps of one run have shown so far."""

    steps: int = 0
    has_begun: bool = False
    """Whether the set-up is over."""
    trained: set[Mode] = field(default_factory=set)
    helpers: set[Mode | str] = field(default_factory=set)
    """Teachers, roll-outs and timers that lead up to a step's training."""
    loaders: set[int] = field(default_factory=set)
    """The keys of the loaders that have been trained on."""
    queues: dict[int, Queue] = field(default_factory=dict)
    fetched: list[Queue] = field(default_factory=list)
    """The queues that have been fetched from since a model was last trained."""
    last_batch: tuple[int, int | None] | None = None
    """The samples of the last batch, and the rows that the model was given for it."""
    accumulations: dict[int, Accumulation] = field(
        default_factory=lambda: defaultdict(Accumulation)
    )
    """By an optimizer's column number."""
    env_steps: EnvSteps = field(default_factory=EnvSteps)
    loaders_at_once: int = 1
    """The most loaders that have fed one step."""
    rows_are_samples: bool = False
    """Whether, in that step, the models were given as many rows as the batches had samples."""
    columns: dict[int, int] = field(default_factory=dict)
    """The column number of each optimizer, by its key."""
    optimizers: dict[int, Optimizer] = field(default_factory=dict)
    """The latest optimizer of each column number."""
    record: dict[str, Any] = field(default_factory=dict)
    """The `optimizers`, `models` and `rl_signs` that have been seen, as the log describes them."""
    reports: Reports = field(default_factory=Reports)
    notes: dict[str, str] = field(default_factory=dict)
    """What had to be assumed, by topic, for the summary to say."""
