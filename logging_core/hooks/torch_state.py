"""What the observers of all threads share: the models, the optimizers and the GPU."""

import re
import sys
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from explog.logging_core.active.training import Training
from explog.logging_core.hooks import sites
from explog.logging_core.hooks.autograd import divisor_of
from explog.logging_core.hooks.bugs.looks import Looks
from explog.logging_core.hooks.environments import Environments
from explog.logging_core.hooks.failures import Failures
from explog.logging_core.hooks.models import Models
from explog.logging_core.hooks.observer import Observer, Threads
from explog.logging_core.hooks.optimizers import UNSEEN, Optimizers, Updates
from explog.logging_core.hooks.weights import IN_STEP, Files, Weights
from explog.logging_core.patching import FAILED, Around, Patches, Swap
from explog.logging_core.steps import events as ev
from explog.logging_core.steps.events import Scalar, Timeline, Update
from explog.logging_core.timing.clocks import CudaClock, cuda_clock

# On MPS, reading a value waits for the device. So only every so many steps have their loss read.
_MPS_STEPS = 16
# The dimensions along which ranks get the same samples. Along the first kind they split the tokens.
_SPLITS_SEQUENCE = re.compile(r"cp|sp|context.*|seq.*", re.IGNORECASE)
_SPLITS_MODEL = re.compile(r"[tpm]p|tensor.*|pipe.*|model.*", re.IGNORECASE)


