"""Charges every moment to exactly one phase: the innermost one that is open."""

Times = dict[str, int]
"""Nanoseconds by phase. Whole numbers add up exactly, and make short cells in the log."""

NANOSECONDS = 1e9


class Phases:
    """Adds up time by phase. Time in no phase is `other`."""

    def __init__(self, now: int) -> None:
        self.phase = "other"
        self.last = now
        self._outer: list[str] = []
        self._times: Times = {}

    def enter(self, now: int, phase: str) -> None:
        self._charge(now)
        self._outer.append(self.phase)
        self.phase = phase

    def leave(self, now: int) -> None:
        if self._outer:
            self._charge(now)
            self.phase = self._outer.pop()

    def drain(self, now: int) -> Times:
        """Return the time since the last drain."""
        self._charge(now)
        times, self._times = self._times, {}
        return times

    def _charge(self, now: int) -> None:
        self._times[self.phase] = self._times.get(self.phase, 0) + now - self.last
        self.last = now


def in_seconds(times: Times, total: int) -> dict[str, float] | None:
    """Return the phases of a row that covers `total` nanoseconds, or None if none was timed."""
    timed = {phase: time for phase, time in times.items() if phase != "other"}
    if not timed:
        return None
    timed["other"] = max(total - sum(timed.values()), 0)
    return {phase: time / NANOSECONDS for phase, time in timed.items()}
