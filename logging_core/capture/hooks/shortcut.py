"""The fast path, for steps of the plainest kind: fetch, forward, loss, backward, update.

Between two calls into torch, little of explog's code is still in the CPU's caches, so a step costs
by how many instructions it runs. A `Shortcut` takes over the hooks, only notes times, and writes
each row itself. At the first thing that it does not expect, it replays its notes into `Rounds` and
gives way. A test holds the two to the same rows.
"""

from operator import sub
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from explog.logging_core.capture.hooks.models import Model
from explog.logging_core.capture.hooks.wrappers import Args, Kwargs
from explog.logging_core.capture.loop.lead import Call
from explog.logging_core.capture.loop.rounds import Rounds
from explog.logging_core.capture.loop.stretch import PlainStep
from explog.logging_core.capture.rows import PlainRows, read, read_values
from explog.logging_core.guard import raise_if_signalled
from explog.logging_core.logfile.format import TOKENS

if TYPE_CHECKING:
    from explog.logging_core.capture.hooks.observer import Observer


class Shortcut:
    def __init__(
        self, observer: "Observer", plain: PlainStep, model: Model, optimizer: int
    ) -> None:
        self._observer, self._run, self.rounds = observer, observer.run, observer.run.rounds
        self._steps, self._thread = self.rounds.steps, self._run.thread
        self._model, self._optimizer = model, optimizer
        self._iterator = plain.iterator or 0
        self._batch_size = observer.batches[plain.iterator].size if plain.iterator else 0
        self._measures_input = model.embeds or not plain.iterator
        self.rows = 0
        self._plain_rows = PlainRows(self._run.rows, plain.phases)

        self.phases, self.length = plain.phases, 2 * len(plain.phases)
        self.stamps: list[int] = []
        """When each phase began and ended. A step's stay until the next has begun its forward."""
        places = {phase: 2 * index for index, phase in enumerate(plain.phases)}
        self._at_forward, self._at_loss = places["forward"], places.get("loss")
        self._at_backward, self._at_update = places["backward"], places["optimizer"]
        self._call = Call((plain.module, True), grad=True)
        self._loss = self._lr = 0.0
        self.values: dict[int, dict[str, Any]] = {}
        """What the script has reported, by the number of rows before its own."""
        self.cleared = False

        observer.shortcut = self
        self._run.rounds = self._run.events = cast(Rounds, _StandIn(self))
        if plain.iterator:
            observer.fetch.divert(self._begin_fetch, self._end_fetch)
        observer.call.divert(self._begin_call, self._end)
        observer.backward.divert(self._begin_backward, self._end)
        observer.step.divert(self._begin_update, self._end)

    def give_way(self) -> None:
        observer = self._observer
        if observer.shortcut is not self:
            return
        observer.leave_shortcut()
        self._run.rounds = self._run.events = self.rounds
        if len(self.stamps) == self._at_update + 1:
            observer.update = 0, self._lr
        self._replay(self.stamps[: self.length], self.rows)
        self._replay(self.stamps[self.length :], self.rows + 1)
        if self.cleared:
            self.rounds.clear_gradients(0)

    # Each of these leaves a call that is not the next of a plain step to the observer.

    def _begin_fetch(self, args: Args, kwargs: Kwargs) -> bool:
        if (
            len(self.stamps) % self.length
            or id(args[0]) != self._iterator
            or get_ident() != self._thread
        ):
            return self._observer.begin_next(args, kwargs)
        self.stamps.append(perf_counter_ns())
        return True

    def _end_fetch(self, args: Args, batch: Any) -> None:
        now = perf_counter_ns()
        try:
            is_full = self._observer.batches[self._iterator].take_if_full(batch)
        except Exception as error:  # noqa: BLE001 - the observer tries again, under its guard
            raise_if_signalled(error)
            is_full = False
        if is_full:
            self.stamps.append(now)
        else:
            self._observer.end_next(args, batch)

    def _begin_call(self, args: Args, kwargs: Kwargs) -> bool:
        stamps, module = self.stamps, args[0]
        place = len(stamps) % self.length if get_ident() == self._thread else -1
        if place == self._at_loss and self._observer.roles.of(module, args) == "loss":
            stamps.append(perf_counter_ns())
            return True
        if not (
            place == self._at_forward
            and module.training
            and module is self._model.module()
            and is_grad_enabled()
            and self._steps.optimizers <= 1
            and not (self._measures_input and (self._model.unsure or is_compiling()))
        ):
            return self._observer.begin_call(args, kwargs)
        self._write_step_before(stamps[-2] if place else perf_counter_ns())
        if self._measures_input:
            self._call = Call(self._call.mode, grad=True)
            self._observer.count_input(self._model, self._call, args[1:], kwargs)
        self.stamps.append(perf_counter_ns())
        return True

    def _begin_backward(self, args: Args, kwargs: Kwargs) -> bool:
        loss = args[0][0]
        if (
            len(self.stamps) != self._at_backward
            or len(args[0]) > 1
            or get_ident() != self._thread
            or not (type(loss) is Tensor and loss.is_cpu and not loss.ndim)
            or not kwargs["accumulate_grad"]
            or self._observer.scaled
        ):
            return self._observer.begin_backward(args, kwargs)
        self._loss, self.cleared = loss.item(), False
        self.stamps.append(perf_counter_ns())
        return True

    def _begin_update(self, args: Args, kwargs: Kwargs) -> bool:
        if (
            len(self.stamps) != self._at_update
            or id(args[0]) != self._optimizer
            or get_ident() != self._thread
            or type(lr := args[0].param_groups[0].get("lr")) is not float
        ):
            return self._observer.begin_update(args, kwargs)
        self._lr = lr
        self.stamps.append(perf_counter_ns())
        return True

    def _end(self, args: Args, result: Any) -> None:
        self.stamps.append(perf_counter_ns())

    def _write_step_before(self, end: int) -> None:
        stamps, length = self.stamps, self.length
        if len(stamps) < length:  # It is the last step that `Rounds` has seen.
            self.rounds.end_step(end)
            self._run.write_steps()
            return
        self.stamps = stamps[length:]
        start, self.rounds.last = self.rounds.last, end
        self.rows += 1
        self._steps.count = number = self._steps.count + 1
        samples = self._batch_size or self._call.samples
        if (
            samples
            and not self.values
            and self._call.tokens is None
            and self._plain_rows.write(number, start, stamps, end, samples, self._lr, self._loss)
        ):
            return
        times = dict(zip(self.phases, map(sub, stamps[1::2], stamps[::2]), strict=False))
        times["other"] = end - start - sum(times.values())
        values = {"lr": self._lr, "loss": self._loss}
        if self._call.tokens is not None:
            values[TOKENS] = int(read(self._call.tokens))
        values.update(read_values(self.values.pop(self.rows - 1, {})))
        self._run.rows.write_row(number, end, times, samples, values)

    def _replay(self, stamps: list[int], row: int) -> None:
        rounds, iterator = self.rounds, self._iterator
        for index, now in enumerate(stamps):
            match self.phases[index >> 1], "end" if index & 1 else "begin":
                case "data", "begin":
                    rounds.fetch(now, iterator)
                case "data", "end":
                    rounds.fetched(now, iterator, (self._batch_size,))
                case "forward", "begin":
                    rounds.call(now, self._call)
                case "loss", "begin":
                    rounds.call_plain(now, "loss")
                case "backward", "begin":
                    rounds.backward(now, self._loss)
                case "optimizer", "begin":
                    rounds.update(now)
                case "optimizer", "end":
                    rounds.updated(now, 0, self._lr)
                case _:
                    rounds.leave(now)
        rounds.note(0, self.values.get(row, {}))


