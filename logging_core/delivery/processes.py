"""Runs each named sink in a process of its own, so that none can slow or break the training.

`SinkProcess` is the parent's end. `_Worker` follows the log, and outlives its parent if it has to.
"""

import faulthandler
import json
import math
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from explog.logging_core.delivery.children import (
    MAX_RESTARTS,
    Deadline,
    outlast_job_signals,
    restore_priority,
    seconds_without_cpu,
    start_child,
    stuck_after,
)
from explog.logging_core.delivery.feeder import BusyError, SinkFeeder, feed
from explog.logging_core.delivery.spec import SinkSpec
from explog.logging_core.delivery.stream import POLL_SECONDS, follow
from explog.logging_core.guard import Guard, say
from explog.logging_core.log.entries import Event, read_start
from explog.logging_core.log.paths import LogTracker, path_of
from explog.logging_core.threads import start_hidden_thread

JOB = "EXPLOG_SINK_JOB"
"""The variable that tells a worker its job. A command line would show the secrets in it."""
# A shorter wait is not worth a message.
_QUIET_SECONDS = 5.0
_TICK_SECONDS = 0.02

# A sink that never lets go of the interpreter stops the watch too. A timer in C ends it then.
_FROZEN_AFTER = 600
# How often, once the run is over, to try for a destination that another delivery has.
_LAST_CLAIMS = 6


class Delivery:
    """Sends the log of rank 0 to named sinks as it grows. Other ranks' logs start nothing."""

    def __init__(self, log: Path, specs: list[SinkSpec]) -> None:
        tracker = LogTracker(log.absolute())
        start = read_start(tracker.locate())
        self._pid = os.getpid()
        is_first_rank = start is None or not start.fields.get("rank")
        self._sinks = [SinkProcess(tracker.locate(), spec) for spec in specs if is_first_rank]

    def finish(self, ending: Mapping[str, Any] | None = None) -> None:
        """Wait, within the `Deadline` or until Ctrl-C, for the sinks to get the rest and close.

        `ending` gives the `status` and `exit_code` for a log that has no `end` event yet.
        """
        sinks, self._sinks = self._sinks, []
        if self._pid != os.getpid():
            return
        try:
            with suppress(KeyboardInterrupt):
                _wait(sinks, ending or {"status": "finished"})
        finally:
            for sink in sinks:
                sink.stop("was not waited for")


def _wait(sinks: list["SinkProcess"], ending: Mapping[str, Any]) -> None:
    deadlines = {sink: sink.announce_end(ending) for sink in sinks}
    quiet_until = time.monotonic() + _QUIET_SECONDS
    while busy := [sink for sink in sinks if not sink.done.is_set()]:
        if time.monotonic() > quiet_until:
            quiet_until = math.inf
            say(f"waiting for {', '.join(sink.spec.name for sink in busy)}; Ctrl-C stops waiting")
        for sink in busy:
            sink.enforce(deadlines[sink])
        busy[0].done.wait(_TICK_SECONDS)


class SinkProcess:
    """Keeps one sink's process alive, from a thread that sleeps until it dies."""

    def __init__(self, log: Path, spec: SinkSpec) -> None:
        self.spec, self._patience = spec, stuck_after()
        self.done = threading.Event()
        self._log = LogTracker(log)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._sockets: tuple[socket.socket, ...] = ()
        self._environment = dict(os.environ)
        self._guard = Guard(f"the sink {spec.name} cannot be started; {self._remedy()}")
        with self._guard:
            # Both ends stay open here, for a restart and against SIGPIPE. No end-of-file is ever
            # awaited, because a forked child of the script may hold them too.
            self._sockets = socket.socketpair()
            self._start()
            start_hidden_thread(self._restart_when_dead)
        if self._guard.failed:
            self.done.set()

    def announce_end(self, ending: Mapping[str, Any]) -> Deadline:
        """Tell the worker how the run ended, and return the time that it has left."""
        if not self.done.is_set():
            told = {"status": ending["status"], "exit_code": ending.get("exit_code")}
            self._sockets[0].send(json.dumps(told).encode())
        return Deadline(self._patience, waited=self._seconds_without_cpu)

    def enforce(self, deadline: Deadline) -> None:
        """Take the worker's signs of progress, and stop it if it is out of time."""
        if self._process is not None and self._process.returncode is None:
            restore_priority(self._process.pid)  # The training is over, and someone is waiting.
        with suppress(OSError):
            if self._sockets[0].recv(4096, socket.MSG_DONTWAIT):
                deadline.note_progress()
        if reason := deadline.overrun():
            self.stop(reason)

    def stop(self, reason: str) -> None:
        with self._lock:
            if not self.done.is_set():
                self.done.set()
                self._kill()
                say(f"the sink {self.spec.name} {reason}; {self._remedy()}")
            for end in self._sockets:
                end.close()
            self._log.close()

    def _seconds_without_cpu(self) -> float:
        return seconds_without_cpu(self._process.pid) if self._process else 0.0

    def _start(self) -> None:
        log, socket_fd = self._log.locate(), self._sockets[1].fileno()
        log_fds = [self._log.file.fileno()] if self._log.file else []
        job = {"log": str(log), "spec": asdict(self.spec), "patience": self._patience}
        job |= {"parent": os.getpid(), "socket_fd": socket_fd, "log_fd": max(log_fds, default=-1)}
        self._process = start_child(
            __name__,
            self._environment | {JOB: json.dumps(job)},
            cwd=self.spec.folder,
            stdin=subprocess.DEVNULL,
            pass_fds=[socket_fd, *log_fds],
        )

    def _restart_when_dead(self) -> None:
        with self._guard:
            for restarts in range(MAX_RESTARTS + 1):
                code = self._process.wait() if self._process else 0
                with self._lock:
                    if code == 0 or self.done.is_set():
                        break
                    self._kill()
                    cause = f"signal {-code}" if code < 0 else f"status {code}"
                    if restarts == MAX_RESTARTS:
                        say(f"the sink {self.spec.name} keeps dying ({cause}); {self._remedy()}")
                        break
                    if restarts == 0:
                        say(f"the sink {self.spec.name} died ({cause}) and is being restarted")
                    self._start()
        self.done.set()

    def _kill(self) -> None:
        """End the worker with whatever it has started."""
        if self._process is not None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _remedy(self) -> str:
        return f"to send the rest: {self.spec.sync_command(self._log.locate())}"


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
        info = self._feeder.info
        end = info.end or (None if info.is_evaluating else self._ending()) or {}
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
