"""Durations that are known at once on the host, and only later on a GPU.

A pickled timer holds the names of this module's classes and of their attributes.
"""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable

from explog.logging_core.exiting import uncaught_error
from explog.logging_core.guard import Guard
from explog.logging_core.provenance import initialized_cuda
from explog.logging_core.runs import active
from explog.logging_core.timing.clocks import Clock, HostClock, Stamp, cuda_clock, gpu_in_use

HOST = HostClock()

_error: RuntimeError | None = None
"""The CUDA error that has cost a span its duration."""
_pending: deque["Span"] = deque()
"""The spans that have stopped, but whose end the GPU has not reached, oldest first."""
_served_log: object = None
_lock = threading.RLock()
_guard = Guard("the last durations on the GPU were not measured")


class ClockChoice:
    """The host clock until this process has tensors on a GPU, and that GPU's from then on."""

    _gpu: int | None = None

    def get(self, cuda: bool) -> tuple[Clock, int | None]:
        """Return the clock and its GPU. A forked child cannot use CUDA, so it gets the host's."""
        if not cuda or initialized_cuda() is None:
            return HOST, None
        if self._gpu is None:
            self._gpu = gpu_in_use()
        return HOST if self._gpu is None else cuda_clock(), self._gpu


class Span:
    """The time from its making to `stop`, which the open log gets as `timer/NAME`."""

    _gpu: int | None = None

    def __init__(self, clock: Clock, gpu: int | None) -> None:
        self.clock, self._gpu = clock, gpu
        self.seconds: float | None = None
        """None until it is known, and for ever if the clock could not give both stamps."""
        self._marks: list[Stamp] = []  # `__del__` needs it, even if the next line is interrupted.
        self._marks.append(clock.stamp(gpu))

    def __del__(self) -> None:
        self.discard()  # Events are never freed, so those of a span that never stops must go back.

    def stop(self, name: str, then: Callable[[float], None] | None = None) -> None:
        """End the span without waiting. `then` gets its seconds once they are known."""
        self._marks.append(self.clock.stamp(self._gpu))
        self._name, self._then, self._log = name, then, active.target()
        if self._gpu is None or None in self._marks:
            self._settle()
        else:
            _wait_at_exit()
            _pending.append(self)
            poll()

    def discard(self) -> None:
        marks, self._marks = self._marks, []
        for mark in filter(None, marks):
            self.clock.release(mark)

    def wait(self) -> None:
        """Block until the GPU has reached a span that has stopped."""
        with _lock:
            if self._marks:
                start, end = self._marks
                self.clock.seconds(start, end, wait=True)
            poll()  # Earlier spans reach the log first.
            self._settle()

    def _settle(self) -> bool:
        """Publish the duration if the GPU has reached both stamps. Tell whether it is over."""
        global _error
        if not self._marks:
            return True
        start, end = self._marks
        if None not in self._marks:
            self.seconds = self.clock.seconds(start, end, wait=False)
            if self.seconds is None and not self.clock.failed:
                return False
        self.discard()
        log, self._log = self._log, None
        if self.seconds is None:
            _error = self.clock.error
            return True
        if log is active.target():  # Not into a log that was opened since.
            active.add_duration(self._name, self.seconds)
        if self._then:
            self._then(self.seconds)
        return True


def poll() -> None:
    """Publish the spans that the GPU has finished. It never waits."""
    if _pending and _lock.acquire(blocking=False):
        try:
            while _pending and _pending[0]._settle():
                _pending.popleft()
        finally:
            _lock.release()


def finish() -> None:
    """Wait for every span that has stopped. It is for the end of training, or of a log."""
    with _guard:
        for span in list(_pending):
            span.wait()
    if _error and sys.exc_info()[1] is None and uncaught_error() is None:  # Or the script tells.
        _guard.contain(_error)


def _wait_at_exit() -> None:
    """Make `finish` the newest exit handler, so that it runs before those that close logs."""
    global _served_log
    if (log := active.target()) is not _served_log:
        _served_log = log
        atexit.unregister(finish)
        atexit.register(finish)


def _forget_parent() -> None:
    """Leave a forked child none of its parent's spans, nor a lock that another thread held."""
    global _lock, _error
    _lock, _error = threading.RLock(), None
    _pending.clear()


os.register_at_fork(after_in_child=_forget_parent)
