"""The runs below some folders, each read only when it has changed.

Their figures are cached: beside each of our logs, and for other tools' runs in the user's cache
folder. An entry holds the size, inode and change time of the run's files, as they were before they
were read, and counts only while all are the same.
"""

import json
import os
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from explog.logging_core.analysis.copies import without_copies
from explog.logging_core.analysis.judging import Choice, Judge
from explog.logging_core.analysis.listed import ListedRun, Load, has_successor, read_listed
from explog.logging_core.analysis.search import Logs, find_runs
from explog.logging_core.errors import LogError
from explog.logging_core.importers import ForeignRun, run_files
from explog.logging_core.log.locks import (
    ignore_in_git,
    is_live,
    is_restarting,
    side_file,
    side_name,
)
from explog.logging_core.log.paths import located
from explog.logging_core.log.record import digest_of, mode_for_copy, restrict

# Another release may draw other figures from the same log.
_INSTALLED = os.stat(Path(__file__).with_name("listed.py")).st_mtime_ns
# Older entries in the user's cache are deleted. One that is still needed is then made again.
_KEPT_SECONDS = 30 * 86400

Stamp = list[object]
Found = Logs | ForeignRun
Track = Callable[[list[Found]], Iterable[Found]]
"""Goes through the runs that have to be read, and may show how far it has come."""


class Listing:
    """The runs in and below some folders. Each update reads only those that have changed."""

    def __init__(self, folders: Sequence[Path], load: Load | None = None) -> None:
        self.folders, self._load = folders, load
        self.problems: list[str] = []
        """Why any log could not be read in the last update, unless a listed run wrote it."""
        self._kept: dict[Path, tuple[Stamp, list[ListedRun]]] = {}

    def update(self, track: Track = iter, again: Container[str] = ()) -> list[ListedRun]:
        """Return the runs by path.

        One that has not changed is the same object as before, unless its path is in `again`.
        """
        found = find_runs(self.folders, known=self._kept)
        earlier, kept, stamps = self._kept, {}, {}
        problems: dict[Path, str] = {}
        for each in found:
            with _noting(problems, each.path):
                stamp = _stamp(each)
                old_stamp, runs = earlier.get(each.path, (None, []))
                runs = runs if stamp == old_stamp else _recalled(each, stamp)
                if runs and runs[0].path not in again and _are_current(each, runs):
                    kept[each.path] = stamp, runs
                else:
                    stamps[each.path] = stamp
        for each in track([each for each in found if each.path in stamps]):
            with _noting(problems, each.path):
                kept[each.path] = stamps[each.path], _read(each, stamps[each.path], self._load)
        self._kept = kept
        origins = {f.path: f.copy_of for f in found if isinstance(f, ForeignRun) and f.copy_of}
        originals = (runs for path, (_, runs) in kept.items() if path not in origins)
        ids = {run.experiment_id for runs in originals for run in runs}
        copies = {path for path, origin in origins.items() if origin in ids}
        runs = [run for path, (_, runs) in kept.items() if path not in copies for run in runs]
        own = {table for run in runs for table in run.traces["tables"]}
        self.problems = [why for path, why in problems.items() if os.path.abspath(path) not in own]
        return sorted(without_copies(runs), key=lambda run: run.path)


