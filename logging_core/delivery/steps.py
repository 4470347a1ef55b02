"""Applies the rule for steps to the rows on their way to sinks."""

from collections import deque
from contextlib import suppress
from pathlib import Path

from explog.logging_core.delivery.contained import ContainedSink
from explog.logging_core.delivery.external_logger import LogDict
from explog.logging_core.errors import LogError
from explog.logging_core.logfile.entries import Cells, Event, Rows
from explog.logging_core.logfile.format import STEP, is_builtin
from explog.logging_core.logfile.scanner import scan
from explog.logging_core.logfile.step_axis import EVENTS, Rewind, StepAxis, final_step

# A script logs a few values between loading a checkpoint and its first step.
_MAX_EARLY_ROWS = 100

_Placed = tuple[Cells, float, int]
"""A row's cells, its Unix time and its step."""


class SinkSteps:
    """Call `note` with each event of a log. For each row, call `place`, and then `send` it."""

    def __init__(self) -> None:
        self._axis = StepAxis()
        self._events = self._rewinds = 0
        """How many events about steps have been noted, and how many rewinds passed on."""
        self._coming: list[Rewind] = []
        self._early: deque[tuple[int, _Placed]] = deque(maxlen=_MAX_EARLY_ROWS)
        self._row: _Placed = ({}, 0.0, 0)
        self._rewind_to: int | None = None
        self._moved: list[_Placed] = []

    def note(self, event: Event) -> None:
        self._events += event.kind in EVENTS
        self._axis.note(event)

    def catch_up(self, log: Path) -> None:
        """Pass over all that a log holds so far."""
        for entry in scan(log):
            if isinstance(entry, Event):
                self.note(entry)
            for row in entry.decode() if isinstance(entry, Rows) else ():
                if isinstance(row, dict):
                    self._axis.place_row(row)
        self._rewinds = len(self._axis.rewinds)

    def look_ahead(self, log: Path) -> None:
        """Find the rows that later ones replace, since few destinations can drop a row."""
        with suppress(OSError, LogError):  # The log may just have been moved.
            if sum(isinstance(e, Event) and e.kind in EVENTS for e in scan(log)) > self._events:
                (whole := SinkSteps()).catch_up(log)
                self._coming = whole._axis.rewinds

    def place(self, cells: Cells, wall_time: float) -> bool:
        """Take the next row. Return False if a later one is known to replace it."""
        axis, number = self._axis, self._axis.row
        step = final_step(self._coming, number, axis.place_row(cells))
        if step is None:
            return False
        if axis.is_behind and axis.is_resuming:  # A later job's times are not those of this step.
            cells = {name: v for name, v in cells.items() if name == STEP or not is_builtin(name)}
        # A sink that is sent a log from its start may have it from an earlier delivery.
        self._rewind_to, self._moved = 0 if self._rewinds == number == 0 else None, []
        if rewinds := axis.rewinds[self._rewinds :]:
            self._rewinds += len(rewinds)
            self._rewind_to = after = max(min(rewind.step for rewind in rewinds), 0)
            for early, (values, logged_at, was) in self._early:
                if was > after and (now := final_step(rewinds, early, was)) is not None:
                    self._moved.append((values, logged_at, now))
            self._early.clear()
        self._row = (cells, wall_time, step)
        if axis.is_resuming:
            self._early.append((number, self._row))
        return True

    def send(self, sink: ContainedSink) -> bool:
        """Give a sink the row that was placed last. Return False if that failed."""
        rows, arrived = [self._row], True
        if self._rewind_to is not None and hasattr(sink.sink, "rewind"):
            # That also drops what was logged ahead of the first step, so it is sent again.
            rows, arrived = self._moved + rows, sink.attempt("rewind", self._rewind_to)
        for row in rows:
            arrived &= sink.attempt("log", LogDict.of(*row))
        return arrived
