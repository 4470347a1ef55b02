"""Translates calls into torch to the events of `Rounds`.

Each `begin_` method gets the arguments of a call and returns whether it has opened a phase. If so,
the matching `end_` method is called when the call is over.
"""

import io
import threading
import weakref
from threading import get_ident
from time import perf_counter_ns
from typing import Any, cast

import torch
from torch import Tensor, nn

from explog.logging_core.capture.device import DeviceRounds
from explog.logging_core.capture.lead import Call, Sizes
from explog.logging_core.capture.optimizers import Optimizers
from explog.logging_core.capture.rounds import Rounds
from explog.logging_core.capture.run import CapturedRun
from explog.logging_core.capture.sizes import BatchSizes, ModelInputs, is_sequence_layer
from explog.logging_core.capture.stretch import Loader, Reading
from explog.logging_core.guard import Guard, muted
from explog.logging_core.provenance import host_facts
from explog.logging_core.timing.clocks import CudaClock

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

FAILED: Any = object()
"""The result of a call that raised."""

# The last operation of a loss that the script has divided for accumulation. In compiled code it
# cannot be seen.
_DIVISIONS = ("Div", "Mul", "Compiled")


class Observer:
    def __init__(self, run: CapturedRun) -> None:
        self.run = run
        self.busy = False
        """Whether a call is open inside which modules are not looked at."""
        self._open: list[str] = []
        self._models: dict[int, tuple[weakref.ref[nn.Module], ModelInputs | str | None]] = {}
        self._batches: dict[int, BatchSizes] = {}
        self._optimizers = Optimizers(self._count_optimizers)
        self._looking_into: tuple[ModelInputs, Call, Args, Kwargs] | None = None
        self._scaled: tuple[int, Tensor] | None = None
        self._update: tuple[int, Reading | None] = (0, None)
        self._has_backward = False
        self._sample_guard = Guard("samples and tokens are not counted")
        self._value_guard = Guard("loss and lr are not logged")
        self._measure_input = self._sample_guard.wrap(self._measure)
        self._read_value = self._value_guard.wrap(self._read)

    def after_fork(self) -> None:
        self._has_backward = False
        self.run.rounds.set_optimizers(0, self._optimizers.count())

    def end(self, args: Args, result: Any) -> None:
        self._pop()
        self.run.events.leave(perf_counter_ns())

    def begin_call(self, args: Args, kwargs: Kwargs) -> bool:
        module = args[0]
        if self._looking_into is not None:
            self._look_into(module, args[1:])
            return False
        grad = torch.is_grad_enabled()
        if not self._watches(trains=grad and module.training and not self.run.rounds.started):
            return False
        known = self._models.get(id(module))
        role = known[1] if known else self._meet(module, args[1:])
        if role is None:
            return False
        run = self.run
        if isinstance(role, str):
            run.events.call_plain(perf_counter_ns(), role)
            return self._push("forward")
        call = Call((id(module), module.training), grad)
        if grad:
            self._measure_input(role, call, args[1:], kwargs)
        run.events.call(perf_counter_ns(), call)
        if run.events.steps.done:
            self._write_steps()
        self._push("forward")
        if grad and role.unsure:
            role.unsure = self.busy = False
            self._looking_into = role, call, args[1:], kwargs
        return True

    def end_call(self, args: Args, result: Any) -> None:
        self._looking_into = None
        self.end(args, result)

    def begin_backward(self, args: Args, kwargs: Kwargs) -> bool:
        accumulates, create_graph = kwargs.get("accumulate_grad", True), args[3]
        if not self._watches(trains=accumulates):
            return False
        run = self.run
        # `autograd.grad` serves a penalty or an attack, unless it is all that the script has.
        if not accumulates and (self._has_backward or create_graph or run.rounds.steps.optimizers):
            run.events.enter(perf_counter_ns(), "backward")
            return self._push("backward")
        self._has_backward |= accumulates
        loss, scaled, self._scaled = args[0][0], self._scaled, None
        if scaled is not None and scaled[0] == id(loss):
            loss = scaled[1]
        if not run.rounds.started:
            self._begin_training(loss)
        divided = type(getattr(loss, "grad_fn", None)).__name__.startswith(_DIVISIONS)
        reading = self._read_value(loss)
        run.events.backward(perf_counter_ns(), reading, divided)
        if run.events.steps.done:
            self._write_steps()
        return self._push("backward")

    def end_scale(self, args: Args, result: Any) -> None:
        self._scaled = id(result), args[-1]

    def begin_update(self, args: Args, kwargs: Kwargs) -> bool:
        if "optimizer" in self._open or not self._watches(trains=False):
            return False
        is_scaler = isinstance(args[0], torch.amp.GradScaler)
        optimizer = (kwargs.get("optimizer") or args[1]) if is_scaler else args[0]
        lr = optimizer.param_groups[0].get("lr")
        self._update = self._optimizers.number(optimizer), self._read_value(lr)
        self.run.events.update(perf_counter_ns())
        self._open.append("optimizer")
        return True

    def end_update(self, args: Args, result: Any) -> None:
        run = self.run
        self._open.pop()
        if result is FAILED:
            run.events.leave(perf_counter_ns())
            return
        if not run.rounds.started:
            self._begin_training(None)
        run.events.updated(perf_counter_ns(), *self._update)
        if run.events.steps.done:
            self._write_steps()

    def end_optimizer_init(self, args: Args, result: Any) -> None:
        if result is not FAILED:
            self._optimizers.add(args[0])

    def begin_zero_grad(self, args: Args, kwargs: Kwargs) -> bool:
        if get_ident() == self.run.thread:
            self.run.events.clear_gradients(0)
        return False

    def begin_iter(self, args: Args, kwargs: Kwargs) -> bool:
        return self._begin_fetch(None)

    def end_iter(self, args: Args, iterator: Any) -> None:
        now, loader = perf_counter_ns(), args[0]
        self._pop()
        settings = (getattr(loader, name, None) for name in Loader._fields[1:])
        self.run.events.opened(now, id(iterator), Loader._make((id(loader), *settings)))
        with self._sample_guard:
            self._batches[id(iterator)] = BatchSizes(loader)

    def begin_next(self, args: Args, kwargs: Kwargs) -> bool:
        return self._begin_fetch(id(args[0]))

    def end_next(self, args: Args, batch: Any) -> None:
        now, key = perf_counter_ns(), id(args[0])
        self._pop()
        sizes: Sizes | None = ()
        if batch is FAILED:
            sizes = None
        elif not self._sample_guard.failed and key in self._batches:
            with self._sample_guard:
                sizes = self._batches[key].measure(batch)
        self.run.events.fetched(now, key, sizes)

    def begin_save(self, args: Args, kwargs: Kwargs) -> bool:
        # Pickling a tensor goes through `torch.save` too, in its old format and into memory.
        is_pickling = kwargs.get("_use_new_zipfile_serialization") is False and isinstance(
            args[-1], io.BytesIO
        )
        if is_pickling or not self._watches(trains=False):
            return False
        self.run.events.save(perf_counter_ns())
        return self._push("checkpoint")

    def _begin_fetch(self, iterator: int | None) -> bool:
        if not self._watches(trains=False):
            return False
        self.run.events.fetch(perf_counter_ns(), iterator)
        return self._push("data")

    def _push(self, phase: str) -> bool:
        self._open.append(phase)
        self.busy = True
        return True

    def _pop(self) -> None:
        self._open.pop()
        self.busy = bool(self._open) and self._open[-1] != "optimizer"

    def _watches(self, trains: bool) -> bool:
        """Tell whether a call is the training's own. One that `trains` may name its thread."""
        run = self.run
        if muted.depth or (self.busy and self._open[-1] != "forward"):
            return False
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return False
        if get_ident() != run.thread and trains and not self._open:
            alive = (thread.ident for thread in threading.enumerate())
            if not run.rounds.started or run.thread not in alive:
                run.thread = get_ident()
        return get_ident() == run.thread

    def _meet(self, module: nn.Module, inputs: Args) -> ModelInputs | str | None:
        """Decide what a module is: a model, the phase of a plainer one, or None to ignore it."""
        if isinstance(module, nn.modules.loss._Loss):
            return "loss"
        parameter = next(module.parameters(), None)
        gets_output = any(getattr(x, "grad_fn", None) is not None for x in inputs)
        role: ModelInputs | str | None
        if type(module).__name__.endswith(("Loss", "Criterion", "CrossEntropy")) and (
            parameter is None or gets_output
        ):
            role = "loss"
        elif parameter is not None:
            role = ModelInputs(module)
            self._use_device(parameter)
        else:  # torch.compile's back ends call graphs that are not the user's forward pass.
            role = None if isinstance(module, torch.fx.GraphModule) else "forward"
        key = id(module)
        self._models[key] = weakref.ref(module, lambda _: self._models.pop(key, None)), role
        return role

    def _measure(self, model: ModelInputs, call: Call, inputs: Args, kwargs: Kwargs) -> None:
        call.samples = model.samples(inputs, kwargs)
        if model.embeds:
            call.tokens = self._read(model.tokens(inputs, kwargs))

    def _look_into(self, layer: nn.Module, layer_inputs: Args) -> None:
        if self._looking_into and is_sequence_layer(layer) and get_ident() == self.run.thread:
            (model, call, inputs, kwargs), self._looking_into = self._looking_into, None
            self.busy = True
            with self._sample_guard:
                model.learn_axis((inputs, kwargs), layer, layer_inputs)
                call.samples = model.samples(inputs, kwargs)

    def _read(self, value: Any) -> Reading | None:
        """Read a number or a tensor of one element, without waiting for a device."""
        if not isinstance(value, Tensor):
            return float(value) if isinstance(value, int | float) else None
        # Reading a distributed or lazy tensor could start a collective or a compilation.
        if value.numel() != 1 or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        if value.is_cpu:
            return value.item()
        if value.is_cuda and isinstance(events := self.run.events, DeviceRounds):
            return events.clock.read_later(value)
        return value.detach().clone().item if value.is_cuda or value.is_mps else None

    def _use_device(self, tensor: Any) -> None:
        run = self.run
        if getattr(tensor, "is_cuda", False) and run.events is run.rounds and run.joined is None:
            run.events = cast(Rounds, DeviceRounds(run.rounds, CudaClock(tensor.device)))

    def _begin_training(self, loss: Any) -> None:
        run = self.run
        run.events.enter(perf_counter_ns(), "other")
        self._use_device(loss)
        run.read_later = self._read
        facts = host_facts()
        clock = "host" if run.events is run.rounds else "cuda"
        run.tell(clock=clock, versions=facts["versions"], hardware=facts["hardware"])
        run.begin_training()
        run.events.leave(perf_counter_ns())

    def _write_steps(self) -> None:
        self.run.write_steps()
        self.run.events.excuse(perf_counter_ns())

    def _count_optimizers(self, count: int) -> None:
        self.run.events.set_optimizers(0, count)
