"""Engines of one process."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from explog.logging_core.engines.interface import IEngine
from explog.logging_core.errors import UsageError

DeviceName = torch.device | str | int


def usable_device(name: DeviceName | None) -> torch.device:
    """Return the device, if this machine has it. None is a CUDA GPU if there is one, or the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{name}" if isinstance(name, int) else name)
    except (RuntimeError, TypeError):
        raise UsageError(f"{name!r} is no device; use one such as 'cpu' or 'cuda:0'") from None
    if device.type in ("cpu", "meta"):
        return device
    backend = getattr(torch, device.type, None)
    count = backend.device_count() if backend and backend.is_available() else 0
    if (device.index or 0) >= count:
        remedy = f"use an index below {count}" if count else "use 'cpu'"
        raise UsageError(f"there is no {device}: torch sees {count} such devices; {remedy}")
    return device


class DeviceEngine(IEngine):
    """Trains on one device: by default a CUDA GPU if there is one, or else the CPU."""

    def __init__(self, device: DeviceName | None = None) -> None:
        self._device = usable_device(device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(device='{self.device}')"

    @property
    def device(self) -> torch.device:
        return self._device


class AMPEngine(DeviceEngine):
    """Trains on one device in mixed precision.

    Args:
        scaler_kwargs: Arguments of the `GradScaler`, which is enabled for float16 only.
        dtype: `torch.float16` or `torch.bfloat16`. The default is bfloat16 on a CPU only.
    """

    def __init__(
        self,
        device: DeviceName | None = None,
        scaler_kwargs: Mapping[str, Any] | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(device)
        self.dtype = dtype or (torch.bfloat16 if self.device.type == "cpu" else torch.float16)
        if self.dtype not in (torch.float16, torch.bfloat16):
            raise UsageError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype!r}")
        options = {"enabled": self.dtype == torch.float16, **(scaler_kwargs or {})}
        self.scaler = torch.amp.GradScaler(self.device.type, **options)

    def autocast(self, *args: Any, **kwargs: Any) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, **{"dtype": self.dtype, **kwargs})

    def _backward(self, loss: Any) -> None:
        self.scaler.scale(loss).backward()

    def _step(self, optimizers: list[Any]) -> None:
        for optimizer in optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()


class DataParallelEngine(DeviceEngine):
    """Splits each batch over all the GPUs, from one process. Without any, it uses the CPU."""

    def __init__(self) -> None:
        self.device_count = torch.cuda.device_count()
        super().__init__("cuda:0" if self.device_count else "cpu")

    def _prepare_model(self, model: Any) -> Any:
        return torch.nn.DataParallel(super()._prepare_model(model))