class TorchState:
    def __init__(self, training: Training, patches: Patches) -> None:
        self.training = training
        self.models = Models()
        self.optimizers = Optimizers(self.models, self._count_optimizers)
        self.weights = Weights(training, self.models, self.read)
        self.files, self.updates = Files(training, self.weights), Updates(self.optimizers, patches)
        self.failures, self.environments = Failures(training), Environments()
        self.meshes: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.has_backward = self.has_trained = False
        self.counting = training.new_guard("samples and tokens are not counted")
        self.divisor_of = training.new_guard("accumulated losses are taken as undivided").wrap(
            divisor_of
        )
        self._reading = training.new_guard("loss and lr are not logged")
        self.gpu: CudaClock | None = None
        self.update_count = 0
        self.has_updated = False
        """Whether an optimizer has updated inside the present backward pass."""
        training.read_later, training.scored_step = self.read, self.weights.scored_step
        training.is_in_step = lambda: self.weights.pause is IN_STEP and self.optimizers.count > 0
        training.has_paused = lambda: (
            (pause := self.weights.pause) is not None and pause is not IN_STEP
        )
        self.call_swap, self.bugs = Swap(), Looks(self)
        self.threads = Threads(self)

    def restart_after_fork(self) -> None:
        is_loader_worker = self.threads.observer.timeline.span == "data"
        self.has_backward, self.has_trained, self.gpu = False, False, None
        self.update_count = 0
        self.bugs.restart()
        self.threads.observer = Observer(self)
        if is_loader_worker:
            self.threads.observer.timeline.span = "data"

    # The hooks of calls that are no phase. They get the result, if any, and then the arguments.

    def cleared_gradients(self, *_: Any, **__: Any) -> None:
        if self.threads.observer.passes:
            self.threads.observer.dropped_gradients()

    def clipped_gradients(self, norm: Any, *args: Any, **kwargs: Any) -> None:
        self.threads.observer.clipped_gradients(norm)
        if self.bugs.is_open:
            self.bugs.clipped(args[1] if len(args) > 1 else kwargs.get("max_norm"))

    def scaled_loss(self, scaled: Any, *args: Any, **kwargs: Any) -> None:
        self.threads.observer.scaled_loss(args[0], kwargs.get("outputs", args[-1]), scaled)

    def will_scale_loss(self, engine: Any, /, loss: Any, *_: Any, **__: Any) -> None:
        self.threads.observer.will_scale_loss(loss)

    def begin_capture(self, graph: Any, *_: Any, **__: Any) -> Around:
        self.threads.observer.begin_capture()
        if (yield) is FAILED:
            self.threads.observer.end_capture(graph, FAILED)

    def end_capture(self, graph: Any) -> Around:
        self.threads.observer.end_capture(graph, (yield))

    def began_loading(self, iterator: Any, *_: Any) -> None:
        self.training.made_loader_pass(getattr(iterator, "_num_workers", 0))

    def became_worker(self, *_: Any) -> None:
        self.training.start_as_worker()

    def freed_memory(self, *_: Any, **__: Any) -> None:
        self.failures.look()

    def made_mesh(self, _: Any, mesh: Any, /, *__: Any, **___: Any) -> None:
        self.meshes[id(mesh)] = mesh

    # For the observers.

    def trains(self, timeline: Timeline, loss: Any) -> bool:
        """Take a backward pass or an update. Tell whether its thread is the one that is logged."""
        training, self.has_updated = self.training, False
        if timeline is not training.timeline or not self.has_trained or self.models.has_new:
            if not (self.has_trained or self.optimizers.count) and training.needs_optimizer():
                return False  # An attack or a saliency map in an evaluation.
            if not training.adopt(timeline, self.optimizers.count):
                return False
            self._look_at_training(timeline, loss)
        if self.gpu is not None:
            self.gpu.follow(self.gpu.device)
        return True

    def follow_gpu(self, module: nn.Module, timeline: Timeline) -> None:
        """Time what follows on the current stream, starting with the first model that trains."""
        if self.gpu is not None:
            self.gpu.follow(self.gpu.device)
        elif not self.has_trained:
            self.training.is_learning |= module.training
            parameter = next(nn.Module.parameters(module), None)
            if module.training and parameter is not None and timeline is self.training.timeline:
                self._use_gpu(parameter, timeline)

    def read_update(self, optimizer: Any) -> Update:
        """Describe an update that begins. The optimizer of a first one is `UNSEEN`."""
        groups = optimizer.__dict__.get("param_groups") or [optimizer.__dict__]
        known, lr = self.optimizers.described.get(id(optimizer), UNSEEN), groups[0].get("lr")
        update = Update(known, lr if type(lr) is float else self.read(lr), id(groups[0]))
        if len(groups) > 1:
            update.rates = [group.get("lr") for group in groups]
        return update

    def place_update(self, optimizer: Any, update: Update) -> None:
        """Add the site of an update that has just ended, by when a closure has shown the model."""
        update.site = sites.here(3)
        if update.optimizer is UNSEEN:
            # It may begin another run, whose log must be open before the script sets up the next.
            self.training.pipeline.due, self.failures.update_site = 0, update.site
            update.optimizer = self.optimizers.describe(optimizer)

    def update_in_backward(self, optimizer: Any) -> None:
        """Take an update inside a backward pass, on whatever thread. The first stands for all."""
        if not self.has_updated:
            self.has_updated, self.update_count = True, self.update_count + 1
            self.place_update(optimizer, update := self.read_update(optimizer))
            update.site = None
            self.training.timeline.note(ev.UPDATED, update)

    def read_loss(self, loss: Any) -> Scalar | None:
        timeline = self.training.timeline  # Another thread may be capturing a graph of its own.
        is_captured = self.gpu and self.gpu.captures and timeline.append != timeline.events.append
        if is_captured and isinstance(loss, Tensor) and loss.numel() == 1:
            return loss.detach()  # It stays with the graph, each replay of which fills it anew.
        return self.read(loss)

    def read(self, value: Any) -> Scalar | None:
        """Read a number or a tensor of one element, without waiting for the GPU that trains.

        The result holds no tensor of a device, since explog's threads write rows too, and MPS
        kills a process in which two threads use it.
        """
        if not isinstance(value, Tensor):
            return value if isinstance(value, int | float) else None
        try:
            return None if self._reading.failed else self._read_tensor(value)
        except Exception as error:  # noqa: BLE001
            self._reading.contain(error)
        return None

    def _read_tensor(self, value: Any) -> Scalar | None:
        # A distributed tensor's own part is its value if all ranks have the same, or it is a mean.
        if type(value) is not Tensor and (placements := getattr(value, "placements", ())):
            if not all(
                p.is_replicate() or getattr(p, "reduce_op", "") == "avg" for p in placements
            ):
                return None
            value = value._local_tensor
            value = getattr(value, "elem", value) if getattr(value, "completed", False) else value
        # Reading any other subclass could start a collective or a compilation.
        if value.numel() != 1 or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        if value.is_cpu:
            return float(value.item())
        if self.gpu is None and not self.has_trained:  # The tokens of the first call.
            self._use_gpu(value, self.training.timeline)
        if value.is_cuda and self.gpu is not None and self.training.pipeline.gpu is not None:
            return self.gpu.read(value)
        if value.is_cuda:  # A stray one, beside a model on the CPU.
            is_due = not (self.training.joined or cuda_clock().captures)
        else:
            is_due = value.is_mps and not self.update_count % _MPS_STEPS
        return float(value.item()) if is_due else None

    def _look_at_training(self, timeline: Timeline, loss: Any) -> None:
        """Find out where and how the models train, once a new one has been called."""
        training, phase, self.models.has_new = self.training, timeline.phase, False
        is_first = not self.has_trained
        self.has_trained = True
        if is_first:
            timeline.add(ev.SETUP)
        if isinstance(loss, Tensor):
            self._use_gpu(loss, timeline)
            training.run.add_facts(device=loss.device.type)
        if self.gpu is not None:
            gpus = {index for model, _ in self.models.alive() for index in model.gpus}
            training.run.add_facts(model_gpus=len(gpus))
        if is_first:
            self.updates.time_foreign()
            self.bugs.began()
            with training.new_guard("ranks that share their samples are not told apart"):
                modules = [module for _, module in self.models.alive()]
                training.pipeline.rows.shared = _shared_counts(list(self.meshes.values()), modules)
            training.start()
            timeline.add(phase)

    def _use_gpu(self, tensor: Tensor, timeline: Timeline) -> None:
        if tensor.is_cuda and not self.training.joined and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self.gpu = gpu = cuda_clock()
            if not gpu.captures:
                gpu.follow(tensor.get_device())
                self.training.pipeline.gpu, timeline.clock = gpu, gpu.mark

    def _count_optimizers(self, count: int, is_new: bool) -> None:
        if is_new:
            self.failures.look()
            self.weights.end_evaluation(has_trained=False)
            self.weights.forget_reinitialized()
        self.training.timeline.note(ev.OPTIMIZERS, (count, is_new))


def _shared_counts(meshes: list[Any], modules: list[nn.Module]) -> set[str]:
    """Return which of `samples` and `tokens` a lower rank counts for this one too."""
    shared: set[str] = set()
    for mesh in meshes:
        places = zip(mesh.mesh_dim_names or (), mesh.get_coordinate() or (), strict=False)
        for name in (name for name, place in places if place):
            if _SPLITS_MODEL.fullmatch(name):
                shared |= {"samples", "tokens"}
            elif _SPLITS_SEQUENCE.fullmatch(name):
                shared.add("samples")
    # A mesh without names serves tensor parallelism, unless FSDP has sharded the parameters.
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    if meshes and not any(isinstance(x, fsdp) for module in modules for x in module.modules()):
        for parameter in (p for module in modules for p in nn.Module.parameters(module)):
            mesh = getattr(parameter, "device_mesh", None)
            if mesh is not None and mesh.ndim == 1 and not mesh.mesh_dim_names:
                is_split = any(placement.is_shard() for placement in parameter.placements)  # type: ignore[attr-defined]
                if is_split and any(mesh.get_coordinate() or ()):
                    return {"samples", "tokens"}
    return shared
