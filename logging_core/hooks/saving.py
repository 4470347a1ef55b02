"""Calls that save, rename or load a checkpoint."""

import io
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, nn

from explog.logging_core.dynamo import is_interruption
from explog.logging_core.guard import muted
from explog.logging_core.hooks.observer import Observer
from explog.logging_core.hooks.wrappers import FAILED, Args, Kwargs

# What the savers and loaders call the parameters for the contents, and for the place.
_CONTENTS = ("obj", "tensors", "state_dict", "checkpoint")
_PLACES = ("f", "filename", "path", "checkpoint_id", "storage_writer", "storage_reader")
# Deep enough for an optimizer's state inside a dict of states.
_MAX_DEPTH = 5
# A state dict has a key for each tensor. A longer dict or list is data.
_MAX_KEYS, _MAX_ITEMS = 20_000, 32
_MAX_WEIGHTS = 256


def begin_phase(observer: Observer, args: Args, kwargs: Kwargs) -> None:
    # Pickling a tensor goes through `torch.save` too, in its old format and into memory.
    old_format = kwargs.get("_use_new_zipfile_serialization") is False
    if (old_format and isinstance(args[-1], io.BytesIO)) or muted.depth:
        return
    if not is_interruption():  # The hook that was interrupted may be halfway through an event.
        observer.timeline.span = "checkpoint"
        observer.run.drain_at_checkpoint()
        observer.timeline.add("checkpoint")


def begin_save(observer: Observer, args: Args, kwargs: Kwargs) -> None:
    """Note the step now, since training goes on while another thread saves."""
    observer.saving.append(None)
    contents = next((kwargs[name] for name in _CONTENTS if name in kwargs), args and args[0])
    path = None if muted.depth or isinstance(contents, Tensor) else _place(args[1:], kwargs)
    has_weights = path and next(_weights(contents), None) is not None
    if path and has_weights and (step := observer.run.steps_completed()):
        earlier, fingerprints = observer.process.weights.identify(_tensors(contents))
        observer.saving[-1] = path, earlier or step, fingerprints


def begin_method_save(observer: Observer, args: Args, kwargs: Kwargs) -> None:
    begin_save(observer, args[1:], kwargs)


def end_save(observer: Observer, args: Args, result: Any) -> None:
    if (saved := observer.saving.pop()) and result is not FAILED:
        observer.run.checkpoints.saved(*saved)


def begin_load(observer: Observer, args: Args, kwargs: Kwargs) -> None:
    is_set_up = not (observer.run.started or observer.timeline.span)
    observer.loading.append(_place(args, kwargs) if is_set_up else None)


def end_load(observer: Observer, args: Args, result: Any) -> None:
    if (path := observer.loading.pop()) and result is not FAILED:
        observer.run.checkpoints.loaded(path, islice(_weights(result), _MAX_WEIGHTS))


def restored(observer: Observer, args: Args, result: Any) -> None:
    """Take a call of a module's `load_state_dict`."""
    observer.process.weights.loaded(args[0])
    if not observer.run.started:
        observer.run.checkpoints.restored(islice(_weights(args[1:2]), _MAX_WEIGHTS))


def renamed(observer: Observer, args: Args, result: Any, is_copy: bool = False) -> None:
    """`shutil` returns the target, which may lie in the folder that it was given."""
    source, target = _place(args, {}), _place((result, *args[1:2]), {})
    if source and target:
        observer.run.checkpoints.moved(source, target, is_copy)


def copied(observer: Observer, args: Args, result: Any) -> None:
    renamed(observer, args, result, is_copy=True)


def _place(args: Args, kwargs: Kwargs) -> str | None:
    """Return the path that a call names, as such, as an open file or as a storage."""
    for place in (*args[:2], *(kwargs[name] for name in _PLACES if name in kwargs)):
        for path in (place, getattr(place, "path", None), getattr(place, "name", None)):
            if isinstance(path, str | os.PathLike):
                return os.path.abspath(os.fsdecode(path))
    return None


def _weights(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the weights in a value. Saved arguments and a generator's state have none."""
    if isinstance(value, Mapping | list | tuple) and depth < _MAX_DEPTH:
        fields = value.values() if isinstance(value, Mapping) else value[:_MAX_ITEMS]
        for field in islice(fields, _MAX_KEYS):
            yield from _weights(field, depth + 1)
    elif _is_weight(value) or hasattr(type(value), "state_dict"):
        yield value


def _tensors(contents: Any) -> Iterator[Any]:
    for weight in islice(_weights(contents), _MAX_KEYS):
        yield from nn.Module.parameters(weight) if isinstance(weight, nn.Module) else [weight]


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
