"""Finds the runs that have saved a checkpoint, by its content."""

import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from explog.logging_core.analysis.search import Logs, find_runs
from explog.logging_core.errors import LogError
from explog.logging_core.log.checksums import identify, is_same
from explog.logging_core.log.entries import Event
from explog.logging_core.log.events import Checkpoint, checked
from explog.logging_core.log.paths import run_files
from explog.logging_core.log.reader import RunReader

# torch writes a zip file, and formerly a pickle. In a safetensors file, JSON follows its length.
_BEGINNINGS = (b"PK\x03\x04", b"\x80\x02")
_SAFETENSORS = b'\0\0\0\0{"'
# A folder with more entries is a data set.
_MAX_ENTRIES = 1000


@dataclass(frozen=True)
class Origin:
    file: str
    log: str
    step: int | None
    saved_as: str
    abandoned: bool
    """Whether the run was later resumed from an earlier step."""


def checkpoints_at(path: Path) -> list[Path]:
    """Return the path if it is a checkpoint, or the checkpoints that lie directly in it."""
    if _is_checkpoint(path):
        return [path]
    with suppress(OSError), os.scandir(path) as entries:
        return sorted(filter(_is_checkpoint, map(Path, islice(entries, _MAX_ENTRIES))))
    return []


def origins_of(files: list[Path], folders: Iterable[Path]) -> list[Origin]:
    """Look below the folders, and in those above the files. The latest run comes first."""
    wanted = {file: found for file in files if (found := identify(str(file)))}
    above = (log for folder in files[0].resolve().parents for log in folder.glob("*.log"))
    runs = (run for run in find_runs([*folders, *above]) if isinstance(run, Logs))
    origins: dict[tuple[str, Path], tuple[float, Origin]] = {}
    for log in (log for run in runs for log in run.files):
        with suppress(OSError, ValueError, LogError):  # It is empty, gone or no log of ours.
            for started, origin in _saved_by(log, wanted):
                origins.setdefault((origin.file, Path(origin.log).resolve()), (started, origin))
    return [origin for _, origin in sorted(origins.values(), key=lambda each: -each[0])]


def _is_checkpoint(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(10)
            return head.startswith(_BEGINNINGS) or head.endswith(_SAFETENSORS)
        return (path / ".metadata").is_file()
    return False


def _saved_by(log: Path, wanted: dict[Path, Checkpoint]) -> Iterator[tuple[float, Origin]]:
    """Yield the run's start, with each of the wanted files that it has saved."""
    with log.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as data:
        if all(data.find(b"%d" % each["checksum"]) < 0 for each in wanted.values()):
            return  # Most logs are not worth parsing.
    reader = RunReader(log)
    events = (e for e in reader.update() if isinstance(e, Event) and e.kind == "checkpoint")
    saves = [checked(Checkpoint, event.fields) for event in events]
    info, first = reader.info, next(iter(run_files(log).values()))
    kept = [*info.checkpoints.values(), *info.replaced]
    for file, found in wanted.items():
        if same := [saved for saved in saves if is_same(found, saved, file.is_dir())]:
            here = [saved for saved in same if saved.get("path") == os.path.abspath(file)]
            saved = (here or same)[-1]
            is_kept = any(is_same(found, each, file.is_dir()) for each in kept)
            origin = Origin(
                str(file),
                os.path.relpath(first),
                saved.get("step"),
                saved.get("path", ""),
                not is_kept,
            )
            yield info.facts.get("start_time", 0.0), origin
