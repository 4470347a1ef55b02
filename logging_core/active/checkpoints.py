"""Logs the checkpoints that the script saves, and goes on from the step of one that it loads."""

import math
import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakSet

from explog.logging_core.active.run import ActiveRun
from explog.logging_core.errors import LogError
from explog.logging_core.log import format as fmt
from explog.logging_core.log.checksums import alike, identify, identify_bytes
from explog.logging_core.log.events import Checkpoint
from explog.logging_core.log.paths import located, rank_path
from explog.logging_core.log.reader import RunInfo, RunReader
from explog.logging_core.masking import scrub
from explog.logging_core.runs.launchers import find_rank

# A script may load any number of data files before it trains, but its checkpoint comes late.
_MAX_LOADED = 64


class Checkpoints:
    def __init__(self, run: ActiveRun) -> None:
        assert run.record is not None
        self._run, self._settings = run, run.record.settings
        self._loaded: deque[tuple[str, WeakSet[Any]]] = deque(maxlen=_MAX_LOADED)
        """The files that were loaded, each with the storages of some of its weights."""
        self._restored: set[str] = set()
        """Those whose weights went into a model. The script may only have looked at the others."""
        self._last_restored: list[str] = []
        self._folders: deque[str] = deque(maxlen=_MAX_LOADED)
        self._found: dict[str, list[Checkpoint]] = {}
        """Which of the log's checkpoints each of them is."""
        self._of_first_rank: RunInfo | None = None
        self._unplaced: Checkpoint | None = None
        self._opened: str | None = None
        """Bytes that wait for their file, and a file that waits for its bytes."""

    def saved(self, path: str, step: int, fingerprints: Iterable[float]) -> None:
        if found := identify(path):
            self._log(path, Checkpoint(step=step, fingerprints=sorted(fingerprints)) | found)

    def serialized(self, data: bytes, step: int, fingerprints: Iterable[float]) -> None:
        """Take weights as bytes. The script opens their file just before, or after."""
        saved = Checkpoint(step=step, fingerprints=sorted(fingerprints))
        self._unplaced = saved | identify_bytes(data)
        if (path := self._opened) and os.path.isfile(path) and not os.path.getsize(path):
            self.will_write(path)

    def will_write(self, path: str) -> None:
        """Take a safetensors file that the script opens itself."""
        saved, self._unplaced, self._opened = self._unplaced, None, path
        if saved:
            self._opened = None
            self._log(path, saved)

    def _log(self, path: str, saved: Checkpoint) -> None:
        self._run.open().event("checkpoint", **Checkpoint(path=scrub(path)) | saved)

    def moved(self, source: str, target: str, is_copy: bool) -> None:
        """Follow a file, or a folder with checkpoints in it, to a new name."""
        run, source = self._run, scrub(source)
        if not run.is_open:
            return
        for path, checkpoint in list(run.info.checkpoints.items()):
            if path == source or path.startswith(source + os.sep):
                fields = {**checkpoint, "path": scrub(target) + path[len(source) :]}
                fields.pop("renamed_from", None)
                renamed = {} if is_copy else {"renamed_from": path}
                run.event("checkpoint", **fields, **renamed)

    def loaded(self, path: str, weights: Iterable[Any]) -> None:
        """Remember a file that the script loads before its first step."""
        self._loaded.append((path, _storages(weights)))
        self._found.pop(path, None)
        self._share()

    def opened_folder(self, folder: str) -> None:
        """Remember a folder from which the script loads a model before its first step."""
        self._folders.append(folder)

    def restored(self, weights: Iterable[Any]) -> None:
        """Note the files whose weights the script puts into a model before its first step."""
        storages = _storages(weights)
        self._last_restored = [path for path, own in self._loaded if not storages.isdisjoint(own)]
        self._restored.update(self._last_restored)
        self._share()

    def logs(self) -> list[RunInfo]:
        """Return this rank's events and rank 0's. Looking at them must not open a log."""
        run = self._run
        if run.is_open and not (run.opened_at.has_rows and run.info.job.facts["rank"]):
            return [run.info]
        if self._of_first_rank is None:
            self._of_first_rank = RunInfo()
            first = rank_path(run.writer.path, 0) if run.is_open else Path(self._settings.log)
            with suppress(OSError, LogError):
                self._of_first_rank = RunReader(located(first)).skip_rows()
        return [run.info, self._of_first_rank] if run.is_open else [self._of_first_rank]

    def known(self) -> list[Checkpoint]:
        """Return the run's checkpoints: this rank's, and those that rank 0 has saved before."""
        return [each for info in self.logs() for each in info.checkpoints.values()]

    def step_in_use(self) -> int | None:
        """Return the step of the checkpoint that a script which has yet to train is using."""
        steps = {each["step"] for path in self._files_in_use() for each in self._matches(path)}
        return steps.pop() if len(steps) == 1 else None

    def overwritten(self) -> str | None:
        """Return the file in use, if it has a checkpoint's name and no longer its content."""
        for path in self._files_in_use():
            if os.path.exists(path) and not self._matches(path) and _at(path, self.known()):
                return scrub(path)
        return None

    def resume(self) -> None:
        """Go on from the checkpoint that was loaded, or say that the start is unknown."""
        run, self._found = self._run, {}  # It may have been found out before the log was chosen.
        if not run.open().opened_at.has_timed_rows:
            return
        if paths := {each["step"]: each["path"] for each in self._starting_points()}:
            step = max(paths)
            self.resume_after(step, checkpoint=paths[step])
            if len(paths) > 1:
                run.add_note(
                    f"The script loaded checkpoints of several steps, and is taken to go on from "
                    f"the latest, {step:,}. `explog.step(number=N)` says where it resumes."
                )
        else:
            run.add_note(
                f"The script loaded no checkpoint that the log knows, so its steps are counted on "
                f"from {run.opened_at.step:,}. `explog.step(number=N)` says where it resumes."
            )

    def resume_after(self, step: int, **fields: Any) -> None:
        """Number the next step `step + 1`. Readers and sinks drop the earlier rows after `step`."""
        run, progress = self._run.open_to_train(), self._run.opened_at
        if step < progress.step:
            progress.inputs = total_until(run.writer.path, fmt.TOTAL_INPUTS, step)
        elif step > progress.step:
            self._run.add_note(
                f"The log has no row from step {progress.step + 1:,} to {step:,}, "
                f"so the total of samples leaves those out."
            )
        run.step = progress.step = step
        run.event("resume", step=step, inputs=progress.inputs, **fields)

    def _starting_points(self) -> list[Checkpoint]:
        """Return the log's checkpoints that the script may go on from."""
        settings = self._settings
        loaded = {path for path, _ in self._loaded}
        if self._run.open().info.facts["world_size"] > 1:
            for note in settings.folder.glob("*.loaded"):
                loaded.update(settings.read_note(note.name, []))
        restored = [each for path in self._restored for each in self._matches(path)]
        return restored or [each for path in loaded for each in self._matches(path)]

    def _files_in_use(self) -> list[str]:
        """Return those that last went into a model, or were last loaded, or that options name."""
        if self._last_restored:
            return self._last_restored
        if not (names := {os.path.basename(each["path"]) for each in self.known()}):
            return []

        def with_contents(*paths: str) -> list[str]:
            return [*paths, *(os.path.join(path, name) for path in paths for name in names)]

        loaded = ([path] for path, _ in reversed(self._loaded))
        for files in chain(loaded, map(with_contents, reversed(self._folders))):
            # The others are data, or a base model.
            if any(self._matches(path) or _at(path, self.known()) for path in files):
                return files
        assert self._run.record is not None
        return with_contents(*self._run.record.named_paths().values())

    def _matches(self, path: str) -> list[Checkpoint]:
        """Return the checkpoint that a file is, also if it was copied or moved since."""
        if path not in self._found:
            known = self.known()
            found = known and alike(path, known)
            found = found or alike(path, (each for info in self.logs() for each in info.replaced))
            # Weights that stood still were saved alike at several steps, so the path decides.
            found = _at(path, found) or found
            self._found[path] = found[:1] if len({each["step"] for each in found}) == 1 else []
        return self._found[path]

    def _share(self) -> None:
        if find_rank()[1] > 1:  # One rank may load for all, and then broadcast the weights.
            paths = self._restored or {path for path, _ in self._loaded}
            self._settings.write_note(f"{os.getpid()}.loaded", list(paths))


def rounded(norm: float) -> float:
    """Make a fingerprint of a norm, on whose first digits all devices agree. 0 stands for none."""
    return float(f"{norm:.12g}") if math.isfinite(norm) else 0.0


def _storages(weights: Iterable[Any]) -> "WeakSet[Any]":
    """Refer to tensors by their storages, since torch cannot swap a tensor that has a weakref."""
    storages: WeakSet[Any] = WeakSet()
    for weight in weights:
        with suppress(AttributeError, RuntimeError):  # A module has none, nor has a sparse tensor.
            storages.add(weight.untyped_storage())
    return storages


def _at(path: str, known: list[Checkpoint]) -> list[Checkpoint]:
    real, name = os.path.realpath(path), os.path.basename(path)
    named = (each for each in known if os.path.basename(each["path"]) == name)
    return [each for each in named if os.path.realpath(each["path"]) == real]


def total_until(path: Path, column: str, step: int) -> int:
    """Return a running total as of the last row that was written for a step up to `step`."""
    for row in RunReader(path).backwards():
        if isinstance(row, dict) and column in row and int(row.get(fmt.STEP, 0)) <= step:
            return int(row[column])
    return 0
