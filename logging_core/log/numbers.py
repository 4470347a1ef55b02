"""Spells numbers with orjson, or more slowly where the script's environment lacks it."""

import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["Fragment", "dumps", "loads"]


class _Fragment:
    def __init__(self, contents: bytes) -> None:
        self.contents = contents


def _dumps(value: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """Do as orjson for a number or a row. A cell that is no finite number becomes `null`."""

    def cell(item: Any) -> str:
        if type(item) is float:
            return repr(item) if math.isfinite(item) else "null"
        if type(item) is int:
            return repr(item) if -(2**63) <= item < 2**64 else "null"
        return item.contents.decode() if type(item) is _Fragment else "null"

    is_row = isinstance(value, list | tuple)
    return (f"[{','.join(map(cell, value))}]" if is_row else cell(value)).encode()


if TYPE_CHECKING:
    from orjson import Fragment, dumps, loads
else:
    try:
        from orjson import Fragment, dumps, loads
    except ImportError:
        Fragment, dumps, loads = _Fragment, _dumps, json.loads
