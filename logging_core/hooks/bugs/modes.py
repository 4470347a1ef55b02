"""The checks of the mode in which a model trains, and in which it is validated.

Both go by the whole model's mode. A script that sets single layers, as for frozen batch norm or
Monte Carlo dropout, has thought about it.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from explog.logging_core.hooks.batches import arrays
from explog.logging_core.hooks.bugs.check import Check, Evidence, Fetched
from explog.logging_core.log.events import Place
from explog.logging_core.names import is_held_out
from explog.logging_core.steps import events as ev

# So many updates in a row must train in evaluation mode.
_EVAL_UPDATES = 2


@dataclass
class _Modes:
    """What one model has done."""

    module: "weakref.ref[nn.Module]"
    layers: dict[int, list[int]] = field(default_factory=dict)
    """By each optimizer that has trained it in training mode: the layers that then differed."""
    evaluation: tuple[ev.Call, Place | None] | None = None
    """Its first call in evaluation mode since then."""
    undone: list[Place | None] = field(default_factory=list)
    """The evaluations after which training mode came back."""
    trained_in: set[bool] = field(default_factory=set)
    """The values of `training` in the calls that the next update will learn from."""
    steps: list[int] = field(default_factory=list)


class EvalMode(Check):
    """An optimizer has trained a model in training mode, until an evaluation left that off.

    It is on purpose from the first step, without an evaluation, or after one that was once undone.
    """

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._models: dict[int, _Modes] = {}
        """By a model's key. One that is called with and without its wrapper has two."""
        self._in_eval: dict[int, bool] = {}
        """Whether all calls with gradients since the last pass were in evaluation mode."""

    def called(self, module: nn.Module, call: ev.Call, inputs: Any) -> None:
        if (modes := self._models.get(call.model)) is None:
            self._models = {key: x for key, x in self._models.items() if x.module() is not None}
            same = (each for each in self._models.values() if each.module() is module)
            modes = self._models[call.model] = next(same, _Modes(weakref.ref(module)))
        if call.grad:
            self._in_eval[call.model] = self._in_eval.get(call.model, True) and not module.training
        if modes.layers and not (module.training or modes.evaluation):
            modes.evaluation = call, self.evidence.place()

    def backward(self, loss: Any, calls: Sequence[ev.Call]) -> None:
        for call in calls:
            if modes := self._models.get(call.model):
                modes.trained_in.add(not self._in_eval.get(call.model, not call.training))
                if modes.evaluation and modes.evaluation[0] is call:
                    modes.evaluation = None
        self._in_eval = {}

    def updated(self, optimizer: Any, known: ev.Optimizer) -> None:
        for modes in filter(None, map(self._models.get, known.models)):
            trained_in, modes.trained_in = modes.trained_in, set()
            if (module := modes.module()) is None or not trained_in:
                continue
            if True in trained_in:
                if modes.evaluation and modes.evaluation[1] not in modes.undone:
                    modes.undone.append(modes.evaluation[1])
                if known.key not in modes.layers:
                    modes.layers[known.key] = _differing_layers(module)
                modes.evaluation, modes.steps = None, []
            elif modes.evaluation is None or modes.evaluation[1] in modes.undone:
                modes.layers.pop(known.key, None)
            elif modes.layers.get(known.key):
                modes.steps.append(self.evidence.step())
                if len(modes.steps) == _EVAL_UPDATES:
                    off = set(modes.layers.pop(known.key)) - set(_differing_layers(module))
                    self._report(modes.steps[0], off, modes.evaluation[1])

    def _report(self, step: int, layers: set[int], evaluation: Place | None) -> None:
        if names := self.evidence.names(layers):
            self.evidence.report("eval_mode", step, self.evidence.place(), names, after=evaluation)


@dataclass
class _Validation:
    """A trained model's calls in training mode since the last backward pass."""

    step: int
    place: Place | None
    names: list[str]
    first: Fetched | None
    last_call: ev.Call
    last_input: object
    """The batch, or without a loader the id of the input."""
    is_pass: bool = False
    """Whether it has gone through a loader, and has not only taken a batch from it."""
    is_scored: bool = False
    repeats: bool = False
    """Whether it has seen the same data again, as Monte Carlo dropout does."""


