"""Counts the samples in a batch, whatever it is made of."""

import dataclasses
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any

from torch import Tensor

from explog.logging_core.capture.loop.lead import Sizes

_MAX_DEPTH = 3
_MAX_FIELDS = 16


class BatchSizes:
    """Measures the batches of one pass over a DataLoader."""

    def __init__(self, loader: Any) -> None:
        # The sampler knows how many samples it gives, however they are collated.
        self.size: int = loader.batch_size or 0
        self._left = len(loader.sampler) if self.size and isinstance(loader.sampler, Sized) else -1

    def take_if_full(self, batch: Any) -> bool:
        """Count a batch if it plainly has the loader's batch size."""
        first = batch[0] if type(batch) is list and batch else batch
        if type(first) is not Tensor and (first := next(tensors(batch, 0), None)) is None:
            return False
        size = self.size
        if first.is_nested or not (shape := first.shape) or shape[0] != size:
            return False
        if 0 < self._left < size or not size:
            return False
        self._left -= size
        return True

    def measure(self, batch: Any) -> Sizes:
        if self.take_if_full(batch):
            return (self.size,)
        sizes = tuple(dict.fromkeys(candidates(batch, 0)))
        if not self.size:
            return sizes
        expected = self._left if 0 < self._left < self.size else self.size
        self._left -= expected
        # A collate function may drop samples, and an iterable dataset may end with few.
        return sizes if sizes and expected not in sizes and sizes[0] < expected else (expected,)


def _fields(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(islice(value.values(), _MAX_FIELDS))
    if isinstance(value, list | tuple):
        return list(value[:_MAX_FIELDS])
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return []


def tensors(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth <= _MAX_DEPTH:
        for field in _fields(value):
            yield from tensors(field, depth + 1)


def candidates(value: Any, depth: int, is_record: bool = False) -> Iterator[int]:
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
            yield from candidates(field, depth + 1)
        if is_list and not of_samples:
            yield len(value)


def _holds_samples(items: list[Any] | tuple[Any, ...]) -> bool:
    """Tell a list of images, texts or records from the fields of a batch."""
    if all(isinstance(item, str | Mapping) for item in items):
        return True
    images = (isinstance(x, Tensor) and x.dim() == 3 and x.shape[0] in (1, 3) for x in items)
    return all(images)
