"""Follows weights into and out of files, and finds the step whose weights are scored or saved.

Weights are known by a fingerprint, taken whenever the trained model is evaluated or saved. So it
does not matter how they come back: from a file or a copy, into the same model or a new one.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from explog.logging_core.active.checkpoints import rounded
from explog.logging_core.active.training import Training
from explog.logging_core.guard import muted
from explog.logging_core.hooks.models import Model, Models
from explog.logging_core.log.paths import path_of
from explog.logging_core.patching import FAILED, Args, Around, Kwargs
from explog.logging_core.steps import events as ev

# A fingerprint reads so many rows and columns of a tensor, whatever its size.
_CORNER = slice(64)
# What the savers and loaders call the parameters for the contents, and for the place.
_CONTENTS = ("obj", "tensors", "state_dict", "checkpoint")
_PLACES = ("f", "filename", "path", "checkpoint_id", "storage_writer", "storage_reader")
# Deep enough for an optimizer's state inside a dict of states.
_MAX_DEPTH = 5
# A state dict has a key for each tensor. A longer dict or list is data.
_MAX_KEYS, _MAX_ITEMS = 20_000, 32
_MAX_WEIGHTS = 256
# The cosine between unrelated weights is about 0, and that between two of a run's near 1.
_UNRELATED = 0.5
# `from_pretrained` opens one of these, and then reads the weights beside it unseen by any hook.
_MODEL_CONFIGS = ("config.json", "adapter_config.json")


@dataclass(slots=True)
class Pause:
    """What the script has done since it last trained."""

    reloaded: "WeakSet[nn.Module] | None" = None
    """The modules that were given a state dict."""
    evaluated: list[Model] = field(default_factory=list)
    """The trained models whose fingerprints have been taken."""
    corners: dict[Model, list[Tensor]] = field(default_factory=dict)
    """Copies from the first and last layer of those that were in evaluation mode."""
    called: dict[Model, None] = field(default_factory=dict)
    """The models that were called since weights were loaded or a score was reported."""
    fingerprints: set[float] = field(default_factory=set)
    """Those that the trained models have had when they were scored."""
    step: int | None = None
    """The earlier step that the last score belonged to."""
    is_evaluation: bool = False
    """Whether the latest weights have been called, other than to act."""


IN_STEP = Pause()
"""Stands for no pause, from a forward pass in training mode to the update."""


class Weights:
    def __init__(
        self, training: Training, models: Models, read: Callable[[Any], ev.Scalar | None]
    ) -> None:
        self.pause: Pause | None = None
        """None from an update until the script does something else."""
        self._training, self._models, self._read = training, models, read
        self._guard = training.new_guard(
            "scores and saves of reloaded weights stand at the latest step"
        )
        self._unknown: WeakSet[nn.Module] = WeakSet()
        """Models whose weights are of no step, such as an average. They are not read again."""

    def loaded(self, module: nn.Module) -> None:
        pause = self._begin_pause()
        pause.reloaded = pause.reloaded or WeakSet()
        pause.reloaded.add(module)
        pause.called.clear()
        pause.step = None
        if self._unknown:
            self._unknown -= set(module.modules())

    def called(self, model: Model, call: ev.Call) -> None:
        """Take a call that may be an evaluation. A teacher's, in the middle of a step, is none."""
        if self.pause is IN_STEP and not model.was_updated:
            return
        pause = self._begin_pause()
        pause.called[model] = None
        is_policy = call.rows == 1 and call.training and not call.in_evaluation
        if model.was_updated and not (call.grad or is_policy or model in pause.evaluated):
            pause.evaluated.append(model)
            with self._guard:
                self._note_fingerprint(model)
                if not call.training and self._can_read():
                    pause.corners[model] = [corner.clone() for corner in _outer_corners(model)]
        if not (is_policy or pause.is_evaluation) and self._is_latest(model):
            pause.is_evaluation = True
            if self._training.variables:
                self._training.variables.evaluation_begins()

    def end_evaluation(self, has_trained: bool) -> None:
        if self.pause and self.pause.is_evaluation and self._training.variables:
            self._training.variables.evaluation_ends(has_trained)

    def forget_reinitialized(self) -> None:
        """Take a model for a new one if it has been given new weights since its evaluation.

        Scripts do that for each seed or fold. One that has only a new head goes on training.
        """
        with self._guard:
            for model, before in self.pause.corners.items() if self.pause else ():
                now = _outer_corners(model) if self._can_read() else []
                if now and _are_new(before, now):
                    self._models.forget(id(model.module()))

    def scored_step(self, may_wait: bool) -> int | None:
        """Return the step of the weights that were last called, unless they are the latest.

        `may_wait` says that the script has just waited for its device itself.
        """
        if (pause := self.pause) is None or not pause.called:
            return pause.step if pause else None
        if self._can_read():
            called, pause.called, pause.step = pause.called, {}, None
            with self._guard:
                pause.step = self._step_of_models(called, may_wait)
        return pause.step

    def identify(self, tensors: Iterable[Any]) -> tuple[int | None, set[float]]:
        """Return the step of weights that are being saved, unless it is the latest one.

        Also return the fingerprints by which to know them again.
        """
        with self._guard:
            if self._can_read():
                trained = (model for model, _ in self._models.alive())
                latest = _fingerprints(model.probe() for model in trained if self._is_latest(model))
                saved = self._like_probes(tensors)
                if found := latest & saved:
                    return self._step_gone_back_to(found), found
                steps = self._training.steps_of(saved)
                return max(steps.values(), default=None), set(steps)
        return None, set()

    def _begin_pause(self) -> Pause:
        if self.pause is None or self.pause is IN_STEP:
            self.pause = Pause()
        return self.pause

    def _note_fingerprint(self, model: Model) -> None:
        """Queue the fingerprint of an evaluated model, without waiting for a GPU."""
        corner = _corner(model.probe())
        if corner is None or corner.is_mps or self._training.joined:
            return
        if self._is_latest(model) and self._can_read():
            with torch.inference_mode(False):  # The pinned memory that it goes to is used again.
                fingerprint = self._read(torch.linalg.vector_norm(corner.double()))
            self._training.timeline.note(ev.WEIGHTS, fingerprint)

    def _step_of_models(self, called: Iterable[Model], may_wait: bool) -> int | None:
        if latest := list(filter(self._is_latest, called)):
            evaluated = self._begin_pause().evaluated
            probes = (model.probe() for model in latest if model in evaluated)
            return self._step_gone_back_to(_fingerprints(probes)) if may_wait else None
        if not self._training.may_know_weights():
            return None
        steps: list[int] = []
        for model in called:
            if (module := model.module()) is not None and module not in self._unknown:
                found = self._training.steps_of(self._like_probes(nn.Module.parameters(module)))
                steps += found.values()
                if not found:
                    self._unknown.add(module)
        return max(steps, default=None)

    def _step_gone_back_to(self, fingerprints: set[float]) -> int | None:
        """Return the step of weights that were put back by hand, as with `copy_`.

        Other weights must have been seen since. Or these may only have stood still.
        """
        found = self._training.steps_of(fingerprints) if fingerprints else {}
        pause = self.pause if self.pause and self.pause is not IN_STEP else Pause()
        has_changed = bool(pause.fingerprints) and not pause.fingerprints >= fingerprints
        pause.fingerprints = pause.fingerprints or fingerprints
        if not found or len(found) < len(fingerprints):
            return None
        step = max(found.values())
        return step if has_changed or self._training.knows_weights_after(step) else None

    def _is_latest(self, model: Model) -> bool:
        """Tell whether a model is trained, and has the weights that the last update left."""
        reloaded = (self.pause and self.pause.reloaded) or ()
        if not (model.was_updated and reloaded):
            return model.was_updated
        probe = model.probe()
        return not any(p is probe for module in reloaded for p in nn.Module.parameters(module))

    def _like_probes(self, tensors: Iterable[Any]) -> set[float]:
        """Return the fingerprints of those tensors that may be copies of a model's probe."""
        probes = (model.probe() for model, _ in self._models.alive())
        shapes = {probe.shape for probe in probes if probe is not None}
        tensors = (tensor for tensor in tensors if isinstance(tensor, Tensor))
        return _fingerprints(tensor for tensor in tensors if tensor.shape in shapes or not shapes)

    def _can_read(self) -> bool:
        """Tell whether this is the training thread, at a moment when weights stand still."""
        timeline = self._training.timeline
        if self._training.threads.timeline is not timeline or timeline.span not in (
            "",
            "checkpoint",
        ):
            return False
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


