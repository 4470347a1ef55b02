"""The engine on Hugging Face Accelerate, which is the way to DeepSpeed, FSDP and XLA."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

import torch

from explog.logging_core.engines.components import (
    Components,
    Factory,
    free_group_last,
    is_frozen,
    map_members,
    members,
)
from explog.logging_core.engines.interface import IEngine, T
from explog.logging_core.errors import UsageError

_SHARDED = ("DEEPSPEED", "FSDP", "MEGATRON_LM")
_SHARDED_STATE = "the state is sharded over the ranks; use engine.accelerator.{}_state"


class AccelerateEngine(IEngine):
    """Trains as `accelerate launch` is configured to. Keywords go to `Accelerator`."""

    def __init__(self, **accelerator_kwargs: Any) -> None:
        if find_spec("accelerate") is None:
            raise UsageError("AccelerateEngine needs the extra: pip install 'accelerate>=1.0'")
        import accelerate

        self._accelerate: Any = accelerate
        # Otherwise one call of `scheduler.step` would step once for each rank.
        options: dict[str, Any] = {"step_scheduler_with_optimizer": False, **accelerator_kwargs}
        self.accelerator = self._accelerate.Accelerator(**options)
        self.scaler = self.accelerator.scaler
        if self.world_size == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError("Accelerate would train each rank on its own; on CPUs, pass cpu=True")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(device='{self.device}', backend={self.backend!r})"

    @property
    def device(self) -> torch.device:
        return torch.device(self.accelerator.device)

    @property
    def rank(self) -> int:
        return int(self.accelerator.process_index) if self.is_ddp else -1

    @property
    def world_size(self) -> int:
        return int(self.accelerator.num_processes)

    @property
    def backend(self) -> str | None:
        if not self.accelerator.use_distributed:
            return None
        return str(self.accelerator.state.backend or self.device.type)

    def spawn(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `fn` here: the launcher has started the ranks."""
        place = (self.rank, self.world_size) if self.is_ddp else ()
        return fn(*place, *args, **kwargs)

    def cleanup_process(self) -> None:
        self.accelerator.state.destroy_process_group()

    def barrier(self) -> None:
        self.accelerator.wait_for_everyone()

    def init_components(
        self,
        model_fn: Factory = None,
        criterion_fn: Factory = None,
        optimizer_fn: Factory = None,
        scheduler_fn: Factory = None,
    ) -> Components:
        built = super().init_components(model_fn, criterion_fn, optimizer_fn, scheduler_fn)
        model, criterion, optimizer, scheduler = built
        # DeepSpeed and FSDP must see the model and its optimizer in one call.
        models = [each for each in members(model) if not self._stays_plain(each)]
        plain = [*models, *members(optimizer), *members(scheduler)]
        prepared = self.accelerator.prepare(*plain) if plain else ()
        ready = dict(zip(map(id, plain), [prepared] if len(plain) == 1 else prepared, strict=True))
        for each in ready.values():
            free_group_last(each)
        model, optimizer, scheduler = (
            map_members(lambda member: ready.get(id(member), member), component)
            for component in (model, optimizer, scheduler)
        )
        return model, criterion, optimizer, scheduler

    def deinit_components(self, runner: object = None) -> None:
        self.accelerator.free_memory()

    def autocast(self, *args: Any, **kwargs: Any) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self.accelerator.autocast(*args, **kwargs)
        return context

    def autocast_loader(self, loader: Any) -> Any:
        if self.device.type != "xla":
            return loader
        # XLA needs a loader that ends each step's graph. One process means no second sharding.
        return self._accelerate.data_loader.prepare_data_loader(
            loader, self.device, num_processes=1, process_index=0, put_on_device=True
        )

    def zero_grad(self, loss: torch.Tensor | None, model: Any, optimizer: Any) -> None:
        # Only the optimizer knows whether gradients are being accumulated.
        super().zero_grad(loss, model if optimizer is None else None, optimizer)

    def _prepare_model(self, model: Any) -> Any:
        # Accelerate places the others, which may be too large for one device.
        return self.sync_device(model) if self._stays_plain(model) else model

    def _stays_plain(self, model: Any) -> bool:
        return is_frozen(model) and not self._is_sharded()

    def _backward(self, loss: Any) -> None:
        self.accelerator.backward(loss)

    def _state(self, component: Any) -> Any:
        if self._is_sharded():
            if isinstance(component, torch.optim.Optimizer):
                raise UsageError(_SHARDED_STATE.format("save"))
            if isinstance(component, torch.nn.Module) and list(component.parameters()):
                return self.accelerator.get_state_dict(component)
        return super()._state(component)

    def _restore(self, checkpoint: Mapping[str, Any], components: Mapping[str, Any]) -> None:
        if self._is_sharded():
            raise UsageError(_SHARDED_STATE.format("load"))
        super()._restore(checkpoint, components)

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        total: torch.Tensor = self.accelerator.reduce(tensor, "sum")
        return total

    def _gather(self, value: T) -> list[T]:
        return list(self._accelerate.utils.gather_object([value]))

    def _is_sharded(self) -> bool:
        return self.accelerator.distributed_type in _SHARDED
