"""The engine of several processes, each with a copy of the model."""

import os
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from explog.logging_core.engines.components import free_group_last, is_frozen
from explog.logging_core.engines.device import DeviceEngine, usable_device
from explog.logging_core.engines.interface import T
from explog.logging_core.errors import UsageError

# For ranks that are started by hand, which cannot agree on a free port. It is Catalyst's.
_FIXED_PORT = 12345


class DistributedDataParallelEngine(DeviceEngine):
    """Trains with `DistributedDataParallel`, in processes that `spawn` or torchrun starts.

    Args:
        address, port: Where rank 0 listens. A launcher's own take precedence; `spawn` finds a
            free port.
        sync_bn: Turn batch norms into `SyncBatchNorm`, which needs GPUs.
        ddp_kwargs: Arguments of `DistributedDataParallel`.
        process_group_kwargs: Arguments of `init_process_group`.
        world_size: How many processes `spawn` starts: by default one for each GPU, or else two.
        backend: `"nccl"` for GPUs, which is the default if there are any, or `"gloo"` for CPUs.
    """

    def __init__(
        self,
        address: str | None = None,
        port: int | str | None = None,
        sync_bn: bool = False,
        ddp_kwargs: Mapping[str, Any] | None = None,
        process_group_kwargs: Mapping[str, Any] | None = None,
        *,
        world_size: int | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__("cpu")
        self.address, self.port, self.sync_bn = address or "127.0.0.1", port, sync_bn
        self.ddp_kwargs = dict(ddp_kwargs or {})
        self.process_group_kwargs = options = dict(process_group_kwargs or {})
        gpus = torch.cuda.device_count()
        backend = options.pop("backend", backend)
        self._backend: str = backend or ("nccl" if gpus else "gloo")
        if self._backend not in ("gloo", "nccl"):
            raise UsageError(f"the backend must be 'gloo' or 'nccl', not {backend!r}")
        if self._backend == "nccl" and not gpus:
            raise UsageError("the backend 'nccl' needs GPUs, and torch sees none; use 'gloo'")
        if sync_bn and self._backend != "nccl":
            raise UsageError("sync_bn needs GPUs and the backend 'nccl'; leave it out")
        world_size = options.pop("world_size", world_size)
        if world_size is None:
            world_size = gpus if self._backend == "nccl" else 2
        if not isinstance(world_size, int) or world_size < 1:
            raise UsageError(f"world_size must be 1 or more, not {world_size!r}")
        self._rank, self._world_size = _launched_as() or (-1, world_size)
        self._owns_group = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}(backend={self.backend!r}, world_size={self.world_size})"

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def backend(self) -> str:
        return self._backend

    def spawn(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `fn(rank, world_size, *args, **kwargs)` in each rank, and wait for them all.

        Under torchrun the ranks exist already, and each calls `fn` itself.
        """
        if launched := _launched_as():
            return fn(*launched, *args, **kwargs)
        if self.backend == "nccl":
            usable_device(self.world_size - 1)
        variables = {
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port or _free_port(self.address)),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.world_size),
        }
        work = (variables, partial(fn, **kwargs), args)
        return spawn(_run_rank, work, nprocs=self.world_size)  # type: ignore[no-untyped-call]

    def setup_process(self, rank: int = -1, world_size: int = 1) -> None:
        """Join the other ranks, or adopt a process group that exists. -1 is the launcher's rank."""
        launched = _launched_as()
        if dist.is_initialized():
            rank, world_size = dist.get_rank(), dist.get_world_size()
        elif rank == -1 and launched:
            rank, world_size = launched
        if not 0 <= rank < world_size:
            raise UsageError(
                f"there is no rank {rank} among {world_size}; start the ranks with engine.spawn "
                "or torchrun, and pass on their rank and world size"
            )
        if self.backend == "nccl":
            self._device = usable_device(int(os.environ.get("LOCAL_RANK", rank)))
            torch.cuda.set_device(self._device)
        if not dist.is_initialized():
            options = {**self.process_group_kwargs, "rank": rank, "world_size": world_size}
            if "MASTER_PORT" not in os.environ and "store" not in options:
                port = self.port or _FIXED_PORT
                options.setdefault("init_method", f"tcp://{self.address}:{port}")
            dist.init_process_group(self.backend, **options)
            self._owns_group = True
        self._rank, self._world_size = rank, world_size

    def cleanup_process(self) -> None:
        if self._owns_group and dist.is_initialized():
            dist.destroy_process_group()
        self._owns_group = False

    def barrier(self) -> None:
        _check_joined()
        dist.barrier()

    def _prepare_model(self, model: Any) -> Any:
        _check_joined()
        model = super()._prepare_model(model)
        if is_frozen(model):
            return model
        if self.sync_bn:
            model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)  # type: ignore[no-untyped-call]
        device_ids = [self.device] if self.device.type == "cuda" else None
        options: dict[str, Any] = {"device_ids": device_ids, **self.ddp_kwargs}
        replica = torch.nn.parallel.DistributedDataParallel(model, **options)
        free_group_last(replica)
        return replica

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        _check_joined()
        total = tensor.clone()
        dist.all_reduce(total)
        return total

    def _gather(self, value: T) -> list[T]:
        _check_joined()
        values = [value] * self.world_size
        dist.all_gather_object(values, value)
        return values


def _launched_as() -> tuple[int, int] | None:
    """Return the rank and the world size that a launcher has given this process."""
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_PORT")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None


def _run_rank(
    rank: int, variables: dict[str, str], fn: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    """Look as a worker of torchrun does, to any engine and any other code in this process."""
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    fn(rank, int(variables["WORLD_SIZE"]), *args)


def _free_port(address: str) -> int:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])


def _check_joined() -> None:
    if not dist.is_initialized():
        raise UsageError("this process has not joined the ranks; call engine.setup_process first")
