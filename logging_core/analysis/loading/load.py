"""Loads a run from the logs of its ranks, one at a time."""

from collections.abc import Callable, Iterable
from pathlib import Path

from explog.logging_core.analysis.loading.merging import Merger, aligned
from explog.logging_core.analysis.loading.rank_log import RankLoader, RankLog
from explog.logging_core.analysis.rank import Rank, rank_of
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.table import Table
from explog.logging_core.analysis.timings import PAUSES
from explog.logging_core.importers import read_parsed
from explog.logging_core.log import format as fmt
from explog.logging_core.log.paths import run_files

# A rank that pauses this many times as long as the mean rank does so for all of them.
_LONE_PAUSE_FACTOR = 1.5


def load(path: Path, track: Callable[[list[int]], Iterable[int]] = iter) -> Run:
    """Return the run that the log at `path` belongs to. `track` may wrap its ranks in a bar."""
    files = run_files(path)
    logs = ((rank, _read(files[rank])) for rank in track(list(files)))
    return combine(logs, alone=len(files) == 1)


def combine(logs: Iterable[tuple[int, RankLog]], alone: bool) -> Run:
    """Make a run of ranks and their logs, given in order. `alone` says that there is just one."""
    ranks = []
    groups: dict[bool, _Group] = {}
    for number, log in logs:
        ranks.append(rank := rank_of(number, log, alone))
        joined = bool(log.info.facts.get("joined")) and fmt.TIME in log.steps.names
        if joined in groups:
            groups[joined].add(rank, log)
        else:
            groups[joined] = _Group(rank, log)
    return groups[max(groups)].run(tuple(ranks))


def _read(path: Path) -> RankLog:
    loader = RankLoader(path)
    for entry in read_parsed(path):
        loader.add(entry)
    return loader.log()


class _Group:
    """Ranks whose rows mean the same, and so can be merged."""

    def __init__(self, rank: Rank, log: RankLog) -> None:
        self._ranks = [rank]
        self._first = log
        self._starts = set(log.starts)
        self._merger = Merger()
        self._eval_rank = (rank, log.steps)

    def add(self, rank: Rank, log: RankLog) -> None:
        if len(self._ranks) == 1:
            self._merger.add(self._first.steps)
        self._merger.add(log.steps)
        self._ranks.append(rank)
        self._starts.update(log.starts)
        if _paused(rank) > _paused(self._eval_rank[0]):
            self._eval_rank = (rank, log.steps)

    def run(self, everyone: tuple[Rank, ...]) -> Run:
        ranks, starts = tuple(self._ranks), tuple(sorted(self._starts))
        if len(ranks) == 1:
            return Run(everyone, ranks, self._first.steps, self._first.rows, starts)
        steps = self._merger.table()
        return Run(everyone, ranks, steps, steps, starts, self._with_eval_ranks_times(steps))

    def _with_eval_ranks_times(self, steps: Table) -> Table | None:
        rank, own = self._eval_rank
        if _paused(rank) * len(self._ranks) <= _LONE_PAUSE_FACTOR * sum(map(_paused, self._ranks)):
            return None
        own = aligned(own, steps[fmt.STEP])
        times = (name for name in steps.names if name == fmt.TIME or fmt.column_phase(name))
        return steps.replace({name: own[name] for name in times})


def _paused(rank: Rank) -> float:
    return sum(rank.phases[phase].total for phase in PAUSES if phase in rank.phases)
