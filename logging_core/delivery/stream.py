"""A run as its sinks see it: rank 0's events and rows, with the other ranks' merged in."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from explog.logging_core.guard import say
from explog.logging_core.importers import is_as_written, open_reader, run_files
from explog.logging_core.log.entries import Cells, Damage, Event
from explog.logging_core.log.format import ELAPSED, STEP, TIME, TOTAL_INPUTS
from explog.logging_core.log.locks import is_live
from explog.logging_core.log.paths import LogTracker
from explog.logging_core.log.reader import RunInfo, RunReader
from explog.logging_core.log.step_axis import StepAxis, final_step, merged_row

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
# Another rank's values go alone once the run is this far past them, and rank 0 has not logged them.
_LAG_SECONDS = 1.0
_MAX_REMEMBERED_STEPS = 10_000

Place = tuple[int, int, int, float]
"""Orders a file's rows: the segment, the resumes in it, the step, and which timed row of it."""

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class RankValues:
    """The values of a step that only other ranks have logged."""

    cells: Cells
    step: int


@dataclass
class _RankFile:
    """How far one rank's file has been read."""

    reader: RunReader
    axis: StepAxis = field(default_factory=StepAxis)
    resumes: int = 0
    place: Place = (0, 0, 0, 0)
    """That of the latest timed row."""

    @property
    def info(self) -> RunInfo:
        return self.reader.info

    def note(self, event: Event) -> None:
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
    ahead: deque[tuple[Place, Cells]] = field(default_factory=deque)
    """The timed rows that have been read, and that rank 0 has yet to reach."""
    values: dict[Place, tuple[int, Cells]] = field(default_factory=dict)
    """The values of each step that have not been passed on, with the number of their last row."""
    last_values: Place = (0, 0, 0, 0)
    events: deque[tuple[Place, Event]] = field(default_factory=deque)
    """The checkpoints and media that have not been passed on."""
    total: float = 0
    elapsed: float = 0
    """The rank's own time at the row that rank 0 has reached."""
    awaited_since: float | None = None

    def add(self, row: Cells) -> None:
        place = self.advance(row)
        if TIME in row:
            self.ahead.append((place, row))
        else:
            self.values[place] = self.axis.row - 1, self.values.pop(place, (0, {}))[1] | row
            self.last_values = place

    def has_passed(self, place: Place) -> bool:
        """Tell whether all its rows up to `place` have been read."""
        if place[3] < math.inf:
            return self.place >= place
        # Values may be given for a step that the training will never reach.
        lead = _elapsed(self.ahead[-1][1]) - _elapsed(self.ahead[0][1]) if self.ahead else 0
        return max(self.place, self.last_values) > place or lead > PATIENCE

    def take(self, place: Place) -> Cells:
        """Return the cells at `place`, if there are any, and forget the timed rows before it."""
        found = self.values.get(place, (0, {}))[1]
        while self.ahead and self.ahead[0][0] <= place and place[3] < math.inf:
            at, row = self.ahead.popleft()
            if isinstance(total := row.get(TOTAL_INPUTS), int | float):
                self.total = total
            found, self.elapsed = row if at == place else {}, _elapsed(row)
        return found


