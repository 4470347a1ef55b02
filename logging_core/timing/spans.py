"""Durations that are known at once on the host, and only later on a GPU."""

import atexit
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable

from explog.logging_core.exiting import uncaught_error
from explog.logging_core.guard import Guard
from explog.logging_core.runs import active
from explog.logging_core.timing.clocks import Clock, CudaClock, HostClock, Mark, gpu_in_use

HOST = HostClock()

_gpu_clocks: dict[int, CudaClock] = {}
_pending: deque["Span"] = deque()
"""The spans that have stopped, but whose end the GPU has not reached, oldest first."""
_served_log: active.Target | None = None
_lock = threading.RLock()
_guard = Guard("the last durations on the GPU were not measured")


class ClockChoice:
    """The host clock until this process has tensors on a GPU, and that GPU's from then on.

    A forked child cannot use its parent's GPU, so it gets the host clock again.
    """

    def __init__(self) -> None:
        self._clock: Clock = HOST

    def get(self, cuda: bool) -> Clock:
        if not cuda:
            return HOST
        if isinstance(self._clock, HostClock) and (gpu := gpu_in_use()) is not None:
            self._clock = _gpu_clocks.get(gpu) or _gpu_clocks.setdefault(gpu, CudaClock(gpu))
        if isinstance(self._clock, CudaClock) and self._clock.is_inherited():
            return HOST
        return self._clock


class Span:
    """The time from its making to `stop`, which the open log gets as `timer/NAME`."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.seconds: float | None = None
        """None until it is known, and for ever if the clock could not give both marks."""
        self._marks: list[Mark] = []  # `__del__` needs it, even if the next line is interrupted.
        self._marks.append(clock.mark())

    def __del__(self) -> None:
        self.discard()  # Events are never freed, so those of a span that never stops must go back.

    def stop(self, name: str, then: Callable[[float], None] | None = None) -> None:
        """End the span without waiting. `then` gets its seconds once they are known."""
        self._marks.append(self.clock.mark())
        self._name, self._then, self._log = name, then, active.target()
        if None in self._marks:
            self.discard()
        elif isinstance(self.clock, HostClock):
            self._publish()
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
            for mark in self._marks:
                if not self.clock.is_done(mark):
                    self.clock.wait(mark)
            poll()
            self._settle()

    def _settle(self) -> bool:
        """Publish the duration if the GPU has reached both marks. Tell whether none is left."""
        if self._marks and all(map(self.clock.is_done, self._marks)):
            self._publish()
        elif isinstance(self.clock, CudaClock) and self.clock.error is not None:
            self.discard()
        return not self._marks

    def _publish(self) -> None:
        seconds = self.clock.seconds(*self._marks)
        self.discard()
        log, self._log = self._log, None
        if math.isnan(seconds):
            return
        self.seconds = seconds
        if log is active.target():  # Not into a log that was opened since.
            active.add_duration(self._name, seconds)
        if self._then:
            self._then(self.seconds)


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
    if sys.exc_info()[1] is None and uncaught_error() is None:  # Else the script reports it.
        for clock in list(_gpu_clocks.values()):
            if clock.error is not None:
                _guard.contain(clock.error)


def _wait_at_exit() -> None:
    """Make `finish` the newest exit handler, so that it runs before those that close logs."""
    global _served_log
    if (log := active.target()) is not _served_log:
        _served_log = log
        atexit.unregister(finish)
        atexit.register(finish)


def _forget_parent() -> None:
    """Leave a forked child none of its parent's spans, nor a lock that another thread held."""
    global _lock
    _lock = threading.RLock()
    _pending.clear()
    _gpu_clocks.clear()


os.register_at_fork(after_in_child=_forget_parent)
