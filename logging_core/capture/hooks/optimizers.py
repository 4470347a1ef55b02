"""Keeps count of the script's optimizers, and numbers them for the `loss` and `lr` columns."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class _Known:
    parameters: int
    """Optimizers of the same first parameter count as one: a wrapper, or a later stage."""
    created: int
    updated: int = -1
    number: int | None = None


class Optimizers:
    def __init__(self, on_count: Callable[[int], None]) -> None:
        self._on_count = on_count
        self._known: dict[int, _Known] = {}
        self._ticks = itertools.count()

    def add(self, optimizer: Any) -> _Known:
        key = id(optimizer)
        first = (p for group in optimizer.param_groups for p in group["params"])
        known = self._known[key] = _Known(id(next(first, optimizer)), next(self._ticks))
        weakref.finalize(optimizer, self._remove, key).atexit = False
        self._on_count(self.count())
        return known

    def count(self) -> int:
        return len({known.parameters for known in list(self._known.values())})

    def number(self, optimizer: Any, joins: bool) -> int:
        """Number an optimizer that updates. It inherits the number of one that it has replaced.

        It has replaced none if it `joins` another's batch, or once that one updates again.
        """
        known = self._known.get(id(optimizer)) or self.add(optimizer)
        others = [
            each for each in list(self._known.values()) if each.parameters != known.parameters
        ]
        if known.number is None:
            taken = {other.number for other in others if joins or other.updated > known.created}
            known.number = next(number for number in itertools.count() if number not in taken)
        for other in others:
            if other.number == known.number and other.created > known.created:
                other.number = None
        known.updated = next(self._ticks)
        return known.number

    def _remove(self, key: int) -> None:
        self._known.pop(key, None)
        self._on_count(self.count())
