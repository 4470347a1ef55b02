"""The fast path, for steps of the plainest kind: fetch, forward, loss, backward, update.

Between two calls into torch, little of explog's code is still in the CPU's caches, so a step costs
by how much code it touches. A `Shortcut` only notes times, and writes each row itself. At the first
thing that it does not expect, it replays its notes into `Rounds` and gives way. A test holds
the two to the same rows.
"""

from dataclasses import dataclass
from operator import sub
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from explog.logging_core.capture.hooks.models import Model
from explog.logging_core.capture.loop.lead import Call
from explog.logging_core.capture.loop.rounds import Rounds
from explog.logging_core.capture.loop.stretch import PlainStep
from explog.logging_core.capture.rows import read, read_values
from explog.logging_core.guard import muted
from explog.logging_core.logfile.format import TOKENS

if TYPE_CHECKING:
    from explog.logging_core.capture.hooks.observer import Observer


@dataclass(slots=True)
class _Notes:
    start: int
    call: Call
    stamps: list[int]
    """The moments at which each phase began and ended."""
    values: dict[str, Any]
    batch: int | None = None
    loss: float = 0.0
    lr: float = 0.0


class Shortcut:
    def __init__(
        self, observer: "Observer", plain: PlainStep, model: Model, optimizer: int
    ) -> None:
        self._observer, self._run, self.rounds = observer, observer.run, observer.run.rounds
        self._steps = self.rounds.steps
        self.rows = 0
        self._plain, self._model, self._optimizer = plain, model, optimizer
        self.phases, self._length = plain.phases, 2 * len(plain.phases)
        self._call = Call((plain.module, True), grad=True)
        self._measures_input = model.embeds or plain.iterator is None
        self.step: _Notes | None = None
        self._before: _Notes | None = None
        self.cleared = False
        observer.shortcut = self
        self._run.rounds = self._run.events = cast(Rounds, _StandIn(self))

    def begin(self, span: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Note that a call begins, if it is the next one of a plain step."""
        step = self.step
        index = len(step.stamps) % self._length if step else 0
        if index & 1 or get_ident() != self._run.thread or muted.depth:
            return False
        phase, owner = self.phases[index >> 1], args[0]
        if span != phase and (span, phase) != ("forward", "loss"):
            return False
        if step is None or not index:
            step = _Notes(perf_counter_ns(), self._call, [], {})
        if phase == "data":
            expected = id(owner) == self._plain.iterator
        elif phase == "forward":
            expected = self._begin_forward(step, owner, args, kwargs)
        elif phase == "loss":
            expected = self._observer.roles.of(owner, args) == "loss"
        elif phase == "backward":
            loss = owner[0]
            expected = type(loss) is Tensor and loss.is_cpu and not loss.dim()
            expected = expected and kwargs["accumulate_grad"] and not self._observer.scaled
            if expected:
                step.loss, self.cleared = loss.item(), False
        else:
            lr = owner.param_groups[0].get("lr") if id(owner) == self._optimizer else None
            if expected := type(lr) is float:
                step.lr, self._observer.update = lr, (0, lr)
        if not expected:
            return False
        if step is not self.step:
            self._before, self.step = self.step, step
        if phase == "forward":
            self._write_step_before(step.start)
        step.stamps.append(perf_counter_ns() if index or phase == "forward" else step.start)
        return True

    def end(self, result: Any) -> bool:
        """Note that the call has returned, if it did as in a plain step."""
        now, step = perf_counter_ns(), self.step
        if step is None or not len(step.stamps) & 1:
            return False
        if len(step.stamps) == 1 and (iterator := self._plain.iterator) is not None:
            step.batch = self._observer.count_full_batch(self._observer.batches[iterator], result)
            if step.batch is None:
                return False
        step.stamps.append(now)
        return True

    def give_way(self) -> None:
        if self._observer.shortcut is not self:
            return
        self._observer.shortcut = None
        self._run.rounds = self._run.events = self.rounds
        for step in filter(None, (self._before, self.step)):
            self._replay(step)
        if self.cleared:
            self.rounds.clear_gradients(0)

    def _begin_forward(self, step: _Notes, module: Any, args: Any, kwargs: Any) -> bool:
        model = self._model
        if self._observer.roles.of(module, args) is not model or self._steps.optimizers > 1:
            return False
        if not (module.training and is_grad_enabled()):
            return False
        if self._measures_input:
            if is_compiling() or model.unsure:
                return False
            step.call = Call(self._call.mode, grad=True)
            self._observer.count_input(model, step.call, args[1:], kwargs)
        return True

    def _write_step_before(self, end: int) -> None:
        step, self._before = self._before, None
        if step is None:  # It is the last step that `Rounds` has seen.
            self.rounds.end_step(end)
            self._run.write_steps()
            return
        durations = map(sub, step.stamps[1::2], step.stamps[::2])
        times = dict(zip(self.phases, durations))  # noqa: B905
        times["other"] = end - step.start - sum(times.values())
        values = {"lr": step.lr, "loss": step.loss}
        if step.call.tokens is not None:
            values[TOKENS] = int(read(step.call.tokens))
        if step.values:
            values.update(read_values(step.values))
        self.rounds.last = end
        self.rows += 1
        self._steps.count += 1
        samples = step.call.samples if step.batch is None else step.batch
        self._run.rows.write_row(self._steps.count, end, times, samples, values)

    def _replay(self, step: _Notes) -> None:
        rounds, iterator = self.rounds, self._plain.iterator or 0
        for index, now in enumerate(step.stamps):
            match self.phases[index >> 1], "end" if index & 1 else "begin":
                case "data", "begin":
                    rounds.fetch(now, iterator)
                case "data", "end":
                    rounds.fetched(now, iterator, (step.batch or 0,))
                case "forward", "begin":
                    rounds.call(now, step.call)
                case "loss", "begin":
                    rounds.call_plain(now, "loss")
                case "backward", "begin":
                    rounds.backward(now, step.loss)
                case "optimizer", "begin":
                    rounds.update(now)
                case "optimizer", "end":
                    rounds.updated(now, 0, step.lr)
                case _:
                    rounds.leave(now)
        rounds.note(0, step.values)


class _StandIn:
    """Takes the place of `Rounds`: for what a plain step may do besides, and for questions."""

    started = True

    def __init__(self, shortcut: Shortcut) -> None:
        self._shortcut = shortcut
        self.steps = shortcut.rounds.steps
        # The garbage collector sends this event, at any moment and on any thread.
        self.set_optimizers = shortcut.rounds.set_optimizers

    def note(self, now: int, values: dict[str, Any]) -> None:
        if (step := self._shortcut.step) is None:
            self._shortcut.rounds.note(now, values)
        else:
            step.values.update(values)

    def clear_gradients(self, now: int) -> None:
        self._shortcut.cleared = True

    def is_training(self) -> bool:
        return True

    def is_evaluating(self) -> bool:
        return False

    is_inferring = is_evaluating

    def step_in_progress(self) -> int:
        has_only_fetched = self._shortcut.phases[0] == "data" and len(self._stamps()) == 2
        return self.steps.count + 1 + has_only_fetched

    @property
    def phase(self) -> str:
        count = len(self._stamps())
        return self._shortcut.phases[count >> 1] if count & 1 else "other"

    @property
    def last(self) -> int:
        return max(self._stamps(), default=self._shortcut.rounds.last)

    def __getattr__(self, name: str) -> Any:
        """Anything else is for `Rounds`."""
        self._shortcut.give_way()
        return getattr(self._shortcut.rounds, name)

    def _stamps(self) -> list[int]:
        step = self._shortcut.step
        return step.stamps if step else []
