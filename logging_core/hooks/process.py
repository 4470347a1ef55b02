"""What the observers of all threads share: the models, the optimizers and the GPU."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from explog.logging_core.active.run import CapturedRun
from explog.logging_core.hooks import sites
from explog.logging_core.hooks.autograd import divisor_of
from explog.logging_core.hooks.failures import Failures
from explog.logging_core.hooks.mesh import shared_counts
from explog.logging_core.hooks.models import Models
from explog.logging_core.hooks.optimizers import Optimizers
from explog.logging_core.hooks.weights import Weights
from explog.logging_core.steps import events as ev
from explog.logging_core.steps.events import Scalar, Timeline, Update
from explog.logging_core.timing.clocks import CudaClock, cuda_clock

# On MPS, reading a value waits for the device. So only every so many steps have their loss read.
_MPS_STEPS = 16


class Process:
    def __init__(self, run: CapturedRun) -> None:
        self.run = run
        self.models = Models()
        self.optimizers = Optimizers(self.models, self._count_optimizers)
        self.weights = Weights(run, self.models, self.read)
        self.failures = Failures(run)
        self.meshes: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.has_backward = self.has_trained = False
        self.on_training: Any = None
        """Called once, at the first backward pass or update."""
        self.counting = run.guard("samples and tokens are not counted")
        self.divisor_of = run.guard("accumulated losses are taken as undivided").wrap(divisor_of)
        self._reading = run.guard("loss and lr are not logged")
        self.gpu: CudaClock | None = None
        self._updates = 0
        self._has_updated = False
        """Whether an optimizer has updated inside the present backward pass."""
        run.read_later, run.scored_step = self.read, self.weights.scored_step
        run.look_for_failure = self.failures.look

    def restart_after_fork(self) -> None:
        self.has_backward, self.has_trained, self.gpu = False, False, None

    def trains(self, timeline: Timeline, loss: Any) -> bool:
        """Take a backward pass or an update. Tell whether its thread is the one that is logged."""
        run, self._has_updated = self.run, False
        if timeline is not run.timeline or not self.has_trained or self.models.has_new:
            if not run.adopt(timeline, self.optimizers.count):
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
            self.run.is_learning |= module.training
            parameter = next(nn.Module.parameters(module), None)
            if module.training and parameter is not None and timeline is self.run.timeline:
                self._use_gpu(parameter, timeline)

    def read_group(self, optimizer: Any) -> tuple[Any, Scalar | None, int]:
        """Return an optimizer with its first group's learning rate and id, as they are now."""
        group = (optimizer.__dict__.get("param_groups") or [optimizer.__dict__])[0]
        lr = group.get("lr")
        return optimizer, lr if type(lr) is float else self.read(lr), id(group)

    def describe_update(self, optimizer: Any, lr: Scalar | None, group: int) -> Update:
        """Describe an update that has just ended, by when a closure has shown the model."""
        self._updates += 1
        if described := self.optimizers.described.get(id(optimizer)):
            return Update(
                described, lr, group, sites.here(3) if self.optimizers.count > 1 else None
            )
        # It may begin another run, whose log must be open before the script sets up the next.
        self.run.pipeline.due = 0
        self.failures.update_site = site = sites.here(3)
        return Update(self.optimizers.describe(optimizer), lr, group, site)

    def update_in_backward(self, optimizer: Any) -> None:
        """Take an update inside a backward pass, on whatever thread. The first stands for all."""
        if not self._has_updated:
            self._has_updated = True
            update = self.describe_update(*self.read_group(optimizer))
            update.site = None
            self.run.timeline.note(ev.UPDATED, update)

    def read_loss(self, loss: Any) -> Scalar | None:
        if self.gpu and self.gpu.captures and isinstance(loss, Tensor) and loss.numel() == 1:
            return loss.detach()  # Each replay of the graph fills it anew.
        return self.read(loss)

    def read(self, value: Any) -> Scalar | None:
        """Read a number or a tensor of one element, without waiting for a device."""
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
            self._use_gpu(value, self.run.timeline)
        if value.is_cuda and self.gpu is not None and self.run.pipeline.gpu is not None:
            return self.gpu.read(value)
        if value.is_cuda and not (self.run.joined or cuda_clock().captures):
            return value.detach().clone()  # type: ignore[no-any-return]
        is_due = value.is_mps and not self._updates % _MPS_STEPS
        return value.detach().clone() if is_due else None

    def _look_at_training(self, timeline: Timeline, loss: Any) -> None:
        """Find out where and how the models train, once a new one has been called."""
        run, phase, self.models.has_new = self.run, timeline.phase, False
        is_first = not self.has_trained
        self.has_trained = True
        if is_first:
            timeline.add(ev.SETUP)
        if isinstance(loss, Tensor):
            self._use_gpu(loss, timeline)
            run.log.add_facts(device=loss.device.type)
        if self.gpu is not None:
            gpus = {index for model, _ in self.models.alive() for index in model.gpus}
            run.log.add_facts(model_gpus=len(gpus))
        if is_first:
            if self.on_training is not None:
                self.on_training, action = None, self.on_training
                action()
            with run.guard("ranks that share their samples are not told apart"):
                modules = [module for _, module in self.models.alive()]
                run.pipeline.rows.shared = shared_counts(list(self.meshes.values()), modules)
            run.begin_training()
            timeline.add(phase)

    def _use_gpu(self, tensor: Tensor, timeline: Timeline) -> None:
        if tensor.is_cuda and self.run.joined is None and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self.gpu = gpu = cuda_clock()
            if not gpu.captures:
                gpu.follow(tensor.get_device())
                self.run.pipeline.gpu, timeline.clock = gpu, gpu.mark

    def _count_optimizers(self, count: int, is_new: bool) -> None:
        if is_new:
            self.failures.look()
        self.run.timeline.note(ev.OPTIMIZERS, (count, is_new))
