"""Gives one sink the rows of a log that it lacks, and keeps its position."""

import time
import zlib
from pathlib import Path
from typing import Any

from explog.logging_core.delivery.contained import ContainedSink
from explog.logging_core.delivery.cursor import SinkCursor
from explog.logging_core.delivery.external_logger import Alert
from explog.logging_core.delivery.ranks import SEGMENT
from explog.logging_core.delivery.spec import SinkSpec, names_its_destination
from explog.logging_core.delivery.steps import SinkSteps
from explog.logging_core.delivery.stream import Item
from explog.logging_core.errors import ExplogError
from explog.logging_core.logfile.entries import Cells, Event
from explog.logging_core.logfile.format import ELAPSED
from explog.logging_core.logfile.info import RunInfo

# A sink that buffers is flushed after this much, which is therefore the most that a crash repeats.
BATCH_ROWS, BATCH_SECONDS = 1000, 1.0


class BusyError(ExplogError):
    """Another process is delivering the same log to the same destination."""


class SinkFeeder:
    """Call `claim` with the log's first event, `take` with each later item, and then `end`.

    The sink is started only once there is something to tell it.
    """

    def __init__(
        self, log: Path, spec: SinkSpec, again: bool = False, can_restart: bool = False
    ) -> None:
        self.spec = spec
        self.info = RunInfo()
        remedy = f"to send the rest: {spec.sync_command(log)}"
        self.sink = ContainedSink(None, spec.name, remedy, can_restart)
        self.rows = self.sent = self.replaced = 0
        """How many rows were read, reached the sink, and were left out for the later ones."""
        self._steps = SinkSteps()
        self._log, self._again = log, again
        self._cursor: SinkCursor
        self._args: dict[str, Any] | None = None
        self._elapsed = 0.0
        self._batch = self._batch_sent = 0
        """How many rows were taken since the last flush, and how many of them the sink got."""
        self._batch_arrived = True
        self._batch_limit = 1
        self._batch_due = 0.0

    def claim(self, start: Event) -> None:
        """Take the destination's position, or raise `BusyError`."""
        self.info.add(start)
        cls, keywords = self.spec.load()
        source, _, name = self.spec.target.rpartition(":")
        shown = {k: sorted(v) if isinstance(v, set | frozenset) else v for k, v in keywords.items()}
        # `slack.py:Slack`, `./slack.py:Slack` and `slack:Slack` are one sink.
        module = Path(source).stem if source.endswith(".py") else source.rpartition(".")[2]
        destination = repr((module, name, sorted(shown.items())))
        if names_its_destination(cls):
            with self.sink.set_up:
                self.sink.sink = self.spec.create()
                destination = str(self.sink.sink.destination)
        self._cursor = self._acquire(destination)

    def take(self, item: Item) -> None:
        if isinstance(item, dict):
            self._take_row(item)
        elif item is None:  # The reader has caught up with a live log.
            if self.info.end is None:
                self._start()
            if time.monotonic() >= self._batch_due:
                self._flush()
        elif isinstance(item, Event) and item.kind == "alert":
            self._take_alert(Alert(item.fields))
        elif isinstance(item, Event):
            self.info.add(item)
            self._steps.note(item)
            if self._args is not None and self._args != self.info.sink_args():
                self._args = self.info.sink_args()
                self.sink.update_runtime_args(self._args)

    def move_to(self, log: Path) -> None:
        """Take note of where the log is now."""
        self._log = log
        self._cursor.move_to(log)

    def end(self, status: str | None, exit_code: int | None) -> None:
        """Say how the run ended, if that is known, and close the sink, unless both were done."""
        state = f"segment {self.info.segments}: {status}"
        if "tags" in self.info.facts:  # `explog tag` may change them after the end.
            state += f", tags {zlib.crc32(ascii(self.info.tags).encode())}"
        if self._args is not None or self._cursor.closed != state:
            self._start()
            self._flush()
            told = status is None or self.sink.set_status(status, exit_code)
            if self.sink.close() and told:
                self._cursor.closed = state
                self._cursor.save()
        self._cursor.release()

    def abandon(self) -> None:
        """Close the sink before the end of the log."""
        if self._args is not None:
            self._flush()
            self.sink.close()
        self._cursor.release()

    def _acquire(self, destination: str) -> SinkCursor:
        run, rank = str(self.info.facts.get("experiment_id")), self.info.facts.get("rank", 0)
        cursor = SinkCursor(self._log, run, rank, destination)
        if not cursor.acquire(self._again):
            raise BusyError(
                f"{self._log.name} is already being sent to the sink {self.spec.name}; "
                "wait for that to end"
            )
        return cursor

    def _start(self) -> None:
        if self._args is not None:
            return
        self._args = self.info.sink_args()
        if "source" not in self.info.facts:  # The reader of another tool's log has done so.
            self._steps.look_ahead(self._log)
        if self.sink.failed:  # Its constructor has raised.
            return
        with self.sink.set_up:
            if self.sink.sink is None:
                self.sink.sink = self.spec.create()
            self.sink.set_runtime_args(self._args)
            self._batch_limit = BATCH_ROWS if hasattr(self.sink.sink, "flush") else 1
            if not self.sink.failed and names_its_destination(type(self.sink.sink)):
                # Set-up may have changed it: W&B turns to a folder when its server is down.
                actual = str(self.sink.sink.destination)
                if actual != self._cursor.destination:
                    self._cursor.release()
                    self._cursor = self._acquire(actual)

    def _take_row(self, cells: Cells) -> None:
        self._elapsed = float(cells.get(ELAPSED, self._elapsed))
        if self._args is None and self._cursor.lacks(self.rows):
            self._start()
        stays = self._steps.place(cells, self.info.wall_time(self._elapsed))
        if self.sink.set_up.failed or not self._cursor.lacks(self.rows):
            self._flush()
            self.rows += 1
            return
        if stays:
            self._batch_arrived &= self._steps.send(self.sink)
        self._batch_sent += stays
        self.replaced += not stays
        self._batch += 1
        self.rows += 1
        if self._batch >= self._batch_limit or time.monotonic() >= self._batch_due:
            self._flush()

    def _take_alert(self, alert: Alert) -> None:
        # Several ranks may report the same thing.
        key = f"{alert.pop(SEGMENT, self.info.segments)} {alert.get('kind')} {alert.get('step')}"
        if key not in self._cursor.alerts:
            self._start()  # It may turn to another destination, with another cursor.
            self._flush()
            if key not in self._cursor.alerts and self.sink.attempt("alert", alert):
                self._cursor.alerts.append(key)
                self._cursor.save()

    def _flush(self) -> None:
        """Flush the rows since the last time. They count as sent only if no call failed."""
        if self._batch:
            arrived = self.sink.attempt("flush") and self._batch_arrived
            self._cursor.record(self.rows - self._batch, self.rows, arrived)
            self.sent += self._batch_sent if arrived else 0
            self._batch, self._batch_sent, self._batch_arrived = 0, 0, True
            self._batch_due = time.monotonic() + BATCH_SECONDS
