"""Finds the step whose weights a script scores or saves, after it has gone back to earlier ones.

Weights are known by a fingerprint, taken whenever the trained model is evaluated or saved. So it
does not matter how they come back: from a file or a copy, into the same model or a new one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from explog.logging_core.active.checkpoints import rounded
from explog.logging_core.active.run import CapturedRun
from explog.logging_core.hooks.models import Model, Models
from explog.logging_core.steps import events as ev

# A fingerprint reads so many rows and columns of a tensor, whatever its size.
_CORNER = slice(64)


@dataclass(slots=True)
class Pause:
    """What the script has done since it last trained."""

    reloaded: "WeakSet[nn.Module] | None" = None
    """The modules that were given a state dict."""
    evaluated: list[Model] = field(default_factory=list)
    """The trained models whose fingerprints have been taken."""
    called: dict[Model, None] = field(default_factory=dict)
    """The models that were called since weights were loaded or a score was reported."""
    step: int | None = None
    """The earlier step that the last score belonged to."""


IN_STEP = Pause()
"""Stands for no pause, from a forward pass in training mode to the update."""


class Weights:
    def __init__(
        self, run: CapturedRun, models: Models, read: Callable[[Any], ev.Scalar | None]
    ) -> None:
        self.pause: Pause | None = None
        """None from an update until the script does something else."""
        self._run, self._models, self._read = run, models, read
        self._guard = run.guard("scores and saves of reloaded weights stand at the latest step")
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
        is_policy = call.rows == 1 and call.training
        if model.was_updated and not (call.grad or is_policy or model in pause.evaluated):
            pause.evaluated.append(model)
            with self._guard:
                self._note_fingerprint(model)

    def scored_step(self) -> int | None:
        """Return the step of the weights that were last called, unless they are the latest."""
        if (pause := self.pause) is None or not pause.called:
            return pause.step if pause else None
        if self._can_read():
            called, pause.called, pause.step = pause.called, {}, None
            with self._guard:
                pause.step = self._step_of_models(called)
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
                    return None, found
                steps = self._run.steps_of(saved)
                return max(steps.values(), default=None), set(steps)
        return None, set()

    def _begin_pause(self) -> Pause:
        if self.pause is None or self.pause is IN_STEP:
            self.pause = Pause()
        return self.pause

    def _note_fingerprint(self, model: Model) -> None:
        """Queue the fingerprint of an evaluated model, without waiting for a GPU."""
        corner = _corner(model.probe())
        if corner is None or corner.is_mps or self._run.joined is not None:
            return
        if self._is_latest(model) and self._can_read():
            with torch.inference_mode(False):  # The pinned memory that it goes to is used again.
                fingerprint = self._read(torch.linalg.vector_norm(corner.double()))
            self._run.timeline.note(ev.WEIGHTS, fingerprint)

    def _step_of_models(self, called: Iterable[Model]) -> int | None:
        if any(map(self._is_latest, called)) or not self._run.may_know_weights():
            return None
        steps: list[int] = []
        for model in called:
            if (module := model.module()) is not None and module not in self._unknown:
                found = self._run.steps_of(self._like_probes(nn.Module.parameters(module)))
                steps += found.values()
                if not found:
                    self._unknown.add(module)
        return max(steps, default=self._run.checkpoints.restored_step())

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
        run = self._run
        if run.threads.timeline is not run.timeline or run.timeline.span not in ("", "checkpoint"):
            return False
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


def _fingerprints(tensors: Iterable[Any]) -> set[float]:
    """Read fingerprints now. It waits for a GPU, as the script's own save or score has to."""
    corners = (corner.cpu() for corner in map(_corner, tensors) if corner is not None)
    norms = (torch.linalg.vector_norm(corner.double()).item() for corner in corners)
    return set(filter(None, map(rounded, norms)))


def _corner(tensor: Any) -> Tensor | None:
    """Return the part of a weight that its fingerprint reads, if reading has no other effect."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # A distributed tensor's own shard.
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_floating_point():
        return None
    if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda or tensor.is_mps):
        return None
    has_data = tensor.untyped_storage().nbytes()  # Sharding frees it between passes.
    return tensor.detach()[(_CORNER,) * min(tensor.ndim, 2)] if has_data else None
