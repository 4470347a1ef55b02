"""Records the calls that one thread makes into torch as events. It decides nothing about steps.

A `begin_` method gets the arguments of a call. If it opens a span, the matching `end_` method gets
the result, by when the wrapper has put the outer phase back.

These methods run between calls into torch, with cold caches, where each line costs a third of a
microsecond. So they append the events of an ordinary step themselves, not by `Timeline.add`, and
what only some calls need stands in methods of its own.
"""

import dataclasses
import io
import math
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, compiler, is_grad_enabled, nn

from explog.logging_core.dynamo import dynamo_skip_recursive, is_interruption
from explog.logging_core.guard import muted
from explog.logging_core.hooks import batches, sites
from explog.logging_core.hooks.autograd import OpenCalls, next_node_number
from explog.logging_core.hooks.models import Model, is_sequence_layer
from explog.logging_core.hooks.optimizers import UNSEEN
from explog.logging_core.hooks.weights import IN_STEP
from explog.logging_core.log.format import GRAPH_PHASE
from explog.logging_core.patching import FAILED, Args, Kwargs
from explog.logging_core.steps import events as ev
from explog.logging_core.steps.events import Backward, Batch, Call, Scalar, Update
from explog.logging_core.timing.clocks import cuda_clock

if TYPE_CHECKING:
    from explog.logging_core.hooks.torch_state import TorchState

_MAX_CLIPS = 10_000
# A process that has no optimizer and has never trained may only infer. It keeps so little.
_MAX_IDLE_EVENTS, _MAX_IDLE_CALLS = 8192, 1024

# How many losses are looked into at the start, and after one that was summed or oddly divided.
_LOOKS = 8

_is_jit_tracing = torch._C._get_tracing_state
_graph_task = torch._C._current_graph_task_id
_graphs: "weakref.WeakKeyDictionary[Any, list[ev.Event]]" = weakref.WeakKeyDictionary()
"""The events of each CUDA graph that has been captured."""


class Threads(threading.local):
    """Gives each thread an observer of its own."""

    @dynamo_skip_recursive
    def __init__(self, state: "TorchState") -> None:
        self.observer = Observer(state)


