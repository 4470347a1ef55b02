"""Finds what may be runs below folders, for every command that takes one.

A project also holds data sets and environments. Those are known by a few of their entries, so that
a search costs little more than a look at the runs themselves.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from explog.logging_core.importers import COMMON_FILES, ForeignRun, runs_in
from explog.logging_core.log.format import FIXED_COLUMNS
from explog.logging_core.log.locks import state_folder, usual_path
from explog.logging_core.log.paths import LOG_ENDINGS, rank_path

# Line 1 of a log, ours or another tool's. Console output and data sets are never read further.
_OUR_LINE = re.compile(rb"\W*#\s*(?:\{|Namespace\()")
_TABLE_LINE = re.compile(
    rb'(?:.*[,;\t/])?\W*(?:epoch|(?:global_)?step|iter(?:ation)?|total_timesteps)"?'
    rb" *(?:[,;\t]|\s*$)"
    rb'|(?:\[\s*\{[^{}]*|\{.*)"(?:epoch|_?step|iter(?:ation)?|training_iteration)": *\d',
    re.IGNORECASE,
)
_FIRST_LINE_BYTES = 4096
EXPORT_START = re.compile(
    f"(?:run,)?{','.join(FIXED_COLUMNS)}".encode()
    + rb'|\{(?:"run":"(?:[^"\\]|\\.)*",)?"'
    + '":[^,]*,"'.join(FIXED_COLUMNS).encode()
)
"""How the CSV and JSON Lines files of `explog export` begin. No log does."""
# Parquet, and the index that `explog show --media` writes.
_NO_TABLES = (b"PAR1", b"file,name,step,caption")
# In a run's folder, these are logs if they begin as one.
_RUN_FILES = ("log.txt", "metrics.json", "result.json", *COMMON_FILES)

_CODE_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
_ENVIRONMENT_SIGNS = {"pyvenv.cfg", "conda-meta"}
# Below these, a table with a column `step` is data. Some tools do keep their runs there.
_DATA_FOLDERS = {"data", "dataset", "datasets"}
_SAMPLE_ENDINGS = {
    *("jpg", "jpeg", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm", "exr", "dcm", "nii"),
    *("wav", "flac", "mp3", "ogg", "opus", "mp4", "avi", "mkv", "webm", "ply", "obj", "off", "pdb"),
    *("npy", "npz", "mat", "h5", "parquet", "arrow", "tfrecord", "tar", "gz", "xml"),
}
# Further down, and away from `.explog/`, only files with these endings are opened.
_LOG_ENDINGS = {ending[1:] for ending in LOG_ENDINGS}
# After so many files of one ending that are no logs, a folder's others are not opened.
_MOST_MISSES = 50
# If so many of a folder's subfolders, evenly spread, hold only samples, it is a data set.
_PROBES = 16


@dataclass(frozen=True)
class Logs:
    """The files that bear one run's name. `path` is the usual name of rank 0."""

    path: Path
    files: list[Path]


def find_runs(folders: Iterable[Path], known: Container[Path] = ()) -> list[Logs | ForeignRun]:
    """Return what may be runs in these folders and all below them, each once.

    A file in place of a folder stands for itself. Those in `known` are logs, and are not opened.
    """
    search, files = _Search(known), defaultdict(set)
    for path in folders:
        if path.is_dir():
            search.visit(path, is_named=True)
        else:
            files[path.parent].add(path.name)
    for folder, names in files.items():
        search.visit(folder, is_named=True, only=names)
    # Links come last, so that a run keeps its own path, and never lead back above themselves.
    for link, is_in_data in search.links:
        if not link.parent.resolve().is_relative_to(link.resolve()):
            search.visit(link, is_in_data=is_in_data)
    runs = _with_one_copy_each(search.found)
    if not search.linked_files:
        return runs
    by_target: dict[str, Logs | ForeignRun] = {}
    for found in sorted(runs, key=lambda found: found.path in search.linked_files):
        by_target.setdefault(os.path.realpath(found.path), found)
    return list(by_target.values())


def _with_one_copy_each(found: list[Logs | ForeignRun]) -> list[Logs | ForeignRun]:
    """Several sinks may have copied one log, which may be gone."""
    copies = [run for run in found if isinstance(run, ForeignRun) and run.copy_of]
    best = {run.copy_of: run.path for run in sorted(copies, key=lambda run: run.fidelity)}
    spare = {run.path for run in copies}.difference(best.values())
    return [run for run in found if run.path not in spare] if spare else found


