"""Tells models from other modules, and counts the samples and tokens that they are called with."""

import inspect
import itertools
import math
import re
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from explog.logging_core.hooks.batches import arrays, candidates
from explog.logging_core.sampling.stacks import unwrapped

_LOSS_NAMES = ("Loss", "Criterion", "CrossEntropy")
_ID_TYPES = (torch.int64, torch.int32)
_KEEP_MASKS = ("attention_mask", "input_mask", "token_mask")
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask", "padding_mask", "pad_mask")
_SIDES = re.compile(r"(src|tgt|trg)(_(seq|ids|tokens|input))?")
_UNCLEAR_MASKS = ("mask", "attn_mask", "src_mask")


class Models:
    """Knows each module that was called outermost, without storing anything on it."""

    def __init__(self) -> None:
        self.roles: dict[int, Model | str | None] = {}
        """By a module's id: its model, or the phase of a plainer module, or None."""
        self.has_new = False
        self._watches: dict[int, weakref.ref[nn.Module]] = {}
        self._keys = itertools.count(1)

    def role_of(self, module: nn.Module, inputs: tuple[Any, ...]) -> "Model | str | None":
        if (key := id(module)) in self.roles:
            return self.roles[key]
        if torch._guards.CompileContext.try_get():  # Before 2.5, `is_compiling` does not tell.
            return None
        parameter = next(nn.Module.parameters(module), None)
        gets_output = any(isinstance(x, Tensor) and x.grad_fn is not None for x in inputs)
        is_loss = any(kind.__name__.endswith(_LOSS_NAMES) for kind in type(module).__mro__)
        role: Model | str | None
        if is_loss and (parameter is None or gets_output):
            role = "loss"
        elif parameter is None:
            # torch.compile's back ends call graphs that are not the user's forward pass.
            role = None if isinstance(module, torch.fx.GraphModule) else "forward"
        else:
            role, self.has_new = Model(module, next(self._keys)), True

        self._watches[key] = weakref.ref(module, lambda _: self.forget(key))
        self.roles[key] = role
        return role

    def forget(self, module_id: int) -> None:
        self.roles.pop(module_id, None)
        self._watches.pop(module_id, None)

    def alive(self) -> "list[tuple[Model, nn.Module]]":
        models = (role for role in list(self.roles.values()) if isinstance(role, Model))
        return [(model, module) for model in models if (module := model.module()) is not None]


