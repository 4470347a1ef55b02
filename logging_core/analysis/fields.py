"""Reads the fields of a log's events. A log may have been edited, so they can hold anything."""

import sys
from typing import Any


def number(value: object) -> float | None:
    """Return a finite number as a float, and anything else as None."""
    if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
        return float(value)
    return None


def integer(value: object) -> int | None:
    return None if (found := number(value)) is None else int(found)


def text(value: object) -> str | None:
    return str(value) if value else None


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def sequence(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
