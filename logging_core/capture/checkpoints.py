"""Logs the checkpoints that the script saves, and knows them again when it loads one."""

import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from explog.logging_core.capture.process_log import ProcessLog
from explog.logging_core.logfile.info import RunInfo
from explog.logging_core.logfile.names import rank_path
from explog.logging_core.logfile.scanner import scan
from explog.logging_core.masking import scrub
from explog.logging_core.runs.launchers import find_rank

Checkpoint = dict[str, Any]
"""The fields of a `checkpoint` event."""

# torch's files end with the checksums of all their parts, so the end is enough to identify one.
_END_BYTES = 65_536
# A script may load any number of data files before it trains, but its checkpoint comes late.
_MAX_LOADED = 64


class Checkpoints:
    def __init__(self, log: ProcessLog) -> None:
        self._log = log
        self._loaded: deque[tuple[str, WeakSet[Any]]] = deque(maxlen=_MAX_LOADED)
        """The files that were loaded, each with the storages of some of its weights."""
        self._restored: set[str] = set()
        """Those whose weights went into a model. The script may only have looked at the others."""

    def saved(self, path: str, step: int) -> None:
        if found := _identify(path):
            self._log.open().event("checkpoint", path=scrub(path), step=step, **found)

    def moved(self, source: str, target: str, is_copy: bool) -> None:
        """Follow a file, or a folder with checkpoints in it, to a new name."""
        recorder, source = self._log.recorder, scrub(source)
        if recorder is None:
            return
        for path, checkpoint in list(recorder.info.checkpoints.items()):
            if path == source or path.startswith(source + os.sep):
                fields = {**checkpoint, "path": scrub(target) + path[len(source) :]}
                fields.pop("renamed_from", None)
                renamed = {} if is_copy else {"renamed_from": path}
                recorder.event("checkpoint", **fields, **renamed)

    def loaded(self, path: str, weights: Iterable[Any]) -> None:
        """Remember a file that the script loads before its first step."""
        self._loaded.append((path, _storages(weights)))
        self._share()

    def restored(self, weights: Iterable[Any]) -> None:
        """Note the files whose weights the script puts into a model before its first step."""
        storages = _storages(weights)
        self._restored.update(path for path, own in self._loaded if not storages.isdisjoint(own))
        self._share()

    def in_use(self) -> list[Checkpoint]:
        """Return the log's checkpoints that the script may go on from."""
        recorder, settings = self._log.open(), self._log.settings
        facts, known = recorder.info.facts, list(recorder.info.checkpoints.values())
        loaded = {path for path, _ in self._loaded}
        if facts["world_size"] > 1:
            for note in settings.folder.glob("*.loaded"):
                loaded.update(settings.read_note(note.name, []))
        if loaded and facts["rank"] and (first := rank_path(recorder.writer.path, 0)).exists():
            known += RunInfo.of(scan(first)).checkpoints.values()
        restored = [each for path in self._restored for each in _matches(path, known)]
        return restored or [each for path in loaded for each in _matches(path, known)]

    def _share(self) -> None:
        if find_rank()[1] > 1:  # One rank may load for all, and then broadcast the weights.
            paths = self._restored or {path for path, _ in self._loaded}
            self._log.settings.write_note(f"{os.getpid()}.loaded", list(paths))


def _storages(weights: Iterable[Any]) -> "WeakSet[Any]":
    """Refer to tensors by their storages, since torch cannot swap a tensor that has a weakref."""
    storages: WeakSet[Any] = WeakSet()
    for weight in weights:
        with suppress(AttributeError, RuntimeError):  # A module has none, nor has a sparse tensor.
            storages.add(weight.untyped_storage())
    return storages


def _identify(path: str) -> Checkpoint | None:
    """Return the size and checksum of a file, or of a distributed checkpoint's folder."""
    with suppress(OSError):
        is_folder = os.path.isdir(path)
        file = Path(path, ".metadata") if is_folder else Path(path)
        if file.is_file():  # Reading a pipe would take the script's data.
            size = file.stat().st_size
            with file.open("rb") as stream:
                stream.seek(max(size - _END_BYTES, 0))
                checksum = zlib.crc32(stream.read(_END_BYTES))
            if is_folder:
                size = sum(part.stat().st_size for part in Path(path).iterdir())
            return {"bytes": size, "checksum": checksum}
    return None


def _matches(path: str, known: list[Checkpoint]) -> Iterator[Checkpoint]:
    """Yield the checkpoint that a file is, also if it was copied or moved while no run was live."""
    if known and (found := _identify(path)):
        alike = [each for each in known if found.items() <= each.items()]
        same = [each for each in alike if os.path.realpath(each["path"]) == os.path.realpath(path)]
        # Two safetensors files end alike if their last weights are frozen, so the path decides.
        if len({each["step"] for each in same or alike}) == 1:
            yield (same or alike)[0]
