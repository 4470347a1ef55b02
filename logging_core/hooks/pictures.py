"""Sees the pictures that a script saves to disk, and tells which of them form a series."""

import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from explog.logging_core.guard import muted
from explog.logging_core.masking import scrub
from explog.logging_core.names import SPLIT
from explog.logging_core.patching import FAILED, Around, Depth

if TYPE_CHECKING:
    from explog.logging_core.active.training import Training

MAX_SERIES = 100
"""Beyond so many, names are those of single samples, and all further files are one series."""
_PREFIX = "saved/"
_COUNTER = r"(?<![a-z])(?:epoch|ep|step|iter|iteration|it)[-_ =]?"
_NUMBER = rf"(?i)[-_ .=]*(?:{_COUNTER})?\d+(?:\.\d+)?(?:e-\d+)?"
# These are no pixels, and a script often saves a figure in both ways.
_DRAWINGS = (".pdf", ".svg")


class SavedPictures:
    """Each hook runs around a call that saves. Of calls within each other, the outermost counts."""

    def __init__(self, training: Callable[[], "Training | None"]) -> None:
        self._training = training
        self._saving = Depth()
        self._names: dict[str, str] = {}
        """The series of each path without its numbers."""

    def save_tensor(self, *args: Any, **more: Any) -> Around:
        return self._keep_after(args[1] if args[1:] else more.get("fp", more.get("filename")))

    def save_array(self, *args: Any, **more: Any) -> Around:
        return self._keep_after(args[0] if args else more.get("fname"))

    def save_figure(self, canvas: Any, /, filename: Any, *rest: Any, **more: Any) -> Around:
        is_bare = isinstance(filename, str | os.PathLike) and not os.path.splitext(filename)[1][1:]
        if is_bare and not more.get("format"):
            filename = f"{os.fspath(filename).rstrip('.')}.{canvas.get_default_filetype()}"
        return self._keep_after(filename)

    def save_pil(self, image: Any, /, *args: Any, **more: Any) -> Around:
        return self._keep_after(args[0] if args else more.get("fp"), may_be_data=True)

    def save_opencv(self, *args: Any, **more: Any) -> Around:
        return self._keep_after(args[0] if args else more.get("filename"), may_be_data=True)

    def _keep_after(self, target: Any, may_be_data: bool = False) -> Around:
        """`may_be_data` says that scripts also use this way of saving to prepare their data."""
        self._saving.depth += 1
        try:
            result = yield
        finally:
            self._saving.depth -= 1
        if result is FAILED or result is False or self._saving.depth or muted.depth:
            return
        path = _path_of(target)
        if not path or _is_temporary(path) or not (training := self._training()):
            return
        has_begun = training.started or training.joined
        is_data = may_be_data and (not has_begun or training.threads.timeline.phase == "data")
        if is_data or not training.settings.snapshot:
            return
        from explog.logging_core.api.media import Image

        if not (picture := Image(path, path.removeprefix(os.getcwd() + os.sep))).problem:
            training.keep_media(self._series_of(path), picture, is_saved=True)

    def _series_of(self, path: str) -> str:
        """Name a series by as little of its path as tells it apart, so that runs agree on it."""
        stem, suffix = os.path.splitext(path)
        parts = (re.sub(_NUMBER, "", part).strip("-_ .") for part in stem.split(os.sep))
        words = [part for part in parts if part] or ["picture"]
        words[-1] += suffix.lower() if suffix.lower() in _DRAWINGS else ""
        if (key := "/".join(words)) not in self._names:
            if len(self._names) >= MAX_SERIES:
                return f"{_PREFIX}others"
            shortest = 2 if words[1:] and re.fullmatch(SPLIT, words[-2].lower()) else 1
            names = (scrub("/".join(words[-n:])) for n in range(shortest, len(words) + 1))
            self._names[key] = next((n for n in names if n not in self._names.values()), scrub(key))
        return _PREFIX + self._names[key]


def _path_of(target: Any) -> str | None:
    """Return the file that a name or an open file stands for, or None for a buffer."""
    if not isinstance(target, str | bytes | os.PathLike):
        if not (hasattr(target, "fileno") and isinstance(getattr(target, "name", None), str)):
            return None
        if not target.closed:
            target.flush()
        target = target.name
    return os.path.abspath(os.fsdecode(target))


def _is_temporary(path: str) -> bool:
    """Tell whether `tempfile` made this place. Loggers pass their pictures through such files."""
    folder = getattr(sys.modules.get("tempfile"), "tempdir", None)
    made = isinstance(folder, str) and re.match(rf"{re.escape(folder)}/tmp\w{{8}}", path)
    return bool(made and not os.getcwd().startswith(made[0]))
