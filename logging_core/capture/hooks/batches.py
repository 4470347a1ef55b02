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
        self._size: int | None = loader.batch_size
        self._sampler = loader.sampler
        self._seen = 0

    def full_size(self, batch: Any) -> int | None:
        """Measure a batch if it plainly has the loader's batch size."""
        first = batch[0] if type(batch) is list and batch else batch
        if type(first) is not Tensor:
            first = next(tensors(batch, 0), None)
        if first is None or first.is_nested or not first.dim() or first.shape[0] != self._size:
            return None
        self._seen += first.shape[0]
        return self._size

    def measure(self, batch: Any) -> Sizes:
        if (size := self.full_size(batch)) is not None:
            return (size,)
        expected = self._size
        sizes = tuple(dict.fromkeys(candidates(batch, 0)))
        if not expected:
            return sizes
        # The sampler knows how many samples it gave, however they were collated.
        if isinstance(self._sampler, Sized):
            expected = min(expected, len(self._sampler) - self._seen)
        self._seen += expected
        fewer = tuple(size for size in sizes if size <= expected)
        return (expected,) if expected in sizes or not fewer else fewer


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
