"""Logs the checkpoints that the script saves, and knows them again when it loads one."""

import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from explog.logging_core.capture.process_log import ProcessLog
from explog.logging_core.logfile.entries import Event
from explog.logging_core.logfile.info import RunInfo
from explog.logging_core.logfile.names import rank_path
from explog.logging_core.logfile.scanner import scan
from explog.logging_core.masking import scrub
from explog.logging_core.runs.launchers import find_rank

Checkpoint = dict[str, Any]
"""The fields of a `checkpoint` event."""

# A file of torch's ends in the checksums of all its parts, so its end tells it from any other.
_END_BYTES = 65_536
# A script may load any number of data files before it trains, but its checkpoint comes late.
_MAX_LOADED = 64


class Checkpoints:
    def __init__(self, log: ProcessLog) -> None:
        self._log = log
        self._loaded: deque[tuple[str, WeakValueDictionary[int, Any]]] = deque(maxlen=_MAX_LOADED)
        """The files that were loaded, each with some of the weights that it gave, by their ids."""
        self._restored: set[str] = set()
        """Those whose weights went into a model. The script may only have looked at the others."""

    def saved(self, path: str, step: int) -> None:
        if found := _identify(path):
            self._write({"path": scrub(path), "step": step, **found})

    def moved(self, source: str, target: str, is_copy: bool) -> None:
        """Follow a file, or a folder with checkpoints in it, to a new name."""
        recorder, source = self._log.recorder, scrub(source)
        for path, checkpoint in list(recorder.info.checkpoints.items()) if recorder else ():
            if path == source or path.startswith(source + os.sep):
                fields = {**checkpoint, "path": scrub(target) + path[len(source) :]}
                fields.pop("renamed_from", None)
                self._write(fields if is_copy else fields | {"renamed_from": path})

    def loaded(self, path: str, weights: Iterable[Any]) -> None:
        """Take a file that the script loads before its first step."""
        self._loaded.append((path, WeakValueDictionary({id(each): each for each in weights})))
        self._share()

    def restored(self, weights: Iterable[Any]) -> None:
        """Take the weights that the script puts into a model before its first step."""
        ids = set(map(id, weights))
        self._restored.update(path for path, own in self._loaded if not ids.isdisjoint(own))
        self._share()

    def in_use(self) -> list[Checkpoint]:
        """Return the log's checkpoints that the script may go on from."""
        recorder = self._log.open()
        facts, known = recorder.info.facts, list(recorder.info.checkpoints.values())
        loaded = {path for path, _ in self._loaded}
        if facts["world_size"] > 1:
            for note in self._log.settings.folder.glob(self._note("*").name):
                loaded.update(map(os.fsdecode, note.read_bytes().split(b"\0")))
        if loaded and facts["rank"]:
            known += _checkpoints_in(rank_path(recorder.writer.path, 0))
        restored = [each for path in self._restored for each in _matches(path, known)]
        return restored or [each for path in loaded for each in _matches(path, known)]

    def _share(self) -> None:
        if find_rank()[1] > 1:  # One rank may load for all, and then broadcast the weights.
            paths = self._restored or {path for path, _ in self._loaded}
            with suppress(OSError):
                self._note(os.getpid()).write_bytes(b"\0".join(map(os.fsencode, paths)))

    def _write(self, checkpoint: Checkpoint) -> None:
        recorder = self._log.open()
        recorder.writer.event("checkpoint", **checkpoint)
        recorder.info.add(Event("checkpoint", checkpoint))

    def _note(self, pid: int | str) -> Path:
        return self._log.settings.folder / f"{pid}.loaded"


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
        # Files of safetensors can end alike, in weights that are frozen.
        if len({each["step"] for each in same or alike}) == 1:
            yield (same or alike)[0]


def _checkpoints_in(log: Path) -> list[Checkpoint]:
    return list(RunInfo.of(scan(log)).checkpoints.values()) if log.exists() else []
