"""What the built-in sinks share: how they take rows, arguments and folders apart."""

import json
import math
import os
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.log.format import ELAPSED, FIXED_COLUMNS, STEP, encodable
from explog.logging_core.log.media import MediaItem
from explog.logging_core.log.record import PUBLIC, mode_for_copy
from explog.logging_core.log.values import dotted


def split_row(log_dict: Mapping[str, Any]) -> tuple[int, float, dict[str, Any]]:
    """Return a row's step, its Unix time, and the other cells that were measured."""
    cells = {**log_dict}
    for name in FIXED_COLUMNS:
        if (cell := cells.get(name)) != cell:
            del cells[name]
    if is_late(log_dict):  # The time so far is not that of its step.
        cells.pop(ELAPSED, None)
    wall_time = getattr(log_dict, "wall_time", None)
    step = getattr(log_dict, "step", cells.pop(STEP, 0))
    return int(step), time.time() if wall_time is None else wall_time, cells


def is_late(log_dict: Mapping[str, Any]) -> bool:
    return getattr(log_dict, "is_late", False)


def has_pixels(item: MediaItem) -> bool:
    """Tell whether an item is a picture that trackers can show, as a PDF or an SVG is not."""
    return (path := item.path) is not None and path.suffix not in (".pdf", ".svg")


def keep_private(folder: Path, picture: Path) -> None:
    """Close the folder that gets a tracker's copies of a picture to those who may not read it."""
    with suppress(OSError):  # It is a teammate's, or the file system has no modes.
        folder.mkdir(parents=True, exist_ok=True)
        if (mode := mode_for_copy(picture, folder)) != PUBLIC:
            folder.chmod(folder.stat().st_mode & (mode | mode >> 2 & 0o111 | stat.S_ISGID))


def as_float(number: int | float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def flat_args(args: Mapping[str, Any]) -> dict[str, bool | int | float | str]:
    """Return arguments as single values under dotted names. Lists and None become JSON text."""
    return {encodable(name): _single(value) for name, value in dotted(args).items()}


def _single(value: Any) -> bool | int | float | str:
    if isinstance(value, int | float) and abs(value) < 2**53:  # False for NaN too.
        return value
    if isinstance(value, str | os.PathLike):
        return encodable(str(value))
    return encodable(json.dumps(value, default=str, ensure_ascii=False))


def writable_folder(folder: str | os.PathLike[str], option: str) -> Path:
    """Return a folder's absolute path, having checked that it could be written. Create nothing."""
    path = Path(folder).expanduser().resolve()
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{nearest} is not a writable folder; choose another {option}")
    return path