class Ranks:
    """Reads the other ranks' files in step with rank 0's."""

    def __init__(
        self,
        reader: RunReader,
        is_over: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._is_over, self._clock = is_over, clock
        self._own = _RankFile(reader)
        self._peers: dict[int, _Peer] = {}
        self._scope: str | None = None
        self._complete = False
        self._searched = (0, 0.0)
        """The segment in which the ranks' files were last looked for, and the time."""
        self._own_keys: dict[Place, set[str]] = {}
        self._last: tuple[Place, float] = ((0, 0, 0, 0), 0)
        """The place and the time of rank 0's latest row."""
        self._alerts: list[Event] = []
        self._alerts_due = 0.0

    @property
    def size(self) -> int:
        return self._own.info.facts.get("world_size") or 1

    @property
    def _log(self) -> Path:
        return self._own.reader.path

    def note(self, event: Event) -> None:
        self._own.note(event)

    def add_to(self, row: Cells) -> Iterator[Event | None]:
        """Make a row the whole run's. Yield None to wait, and any events that sinks should get."""
        if self._own.place[0] != self._own.info.segments:
            yield from self._find_peers(is_timed=TIME in row)
        place = self._own.advance(row)
        self._last = place, _elapsed(row)
        if self._complete:
            # The others log the values of an earlier step when rank 0 does, too.
            until = place if TIME in row else max(place, (*self._own.place[:3], math.inf))
            for peer in self._peers.values():
                while self._awaits(peer, until):
                    yield from self.alerts()
                    yield None
            self._merge(row, place)

    def due(self) -> Iterator[RankValues | Event]:
        """Yield the other ranks' own values and events that follow rank 0's latest row.

        The files alone decide that, and no clock, so that a later delivery finds the same order.
        """
        place, own_elapsed = self._last
        has_steps = self._own.place[0] == place[0]
        for peer in self._peers.values():
            until = (peer.elapsed if has_steps else own_elapsed) - _LAG_SECONDS
            while peer.values:
                at, (_, cells) = next(iter(peer.values.items()))
                if at[0] > place[0] or _elapsed(cells) > until or not (has_steps or at < place):
                    break
                yield from self._alone(at)
            while peer.events and peer.events[0][0] < self._own.place:
                yield peer.events.popleft()[1]

    def rest(self, before: int) -> Iterator[RankValues | Event]:
        """Do as `due` for all that is left of the segments before this one, which have ended."""
        end = (before, 0, 0, 0)
        for peer in self._peers.values():
            self._read(peer, end)
        for peer in self._peers.values():
            for at in [at for at in peer.values if at < end]:
                yield from self._alone(at)
            while peer.events and peer.events[0][0] < end:
                yield peer.events.popleft()[1]

    def has_ended(self) -> bool:
        return bool(self._peers) and (self._own.info.end is not None or not is_live(self._log))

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

    def _find_peers(self, is_timed: bool) -> Iterator[Event | None]:
        """Look for the ranks' files. Until the first step, a rank need not have one."""
        now, segment = self._clock(), self._own.info.segments
        is_retry = self._searched[0] == segment and not is_timed
        if is_retry and (self._complete or now - self._searched[1] < _LAG_SECONDS):
            return
        rank, deadline = self._own.info.facts.get("rank", 0), now + PATIENCE
        while True:
            last = is_retry or rank != 0 or self._is_over() or self._clock() >= deadline
            files = run_files(self._log)
            self._complete = rank == 0 and files.keys() >= set(range(self.size))
            if self._complete or last:
                break
            yield None
        self._searched = segment, now
        for other in range(1, self.size if self._complete else 0):
            if other not in self._peers:
                self._peers[other] = _Peer(self._reader_of(files[other]))
            self._peers[other].awaited_since = None
        scope = f"all {self.size} ranks" if self._complete else f"rank {rank} of {self.size}"
        if scope != self._scope and (self._complete or is_timed):
            self._scope = scope
            if not self._complete:
                say(
                    f"sinks get rank {rank}'s figures, not global ones: only {len(files)} of "
                    f"{self.size} ranks' logs are in {self._log.parent}"
                )
            yield Event("args", {"args": {SCOPE: scope}})

    def _reader_of(self, path: Path) -> RunReader:
        if is_as_written(path):
            return RunReader(LogTracker(path, hold=self.size <= _MAX_HELD_FILES))
        return open_reader(path)

    def _awaits(self, peer: _Peer, place: Place) -> bool:
        """Read on in a rank's file, and tell whether its row at `place` may yet come."""
        if peer.has_passed(place):
            return False
        now = self._clock()
        given_up = peer.awaited_since is not None and now - peer.awaited_since >= PATIENCE
        gone = not given_up and self._is_over() and not is_live(peer.reader.path)
        self._read(peer, place)
        if peer.has_passed(place):
            return False
        info = peer.info
        ended = info.segments + (info.end is not None or info.exit is not None) > place[0]
        if peer.awaited_since is None:
            peer.awaited_since = now
        return not (given_up or gone or ended)

    def _read(self, peer: _Peer, until: Place) -> None:
        for count, item in enumerate(peer.reader.items()):
            if isinstance(item, Event):
                peer.note(item)
                if item.kind == "alert":
                    self._alerts.append(Event("alert", item.fields | {SEGMENT: peer.info.segments}))
                elif item.kind in ("checkpoint", "media"):
                    if item.kind == "media":
                        item.fields["rank"] = peer.info.facts.get("rank", 0)
                    peer.events.append((max(peer.place, (peer.info.segments, 0, -1, 0)), item))
            elif isinstance(item, dict) and self._counts_alike(peer):
                peer.awaited_since = None
                peer.add(item)
                if count >= _ROWS_AHEAD and peer.has_passed(until):
                    return

    def _alone(self, place: Place) -> Iterator[RankValues]:
        """Take the other ranks' values at `place`, and yield those that rank 0 has not logged."""
        own_keys, rows, step = self._own_keys.get(place, set()) - {STEP, ELAPSED}, [], None
        for peer in self._peers.values():
            number, cells = peer.values.pop(place, (0, {}))
            if cells and (found := final_step(peer.axis.rewinds, number, place[2])) is not None:
                rows.append({name: cell for name, cell in cells.items() if name not in own_keys})
                step = found
        if step is not None and (row := merged_row(rows)).keys() - {STEP, ELAPSED}:
            yield RankValues(row, step)

    def _counts_alike(self, peer: _Peer) -> bool:
        # A ModelTrainerLog's counts are its script's own, and cannot be added to captured ones.
        return bool(peer.info.facts.get("joined")) == bool(self._own.info.facts.get("joined"))

    def _merge(self, row: Cells, place: Place) -> None:
        theirs = [cells for peer in self._peers.values() if (cells := peer.take(place))]
        if TIME not in row:  # A step's values may come in several rows, and each is sent once.
            theirs = [{name: cells[name] for name in cells.keys() & row} for cells in theirs]
            self._own_keys.setdefault(place, set()).update(row)
            if len(self._own_keys) > _MAX_REMEMBERED_STEPS:
                del self._own_keys[next(iter(self._own_keys))]
        own_total = row.get(TOTAL_INPUTS)
        row.update(merged_row([row, *theirs]))
        if isinstance(own_total, int | float):  # A rank that has stopped keeps its share.
            row[TOTAL_INPUTS] = own_total + sum(peer.total for peer in self._peers.values())


def _elapsed(row: Cells) -> float:
    return float(row.get(ELAPSED, 0.0))


Item = Event | Cells | RankValues | Damage | None
"""None says that nothing is new, and that the stream is about to wait."""


def replay(log: Path) -> Iterator[Item]:
    """Yield what any log holds now, beginning with its `start` event."""
    reader = open_reader(log)
    return _with_all_ranks(reader, reader.items(), lambda: True)


def follow(log: LogTracker, is_over: Callable[[], bool]) -> Iterator[Item]:
    """Yield what a log holds and gets, until `is_over` or until another run takes its name."""
    reader = RunReader(log)
    return _with_all_ranks(reader, _growing(reader, is_over), is_over)


def _growing(reader: RunReader, is_over: Callable[[], bool]) -> Iterator[Item]:
    while True:
        last = is_over()  # Asked first, so that the update after it misses nothing.
        yield from reader.items()
        if reader.superseded or (last and not reader.at_hole):
            return
        yield None
        time.sleep(POLL_SECONDS)


def _with_all_ranks(
    reader: RunReader, items: Iterable[Item], is_over: Callable[[], bool]
) -> Iterator[Item]:
    ranks = Ranks(reader, is_over)
    for item in items:
        if item is None:
            yield from ranks.alerts()
        elif isinstance(item, Event):
            if item.kind == "segment":
                yield from ranks.rest(before=reader.info.segments)
            ranks.note(item)
        elif isinstance(item, dict) and ranks.size > 1:
            for news in ranks.add_to(item):
                yield news
                if news is None:
                    time.sleep(POLL_SECONDS)
            yield item
            yield from ranks.due()
            continue
        yield item
    if ranks.has_ended():
        yield from ranks.rest(before=reader.info.segments + 1)
    yield from ranks.alerts(is_last=True)
