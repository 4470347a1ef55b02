"""Numbers as people read them. Each function gives a dash for what is unknown."""

import math
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

UNKNOWN = "-"


def local_time(moment: float | None) -> str | None:
    """Unlike the others, it gives None for a Unix time that is unknown or out of range."""
    with suppress(OverflowError, ValueError, OSError):
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) if moment else None
    return None


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    for limit, scale, unit in ((0.0009995, 1e6, "µs"), (0.9995, 1e3, "ms"), (59.95, 1, "s")):
        if abs(seconds) < limit:
            return f"{_three_digits(seconds * scale)} {unit}" if seconds else "0 s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s"


def quantity(value: float | None) -> str:
    """Return a count or a rate, with its thousands set apart."""
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else _three_digits(value)


def counted(count: float, noun: str) -> str:
    return f"{quantity(count)} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[object], most: int, count: int | None = None) -> str:
    """List the first few names, and say how many more there are, of `count` if that is given."""
    more = (count or len(names)) - min(len(names), most)
    return ", ".join(map(str, names[:most])) + (f" and {more:,} more" if more > 0 else "")


def figure(value: float | None) -> str:
    """Return a metric's value in about nine characters."""
    if value is None:
        return UNKNOWN
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if abs(value) < 1e7 and (abs(value) >= 1000 or value == int(value)):
        return f"{value:,.0f}"
    return f"{value:.4g}" if 0.001 <= abs(value) < 1000 else f"{value:.2e}"


def size(count: float | None) -> str:
    """Return a number of bytes."""
    if count is None:
        return UNKNOWN
    for scale, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if abs(count) >= 0.9995 * scale:
            return f"{_three_digits(count / scale)} {unit}"
    return f"{count:.0f} B"


def factor(times: float) -> str:
    return f"{times:.{2 if times < 1.2 else 1 if times < 9.95 else 0}f}x"


def _three_digits(value: float) -> str:
    if abs(value) < 0.9995:
        return f"{value:.3g}"
    return f"{value:.{2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0}f}"


def number(value: object) -> float | None:
    """Return a finite number as a float, and anything else as None."""
    if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
        return float(value)
    return None