class TrainMode(Check):
    """A model that has never been in evaluation mode is called with two signs of a validation.

    Those are: no gradients, a pass over data that is not trained on, and a validation score.
    Generators, which are sampled with dropout on purpose, and RL's critics have several optimizers.
    """

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._trained: set[int] = set()
        self._datasets: set[int] = set()
        """Those that have been trained on."""
        self._evaluated: set[type] = set()
        """The classes that were called in evaluation mode. It may have been an average's copy."""
        self._validations: dict[tuple[int, type], _Validation | None] = {}

    def made_optimizer(self, optimizer: Any) -> None:
        self._conclude(trains_on=False)

    def fetched(self, batch: Fetched, iterator: Any) -> None:
        for each in filter(None, self._validations.values()):
            if each.first and each.first.source == batch.source:
                each.is_pass |= batch.sizes is None

    def called(self, module: nn.Module, call: ev.Call, inputs: Any) -> None:
        batch, key = self.evidence.batch, (call.model, type(module))
        if self._trained and not module.training:
            self._evaluated.add(type(module))
        if call.model not in self._trained or type(module) in self._evaluated:
            return
        if batch and batch.dataset in self._datasets:
            if batch.sizes is not None:
                return
            batch = None
        given = batch or id(next(arrays(inputs), None))
        if key not in self._validations and (batch or not call.grad):
            self._validations[key] = self._begin(module, call, batch, given)
        elif (each := self._validations.get(key)) and call.grad == each.last_call.grad:
            if batch and each.first and batch.dataset == each.first.dataset:
                each.repeats |= batch is each.last_input or batch.source != each.first.source
                each.is_pass = True
            elif not (batch or each.first):
                each.repeats |= given == each.last_input
            each.last_call, each.last_input = call, given

    def backward(self, loss: Any, calls: Sequence[ev.Call]) -> None:
        if (batch := self.evidence.batch) and batch.sizes is not None:
            self._datasets.add(batch.dataset)
        self._validations = {
            key: each
            for key, each in self._validations.items()
            if each and each.last_call not in calls
        }
        self._conclude(trains_on=True)

    def updated(self, optimizer: Any, known: ev.Optimizer) -> None:
        self._trained.update(known.models)
        self.closed()

    def closed(self) -> None:
        self._validations, self.evidence.training.on_values = {}, None

    def finished(self) -> None:
        self._conclude(trains_on=False)

    def _begin(
        self, module: nn.Module, call: ev.Call, batch: Fetched | None, given: object
    ) -> _Validation | None:
        evidence = self.evidence
        if evidence.has_several_optimizers() or not (layers := _differing_layers(module)):
            return None
        # Batch norm's statistics are being measured anew.
        if any(isinstance(x, _BatchNorm) and x.momentum in (None, 1) for x in module.modules()):
            return None
        evidence.training.on_values = self._scored
        step, names = evidence.training.steps_completed() or 0, evidence.names(layers)
        found = _Validation(step, evidence.place(), names, batch, call, given)
        if batch and batch.sizes and call.rows and call.rows > max(batch.sizes):
            found.repeats = not call.rows % batch.sizes[0]  # Or the rows are a graph's nodes.
        return found

    def _scored(self, values: Mapping[Any, Any]) -> None:
        if any(is_held_out(str(name)) for name in values):
            for each in filter(None, list(self._validations.values())):
                each.is_scored = True

    def _conclude(self, trains_on: bool) -> None:
        for (_, kind), each in self._validations.items():
            if each and not (each.repeats or kind in self._evaluated):
                # After the training, calls without a loader may well be samples of one prediction.
                is_scored = each.is_scored and (trains_on or each.is_pass)
                if (not each.last_call.grad) + each.is_pass + is_scored >= 2:
                    self.evidence.report("train_mode", each.step, each.place, each.names)
        self.closed()


def _differing_layers(model: nn.Module) -> list[int]:
    """Return the ids of the layers that are in training mode, and compute otherwise for it."""
    return [id(layer) for layer in model.modules() if layer.training and _has_modes(layer)]


def _has_modes(layer: nn.Module) -> bool:
    if isinstance(layer, _DropoutNd):
        return isinstance(layer.p, int | float) and layer.p > 0
    if isinstance(layer, _BatchNorm):
        return layer.track_running_stats
    if isinstance(layer, nn.RNNBase):
        return layer.dropout > 0 and layer.num_layers > 1
    # It keeps a rate, for `F.dropout(x, self.dropout, self.training)` or the like.
    rates = (x for name, x in vars(layer).items() if "drop" in name and type(x) is float)
    code = getattr(vars(type(layer)).get("forward"), "__code__", None)
    return any(0 < rate < 1 for rate in rates) and code is not None and "training" in code.co_names
