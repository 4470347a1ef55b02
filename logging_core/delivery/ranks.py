"""Merges the other ranks' rows into rank 0's as their files grow, and passes on their alerts."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from explog.logging_core.guard import say
from explog.logging_core.logfile.entries import Cells, Event
from explog.logging_core.logfile.follower import Follower
from explog.logging_core.logfile.format import TIME, TOTAL_INPUTS
from explog.logging_core.logfile.info import RunInfo
from explog.logging_core.logfile.locks import is_live
from explog.logging_core.logfile.merging import merged_row
from explog.logging_core.logfile.moves import LogTracker
from explog.logging_core.logfile.names import run_files
from explog.logging_core.logfile.step_axis import StepAxis

SEGMENT = "segment"
"""The field that is added to another rank's alert, to say in which segment it stands."""
SCOPE = "throughput_of"
"""The runtime argument that tells a sink whose figures it gets."""
# How long a rank's file or next row is waited for. A network file system shows them late.
PATIENCE = 20.0
# Up to this many ranks' files are kept open, to be found again if their folder is renamed.
_MAX_HELD_FILES = 64
# Opening a rank's file for each single row would be slow.
_ROWS_AHEAD = 64
_ALERT_SECONDS = 1.0

Place = tuple[int, int, int, float]
"""Orders a file's rows: the segment, the resumes in it, the step, and which timed row of it."""


@dataclass
class _RankFile:
    """How far one rank's file has been read."""

    info: RunInfo = field(default_factory=RunInfo)
    axis: StepAxis = field(default_factory=StepAxis)
    resumes: int = 0
    place: Place = (0, 0, 0, 0)
    """That of the latest timed row."""

    def note(self, event: Event) -> None:
        self.info.add(event)
        self.axis.note(event)
        self.resumes = 0 if event.kind == "segment" else self.resumes + (event.kind == "resume")

    def advance(self, row: Cells) -> Place:
        """Return a row's place. One that only carries values comes after the step's timed rows."""
        step = self.axis.place_row(row)
        if TIME not in row:
            return self.info.segments, self.resumes, step, math.inf
        where = (self.info.segments, self.resumes, -1 if self.axis.is_resuming else step)
        self.place = (*where, self.place[3] + 1 if where == self.place[:3] else 0)
        return self.place


@dataclass
class _Peer(_RankFile):
    follower: Follower = field(kw_only=True)
    ahead: deque[tuple[Place, Cells]] = field(default_factory=deque)
    """The timed rows that have been read, and that rank 0 has yet to reach."""
    values: dict[Place, Cells] = field(default_factory=dict)
    total: float = 0
    awaited_since: float | None = None

    def take(self, place: Place) -> Cells:
        """Return the cells at `place`, if there are any, and forget those before it."""
        found = self.values.get(place, {})
        while self.values and (first := next(iter(self.values))) < place:
            del self.values[first]
        while self.ahead and self.ahead[0][0] <= place and place[3] < math.inf:
            at, row = self.ahead.popleft()
            if isinstance(total := row.get(TOTAL_INPUTS), int | float):
                self.total = total
            found = row if at == place else {}
        return found