class Files:
    """The hooks of the calls that save, rename or load a checkpoint."""

    def __init__(self, training: Training, weights: Weights) -> None:
        self._training, self._weights = training, weights

    def save(self, *args: Any, **kwargs: Any) -> Around:
        """Note the step first, since training goes on while another thread saves."""
        contents = next((kwargs[name] for name in _CONTENTS if name in kwargs), args and args[0])
        path = None if muted.depth or isinstance(contents, Tensor) else _place(args[1:], kwargs)
        has_weights = path and next(_weights(contents), None) is not None
        if path and self._training.variables:
            self._training.variables.read()
        if path and has_weights and (step := self._training.steps_completed()):
            earlier, fingerprints = self._weights.identify(_tensors(contents))
            checkpoints = self._training.pipeline.checkpoints
            if (yield) is not FAILED:
                checkpoints.saved(path, earlier or step, fingerprints)

    def serialized(self, data: bytes, tensors: Any, *_: Any, **__: Any) -> None:
        if step := self._training.steps_completed():
            earlier, fingerprints = self._weights.identify(_tensors(tensors))
            self._training.pipeline.checkpoints.serialized(data, earlier or step, fingerprints)

    def will_open(self, file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> None:
        if (variables := self._training.variables) and str(mode).startswith(("w", "a")):
            variables.read_evaluation()
        path = mode in ("wb", "xb") and _place((file,), {})
        if path and ".safetensors" in os.path.basename(path):
            self._training.pipeline.checkpoints.will_write(path)
        elif not self._training.started and mode == "r" and (path := _place((file,), {})):
            folder, name = os.path.split(path)
            if name in _MODEL_CONFIGS:
                self._training.pipeline.checkpoints.opened_folder(folder)

    def save_by_method(self, _: Any, /, *args: Any, **kwargs: Any) -> Around:
        return self.save(*args, **kwargs)

    def load(self, *args: Any, **kwargs: Any) -> Around:
        training = self._training
        is_set_up = not (training.started or training.threads.timeline.span)
        if is_set_up and (path := _place(args, kwargs)) and (loaded := (yield)) is not FAILED:
            training.pipeline.checkpoints.loaded(path, islice(_weights(loaded), _MAX_WEIGHTS))

    def save_archive(
        self, save_path: Any, data: Any = None, params: Any = None, *_: Any, **__: Any
    ) -> Around:
        """Stable-Baselines3 has torch save into a zip file, whose suffix it adds if need be."""
        path = _place((save_path,), {})
        is_bare = path and isinstance(save_path, str | os.PathLike) and not Path(path).suffix
        return self.save(params, f"{path}.zip" if is_bare else path)

    def load_archive(self, load_path: Any, *_: Any, **__: Any) -> Around:
        path = _place((load_path,), {})
        return self.load(f"{path}.zip" if path and not os.path.isfile(path) else path)

    def restored(self, _: Any, module: nn.Module, /, state_dict: Any, *__: Any, **___: Any) -> None:
        if self._training.variables:
            self._training.variables.read_evaluation()
        self._weights.loaded(module)
        if not self._training.started:
            weights = islice(_weights([state_dict]), _MAX_WEIGHTS)
            self._training.pipeline.checkpoints.restored(weights)

    def renamed(self, result: Any, *args: Any, **_: Any) -> None:
        self._moved(result, args, is_copy=False)

    def copied(self, result: Any, *args: Any, **_: Any) -> None:
        self._moved(result, args, is_copy=True)

    def _moved(self, result: Any, args: Args, is_copy: bool) -> None:
        """`shutil` returns the target, which may lie in the folder that it was given."""
        run = self._training.run
        if run.is_open and run.info.checkpoints:
            source, target = _place(args, {}), _place((result, *args[1:2]), {})
            if source and target:
                self._training.pipeline.checkpoints.moved(source, target, is_copy)


def _place(args: Args, kwargs: Kwargs) -> str | None:
    """Return the path that a call names, as such, as an open file or as a storage."""
    for place in (*args[:2], *(kwargs[name] for name in _PLACES if name in kwargs)):
        for path in (place, getattr(place, "path", None), getattr(place, "name", None)):
            if isinstance(path, str | os.PathLike):
                return os.path.abspath(os.fsdecode(path))
        if type(descriptor := getattr(place, "name", None)) is int:  # As `os.fdopen` gives it.
            return str(file) if (file := path_of(descriptor)) and file.is_file() else None
    return None


def _weights(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the weights in a value. Saved arguments and a generator's state have none."""
    if isinstance(value, Mapping | list | tuple) and depth < _MAX_DEPTH:
        parts = value.values() if isinstance(value, Mapping) else value[:_MAX_ITEMS]
        for part in islice(parts, _MAX_KEYS):
            yield from _weights(part, depth + 1)
    elif _is_weight(value) or hasattr(type(value), "state_dict"):
        yield value


def _tensors(contents: Any) -> Iterator[Any]:
    for weight in islice(_weights(contents), _MAX_KEYS):
        yield from nn.Module.parameters(weight) if isinstance(weight, nn.Module) else [weight]


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _fingerprints(tensors: Iterable[Any]) -> set[float]:
    """Read fingerprints now. It waits for a GPU, as the script's own save or score has to."""
    corners = (corner.cpu() for corner in map(_corner, tensors) if corner is not None)
    norms = (torch.linalg.vector_norm(corner.double()).item() for corner in corners)
    return set(filter(None, map(rounded, norms)))


def _corner(tensor: Any) -> Tensor | None:
    """Return the part of a weight that its fingerprint reads."""
    data = plain_data(tensor)
    if data is None or not data.is_floating_point():
        return None
    return data[(_CORNER,) * min(data.ndim, 2)]


def _outer_corners(model: Model) -> list[Tensor]:
    """Take a layer's `weight` if there is one: a parameter of its own may begin as a constant."""
    named = nn.Module.named_parameters(module) if (module := model.module()) is not None else ()
    matrices = {name: p for name, p in named if p.ndim > 1 and p.requires_grad}
    first = matrices.get(min(matrices, key=lambda name: "weight" not in name, default=""))
    return [corner for corner in map(_corner, (first, model.probe())) if corner is not None]


def _are_new(before: list[Tensor], now: list[Tensor]) -> bool:
    """All have changed, and the largest is unrelated. A few numbers may agree by chance."""
    if [each.shape for each in before] != [each.shape for each in now]:
        return False
    old, new = ([each.cpu().double().flatten() for each in corners] for corners in (before, now))
    one, other = max(zip(old, new, strict=True), key=lambda pair: len(pair[0]))
    is_unrelated = one @ other < _UNRELATED * one.norm() * other.norm()
    return bool(is_unrelated) and not any(map(torch.equal, old, new))


def plain_data(tensor: Any) -> Tensor | None:
    """Return a tensor's values, if reading them has no other effect."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # A distributed tensor's own shard.
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
        return None
    if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda or tensor.is_mps):
        return None
    has_data = tensor.untyped_storage().nbytes()  # Sharding frees it between passes.
    return tensor.detach() if has_data else None