class _Search:
    def __init__(self, known: Container[Path]) -> None:
        self.found: list[Logs | ForeignRun] = []
        self.links: list[tuple[Path, bool]] = []
        self.linked_files: set[Path] = set()
        self._known = known
        self._seen: set[tuple[int, int]] = set()

    def visit(
        self,
        folder: Path,
        is_named: bool = False,
        is_in_data: bool = False,
        only: Container[str] = (),
    ) -> bool:
        """Take the runs in and below a folder. Tell whether it holds samples and no run."""
        before = len(self.found)
        try:
            state = folder.stat()
            if (state.st_dev, state.st_ino) in self._seen:
                return False
            self._seen.update([] if only else [(state.st_dev, state.st_ino)])
            with os.scandir(folder) as scan:
                entries = {entry.name: entry for entry in scan if entry.name[0] != "."}
            entries = {name: entries[name] for name in entries if name in only} if only else entries
            if not is_named and not _ENVIRONMENT_SIGNS.isdisjoint(entries):
                return False
            names = sorted(
                name
                for name, entry in entries.items()
                if _ending(name) not in _SAMPLE_ENDINGS or _is_folder(entry)
            )
            foreign, taken = runs_in(folder, names)
        except OSError:
            if is_named:
                raise
            return False
        self.found += foreign
        passed = {*taken, *_CODE_FOLDERS}
        left = [entries[name] for name in names if name not in passed]
        files = [entry for entry in left if not _is_folder(entry)]
        self.found += self._logs(folder, files, is_named, is_in_data or bool(foreign))
        data = self._visit_inner(folder, list(filter(_is_folder, left)), is_in_data)
        samples = len(entries) - len(names) + data
        return len(self.found) == before and 2 * samples >= len(entries) > 0

    def _visit_inner(self, folder: Path, inner: list[os.DirEntry[str]], is_in_data: bool) -> int:
        """Visit subfolders, and return how many of them hold samples and no run."""

        def holds_samples(entry: os.DirEntry[str]) -> bool:
            path, is_data = folder / entry.name, is_in_data or entry.name.lower() in _DATA_FOLDERS
            if entry.is_symlink():
                self.links.append((path, is_data))
            return not entry.is_symlink() and self.visit(path, is_in_data=is_data)

        places = {n * (len(inner) - 1) // (_PROBES - 1) for n in range(_PROBES if inner else 0)}
        probes = [holds_samples(inner[place]) for place in sorted(places)]
        rest = [entry for place, entry in enumerate(inner) if place not in places]
        if not all(probes):
            return sum(probes) + sum(map(holds_samples, rest))
        for entry in rest:
            if _has_state(folder / entry.name):
                holds_samples(entry)
        return len(inner)

    def _logs(
        self, folder: Path, files: list[os.DirEntry[str]], is_named: bool, is_strict: bool
    ) -> Iterator[Logs]:
        """Yield a folder's logs. With `is_strict`, a table needs a name that tools use."""
        by_name = defaultdict(list)
        if not is_named:  # A folder with such a log is one run, and its other tables are parts.
            common = {entry.name: entry for entry in files if entry.name in _RUN_FILES}
            tables = (common[name] for name in reversed(_RUN_FILES) if name in common)
            if table := next((each for each in tables if _is_log(each, takes_tables=True)), None):
                by_name[folder / table.name], is_strict = [folder / table.name], True
        misses, hits = Counter[str](), {"log"}
        opens_any = is_named or (bool(files) and _has_state(folder))
        for entry in files:
            ending, is_common = _ending(entry.name), entry.name in _RUN_FILES
            is_likely = ending in hits or misses[ending] < _MOST_MISSES
            if not (is_named if is_common else is_likely and (opens_any or ending in _LOG_ENDINGS)):
                continue
            path = folder / entry.name
            if (self._known and path in self._known) or _is_log(
                entry, takes_tables=is_named or not is_strict
            ):
                hits.add(ending)
                by_name[rank_path(path, 0) if ".rank" in entry.name else usual_path(path)] += [path]
                if entry.is_symlink():
                    self.linked_files.add(path)
            else:
                misses[ending] += 1
        return (Logs(first, paths) for first, paths in by_name.items())


def _ending(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def _has_state(folder: Path) -> bool:
    """Tell whether explog has written a log in this folder."""
    return os.path.isdir(state_folder(folder / "any.log"))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # A link may be a loop.


def _is_log(entry: os.DirEntry[str], takes_tables: bool) -> bool:
    if not (os.path.isfile(entry) if entry.is_symlink() else entry.is_file()):
        return False
    try:
        with open(entry.path, "rb", buffering=0) as file:
            start = file.read(_FIRST_LINE_BYTES).replace(b"\0", b"")
    except OSError:
        return entry.name.endswith(".log")  # So that it is reported.
    line = start.partition(b"\n")[0]
    line = start if line.strip() == b"[" else line  # An indented JSON list.
    if _OUR_LINE.match(line):
        return True
    if not takes_tables or EXPORT_START.match(line) or line.startswith(_NO_TABLES):
        return False
    return entry.name.endswith(COMMON_FILES) or bool(_TABLE_LINE.match(line))
