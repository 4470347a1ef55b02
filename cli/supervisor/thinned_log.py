"""Follows a log of any length in bounded memory, for the alerts."""

import math
from collections import deque
from dataclasses import replace
from pathlib import Path

from explog.logging_core.analysis.loading.rank_log import RankLoader, RankLog
from explog.logging_core.log.entries import Cells, Event, Rows
from explog.logging_core.log.follower import Follower
from explog.logging_core.log.format import STEP, TIME
from explog.logging_core.log.info import RunInfo
from explog.logging_core.log.meanings import LOSS

# The rules divide a run into 20 parts to find trends, for which so many rows are plenty.
_MOST_ROWS = 1000
_FIRST_ROWS, _LATEST_ROWS = 50, 16
_MOST_PINNED = 8 * _LATEST_ROWS
# NaN, a number and NaN again are what tells a placeholder from a fault.
_MOST_CHANGES = 3


class ThinnedLog:
    """The present segment of a growing log, in a bounded number of rows.

    Older rows are merged, each column keeping its last value. The first and the latest rows stay as
    they are, and so do those that led up to a column's first changes between numbers and NaN.
    """

    def __init__(self, path: Path) -> None:
        self.follower = Follower(path)
        self.info = RunInfo()
        self.has_news = self.is_urgent = False
        self._begin_segment()

    def poll(self) -> None:
        for item in self.follower.entries():
            self.has_news = True
            if isinstance(item, Event):
                self.info.add(item)
                self.is_urgent |= item.kind == "stall"
                if item.kind == "segment":  # What went wrong before a restart is no news.
                    self._begin_segment()
            elif isinstance(item, Rows):
                for row in self._needed(item).decode():
                    if isinstance(row, dict):
                        self._add(row)

    def log(self, has_ended: bool = False) -> RankLog:
        self.has_news = self.is_urgent = False
        loader = RankLoader(self.follower.path)
        rows = [row for row, _ in (*self._older, *self._latest)]
        empty = dict.fromkeys(name for row in rows for name in row)
        for row in rows:  # Rows of one shape are parsed in one call.
            loader.add(empty | row)  # type: ignore[arg-type]
        return replace(
            loader.log(), info=self.info, status="incomplete" if has_ended else "running"
        )

    def _begin_segment(self) -> None:
        self.stride, self._pinned = 1, 0
        self._older: list[tuple[Cells, bool]] = []
        self._latest: deque[tuple[Cells, bool]] = deque()
        """Each row, and whether it is pinned: kept as it is for good."""
        self._changes: dict[str, int] = {}
        """How often a column has changed between numbers and NaN. It is odd while it has NaN."""
        self.info.stalls.clear()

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
        if new and (self._pinned < _MOST_PINNED or any(map(LOSS.match, new))):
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
        return abs(float(row.get(STEP) or 0)) // self.stride