class Ranks:
    """Reads the other ranks' files in step with rank 0's."""

    def __init__(
        self, log: Path, is_over: Callable[[], bool], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.size = 1
        self._log, self._is_over, self._clock = log, is_over, clock
        self._own = _RankFile()
        self._peers: dict[int, _Peer] = {}
        self._scope: str | None = None
        self._complete = False
        self._alerts: list[Event] = []
        self._alerts_due = 0.0

    def note(self, event: Event) -> None:
        self._own.note(event)
        self.size = self._own.info.facts.get("world_size") or 1

    def add_to(self, row: Cells) -> Iterator[Event | None]:
        """Make a row the whole run's. Yield None to wait, and any events that sinks should get."""
        if TIME in row and self._own.place[0] != self._own.info.segments:
            yield from self._find_peers()
        place = self._own.advance(row)
        if self._complete and self._own.place[0] == place[0]:
            for peer in self._peers.values():
                while self._awaits(peer, place):
                    yield from self.alerts()
                    yield None
            self._merge(row, place)

    def alerts(self, is_last: bool = False) -> Iterator[Event]:
        """Yield the other ranks' new alerts. Call it when rank 0 has nothing new."""
        if is_last or time.monotonic() >= self._alerts_due:
            self._alerts_due = time.monotonic() + _ALERT_SECONDS
            until = (self._own.info.segments + 1, 0, 0, 0) if is_last else self._own.place
            for peer in self._peers.values():
                if is_last or len(peer.ahead) < _ROWS_AHEAD:
                    self._read(peer, until)
        alerts, self._alerts = self._alerts, []
        yield from alerts

    def _find_peers(self) -> Iterator[Event | None]:
        rank, deadline = self._own.info.facts.get("rank", 0), self._clock() + PATIENCE
        while True:
            last = rank != 0 or self._is_over() or self._clock() >= deadline
            files = run_files(self._log)
            self._complete = rank == 0 and files.keys() >= set(range(self.size))
            if self._complete or last:
                break
            yield None
        for other in range(1, self.size if self._complete else 0):
            log = LogTracker(files[other], hold=self.size <= _MAX_HELD_FILES)
            self._peers.setdefault(other, _Peer(follower=Follower(log))).awaited_since = None
        scope = f"all {self.size} ranks" if self._complete else f"rank {rank} of {self.size}"
        if scope != self._scope:
            self._scope = scope
            if not self._complete:
                say(
                    f"sinks get rank {rank}'s figures, not global ones: only {len(files)} of "
                    f"{self.size} ranks' logs are in {self._log.parent}"
                )
            yield Event("args", {"args": {SCOPE: scope}})

    def _awaits(self, peer: _Peer, place: Place) -> bool:
        """Read on in a rank's file, and tell whether its row at `place` may yet come."""
        if peer.place >= place:
            return False
        now = self._clock()
        given_up = peer.awaited_since is not None and now - peer.awaited_since >= PATIENCE
        gone = not given_up and self._is_over() and not is_live(peer.follower.path)
        self._read(peer, place)
        if peer.place >= place:
            return False
        info = peer.info
        ended = info.segments + (info.end is not None or info.exit is not None) > place[0]
        if peer.awaited_since is None:
            peer.awaited_since = now
        return not (given_up or gone or ended)

    def _read(self, peer: _Peer, until: Place) -> None:
        for item in peer.follower.poll():
            if isinstance(item, Event):
                peer.note(item)
                if item.kind == "alert":
                    self._alerts.append(Event("alert", item.fields | {SEGMENT: peer.info.segments}))
            elif isinstance(item, dict) and self._counts_alike(peer):
                peer.awaited_since = None
                if TIME in item:
                    peer.ahead.append((peer.advance(item), item))
                else:
                    peer.values.setdefault(peer.advance(item), {}).update(item)
                if peer.place >= until and len(peer.ahead) >= _ROWS_AHEAD:
                    return

    def _counts_alike(self, peer: _Peer) -> bool:
        # A ModelTrainerLog's counts are its script's own, and cannot be added to captured ones.
        return bool(peer.info.facts.get("joined")) == bool(self._own.info.facts.get("joined"))

    def _merge(self, row: Cells, place: Place) -> None:
        theirs = [cells for peer in self._peers.values() if (cells := peer.take(place))]
        if TIME not in row:  # A step's values may come in several rows, and each is sent once.
            theirs = [{name: cells[name] for name in cells.keys() & row} for cells in theirs]
        own_total = row.get(TOTAL_INPUTS)
        row.update(merged_row([row, *theirs]))
        if isinstance(own_total, int | float):  # A rank that has stopped keeps its share.
            row[TOTAL_INPUTS] = own_total + sum(peer.total for peer in self._peers.values())
