"""Timers on threads other than the training thread."""

import threading
from time import perf_counter


class SideTimers(threading.local):
    """The timers that one thread has open. They overlap the training, so they are no phases."""

    def __init__(self) -> None:
        self.open: list[tuple[str, float]] = []

    def start(self, name: str) -> None:
        self.open.append((name, perf_counter()))

    def stop(self) -> tuple[str, float]:
        """Return the name and duration of the innermost timer."""
        name, started = self.open.pop()
        return name, perf_counter() - started
