"""Loads runs again and again, and of a live one parses only the rows that are new."""

from pathlib import Path

from explog.logging_core.analysis.loading import RankLoader, combine, load
from explog.logging_core.analysis.run import Run
from explog.logging_core.importers import is_as_written
from explog.logging_core.log.locks import is_live
from explog.logging_core.log.paths import LogTracker, run_files
from explog.logging_core.log.reader import RunReader

# After so many, one read from the start is cheaper than joining their pieces.
MAX_READS = 1000


class Follower:
    def __init__(self) -> None:
        self._live: dict[Path, _LiveRun] = {}

    def load(self, path: Path) -> Run:
        """Return what `loading.load` would."""
        files = run_files(path) if is_as_written(path) else {}
        if not any(map(is_live, files.values())):
            self.forget(path)
            return load(path)
        if path in self._live and self._live[path].reads < MAX_READS:
            run = self._live[path].update(files)
            if self._live[path].is_at(files):
                return run
        self._live[path] = _LiveRun()
        return self._live[path].update(files)

    def forget(self, path: Path) -> None:
        self._live.pop(path, None)


class _LiveRun:
    def __init__(self) -> None:
        self.reads = 0
        self._readers: dict[int, RunReader] = {}
        self._loaders: dict[int, RankLoader] = {}

    def update(self, files: dict[int, Path]) -> Run:
        self.reads += 1
        for rank in files.keys() - self._readers.keys():
            self._readers[rank] = RunReader(LogTracker(files[rank], hold=False))
            self._loaders[rank] = RankLoader(self._readers[rank])
        logs = ((rank, self._loaders[rank].add(self._readers[rank].update())) for rank in files)
        return combine(logs, alone=len(files) == 1)

    def is_at(self, files: dict[int, Path]) -> bool:
        """Tell whether these are still its logs, and not those of a later run of its name."""
        return files == {n: own.path for n, own in self._readers.items() if not own.superseded}