class Observer:
    def __init__(self, state: "TorchState") -> None:
        self.state, self.training = state, state.training
        self.timeline, self.pipeline = self.training.threads.timeline, self.training.pipeline
        self._roles, self._optimizers = state.models.roles, state.optimizers
        self._weights, self._swap, self._bugs = state.weights, state.call_swap, state.bugs
        self._captured: list[ev.Event] = []
        """The events of the CUDA graph that is being captured."""
        self._replayed: tuple[list[ev.Event], dict[Call, Call]] = [], {}
        """The events of the CUDA graph that is being replayed, and copies of its calls."""
        self._grad_norms: list[Scalar | None] = []
        """What the script has clipped since the last update."""
        self._open = OpenCalls()
        self._looking_into: tuple[Model, Call, Args, Kwargs] | None = None
        self._unscaled: dict[int, Backward] = {}
        """The losses that a scaler was given, by the id of what it made of each."""
        self._trains = False
        """Whether this thread is the one that is logged, and has trained on all that it knows."""
        self._updating: tuple[Any, Update] | None = None
        """The optimizer whose step is running, and that update."""
        self._had_closure = False
        self._fetched = self._is_busy = False
        """Whether there was a batch, and whether there was any work, since the last update."""
        self._may_begin = True
        """Whether the next call with gradients could be the first of a step."""
        self.passes = 0
        """The backward passes since the gradients were last applied or cleared."""
        self._last_passes = 0
        self._looks = _LOOKS

    def end(self, args: Args, result: Any) -> None:
        timeline = self.timeline
        timeline.append((timeline.clock(), timeline.phase, ev.END, None))
        if result is FAILED:
            self.state.failures.call_failed()

    def begin_fetch(self, args: Args, kwargs: Kwargs) -> None:
        if not muted.depth:
            timeline = self.timeline
            timeline.span = timeline.phase = "data"
            timeline.append((timeline.clock(), "data", ev.FETCH, None))

    def end_fetch(self, args: Args, data: Any) -> None:
        timeline, current = self.timeline, getattr(args[0], "_explog", None)
        if current is None:
            current = args[0]._explog = batches.LoaderPass(args[0]._sampler_iter)
        is_first = current.source is None
        source = current.source or current.describe(args[0], sys._getframe(2))
        if data is not FAILED:
            try:
                batch = current.measure(source, data)
            except Exception as error:  # noqa: BLE001
                self.state.counting.contain(error)
                batch = Batch(source, None, ())
            self._fetched = True
        elif isinstance(sys.exc_info()[1], StopIteration):
            batch = Batch(source, None, None)
            if self._bugs.listens:
                self._bugs.changed()
        else:  # The script may catch the error and fetch again.
            if current.items:
                current.items.popleft()
            timeline.add(timeline.phase)
            return
        if is_first or self._optimizers.count > 1 or not self.state.has_trained:
            batch = Batch(source, batch.items, batch.sizes, sites.here(2))
            if is_first and self._bugs.listens:
                self._bugs.changed()
        self._is_busy = self._may_begin = True
        timeline.append((timeline.clock(), timeline.phase, ev.BATCH, batch))
        if self._bugs.is_open:
            self._bugs.fetched(batch, args[0])

    def begin_call(self, args: Args, kwargs: Kwargs) -> None:
        timeline = self.timeline
        if timeline.span == "forward":
            if self._looking_into and is_sequence_layer(args[0]):
                self._look_into(args[0], args[1:])
            return
        if compiler._is_compiling_flag or _is_jit_tracing() or muted.depth:
            return
        if not (role := (self._trains and self._roles.get(id(args[0]))) or self._find_role(args)):
            return
        if isinstance(role, str):  # On its own, as a metric or a transform, it is part of no pass.
            if self._is_busy:
                timeline.phase = role
            timeline.span, call = "forward", None
        else:
            call = self._describe(role, args, kwargs)
            timeline.span = timeline.phase = "forward"
        if timeline is self.training.timeline and not self._looking_into:
            self._swap.function.__code__ = self._swap.stock
        if not call:
            timeline.append((timeline.clock(), timeline.phase, ev.OTHER_CALL, None))
        elif not (self._may_begin and call.grad):
            timeline.append((timeline.clock(), "forward", ev.CALL, call))
        else:
            self._may_begin = False
            if self.state.gpu or not self._trains:
                self.state.follow_gpu(args[0], timeline)
            timeline.append((now := timeline.clock(), "forward", ev.CALL, call))
            if now >= self.pipeline.due:
                self.training.drain(timeline)

    def end_call(self, args: Args, result: Any) -> None:
        timeline, bounds = self.timeline, self._open.bounds
        timeline.append((timeline.clock(), timeline.phase, ev.END, None))
        if len(bounds) % 2:
            bounds.append(next_node_number())
        self._looking_into = None
        if result is FAILED:
            self.state.failures.call_failed()

    def begin_backward(self, args: Args, kwargs: Kwargs) -> None:
        if compiler._is_compiling_flag or muted.depth:
            return
        timeline, state, losses = self.timeline, self.state, args[0]
        if self._trains and kwargs.get("accumulate_grad", True) and not self._updating:
            state.has_backward, state.has_updated = True, False
            if state.gpu:
                state.gpu.follow(state.gpu.device)
        elif not self._counts_backward(args, kwargs):
            return
        backward = self._take_unscaled(losses[0]) if self._unscaled else self._read_loss(losses)
        backward.calls = self._open.take_reached(losses)
        backward.in_closure = self._had_closure
        self.passes += 1
        self._is_busy = self._may_begin = True
        timeline.span = timeline.phase = "backward"
        timeline.append((now := timeline.clock(), "backward", ev.BACKWARD, backward))
        if self._bugs.is_open:
            self._bugs.backward(losses[0], backward.calls)
        if now >= self.pipeline.due:
            self.training.drain(timeline)

    def begin_update(self, args: Args, kwargs: Kwargs) -> None:
        if self.training.timeline.span == "backward" and _graph_task() != -1:  # In a gradient hook.
            self.state.update_in_backward(args[0])
        elif not muted.depth:
            timeline, self._updating = self.timeline, (args[0], self.state.read_update(args[0]))
            timeline.span = timeline.phase = "optimizer"
            timeline.append((timeline.clock(), "optimizer", ev.UPDATE, None))

    def begin_scaled_update(self, args: Args, kwargs: Kwargs) -> None:
        """`GradScaler.step` is an update even when it skips the optimizer's."""
        self.begin_update(args[1:] or (kwargs["optimizer"],), {})

    def begin_engine_update(self, args: Args, kwargs: Kwargs) -> None:
        """So is the step of DeepSpeed's engine."""
        self.begin_update((args[0].basic_optimizer,), {})

    def end_update(self, args: Args, result: Any) -> None:
        timeline, state, updating, passes = self.timeline, self.state, self._updating, self.passes
        self._updating, self._had_closure = None, False
        if (
            not (updating and ((passes and self._trains) or self._counts_update()))
            or result is FAILED
        ):
            self.end(args, result)
            return
        optimizer, update = updating
        count = state.update_count = state.update_count + 1
        if update.optimizer is UNSEEN or self._optimizers.count > 1:
            state.place_update(optimizer, update)
        if self._grad_norms:
            update.grad_norm = self._take_grad_norm()
        if state.environments.in_use:
            update.env_steps = state.environments.take()
        self._last_passes, self.passes = passes, 0
        self._fetched = self._is_busy = False
        self._may_begin, self._weights.pause = True, None
        if self._open.calls or self._unscaled:
            self._open.clear()
            self._unscaled = {}
        timeline.append((now := timeline.clock(), timeline.phase, ev.UPDATED, update))
        if count >= self._bugs.due:
            self._bugs.updated(optimizer, update.optimizer)
        if not passes and now >= self.pipeline.due:
            self.training.drain(timeline)

    def begin_checkpoint(self, args: Args, kwargs: Kwargs) -> None:
        # Pickling a tensor goes through `torch.save` too, in its old format and into memory.
        old_format = kwargs.get("_use_new_zipfile_serialization") is False
        if (old_format and isinstance(args[-1], io.BytesIO)) or muted.depth:
            return
        if not is_interruption():  # The hook that was interrupted may be halfway through an event.
            self.timeline.span = "checkpoint"
            self.training.drain_at_checkpoint()
            self.timeline.add("checkpoint")

    # CUDA graphs. Capturing one trains nothing, and each replay does what was captured.

    def begin_capture(self) -> None:
        gpu, timeline = cuda_clock(), self.timeline
        with gpu.lock:  # Another thread may be in the middle of a query.
            gpu.captures += 1
        if not timeline.span:
            self._captured = []
            timeline.append = self._captured.append

    def end_capture(self, graph: Any, result: Any) -> None:
        gpu, timeline = cuda_clock(), self.timeline
        gpu.captures = max(gpu.captures - 1, 0)
        captured, self._captured, timeline.append = self._captured, [], timeline.events.append
        if captured and result is not FAILED:
            _graphs[graph] = [event for event in captured if event[2]]

    def begin_replay(self, args: Args, kwargs: Kwargs) -> None:
        """Record what the graph does. Its parts cannot be told apart, so it is one phase."""
        timeline, state = self.timeline, self.state
        if timeline.span or not (events := _graphs.get(args[0])):
            return
        trains = any(event[2] in (ev.BACKWARD, ev.UPDATED) for event in events)
        loss = next((fact.loss for _, _, kind, fact in events if kind == ev.BACKWARD), None)
        if trains and not state.trains(timeline, loss):
            return
        phase, timeline.span = GRAPH_PHASE if trains else "forward", "graph"
        calls = {fact: dataclasses.replace(fact) for _, _, kind, fact in events if kind == ev.CALL}
        self._replayed = events, calls
        first, *others = calls.values() or [None]
        if timeline.add(phase, ev.CALL if first else ev.OTHER_CALL, first) >= self.pipeline.due:
            self.training.drain(timeline)
        for call in others:
            timeline.note(ev.CALL, call)

    def end_replay(self, args: Args, result: Any) -> None:
        timeline, (events, calls) = self.timeline, self._replayed
        for _, _, kind, fact in events:
            if kind == ev.BACKWARD:
                loss = self.state.read(fact.loss) if isinstance(fact.loss, Tensor) else None
                trained = [calls[call] for call in fact.calls if call in calls]
                timeline.note(kind, ev.Backward(trained, loss, fact.divisor))
            elif kind == ev.UPDATED:
                timeline.note(kind, fact)
        timeline.add(timeline.phase)

    # Calls that are no phase.

    def scaled_loss(self, scaler: Any, loss: Any, scaled: Any) -> None:
        if isinstance(loss, Tensor) and scaled is not loss and loss.requires_grad:
            self._unscaled[id(scaled)] = self._read_loss((loss,))
            if self._bugs.is_open:
                self._bugs.scaled(scaler)

    def will_scale_loss(self, loss: Any) -> None:
        self._unscaled = {0: self._read_loss((loss,))}

    def dropped_gradients(self) -> None:
        if not self._had_closure:
            self.timeline.note(ev.CLEARED, True)
            if self.state.optimizers.count <= 1:
                self._grad_norms = []
            self._last_passes, self.passes = max(self._last_passes, self.passes), 0

    def clipped_gradients(self, norm: Any) -> None:
        if self._is_busy and len(self._grad_norms) < _MAX_CLIPS:
            self._grad_norms.append(self.state.read(norm))

    # What only some calls need.

    def _find_role(self, args: Args) -> Model | str | None:
        """Return what a module is to the training, or None if its call is not recorded."""
        # On a GPU, a backward pass recomputes its activations on a thread of its own.
        if self.timeline is not self.training.timeline and _graph_task() != -1:
            return None
        role = self.state.models.role_of(args[0], args)
        self._trains &= not self.state.models.has_new
        if not (self.state.has_trained or self._optimizers.count):
            self._forget_inference()
        return role

    def _counts_backward(self, args: Args, kwargs: Kwargs) -> bool:
        """Tell whether a backward pass trains. Any other is recorded for its time alone."""
        timeline, state, loss = self.timeline, self.state, args[0][0]
        if timeline is not self.training.timeline and _graph_task() != -1:
            return False
        # `autograd.grad` serves a penalty or an attack, unless it is all that the script has.
        if kwargs.get("accumulate_grad", True):
            counts = state.has_backward = True
        else:
            counts = not (args[3] or state.has_backward or self._optimizers.count)
        if self._updating and counts:
            # An optimizer such as LBFGS calls its closure again and again on the same batch.
            counts, self._had_closure = not self._had_closure, True
        if counts and state.trains(timeline, loss):
            self._trains = True
            return True
        self._unscaled.pop(id(loss), None)
        timeline.span = "backward"
        timeline.add("backward", ev.OTHER_CALL)
        return False

    def _counts_update(self) -> bool:
        if self.passes and self.timeline is self.training.timeline:
            return True
        return (self._is_busy or self.training.started) and self.state.trains(self.timeline, None)

    def _forget_inference(self) -> None:
        training, events = self.training, self.timeline.events
        if not (training.started or training.joined or training.has_timers):
            if len(self._open.calls) > _MAX_IDLE_CALLS:
                self._open.clear()
            while len(events) > _MAX_IDLE_EVENTS:
                events.popleft()

    def _take_grad_norm(self) -> Scalar | None:
        """Several optimizers take their norms in turn. A single one has clipped in parts."""
        count = 1 if self.state.optimizers.count > 1 else len(self._grad_norms)
        parts, self._grad_norms = self._grad_norms[:count], self._grad_norms[count:]
        return None if any(part is None for part in parts) else _Norm(parts)

    def _describe(self, model: Model, args: Args, kwargs: Kwargs) -> Call:
        grad, last = is_grad_enabled(), args[-1]
        call = Call(model.key, args[0].training, grad, model.has_sequence_layer)
        is_one = type(last) is Tensor and len(args) == 2 and not (kwargs or last.is_nested)
        if is_one and last.shape == model.last_shape:
            call.rows = model.last_rows
        else:
            self._measure(model, call, args[1:], kwargs)
            if is_one and not (model.embeds or model.unsure or self._looking_into):
                model.last_shape, model.last_rows = last.shape, call.rows
        self._is_busy = True
        if call.rows == 1 and not self._fetched and (update := self.state.failures.update_site):
            call.in_evaluation = sites.is_in_evaluation(sites.here(3), update)
        if grad and call.training and not call.in_evaluation:
            if self._weights.pause:
                self._weights.end_evaluation(has_trained=True)
            self._weights.pause = IN_STEP
        else:
            self._weights.called(model, call)
            if self._bugs.listens and model.was_updated:
                self._bugs.changed()
        if self._bugs.is_open:
            self._bugs.called(args[0], call, (args[1:], kwargs))
        if not grad:
            return call
        if is_one:
            self._open.add(call, (last,) if last.requires_grad else ())
        else:
            self._open.add(call, self._with_gradients((*args[1:], kwargs)))
        if not (self._fetched or call.chained) or (self._optimizers.count > 1 and self._may_begin):
            call.site = sites.here(3)
        return call

    def _measure(self, model: Model, call: Call, inputs: Args, kwargs: Kwargs) -> None:
        if (model.embeds and not call.grad) or self.state.counting.failed:
            return
        try:
            call.rows = model.rows(inputs, kwargs)
            if call.grad and model.embeds:
                tokens, call.named_tokens = model.tokens(inputs, kwargs)
                call.tokens = self.state.read(tokens)
            if call.grad and model.unsure:
                model.unsure, self._looking_into = False, (model, call, inputs, kwargs)
        except Exception as error:  # noqa: BLE001
            self.state.counting.contain(error)

    def _with_gradients(self, inputs: Args) -> list[Tensor]:
        try:
            arrays = () if self.state.counting.failed else batches.arrays(inputs)
            return [array for array in arrays if getattr(array, "requires_grad", False)]
        except Exception as error:  # noqa: BLE001
            self.state.counting.contain(error)
            return []

    def _look_into(self, layer: nn.Module, layer_inputs: Args) -> None:
        assert self._looking_into is not None
        (model, call, inputs, kwargs), self._looking_into = self._looking_into, None
        with self.state.counting:
            model.learn_axis((inputs, kwargs), layer, layer_inputs)
            call.rows = model.rows(inputs, kwargs)

    def _read_loss(self, losses: Args) -> Backward:
        loss, state = losses[0], self.state
        if len(losses) > 1:
            backward = Backward((), _sum(map(state.read_loss, losses)))
        elif type(loss) is Tensor and loss.is_cpu and not loss.ndim:
            backward = Backward((), loss.item())
        else:
            backward = Backward((), state.read_loss(loss))
        # Passes that are divided by their number are all alike, so one is enough to look at.
        if self._looks or self.passes == (self._last_passes <= 1):
            found = backward.divisor = state.divisor_of(loss, state.read)
            self._looks = max(self._looks - 1, 0)
            if found and (found.is_sum or (found.by and 1 < self._last_passes != found.by)):
                self._looks = _LOOKS
        return backward

    def _take_unscaled(self, loss: Tensor) -> Backward:
        """Return the loss that was scaled. If the script has worked on since, it is their sum."""
        if found := self._unscaled.pop(id(loss), None):
            return found
        parts, self._unscaled = list(self._unscaled.values()), {}
        return Backward((), _sum(part.loss for part in parts), parts[0].divisor)


class _Sum(list[Scalar]):
    def __float__(self) -> float:
        return sum(map(float, self))


class _Norm(list[Any]):
    def __float__(self) -> float:
        return math.hypot(*map(float, self))


def _sum(scalars: Any) -> Scalar | None:
    terms = _Sum(scalars)
    return None if any(term is None for term in terms) else terms
