"""A loop's model, criterion, optimizer and scheduler: building, placing and saving them."""

import copy
import inspect
import os
import pickle
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from explog.logging_core.errors import UsageError

FilePath = str | os.PathLike[str]
Factory = Callable[..., Any] | None
Components = tuple[Any, Any, Any, Any]
"""The model, criterion, optimizer and scheduler. Each may be a dict of them, or None."""

_NUMBER_KINDS = "biufc"


def members(component: Any) -> list[Any]:
    """Return the objects of a component, which is one, a dict of them, or None."""
    found = component.values() if isinstance(component, dict) else [component]
    return [member for member in found if member is not None]


def map_members(function: Callable[[Any], Any], component: Any) -> Any:
    if isinstance(component, dict):
        return {key: map_members(function, member) for key, member in component.items()}
    return None if component is None else function(component)


def is_frozen(model: torch.nn.Module) -> bool:
    """Tell whether a model, such as a teacher, has nothing to train. DDP refuses to wrap those."""
    return not any(weight.requires_grad for weight in model.parameters())


def build(factory: Factory, name: str, argument: Any) -> Any:
    """Call a factory, with `argument` if it has a parameter for it."""
    if factory is None:
        return None
    parameters = inspect.signature(factory).parameters
    if name in parameters and parameters[name].kind is not inspect.Parameter.POSITIONAL_ONLY:
        return factory(**{name: argument})
    first = next(iter(parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return factory()
    if first.default is not first.empty and first.default is not None:  # As in `lambda lr=0.1:`.
        return factory()
    if first.name == "params" and name == "model":  # An optimizer class, or a partial of one.
        return factory([weight for model in members(argument) for weight in model.parameters()])
    return factory(argument)


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors, modules and numeric arrays in `value`. Containers keep their types."""
    if isinstance(value, Mapping):
        moved: Any = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            moved[key] = to_device(item, device)
        return moved
    if isinstance(value, np.ndarray):
        return _array_to_device(value, device)
    # Before tuples, because a PackedSequence is one whose batch sizes must stay on the host.
    if callable(getattr(value, "to", None)):
        return value.to(device)
    if isinstance(value, list | tuple):
        items = [to_device(item, device) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def _array_to_device(array: Any, device: torch.device) -> Any:
    if array.dtype.names:
        return {name: _array_to_device(array[name], device) for name in array.dtype.names}
    if array.dtype.kind not in _NUMBER_KINDS:
        return array
    # The copy mends what torch refuses: negative strides, a foreign byte order, read-only memory.
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C")).to(device)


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


def free_group_last(component: Any) -> None:
    """Let a distributed model's process group outlive its reducer, which may otherwise hang.

    A reducer that frees a gloo group holds the GIL while it waits for threads that need it.
    """
    model = getattr(component, "_orig_mod", component)
    if isinstance(model, nn.parallel.DistributedDataParallel) and hasattr(model, "reducer"):
        weakref.finalize(model.reducer, id, model.process_group)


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
