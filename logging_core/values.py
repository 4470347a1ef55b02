"""Turns the objects that users hand over into plain values and arguments."""

import dataclasses
import enum
import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.logfile.format import (
    MAX_KEY_LENGTH,
    MAX_NESTING,
    MAX_TEXT_LENGTH,
    Value,
    is_builtin,
)
from explog.logging_core.masking import mask_args

Refusal = Callable[[str, str], None]

# Beyond this a reader could not hold the number as a float.
_MAX_INT_BITS = 1023


def plain_values(values: Mapping[Any, Any], refuse: Refusal) -> dict[str, Value]:
    """Flatten `values` to numbers and text by column name, leaving None out.

    `refuse(key, reason)` is called for each value that cannot be logged.
    """
    flat: dict[str, Value] = {}
    _flatten(values, "", 0, flat, refuse)
    for key in [key for key in flat if is_builtin(key)]:
        renamed = f"user/{key}"
        while renamed in flat:
            renamed = f"user/{renamed}"
        flat[renamed] = flat.pop(key)
    return flat


def plain_number(value: Any) -> int | float | None:
    """Return a number, a NumPy scalar or a tensor of one element as a Python number."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, float):
        return float(value)
    try:
        number = value.item() if hasattr(value, "item") else value.__float__()
    except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        return None
    if isinstance(number, numbers.Integral):
        return int(number)
    return float(number) if isinstance(number, numbers.Real) else None


def plain_args(args: Any) -> dict[str, Any]:
    """Return a masked, JSON-ready copy of a dict, a `Namespace` or a dataclass."""
    fields = {} if args is None else _fields(args)
    if fields is None and hasattr(args, "__dict__"):
        fields = vars(args)
    if fields is None:
        raise UsageError(
            f"runtime arguments must be a dict, a Namespace or a dataclass, "
            f"not {type(args).__name__}"
        )
    return mask_args(_jsonable(fields, ()))


def _flatten(
    values: Mapping[Any, Any], prefix: str, depth: int, flat: dict[str, Value], refuse: Refusal
) -> None:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if value is None:
            continue
        if len(key) > MAX_KEY_LENGTH:
            refuse(key[:40] + "...", f"a key has at most {MAX_KEY_LENGTH:,} characters")
        elif isinstance(value, Mapping):
            if depth < MAX_NESTING:
                _flatten(value, f"{key}/", depth + 1, flat, refuse)
            else:
                refuse(key.partition("/")[0], f"dicts nest at most {MAX_NESTING} deep")
        elif isinstance(value, str | os.PathLike):
            if len(text := str(value)) <= MAX_TEXT_LENGTH:
                flat[key] = text
            else:
                refuse(key, f"a text has at most {MAX_TEXT_LENGTH:,} characters")
        elif (number := plain_number(value)) is None:
            refuse(key, f"this {type(value).__name__} is not one number or text; reduce it first")
        elif isinstance(number, int) and number.bit_length() > _MAX_INT_BITS:
            refuse(key, "the integer is larger than any float")
        else:
            flat[key] = number


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if type(value).__name__.endswith("Namespace") else None


def _jsonable(value: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    if value is None or isinstance(value, bool):
        return value
    if id(value) in parents or len(parents) > MAX_NESTING:
        return "..."
    parents = (*parents, id(value))
    if (fields := _fields(value)) is not None:
        return {str(key): _jsonable(item, parents) for key, item in fields.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_jsonable(item, parents) for item in value]
    if not isinstance(value, str) and (number := plain_number(value)) is not None:
        return number if isinstance(number, int) or math.isfinite(number) else str(number)
    if hasattr(value, "__qualname__"):  # A class or function, whose repr changes with every run.
        return str(value.__qualname__)
    return str(value)[:MAX_TEXT_LENGTH]
