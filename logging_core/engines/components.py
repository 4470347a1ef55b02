"""Building a loop's model, criterion, optimizer and scheduler, and moving things to a device."""

import copy
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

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
