"""The process of one named sink. It follows the log, and outlives its parent if it has to."""

import faulthandler
import json
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from explog.logging_core.delivery.children import outlast_job_signals, seconds_without_cpu
from explog.logging_core.delivery.feeder import BusyError, SinkFeeder, feed
from explog.logging_core.delivery.limits import Deadline
from explog.logging_core.delivery.processes import JOB
from explog.logging_core.delivery.spec import SinkSpec
from explog.logging_core.delivery.stream import POLL_SECONDS, follow
from explog.logging_core.guard import Guard, say
from explog.logging_core.log.entries import Event
from explog.logging_core.log.moves import LogTracker, path_of

# A sink that never lets go of the interpreter stops the watch too. A timer in C ends it then.
_FROZEN_AFTER = 600
# How often, once the run is over, to try for a destination that another delivery has.
_LAST_CLAIMS = 6


class _Worker:
    def __init__(self, job: dict[str, Any]) -> None:
        self._parent, self._patience = job["parent"], job["patience"]
        # The log may have been renamed while this process started.
        self._log = LogTracker(path_of(job["log_fd"]) or Path(job["log"]))
        with suppress(OSError):
            os.close(job["log_fd"])
        self._socket = socket.socket(fileno=job["socket_fd"])
        self._socket.set_inheritable(False)
        self._feeder = SinkFeeder(self._log.path, SinkSpec(**job["spec"]), "live")
        self._progress = 0

    def deliver(self) -> None:
        read = partial(follow, self._log, self._is_over)
        start = next(filter(None, items := read()), None)
        if not isinstance(start, Event) or not self._claim(start):
            return
        for _ in feed([self._feeder], self._log, items, read, self._status):
            self._progress += 1
            if self._feeder.sink.set_up.failed:
                return

    def watch(self) -> None:
        """Report progress to the parent. Without one, give the sink up as the parent would."""
        deadline, seen = None, 0
        waited = partial(seconds_without_cpu, os.getpid())
        nowhere = os.open(os.devnull, os.O_WRONLY)
        while not (reason := deadline and deadline.overrun()):
            faulthandler.dump_traceback_later(_FROZEN_AFTER, file=nowhere, exit=True)
            time.sleep(POLL_SECONDS)
            progressed, seen = self._progress != seen, self._progress
            if progressed and self._ending():
                with suppress(OSError):
                    self._socket.send(b".", socket.MSG_DONTWAIT)
            if self._is_orphan() and self._is_over():
                deadline = deadline or Deadline(self._patience, waited=waited)
                if progressed:
                    deadline.note_progress()
        spec, log = self._feeder.spec, self._log.path
        say(f"the sink {spec.name} {reason}; to send the rest: {spec.sync_command(log)}")
        os.killpg(0, signal.SIGKILL)

    def _claim(self, start: Event) -> bool:
        """Wait while another process delivers there, which may yet stop short of the end."""
        tries_left = _LAST_CLAIMS
        while tries_left:
            with suppress(BusyError):
                self._feeder.claim(start)
                return True
            tries_left -= self._is_over()
            time.sleep(POLL_SECONDS)
        return False

    def _status(self) -> tuple[str, int | None]:
        end = self._feeder.info.end or self._ending() or {}
        return end.get("status", "incomplete"), end.get("exit_code")

    def _ending(self) -> dict[str, Any] | None:
        """Return the parent's word that the run is over. It stays unread, for a successor."""
        try:
            return dict(json.loads(self._socket.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT)))
        except (OSError, ValueError):
            return None

    def _is_orphan(self) -> bool:
        return bool(os.getppid() != self._parent)

    def _is_over(self) -> bool:
        return self._ending() is not None or (self._is_orphan() and not self._log.is_live())


def main() -> None:
    outlast_job_signals()
    job = json.loads(os.environ.pop(JOB))
    worker = _Worker(job)
    threading.Thread(target=worker.watch, daemon=True).start()
    with Guard(f"the sink {job['spec']['name']} has stopped; the log has every row"):
        try:
            worker.deliver()
        except SystemExit as stop:  # With status 0, the parent would take the work for done.
            raise SystemExit(stop.code or 1) from None
