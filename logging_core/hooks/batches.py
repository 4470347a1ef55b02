"""Describes the batches of a DataLoader: how many items the sampler gave, and their shapes."""

import dataclasses
import inspect
import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import IterableDataset

from explog.logging_core.steps.events import Batch, Loader, Source

_MAX_DEPTH = 3
_MAX_FIELDS = 16
_LISTS = (list, tuple)

_keys = itertools.count(1)
_live: "weakref.WeakSet[LoaderPass]" = weakref.WeakSet()
_loader_keys: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class LoaderPass:
    """One pass over a DataLoader. It is kept on torch's iterator, and so lives as long."""

    def __init__(self, indices: object) -> None:
        self.key = next(_keys)
        self.indices = indices
        """The sampler's iterator. Persistent workers get a new one for each pass."""
        self.items: deque[int | None] = deque()
        """How many indices each batch has that is still being loaded."""
        self.source: Source | None = None
        self._last: Batch
        self._last_shape: object = None

    def describe(self, iterator: Any, caller: FrameType) -> Source:
        sampler = iterator._index_sampler
        try:
            key = _loader_keys.setdefault(sampler, self.key)
        except TypeError:  # A list can serve as a sampler.
            key = id(sampler)
        size = getattr(sampler, "batch_size", None)
        loader = Loader(
            key,
            iterator._num_workers,
            size if isinstance(size, int) else None,
            bool(iterator._pin_memory),
            bool(iterator._persistent_workers),
        )
        code = caller.f_code
        wrapped = bool(code.co_flags & inspect.CO_GENERATOR) or "next" in code.co_name
        others = tuple(each.key for each in list(_live))
        _live.add(self)
        iterable = isinstance(iterator._dataset, IterableDataset)
        self.source = Source(self.key, loader, others, wrapped, iterable)
        return self.source

    def measure(self, source: Source, data: Any) -> Batch:
        items = self.items.popleft() if self.items else None
        first = data[0] if type(data) in _LISTS and data else data
        is_tensor = type(first) is Tensor or isinstance(first := next(arrays(data), None), Tensor)
        shape = first.shape if is_tensor and not first.is_nested else ()
        if (shape, items) == self._last_shape:
            return self._last
        sizes = (items,) if items and shape[:1] == (items,) and items > 1 else candidates(data, [])
        self._last = Batch(source, items, tuple(dict.fromkeys(sizes)))
        # A list of images has as many samples as items, whatever the first one's shape.
        self._last_shape = (shape, items) if shape and sizes[0] == shape[0] else None
        return self._last


def note_indices(indices: Any, iterator: Any) -> None:
    """Take what the sampler has given for a batch. Workers are given several batches ahead."""
    current = getattr(iterator, "_explog", None)
    if current is None or current.indices is not iterator._sampler_iter:
        current = iterator._explog = LoaderPass(iterator._sampler_iter)
    is_list = type(indices) is list or (iterator._auto_collation and isinstance(indices, Sized))
    current.items.append(len(indices) if is_list else None)


def _fields(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value[:_MAX_FIELDS])
    if isinstance(value, Mapping):
        return list(islice(value.values(), _MAX_FIELDS))
    if value is None or isinstance(value, int | float | str):
        return []
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    # Any other object may lead to the whole program, so only the arrays that it shows count.
    slots = ((name, getattr(value, name, None)) for name in getattr(type(value), "__slots__", ()))
    named = itertools.chain(getattr(value, "__dict__", {}).items(), slots)
    return [x for name, x in islice(named, _MAX_FIELDS) if _is_array(x) and name[0] != "_"]


def _attribute(value: Any, name: str) -> Any:
    """Keep clear of `__getattr__`: that of a dict with attributes raises, or adds the key."""
    is_defined = hasattr(type(value), name) or name in getattr(value, "__dict__", ())
    return getattr(value, name, None) if is_defined else None


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or type(value).__name__ == "ndarray"


def arrays(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the tensors and NumPy arrays in a batch, or in a call's arguments."""
    if _is_array(value):
        yield value
    elif depth <= _MAX_DEPTH:
        for field in _fields(value):
            yield from arrays(field, depth + 1)


def candidates(value: Any, found: list[int], depth: int = 0, is_record: bool = False) -> list[int]:
    """Add the numbers of samples that `value` may hold to `found`, the likeliest first."""
    if isinstance(value, Tensor):
        found += [value.size(0)] if value.is_nested else tuple(value.shape)[:2]
    elif isinstance(value, PackedSequence):
        found.append(int(value.batch_sizes[0]))
    elif isinstance(graphs := _attribute(value, "num_graphs"), int):
        found.append(graphs)
    elif isinstance(shape := _attribute(value, "shape"), tuple):
        found += shape[:2]
    elif depth <= _MAX_DEPTH:
        is_list = isinstance(value, list | tuple) and not is_record and len(value) > 0
        of_samples = is_list and _holds_samples(value)
        if of_samples:
            found.append(len(value))
        for field in _fields(value):
            candidates(field, found, depth + 1)
        if is_list and not of_samples:
            found.append(len(value))
    return found


def _holds_samples(items: list[Any] | tuple[Any, ...]) -> bool:
    """Tell a list of images, texts or records from the fields of a batch."""
    if isinstance(items[0], Tensor):
        return all(isinstance(x, Tensor) and x.dim() == 3 and x.shape[0] in (1, 3) for x in items)
    return all(isinstance(item, str | Mapping) for item in items)