@contextmanager
def _noting(problems: dict[Path, str], path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:  # It has just been moved or deleted.
        pass
    except (LogError, OSError) as error:
        problems[path] = str(error)


def judged_by(choice: Choice, run: ListedRun, shows_others: bool) -> ListedRun:
    """Return a run's figures if the user's choice decides. Its log is read only if need be."""
    if choice.column not in run.metrics:
        return run
    if run.directions.get(choice.column) == choice.direction:
        judge = Judge({}, choice)
        if choice.column == run.result or judge.deciding(run.metrics) != choice.column:
            return run
        if not shows_others and all(map(judge.has_own_best, run.at_best)):
            return replace(run, result=choice.column, at_best={})
    fields = cached(run, f"judged by {choice}", lambda: vars(read_listed([Path(run.path)], choice)))
    return ListedRun(**fields)


def cached(run: ListedRun, question: str, answer: Callable[[], Any]) -> Any:
    """Return plain JSON about a run, from the user's cache for as long as the run is unchanged."""
    if run.status == "running":
        return answer()
    # Of a run that is more than one file, its figures stand in for the state of the others.
    files = [Path(run.path)] if os.path.isfile(run.path) else []
    entry = _user_entry(f"{run.path}:{_digest(question)}")
    stamp = [*stamp_of(files), _digest(repr(run))]
    if (value := _kept(entry, stamp)) is None:
        _keep_for_user(entry, stamp, value := answer())
    return value


def remember(first: Path, stamp: Stamp, runs: Sequence[ListedRun]) -> None:
    """Keep the runs of one name for later listings, if the folder allows it.

    A live run is not kept, since it changes when its process dies, while its files do not.
    """
    if not runs or any(run.status == "running" for run in runs):
        return
    records = [vars(run) | {"path": Path(run.path).name} for run in runs]
    if runs[0].source:
        _keep_for_user(_user_entry(first), stamp, records)
        return
    with suppress(OSError):
        (entry := side_file(first, "listed")).parent.mkdir(exist_ok=True)
        ignore_in_git(entry)
        restrict(entry, mode_for_copy(located(first), entry.parent))
        entry.write_text(json.dumps([stamp, records]))


def _user_entry(path: Path | str) -> Path:
    """Another tool's folders stay as they are. MLflow would take `.explog/` for an experiment."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "explog", _digest(os.path.abspath(path)))


def _digest(text: str) -> str:
    return digest_of(text.encode(errors="backslashreplace"))


def _keep_for_user(entry: Path, stamp: Stamp, value: object) -> None:
    with suppress(OSError):
        entry.parent.mkdir(0o700, parents=True, exist_ok=True)
        entry.write_text(json.dumps([stamp, value]))
        _prune(entry.parent, day=int(time.time()) // 86400)


@cache  # Once a day in a process.
def _prune(folder: Path, day: int) -> None:
    for entry in folder.iterdir():
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
                entry.unlink()


def _kept(entry: Path | str, stamp: Stamp) -> Any:
    """Return what was kept under this stamp, or None. Half an entry is no JSON, and so none."""
    with suppress(OSError, ValueError, TypeError), open(entry, "rb", buffering=0) as file:
        kept_stamp, value = json.loads(file.read())
        return value if kept_stamp == stamp else None
    return None


def _recalled(found: Found, stamp: Stamp) -> list[ListedRun]:
    """Return the runs as they were kept, or raise the error that reading them gave."""
    first, folder = found.path, os.path.dirname(found.path)
    kept = _kept(side_name(first, "listed"), stamp) or _kept(_user_entry(first), stamp)
    if isinstance(kept, dict) and kept.get("path") == str(first):
        raise LogError(str(kept.get("problem")))
    with suppress(TypeError, LookupError):
        return [ListedRun(**run | {"path": os.path.join(folder, run["path"])}) for run in kept]
    return []


def _stamp(found: Found) -> Stamp:
    return stamp_of(found.files) if isinstance(found, Logs) else [_INSTALLED, *found.stamp]


def stamp_of(files: Sequence[Path]) -> Stamp:
    states = ((file.name, file.stat()) for file in sorted(files))
    return [_INSTALLED, *([name, s.st_size, s.st_ino, s.st_ctime_ns] for name, s in states)]


def _are_current(found: Found, runs: Sequence[ListedRun]) -> bool:
    """Tell whether runs whose files have not changed are otherwise as they were, too."""
    if any(run.replaced and not has_successor(Path(run.path), run.name) for run in runs):
        return False
    if any(run.status == "running" for run in runs):
        return isinstance(found, Logs) and any(map(is_live, found.files))
    return isinstance(found, ForeignRun) or not is_restarting(found.path)


def _read(found: Found, stamp: Stamp, load: Load | None) -> list[ListedRun]:
    files = found.files if isinstance(found, Logs) else [found.path]
    try:
        runs = [read_listed(own, load=load) for own in _by_run(files)]
    except LogError as error:
        if not isinstance(error.__context__, OSError):  # That may pass while the files stay.
            problem = {"path": str(found.path), "problem": str(error)}
            _keep_for_user(_user_entry(found.path), stamp, problem)
        raise
    remember(found.path, stamp, runs)
    return runs


def _by_run(paths: list[Path]) -> Iterator[list[Path]]:
    """Yield the files of each run by rank, since an earlier run may have left ranks behind."""
    while paths:
        files = list(run_files(paths[0]).values()) if len(paths) > 1 else paths
        yield files
        paths = [path for path in paths if path not in files]
