"""The keys of a checkpoint, and its file."""

import copy
import os
import pickle
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from explog.logging_core.errors import UsageError

FilePath = str | os.PathLike[str]


def stateful(components: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each object that has a state, under its key such as `model_critic_state_dict`."""
    for name, component in components.items():
        if isinstance(component, dict):
            yield from stateful(component, f"{prefix}{name}_")
        elif hasattr(component, "state_dict"):
            yield f"{prefix}{name}_state_dict", component


def unwrap(component: Any) -> Any:
    """Take off the parallel and compiled wrappers, so that any engine can load the weights."""
    if isinstance(component, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(component.module)
    return unwrap(component._orig_mod) if hasattr(component, "_orig_mod") else component


def restore(checkpoint: Mapping[str, Any], components: Mapping[str, Any]) -> None:
    """Load every component, or none if the checkpoint lacks the state of one."""
    wanted = {key: unwrap(component) for key, component in stateful(components)}
    for key, component in wanted.items():
        if key not in checkpoint and component.state_dict():
            raise UsageError(
                f"the checkpoint has no {key}, only {', '.join(map(str, checkpoint)) or 'nothing'};"
                " leave that component out of unpack_checkpoint"
            )
    for key, component in wanted.items():
        if key in checkpoint:
            component.load_state_dict(checkpoint[key])


def save(checkpoint: Mapping[str, Any], path: FilePath) -> None:
    """Replace `path` in one move, so that a kill leaves the old checkpoint or the new, whole."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Several ranks, on several hosts, may save to one path at once.
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # A private checkpoint stays private.
                shutil.copymode(target, draft)
            torch.save(_plain(checkpoint), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _plain(value: Any) -> Any:
    """Turn NumPy's scalars, which `weights_only` refuses, into Python's."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, dict):
        value = copy.copy(value)  # A state dict has attributes too.
        for key in list(value):
            value[key] = _plain(value[key])
    return value.item() if isinstance(value, np.generic) else value


def load(path: FilePath, weights_only: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=weights_only)
    except pickle.UnpicklingError as error:
        if not weights_only:
            raise
        raise UsageError(
            f"{path} holds more than tensors and plain values, or is no checkpoint; "
            "if you trust it, pass weights_only=False"
        ) from error
