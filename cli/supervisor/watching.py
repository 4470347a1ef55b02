"""Applies the summary's rules to a run while it goes on.

The rules need polars, which takes more memory than all the rest of explog. So they are imported
only once a run no longer `looks_healthy`.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from explog.cli.supervisor.alerts import KINDS
from explog.logging_core.log.entries import Cells, Event, Rows
from explog.logging_core.log.events import BUG_KINDS
from explog.logging_core.log.format import STEP, TIME, encode_row
from explog.logging_core.log.paths import LogTracker, rank_path
from explog.logging_core.log.reader import RunReader
from explog.logging_core.log.step_axis import begins_job
from explog.logging_core.names import is_held_out, is_loss
from explog.logging_core.ranking import loss_column

if TYPE_CHECKING:
    from explog.logging_core.analysis.findings import Finding
    from explog.logging_core.analysis.run import RankLog

# Of more ranks, the first and the last are followed. A pipeline has its loss on the last.
_MOST_RANKS = 8
# A rank may open its log when the first has ended its own, and gone on to a sweep's next run.
_LATEST_RUNS = 2
# The pause between two applications of the rules is chosen so that they take this share of a core.
_CPU_SHARE = 0.01
# The rules judge a run by how it ends, and a run that goes on may recover: from a spike of the
# loss, or from a gradient that overflowed. Memory also grows for a while as caches fill.
_LASTING_STEPS = 20
_LASTING_GROWTH = 1.5
_LASTING_SECONDS = 300
_LONG_PAUSE_FACTOR = 10

# The rules divide a run into 20 parts to find trends, for which so many rows are plenty.
_MOST_ROWS = 1000
_FIRST_ROWS, _LATEST_ROWS = 50, 16
_MOST_PINNED = 8 * _LATEST_ROWS
# NaN, a number and NaN again are what tells a placeholder from a fault.
_MOST_CHANGES = 3

# What a healthy run stays within. Each is less than the least that a rule takes for a fault.
_HEALTHY_JUMP, _HEALTHY_RISE, _HEALTHY_NOISE = 0.4, 1.1, 3
_HEALTHY_BYTES, _HEALTHY_GROWTH = 40e6, 0.08
_MEMORY = ("sys/rss_bytes", "sys/gpu_memory_bytes")
_STRETCHES, _SHORTEST_STRETCH, _SETTLING = 20, 5, 0.2


class WatchedRun:
    """Gives each kind of finding once, when it has lasted. A stall is given each time."""

    def __init__(self, stall_after: float) -> None:
        self.logs: dict[int, ThinnedLog] = {}
        self._stall_after = stall_after
        self._since: dict[object, tuple[int, float]] = {}
        """The step and the time at which each of the present findings first held."""
        self._given: set[object] = set()
        self._due = 0.0
        self._has_seen_end = False

    def poll(self, now: float, is_last: bool = False) -> "list[Finding]":
        logs = dict(sorted(self.logs.items()))
        for log in logs.values():
            log.poll()
        has_news = any(log.has_news for log in logs.values()) or bool(self._since)
        # The end is news too: a loss that was given time to recover has had it.
        has_news |= is_last and not self._has_seen_end
        self._has_seen_end = is_last
        is_due = is_last or now >= self._due or any(log.is_urgent for log in logs.values())
        if not (has_news and is_due):
            return []
        began = time.process_time()
        # The mean of several ranks has less noise than any of them, and so shows a smaller rise.
        if len(logs) == 1 and not self._since and logs[min(logs)].looks_healthy():
            self._due = now + (time.process_time() - began) / _CPU_SHARE
            return []
        from explog.logging_core.analysis.loading import combine
        from explog.logging_core.analysis.summary import summarize

        began = time.process_time()
        ranks = ((number, log.log(has_ended=is_last)) for number, log in logs.items())
        summary = summarize(combine(ranks, len(logs) == 1))
        self._due = now + (time.process_time() - began) / _CPU_SHARE
        found = {(f.kind, f.kind == "stall" and f.step): f for f in reversed(summary.findings)}
        new = {k: f for k, f in found.items() if f.kind in KINDS and k not in self._given}
        self._since = {key: self._since.get(key, (summary.steps, now)) for key in new}
        lasting = []
        for key, finding in reversed(new.items()):
            step, moment = self._since[key]
            if is_last and finding.kind in ("diverged", "non_finite"):
                step = finding.step or step  # It may have held long before this look.
            if self._has_lasted(finding, step, summary.steps, now - moment):
                self._given.add(key)
                del self._since[key]
                lasting.append(self._with_caveat(finding))
        return lasting

    def _has_lasted(self, finding: "Finding", first_step: int, step: int, seconds: float) -> bool:
        from explog.logging_core.analysis.stats import PAUSES

        if finding.kind == "stall":
            # A slow start, evaluation, checkpoint or profile is no stall once it has ended.
            at = finding.step or 0
            is_pause = at <= 1 or finding.phase in PAUSES or self._is_profiled(at)
            return not is_pause or seconds >= _LONG_PAUSE_FACTOR * self._stall_after
        if finding.kind == "memory_growth":
            return step >= _LASTING_GROWTH * first_step or seconds >= _LASTING_SECONDS
        is_a_loss = finding.kind == "non_finite" and is_loss(finding.metric or "")
        return is_a_loss or finding.kind in BUG_KINDS or step >= first_step + _LASTING_STEPS

    def _is_profiled(self, step: int) -> bool:
        first, last = self.logs[min(self.logs)].info.facts.get("profiled_steps") or (1, -1)
        return bool(first <= step <= last + 1)

    def _with_caveat(self, finding: "Finding") -> "Finding":
        stride = max(log.stride for log in self.logs.values())
        if stride == 1 or finding.kind in ("stall", *BUG_KINDS):
            return finding
        return replace(
            finding, evidence=f"{finding.evidence} Of older steps, 1 in {stride:,} counts."
        )


class Watch:
    """Follows the logs that the supervisor's own processes write."""

    def __init__(self, stall_after: float) -> None:
        self._stall_after = stall_after
        self._runs: dict[Path, WatchedRun] = {}
        self._ended: set[Path] = set()

    def poll(self, is_last: bool = False) -> Iterator[dict[str, Any]]:
        """Yield each new alert, with the path of the log that it belongs in."""
        past = list(self._runs)[:-_LATEST_RUNS]
        for name, run in list(self._runs.items()):
            first = run.logs[min(run.logs)]
            has_ended = all(log.info.job.exit or log.info.job.end for log in run.logs.values())
            for finding in run.poll(time.monotonic(), is_last or has_ended):
                from explog.logging_core.analysis.summary import as_json

                yield {"log": str(first.reader.path), "finding": as_json(finding)}
            if has_ended and name in past:
                self._ended.add(name)  # The trials of a sweep must not pile up.
                del self._runs[name]

    def add(self, log: Path, rank: int) -> None:
        if (name := rank_path(log, 0)) not in self._ended:
            logs = self._runs.setdefault(name, WatchedRun(self._stall_after)).logs
            logs[rank] = logs.get(rank) or ThinnedLog(log)
            if len(logs) > _MOST_RANKS:
                del logs[sorted(logs)[_MOST_RANKS // 2]]


class ThinnedLog:
    """The present segment of a growing log, in a bounded number of rows.

    Older rows are merged, each column keeping its last value. The first and the latest rows stay as
    they are, and so do those that led up to a column's first changes between numbers and NaN.
    """

    def __init__(self, path: Path) -> None:
        self.reader = RunReader(LogTracker(path, hold=False))
        self.info = self.reader.info
        self.has_news = self.is_urgent = False
        self._begin_segment()

    def poll(self) -> None:
        for item in self.reader.update():
            self.has_news = True
            if isinstance(item, Event):
                self.is_urgent |= item.kind in ("stall", "bug")
                if begins_job(item):  # What went wrong before a restart is no news.
                    self._begin_segment()
            elif isinstance(item, Rows):
                for row in self._needed(item).decode():
                    if isinstance(row, dict):
                        self._add(row)

    def looks_healthy(self) -> bool:
        """Tell whether no rule could find a fault. In doubt the answer is no."""
        rows = self._look()
        if self._changes or self.info.stalls or self.info.bugs:
            return False
        names = dict.fromkeys(name for row in rows for name in row)
        loss = loss_column(name for name in names if not is_held_out(name))
        settled = _SETTLING * max((_step(row) for row in rows if TIME in row), default=0)
        later = [row for row in rows if _step(row) >= settled]
        has_grown = any(_has_grown(_numbers(later, name)) for name in _MEMORY)
        return not (has_grown or _has_risen(_numbers(rows, loss)))

    def log(self, has_ended: bool = False) -> "RankLog":
        from explog.logging_core.analysis.loading import RankLoader

        rows = self._look()
        names = tuple(dict.fromkeys(name for row in rows for name in row))
        log = RankLoader(self.reader).add(Rows(names, encode_row(map(r.get, names))) for r in rows)
        return replace(log, status="incomplete" if has_ended else "running")

    def _look(self) -> list[Cells]:
        self.has_news = self.is_urgent = False
        return [row for row, _ in (*self._older, *self._latest)]

    def _begin_segment(self) -> None:
        self.stride, self._pinned = 1, 0
        self._older: list[tuple[Cells, bool]] = []
        self._latest: deque[tuple[Cells, bool]] = deque()
        """Each row, and whether it is pinned: kept as it is for good."""
        self._changes: dict[str, int] = {}
        """How often a column has changed between numbers and NaN. It is odd while it has NaN."""
        self.info.stalls.clear()
        self.info.bugs.clear()

    def _needed(self, rows: Rows) -> Rows:
        """Skip rows that `_merge` would overwrite, since decoding is most of the cost.

        Of each `stride` rows the last of each shape stays, told by its number of empty cells.
        """
        if self.stride == 1 or b"nan" in rows.data or b"inf" in rows.data:
            return rows
        records = rows.records()
        gaps = (record.split(b",").count(b"") for record in records[:-_LATEST_ROWS])
        last = {(index // self.stride, empty): index for index, empty in enumerate(gaps)}
        kept = [*(records[index] for index in sorted(last.values())), *records[-_LATEST_ROWS:]]
        return Rows(rows.columns, b"\n".join(kept) + b"\n")

    def _add(self, row: Cells) -> None:
        self._latest.append((row, len(self._older) < _FIRST_ROWS))
        new = [name for name, value in row.items() if self._is_change(name, value)]
        if new and (self._pinned < _MOST_PINNED or any(map(is_loss, new))):
            self._changes |= {name: self._changes.get(name, 0) + 1 for name in new}
            self._pinned += len(self._latest)
            self._latest = deque((each, True) for each, _ in self._latest)
            self.is_urgent = True
        if len(self._latest) > _LATEST_ROWS:
            self._merge(*self._latest.popleft())
        if len(self._older) > _MOST_ROWS + self._pinned:
            rows, self._older, self.stride = self._older, [], 2 * self.stride
            for each in rows:
                self._merge(*each)

    def _is_change(self, name: str, value: object) -> bool:
        changes, is_nan = (
            self._changes.get(name, 0),
            type(value) is float and not math.isfinite(value),
        )
        return is_nan != changes % 2 and changes < _MOST_CHANGES and value is not None

    def _merge(self, row: Cells, is_pinned: bool) -> None:
        last, was_pinned = self._older[-1] if self._older else (row, True)
        if is_pinned or was_pinned or self._bucket(last) != self._bucket(row):
            self._older.append((row, is_pinned))
        else:  # An untimed row may be out of order, so a timed row keeps its own step.
            last |= row if TIME in row or TIME not in last else row | {STEP: last.get(STEP, 0)}

    def _bucket(self, row: Cells) -> float:
        return abs(_step(row)) // self.stride


def _step(row: Cells) -> float:
    return float(row.get(STEP) or 0)


def _numbers(rows: list[Cells], name: str | None) -> list[float]:
    return [cell for row in rows if isinstance(cell := row.get(name or ""), int | float)]


def _has_grown(memory: list[float]) -> bool:
    least = min(memory, default=0)
    return len(memory) > 2 and max(memory) - least > max(_HEALTHY_BYTES, _HEALTHY_GROWTH * least)


def _has_risen(losses: list[float]) -> bool:
    """Tell whether a loss was ever far above its start, or now lies above its best level."""
    if len(losses) < 2:
        return False
    if max(losses) - losses[0] > _HEALTHY_JUMP * abs(losses[0]):
        return True
    size = len(losses)
    count = min(_STRETCHES, size // _SHORTEST_STRETCH) if size >= 2 * _SHORTEST_STRETCH else size
    levels = [median(losses[size * i // count : size * (i + 1) // count]) for i in range(count)]
    end, best = levels[-1], min(levels)
    noise = median(abs(later - earlier) for earlier, later in pairwise(losses))
    return end > _HEALTHY_RISE * best and end - best > _HEALTHY_NOISE * noise
