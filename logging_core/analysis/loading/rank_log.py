"""Turns the entries of one file into its rows and its steps."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from explog.logging_core.analysis.loading import blocks, counts
from explog.logging_core.analysis.loading.store import Store
from explog.logging_core.analysis.table import Table
from explog.logging_core.log import step_axis
from explog.logging_core.log.entries import Cells, Damage, Entry, Event, Rows
from explog.logging_core.log.format import encode_row
from explog.logging_core.log.info import RunInfo
from explog.logging_core.log.scanner import CUT_OFF

# Small blocks are joined up to this size, because each call to polars has a fixed cost.
_BLOCK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class RankLog:
    """What one file holds."""

    path: Path
    info: RunInfo
    status: str
    damage: Counter[str]
    rows: Table
    """Every row in the order of the file, except those that a later segment has redone."""
    steps: Table
    """One row for each step, in order."""
    starts: tuple[int, ...]
    """The first step of each segment."""
    notes: tuple[str, ...]


class RankLoader:
    """Takes a file's entries as they come, and can give the log so far at any time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._info = RunInfo()
        self._damage: Counter[str] = Counter()
        self._torn = False
        self._store = Store()
        self._step_events: list[tuple[int, Event]] = []
        self._blocks: list[Rows] = []
        self._names: set[str] = set()
        self._depth = 0.0
        """The bytes in one column of `_blocks`, to tell their size once padded to all `_names`."""
        # A long file is read on while polars parses the block before.
        self._parser = ThreadPoolExecutor(1)
        self._parsing: Future[blocks.Parsed] | None = None

    def add(self, entry: Entry | Cells | pl.DataFrame) -> None:
        """Take what `read_parsed` or `Follower.poll` yields."""
        self._torn = isinstance(entry, Damage) and entry.reason == CUT_OFF
        if isinstance(entry, Event):
            self._info.add(entry)
            if entry.kind in step_axis.EVENTS:
                self._parse()
                self._step_events.append((self._store.height, entry))
        elif isinstance(entry, Damage):
            self._damage[entry.reason] += 1
        elif isinstance(entry, Rows):
            self._add_rows(entry)
        elif isinstance(entry, pl.DataFrame):
            self._parse()
            self._store.append(entry.to_dict())
        elif entry:
            self._add_rows(Rows(tuple(entry), encode_row(entry.values())))

    def log(self) -> RankLog:
        self._parse()
        info = replace(self._info)
        status, damage = info.status(self._path), self._damage.copy()
        if self._torn and status == "running":
            damage -= Counter([CUT_OFF])  # That row is being written.
        elif self._torn and status == "finished":
            status = "incomplete"
        rows, starts, notes = counts.resolve_restarts(self._store.table(), self._step_events)
        return RankLog(self._path, info, status, damage, rows, counts.by_step(rows), starts, notes)

    def _add_rows(self, rows: Rows) -> None:
        depth = len(rows.data) / max(len(rows.columns), 1)
        if self._blocks and rows.columns != self._blocks[-1].columns:
            width = len(self._names) + len(set(rows.columns) - self._names)
            if (self._depth + depth) * width >= _BLOCK_BYTES:
                self._parse()
        if not self._blocks or rows.columns != self._blocks[-1].columns:
            self._names.update(rows.columns)
        self._blocks.append(rows)
        self._depth += depth
        if self._depth * len(self._names) >= _BLOCK_BYTES:
            self._keep_parsed(self._parser.submit(blocks.parse, self._take_blocks()))

    def _parse(self) -> None:
        """Bring every row so far into the store."""
        self._keep_parsed(None)
        if self._blocks:
            self._keep(blocks.parse(self._take_blocks()))

    def _take_blocks(self) -> list[Rows]:
        taken, self._blocks, self._names, self._depth = self._blocks, [], set(), 0.0
        return taken

    def _keep_parsed(self, following: Future[blocks.Parsed] | None) -> None:
        earlier, self._parsing = self._parsing, following
        if earlier is not None:
            self._keep(earlier.result())

    def _keep(self, parsed: blocks.Parsed) -> None:
        columns, reasons = parsed
        self._store.append(columns)
        self._damage.update(reasons)