class _StandIn:
    """Takes the place of `Rounds`: for what a plain step may do besides, and for questions."""

    started = True

    def __init__(self, shortcut: Shortcut) -> None:
        self._shortcut = shortcut
        self.steps = shortcut.rounds.steps
        # The garbage collector sends this event, at any moment and on any thread.
        self.set_optimizers = shortcut.rounds.set_optimizers

    def note(self, now: int, values: dict[str, Any]) -> None:
        shortcut = self._shortcut
        if not shortcut.stamps:
            shortcut.rounds.note(now, values)
        else:
            is_ahead = len(shortcut.stamps) > shortcut.length
            shortcut.values.setdefault(shortcut.rows + is_ahead, {}).update(values)

    def clear_gradients(self, now: int) -> None:
        self._shortcut.cleared = True

    def is_training(self) -> bool:
        return True

    def is_evaluating(self) -> bool:
        return False

    is_inferring = is_evaluating

    def step_in_progress(self) -> int:
        return self.steps.count + 1 + (self._shortcut.phases[0] == "data" and self._place() == 2)

    @property
    def phase(self) -> str:
        place = self._place()
        return self._shortcut.phases[place >> 1] if place & 1 else "other"

    @property
    def last(self) -> int:
        return max(self._shortcut.stamps, default=self._shortcut.rounds.last)

    def __getattr__(self, name: str) -> Any:
        """Anything else is for `Rounds`."""
        self._shortcut.give_way()
        return getattr(self._shortcut.rounds, name)

    def _place(self) -> int:
        return len(self._shortcut.stamps) % self._shortcut.length
