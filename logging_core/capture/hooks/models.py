"""Tells models from other modules, and counts the samples and tokens that they are called with."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from explog.logging_core.capture.hooks.batches import candidates, tensors

_LOSS_NAMES = ("Loss", "Criterion", "CrossEntropy")
_ID_TYPES = (torch.int64, torch.int32)
_KEEP_MASKS = ("attention_mask", "input_mask", "token_mask")
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask", "padding_mask", "pad_mask")
_UNCLEAR_MASKS = ("mask", "attn_mask", "src_mask")


class Roles:
    """Knows each module that was called outermost, without storing anything on it."""

    def __init__(self, on_parameter: Callable[[Tensor], None]) -> None:
        self._on_parameter = on_parameter
        self._known: dict[int, tuple[weakref.ref[nn.Module], Model | str | None]] = {}

    def of(self, module: nn.Module, inputs: tuple[Any, ...]) -> "Model | str | None":
        """Return the model, or the phase of a plainer module, or None for one to ignore."""
        key = id(module)
        if (known := self._known.get(key)) is None:
            watch = weakref.ref(module, lambda _: self._known.pop(key, None))
            known = self._known[key] = watch, self._decide(module, inputs)
        return known[1]

    def model(self, key: int) -> "Model | None":
        role = self._known.get(key, (None, None))[1]
        return role if isinstance(role, Model) else None

    def _decide(self, module: nn.Module, inputs: tuple[Any, ...]) -> "Model | str | None":
        parameter = next(module.parameters(), None)
        gets_output = any(getattr(x, "grad_fn", None) is not None for x in inputs)
        is_loss = any(kind.__name__.endswith(_LOSS_NAMES) for kind in type(module).__mro__)
        if is_loss and (parameter is None or gets_output):
            return "loss"
        if parameter is None:
            # torch.compile's back ends call graphs that are not the user's forward pass.
            return None if isinstance(module, torch.fx.GraphModule) else "forward"
        self._on_parameter(parameter)
        return Model(module)


class Model:
    """Measures what one model is called with."""

    def __init__(self, model: nn.Module) -> None:
        self.module = weakref.ref(model)
        layers = list(model.modules())
        self.embeds = any(isinstance(layer, nn.Embedding) for layer in layers)
        flags = (layer.batch_first for layer in layers if is_sequence_layer(layer))
        sequence_first = not next(flags, True)
        self.ordered = any(map(is_sequence_layer, layers))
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
                return next(candidates((*args, *kwargs.values()), 0, is_record=True), None)
            first = next(tensors((args, kwargs), 0), None)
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
            ids = next(tensors((args, kwargs), 0), None)
        if not isinstance(ids, Tensor) or ids.dtype not in _ID_TYPES or ids.dim() < 2:
            return None
        for name in (*_KEEP_MASKS, *_PADDING_MASKS, *_UNCLEAR_MASKS):
            mask = named.get(name)
            if isinstance(mask, Tensor) and mask.dim() == ids.dim() and mask.numel() == ids.numel():
                if name in _PADDING_MASKS:
                    return (mask == 0).sum()
                if name in _KEEP_MASKS and mask.is_floating_point():
                    return (mask == mask.max()).sum()  # An additive mask keeps with 0.
                if name in _KEEP_MASKS or mask.dtype in _ID_TYPES:
                    return mask.count_nonzero()
                if ids.shape[0] != ids.shape[1]:  # A square one is a causal mask.
                    return None
        return ids.numel()

    def learn_axis(
        self, inputs: tuple[Any, ...], layer: Any, layer_inputs: tuple[Any, ...]
    ) -> None:
        """Find the batch axis of the model's input from what reaches its first sequence layer."""
        outer, inner = next(tensors(inputs, 0), None), next(iter(layer_inputs), None)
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
