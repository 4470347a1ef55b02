"""Acts on what goes wrong while a run is live: a line, an event in the log, and `--stop-on`."""

import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.guard import Guard, say
from explog.logging_core.log.events import BUG_KINDS
from explog.logging_core.log.format import printable
from explog.logging_core.log.paths import rank_path
from explog.logging_core.log.writer import secondary_writer
from explog.logging_core.threads import start_hidden_thread

KINDS = ("non_finite", "diverged", "stall", "memory_growth", *BUG_KINDS)
GRACE = 60.0
"""The seconds that a script has to save its work after SIGTERM. A hung one may never react."""


def parse_kinds(texts: Collection[str]) -> set[str]:
    kinds = {word.strip().replace("-", "_") for text in texts for word in text.split(",")}
    if unknown := sorted(kinds - {*KINDS}):
        raise UsageError(f"--stop-on has no kind {unknown[0]!r}; choose from {', '.join(KINDS)}")
    return kinds


class Alerts:
    def __init__(self, log: Path, stop_on: Collection[str] = (), pid: int = 0) -> None:
        """`pid` is the command's, to which SIGTERM goes at a finding of a kind in `stop_on`."""
        self.stop_on, self._log, self._pid = stop_on, log, pid
        self.writers: set[int] = set()
        """The ids of the processes that write the run's logs."""
        self.stopped_on: str | None = None
        self.has_failed_run = False
        """Whether a finding in `stop_on` came, even if the command had ended by then."""
        self._has_ended = False
        self._processes: list[Any] = []
        self._deadline = 0.0
        self._has_stalled = False

    def take(self, log: str, finding: dict[str, Any]) -> None:
        kind, path = finding["kind"], Path(log)
        with Guard(f"an alert could not be added to {path.name}"):
            secondary_writer(path).event("alert", **finding)
        # Rank 0 has said its first stall itself.
        if kind != "stall" or finding.get("rank") or self._has_stalled:
            is_first = rank_path(path, 0).name == rank_path(self._log, 0).name
            text = finding["message"] + f" {finding['advice']}" * (kind in BUG_KINDS)
            say(printable(text if is_first else f"{path.name}: {text}"))
        self._has_stalled |= kind == "stall"
        if kind in self.stop_on and not self.has_failed_run:
            self.has_failed_run = True
            outcome = "fails the run" if self._has_ended else "sends SIGTERM to the script"
            say(f"--stop-on {kind} {outcome}")
            if not self._has_ended:
                self._stop(kind)

    def wind_up(self, status: int) -> int:
        """Take the status of a command that has ended, and return the run's."""
        self._has_ended = True
        if self.stopped_on is None:
            return status
        # A shell script dies of SIGTERM without passing it on.
        self._send(signal.SIGTERM)
        while self._alive() and time.monotonic() < self._deadline + 1:
            time.sleep(0.05)
        return status or -signal.SIGTERM

    def _stop(self, kind: str) -> None:
        import psutil

        with suppress(psutil.Error):  # It may have just ended.
            command = psutil.Process(self._pid)
            below = [each for each in command.children(recursive=True) if each.pid in self.writers]
            self._processes, self._deadline = [command, *below], time.monotonic() + GRACE
            self.stopped_on = kind
            command.terminate()
            start_hidden_thread(self._kill_later)

    def _kill_later(self) -> None:
        time.sleep(GRACE)
        if self._alive():
            say(f"the script has not ended {GRACE:.0f} s after SIGTERM, and is killed")
            self._send(signal.SIGKILL)

    def _alive(self) -> list[Any]:
        """Return the processes that still run. psutil knows if an id has gone to another."""
        import psutil

        found = []
        for process in self._processes:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def _send(self, number: int) -> None:
        for process in self._alive():
            with suppress(OSError):
                os.kill(process.pid, number)