class Model:
    """Measures what one model is called with."""

    def __init__(self, model: nn.Module, key: int) -> None:
        self.key, self.module = key, weakref.ref(model)
        self.was_updated = False
        self.probe_name = ""
        """A parameter that its optimizer changes, by which its weights are known again."""
        self.gpus = {p.device.index for p in nn.Module.parameters(model) if p.is_cuda}
        layers = list(model.modules())
        self.embeds = any(isinstance(layer, nn.Embedding) for layer in layers)
        flags = (layer.batch_first for layer in layers if is_sequence_layer(layer))
        sequence_first = not next(flags, True)
        self.has_sequence_layer = any(map(is_sequence_layer, layers))
        self.axis = int(sequence_first)
        self.unsure = sequence_first
        """A sequence-first layer may get a transposed input, so one call must be looked into."""
        self.last_shape: object = None
        self.last_rows: int | None = None
        """The shape of the tensor that was last its only input, and the rows of that."""
        self._features = next((x.in_features for x in layers if isinstance(x, nn.Linear)), None)
        self._names = _parameter_names(model) if self.embeds else []
        sides = [name for name in self._names if _SIDES.fullmatch(name)]
        self._sides = sides if len(sides) == 2 else []
        """The names of a source and a target sequence, which are both read."""

    def probe(self) -> Any:
        found: Any = self.module()
        for name in self.probe_name.split("."):
            found = getattr(found, name, None)
        return found

    def rows(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        """Return the size of the input's batch dimension."""
        rows = self._first_rows(args, kwargs)
        return None if rows == 2 and _begins_with_edges((args, kwargs)) else rows

    def _first_rows(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        first = args[0] if args else None
        if not isinstance(first, Tensor):
            texts = _texts((*args, kwargs))
            if not (texts or self.axis) or isinstance(first, nn.utils.rnn.PackedSequence):
                return next(iter(candidates((*args, *kwargs.values()), [], is_record=True)), None)
            first = texts[0]["input_ids"] if texts else next(arrays((args, kwargs)), None)
        if first is None or getattr(first, "is_nested", False) or not (shape := first.shape):
            return None
        if len(shape) == 1:
            return 1 if shape[0] == self._features and not _is_ids(first) else int(shape[0])
        is_sequence = self.axis and (len(shape) == 3 or (len(shape) == 2 and _is_ids(first)))
        return int(shape[1 if is_sequence else 0])

    def tokens(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """Return the number of ids that are not padding, and whether they are named as text.

        The number is a tensor if a mask says which are padding, and None if there are no ids.
        """
        named = dict(zip(self._names, args, strict=False)) | kwargs
        texts = _texts((named, *args))
        if self._sides:  # Each side has its masks, by names that begin as its own does.
            texts = [
                {name[4:]: x for name, x in named.items() if name[:3] == side[:3]}
                | {"input_ids": named.get(side)}
                for side in self._sides
            ]
        if not texts:
            named |= args[0] if args and isinstance(args[0], Mapping) else {}
            return _count_ids(next(arrays((args, kwargs)), None), named), False
        counts = [_count_ids(text["input_ids"], text) for text in texts]
        return None if any(n is None for n in counts) else sum(counts[1:], counts[0]), True

    def learn_axis(
        self, inputs: tuple[Any, ...], layer: Any, layer_inputs: tuple[Any, ...]
    ) -> None:
        """Find the batch axis of the model's input from what reaches its first sequence layer."""
        outer, inner = next(arrays(inputs), None), next(iter(layer_inputs), None)
        if isinstance(inner, nn.utils.rnn.PackedSequence):
            batch = int(inner.batch_sizes[0])
        elif isinstance(inner, Tensor) and inner.dim() == 3:
            batch = inner.shape[0 if layer.batch_first else 1]
        else:
            return
        if outer is not None and outer.ndim > 1:
            self.axis = int(outer.shape[1] == batch)
            self.unsure = outer.shape[0] == outer.shape[1]


def is_sequence_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase | nn.MultiheadAttention)


def _texts(values: tuple[Any, ...]) -> list[Mapping[str, Any]]:
    """Return the dicts with `input_ids` among some values, or in a list among them."""
    flat = (x for value in values for x in (value[:8] if type(value) is list else [value]))
    return [x for x in flat if isinstance(x, Mapping) and isinstance(x.get("input_ids"), Tensor)]


def _count_ids(ids: Any, named: Mapping[str, Any]) -> Any:
    if not hasattr(type(ids), "dtype") or not _is_ids(ids) or ids.ndim < 2:
        return None
    count = math.prod(ids.shape)
    for name in (*_KEEP_MASKS, *_PADDING_MASKS, *_UNCLEAR_MASKS):
        mask = named.get(name)
        if isinstance(mask, Tensor) and mask.dim() == ids.ndim and mask.numel() == count:
            if name in _PADDING_MASKS:
                return (mask == 0).sum()
            if name in _KEEP_MASKS and mask.is_floating_point():
                return (mask == mask.max()).sum()  # An additive mask keeps with 0.
            if name in _KEEP_MASKS or mask.dtype in _ID_TYPES:
                return mask.count_nonzero()
            if ids.shape[0] != ids.shape[1]:  # A square one is a causal mask.
                return None
    return count


def _begins_with_edges(inputs: object) -> bool:
    """Two rows of integers are a graph's edges, if its nodes' features have another number."""
    matrices = (each for each in arrays(inputs) if each.ndim == 2)
    first = next(matrices, None)
    has_ids = first is not None and _is_ids(first) and first.shape[0] == 2
    return has_ids and any(not _is_ids(each) and each.shape[0] > 2 for each in matrices)


def _is_ids(array: Any) -> bool:
    return array.dtype in _ID_TYPES if isinstance(array, Tensor) else array.dtype.kind == "i"


def _parameter_names(model: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(unwrapped(model).forward).parameters)
    except (TypeError, ValueError):
        return []
