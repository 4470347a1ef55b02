"""Charges every moment to exactly one phase: the innermost one that is open."""

import time

Times = dict[str, int]
"""Nanoseconds by phase. Whole numbers add up exactly, and make short cells in the log."""

NANOSECONDS = 1e9


class PhaseTotals:
    """Adds up time by phase, in place of a timeline where no hooks record events."""

    def __init__(self) -> None:
        self.phase = "other"
        self._since = time.perf_counter_ns()
        self._times: Times = {}

    def add(self, phase: str) -> None:
        """Go on in another phase."""
        self._charge(time.perf_counter_ns())
        self.phase = phase

    begin_timer = add

    def take(self, now: int) -> Times:
        """Return the time since the last call."""
        self._charge(now)
        times, self._times = self._times, {}
        return times

    def _charge(self, now: int) -> None:
        self._times[self.phase] = self._times.get(self.phase, 0) + now - self._since
        self._since = now


def in_seconds(times: Times, total: int) -> dict[str, float] | None:
    """Return the phases of a row that covers `total` nanoseconds, or None if none was timed."""
    timed = {phase: spent for phase, spent in times.items() if phase != "other"}
    if not timed:
        return None
    timed["other"] = max(total - sum(timed.values()), 0)
    return {phase: spent / NANOSECONDS for phase, spent in timed.items()}
