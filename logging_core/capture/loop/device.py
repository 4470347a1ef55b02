"""Times the events of a training loop on a device that runs behind the host."""

import copy
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from explog.logging_core.capture.loop.rounds import Rounds
from explog.logging_core.timing.clocks import CudaClock
from explog.logging_core.timing.phases import NANOSECONDS

# These events carry no time of their own, so they cost no mark.
_UNTIMED = frozenset(("note", "clear_gradients", "set_optimizers", "excuse"))
_PATIENCE = 1.0


class DeviceRounds:
    """Takes the events of `Rounds`, and plays them again once the device has reached them.

    Each event puts a mark into the device's queue and is replayed with that mark's time. So queued
    kernels are charged to the phase that queued them, and a wait for data that they hide is not
    counted. `host` gets each event at once, and can tell which step is in progress.
    """

    def __init__(self, host: Rounds, clock: CudaClock) -> None:
        self.host = host
        self.clock = clock
        self.behind = copy.deepcopy(host)
        self.steps = self.behind.steps
        self._queue: deque[tuple[Any, str, int, tuple[Any, ...]]] = deque()
        self._mark: Any = None
        self._time = 0

    def __getattr__(self, event: str) -> Callable[..., None]:
        on_host, timed = getattr(self.host, event), event not in _UNTIMED

        def send(now: int, *args: Any) -> None:
            on_host(now, *args)
            self.host.steps.done.clear()
            if event != "excuse":
                self._queue.append((self.clock.mark() if timed else None, event, now, args))
            if timed:
                self._catch_up(wait=False)

        setattr(self, event, send)
        return send

    def finish(self, now: int, interrupted: bool = False) -> None:
        """Wait for the device. After an error or Ctrl-C it may hang, so then not for long."""
        deadline = time.monotonic() + _PATIENCE
        self._catch_up(wait=not interrupted)
        while self._queue and time.monotonic() < deadline:
            time.sleep(_PATIENCE / 100)
            self._catch_up(wait=False)
        self.behind.finish(max(now, self.behind.last), interrupted or bool(self._queue))

    def _catch_up(self, wait: bool) -> None:
        while self._queue:
            mark, event, sent, args = self._queue[0]
            now = self.behind.last
            if mark is not None:
                if wait:
                    self.clock.wait(mark)
                elif not self.clock.is_done(mark):
                    return
                if self._mark is not None:
                    now = self._time + round(self.clock.seconds(self._mark, mark) * NANOSECONDS)
                    self.clock.release(self._mark)
                # No mark is reached before it is sent. This keeps the two clocks from drifting.
                self._time = max(now, sent, self.behind.last)
                now, self._mark = self._time, mark
            self._queue.popleft()
            getattr(self.behind, event)(now, *args)
