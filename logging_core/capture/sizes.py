"""Counts the samples and tokens in batches and in the inputs of models."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from explog.logging_core.capture.lead import Sizes

_MAX_DEPTH = 3
_MAX_FIELDS = 16
_ID_TYPES = (torch.int64, torch.int32)
_KEEP_MASKS = ("attention_mask", "input_mask", "token_mask")
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask", "padding_mask", "pad_mask")
_UNCLEAR_MASKS = ("mask", "attn_mask", "src_mask")


class BatchSizes:
    """Measures the batches of one pass over a DataLoader."""

    def __init__(self, loader: Any) -> None:
        self._size: int | None = loader.batch_size
        self._sampler = loader.sampler
        self._seen = 0

    def measure(self, batch: Any) -> Sizes:
        expected = self._size
        first = batch[0] if type(batch) is list and batch else batch
        if expected and isinstance(first, Tensor) and first.shape[:1] == (expected,):
            self._seen += expected
            return (expected,)
        sizes = tuple(dict.fromkeys(_candidates(batch, 0)))
        if not expected:
            return sizes
        # The sampler knows how many samples it gave, however they were collated.
        if isinstance(self._sampler, Sized):
            expected = min(expected, len(self._sampler) - self._seen)
        self._seen += expected
        fewer = tuple(size for size in sizes if size <= expected)
        return (expected,) if expected in sizes or not fewer else fewer


class ModelInputs:
    """Measures what one model is called with."""

    def __init__(self, model: nn.Module) -> None:
        layers = list(model.modules())
        self.embeds = any(isinstance(layer, nn.Embedding) for layer in layers)
        flags = (layer.batch_first for layer in layers if is_sequence_layer(layer))
        sequence_first = not next(flags, True)
        self.axis = int(sequence_first)
        self.unsure = sequence_first
        """A sequence-first layer may get a transposed input, so one call must be looked into."""
        self._features = next((x.in_features for x in layers if isinstance(x, nn.Linear)), None)
        self._names = _parameter_names(model) if self.embeds else []

    def samples(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        first = args[0] if args else None
        if not isinstance(first, Tensor):
            first = kwargs.get("input_ids")
        if not isinstance(first, Tensor):
            if not self.axis:
                return next(_candidates((*args, *kwargs.values()), 0, is_record=True), None)
            first = next(_tensors((args, kwargs), 0), None)
        if first is None or first.is_nested or not (shape := first.shape):
            return None
        if len(shape) == 1:
            return 1 if shape[0] == self._features and first.is_floating_point() else shape[0]
        return shape[self.axis] if self.axis and _is_sequence(first) else shape[0]

    def tokens(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | Tensor | None:
        """Return the number of token ids that are not padding, as a tensor if a mask says which."""
        named = dict(zip(self._names, args, strict=False)) | kwargs
        if args and isinstance(args[0], Mapping):
            named.update(args[0])
        ids = named.get("input_ids")
        if ids is None:
            ids = next(_tensors((args, kwargs), 0), None)
        if not isinstance(ids, Tensor) or ids.dtype not in _ID_TYPES or ids.dim() < 2:
            return None
        for name in (*_KEEP_MASKS, *_PADDING_MASKS, *_UNCLEAR_MASKS):
            mask = named.get(name)
            if isinstance(mask, Tensor) and mask.dim() == ids.dim() and mask.numel() == ids.numel():
                if name in _PADDING_MASKS:
                    return (mask == 0).sum()
                if name in _KEEP_MASKS or mask.dtype in _ID_TYPES:
                    return mask.count_nonzero()
                if ids.shape[0] != ids.shape[1]:  # A square one is a causal mask.
                    return None
        return ids.numel()

    def learn_axis(
        self, inputs: tuple[Any, ...], layer: Any, layer_inputs: tuple[Any, ...]
    ) -> None:
        """Find the batch axis of the model's input from what reaches its first sequence layer."""
        outer, inner = next(_tensors(inputs, 0), None), next(iter(layer_inputs), None)
        if isinstance(inner, nn.utils.rnn.PackedSequence):
            batch = int(inner.batch_sizes[0])
        elif isinstance(inner, Tensor) and inner.dim() == 3:
            batch = inner.shape[0 if layer.batch_first else 1]
        else:
            return
        if outer is not None and outer.dim() > 1:
            self.axis = int(outer.shape[1] == batch)
            self.unsure = outer.shape[0] == outer.shape[1]


def is_sequence_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase | nn.MultiheadAttention)


def _is_sequence(tensor: Tensor) -> bool:
    return tensor.dim() == 3 or (tensor.dim() == 2 and tensor.dtype in _ID_TYPES)


def _parameter_names(model: Any) -> list[str]:
    # DistributedDataParallel and torch.compile wrap the model that names its arguments.
    while (inner := model._modules.get("module") or model._modules.get("_orig_mod")) is not None:
        model = inner
    try:
        return list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):
        return []


def _fields(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(islice(value.values(), _MAX_FIELDS))
    if isinstance(value, list | tuple):
        return list(value[:_MAX_FIELDS])
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return []


def _tensors(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth <= _MAX_DEPTH:
        for field in _fields(value):
            yield from _tensors(field, depth + 1)


def _candidates(value: Any, depth: int, is_record: bool = False) -> Iterator[int]:
    """Yield the numbers of samples that `value` may hold, the likeliest first."""
    if isinstance(value, Tensor):
        yield from [value.size(0)] if value.is_nested else value.shape[:2]
    elif isinstance(graphs := getattr(value, "num_graphs", None), int):
        yield graphs
    elif isinstance(shape := getattr(value, "shape", None), tuple):
        yield from shape[:2]
    elif depth <= _MAX_DEPTH:
        is_list = isinstance(value, list | tuple) and not is_record and len(value) > 0
        of_samples = is_list and _holds_samples(value)
        if of_samples:
            yield len(value)
        for field in _fields(value):
            yield from _candidates(field, depth + 1)
        if is_list and not of_samples:
            yield len(value)


def _holds_samples(items: list[Any] | tuple[Any, ...]) -> bool:
    """Tell a list of images, texts or records from the fields of a batch."""
    if all(isinstance(item, str | Mapping) for item in items):
        return True
    images = (isinstance(x, Tensor) and x.dim() == 3 and x.shape[0] in (1, 3) for x in items)
    return all(images)
