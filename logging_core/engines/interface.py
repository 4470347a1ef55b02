"""The successor of Catalyst's `IEngine`: one training loop for any hardware."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from numbers import Number
from typing import Any, TypeVar

import numpy as np
import torch

from explog.logging_core.api.calls import timer
from explog.logging_core.engines.components import (
    Components,
    Factory,
    FilePath,
    build,
    load,
    map_members,
    members,
    restore,
    save,
    stateful,
    to_device,
    unwrap,
)
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import describe

T = TypeVar("T")


class IEngine(ABC):
    """What a training loop needs from its hardware.

    The defaults are those of one process, so a subclass needs only `device`. A distributed one
    adds `rank`, `world_size`, `backend`, `barrier`, `_sum` and `_gather`. Backward, optimizer and
    checkpoint calls are timed as phases of the open log.
    """

    scaler: Any = None
    """The `GradScaler`, if the engine has one. Its state travels in checkpoints."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """The device of this process."""

    @property
    def rank(self) -> int:
        """The rank of this process, or -1 when it is not distributed."""
        return -1

    @property
    def world_size(self) -> int:
        return 1

    @property
    def backend(self) -> str | None:
        return None

    @property
    def is_ddp(self) -> bool:
        return self.backend is not None

    @property
    def is_master_process(self) -> bool:
        return self.rank <= 0

    @property
    def is_worker_process(self) -> bool:
        return self.rank > 0

    def spawn(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `fn` in each process. A distributed engine puts the rank and world size first."""
        return fn(*args, **kwargs)

    def setup_process(self, rank: int = -1, world_size: int = 1) -> None:  # noqa: B027
        """Join the other ranks."""

    def cleanup_process(self) -> None:  # noqa: B027
        """Leave the other ranks. It does not wait for them, so it is safe after an error."""

    def barrier(self) -> None:  # noqa: B027
        """Wait until every rank has come here."""

    def ddp_sync_run(self, function: Callable[[], T]) -> T | None:
        """Call `function` on the master, and then on the rest. If one raises, every rank does."""
        if not self.is_ddp:
            return function()
        on_master = self._take_turn(function if self.is_master_process else None)
        on_worker = self._take_turn(function if self.is_worker_process else None)
        return on_master if self.is_master_process else on_worker

    def sync_device(self, tensor_or_module: Any) -> Any:
        """Move tensors, modules and arrays to the device, through dicts, lists and tuples."""
        return to_device(tensor_or_module, self.device)

    def sync_tensor(self, tensor: torch.Tensor, mode: str) -> Any:
        """Return the `sum` or `mean` over ranks, or `all` their tensors as a list."""
        if mode not in ("sum", "mean", "all"):
            raise UsageError(f"sync_tensor has no mode {mode!r}; use 'sum', 'mean' or 'all'")
        if not self.is_ddp:
            return [tensor] if mode == "all" else tensor
        if mode == "all":  # As objects, since the last batches of ranks often differ in size.
            return [each.to(tensor.device) for each in self._gather(tensor.detach().cpu().clone())]
        # Flags are counted. Left as they are, they would be joined by "or".
        dtype = torch.int64 if tensor.dtype == torch.bool else tensor.dtype
        total = self._sum(tensor.detach().to(self.device, dtype).contiguous()).to(tensor.device)
        return total if mode == "sum" else total / self.world_size

    def sync_metrics(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Return each number's mean over the ranks that have it. Other values stay as they are."""
        mine = {key: _on_host(value) for key, value in metrics.items() if _is_numeric(value)}
        by_key: dict[str, list[Any]] = {}
        for theirs in self._gather(mine):
            for key, value in theirs.items():
                by_key.setdefault(key, []).append(value)
        return {**metrics, **{key: sum(values) / len(values) for key, values in by_key.items()}}

    def init_components(
        self,
        model_fn: Factory = None,
        criterion_fn: Factory = None,
        optimizer_fn: Factory = None,
        scheduler_fn: Factory = None,
    ) -> Components:
        """Build the four. `optimizer_fn` may take the model, and `scheduler_fn` the optimizer."""
        model = map_members(self._prepare_model, None if model_fn is None else model_fn())
        criterion = self.sync_device(None if criterion_fn is None else criterion_fn())
        optimizer = build(optimizer_fn, "model", model)
        return model, criterion, optimizer, build(scheduler_fn, "optimizer", optimizer)

    def deinit_components(self, runner: object = None) -> None:  # noqa: B027
        """Let go of whatever the engine holds of the components."""

    def autocast(self, *args: Any, **kwargs: Any) -> AbstractContextManager[Any]:
        """Return the context for the forward pass and the loss."""
        return nullcontext()

    def autocast_loader(self, loader: Any) -> Any:
        """Return the loader to iterate over. Sharing the data among ranks is its sampler's job."""
        return loader

    def zero_grad(self, loss: torch.Tensor | None, model: Any, optimizer: Any) -> None:
        for component in (*members(model), *members(optimizer)):
            component.zero_grad()

    def backward_loss(self, loss: torch.Tensor, model: Any, optimizer: Any) -> None:
        with timer("backward"):
            self._backward(loss)

    def optimizer_step(self, loss: torch.Tensor | None, model: Any, optimizer: Any) -> None:
        with timer("optimizer"):
            self._step(members(optimizer))

    def pack_checkpoint(
        self,
        model: Any = None,
        criterion: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Return `kwargs` with the components' states, under keys such as `model_state_dict`."""
        components = _by_name(model, criterion, optimizer, scheduler) | {"scaler": self.scaler}
        with timer("checkpoint"):
            states = {key: self._state(each) for key, each in stateful(components)}
        return kwargs | states

    def unpack_checkpoint(
        self,
        checkpoint: Mapping[str, Any],
        model: Any = None,
        criterion: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        **kwargs: Any,
    ) -> None:
        """Load the states of the components that are given."""
        components = _by_name(model, criterion, optimizer, scheduler)
        if checkpoint.get("scaler_state_dict"):  # Only float16 runs have one.
            components["scaler"] = self.scaler
        with timer("checkpoint"):
            self._restore(checkpoint, components)

    def save_checkpoint(self, checkpoint: Mapping[str, Any], path: FilePath) -> None:
        """Write the file atomically, on whichever ranks call this."""
        with timer("checkpoint"):
            save(checkpoint, path)

    def load_checkpoint(self, path: FilePath, weights_only: bool = True) -> Any:
        """Read the file onto the CPU. Without `weights_only`, it can run code that it holds."""
        with timer("checkpoint"):
            return load(path, weights_only)

    def _prepare_model(self, model: Any) -> Any:
        return self.sync_device(model)

    def _backward(self, loss: Any) -> None:
        loss.backward()

    def _step(self, optimizers: list[Any]) -> None:
        for optimizer in optimizers:
            optimizer.step()

    def _state(self, component: Any) -> Any:
        return unwrap(component).state_dict()

    def _restore(self, checkpoint: Mapping[str, Any], components: Mapping[str, Any]) -> None:
        restore(checkpoint, components)

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum over ranks, and leave `tensor` as it is."""
        return tensor

    def _gather(self, value: T) -> list[T]:
        """Return every rank's picklable value, in the order of the ranks."""
        return [value]

    def _take_turn(self, function: Callable[[], T] | None) -> T | None:
        """Call `function` if this rank has one, and then learn whether any rank's has raised."""
        try:
            result = None if function is None else function()
        except BaseException as error:
            self._share_failure(error)
            raise
        if failure := self._share_failure(None):
            raise RuntimeError(f"ddp_sync_run failed on {failure}")
        return result

    def _share_failure(self, error: BaseException | None) -> str | None:
        """Tell every rank the cause, since a launcher may show only the first rank that exits."""
        if not self.sync_tensor(torch.tensor(int(error is not None), device=self.device), "sum"):
            return None
        causes = self._gather(None if error is None else f"rank {self.rank}: {describe(error)}")
        return next(filter(None, causes), "another rank")


def _by_name(*components: Any) -> dict[str, Any]:
    return dict(zip(("model", "criterion", "optimizer", "scheduler"), components, strict=True))


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Number | torch.Tensor)


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else value.detach().cpu()
    # A sum of NumPy's narrow numbers could overflow.
    return value.item() if isinstance(value, np.generic) else value
