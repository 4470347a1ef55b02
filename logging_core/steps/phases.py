"""Charges each moment of a step to one phase, and collects what was noted along the way."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from explog.logging_core.steps.events import (
    BACKWARD,
    CALL,
    END,
    OTHER_CALL,
    OVERHEAD,
    SETUP,
    STACK,
    TIMER,
    VALUES,
    WEIGHTS,
    Event,
)
from explog.logging_core.steps.records import Step
from explog.logging_core.steps.reports import Report
from explog.logging_core.timing.phases import Times

# With the host at most so many nanoseconds ahead, the GPU has nothing left to do.
_CAUGHT_UP = 100_000
# A wait for the GPU ends as the GPU catches up, so that GPU's time is far less than the host's.
_WAIT_FACTOR = 5
_IN_CLOSURE = (CALL, OTHER_CALL, BACKWARD, TIMER)


def on_device(step: Step, device_time: Callable[[int], int]) -> tuple[int, int, int]:
    """Move a step's events to when a GPU reached them.

    Return how far the host ran ahead at most, how long the GPU was idle, and how long the host
    waited for it. explog's own set-up is in none of these, as it is in no row.
    """
    events = []
    most = idle = waited = before = lead_before = 0
    for event in (*step.events, (step.end, "other", END, None)):
        if time := event[0]:
            reached = device_time(time)
            lead, event = reached - time, (reached, event[1], event[2], event[3])
            if lead > most:
                most = lead
            if before and lead <= _CAUGHT_UP:
                idle += reached - before
                waited += lead_before * (lead_before > _WAIT_FACTOR * (reached - before))
            before, lead_before = 0 if event[1] == SETUP else reached, lead
        events.append(event)
    step.end, step.events = events.pop()[0], events
    return most, idle, waited


def charge(step: Step) -> tuple[Times, dict[str, Any], list[Any]]:
    """Return a step's time by phase, its reported values, and the stack samples by phase."""
    if step.has_closure:
        _mark_closures(step.events)
    times: Times = {}
    reports: list[Report] = []
    sampled: list[Any] = []
    phase, since = SETUP, 0
    for time, next_phase, kind, fact in step.events:
        if next_phase is not None:
            times[phase] = times[phase] + time - since if phase in times else time - since
            phase, since = next_phase, time
        elif kind == VALUES:
            reports.append((fact, phase, "eval" in times))
        elif kind == WEIGHTS and fact is not None:
            step.fingerprints = (*step.fingerprints, fact)
        # While a GPU is still busy with earlier work, the host's line delays nothing.
        elif kind == STACK and since <= fact[0] <= step.end and phase not in (SETUP, OVERHEAD):
            sampled.append((phase, fact[1]))
    times[phase] = times.get(phase, 0) + step.end - since
    del times[SETUP]
    if OVERHEAD in times:
        times["other"] = times.get("other", 0) + times.pop(OVERHEAD)
    if not reports:
        return times, {}, sampled
    is_last = step.is_last and step.history.steps > 0
    return times, step.history.reports.merge(reports, is_last, "checkpoint" in times), sampled


def _mark_closures(events: list[Event]) -> None:
    """Make `other` of what leads up to each call inside an optimizer's step, in place.

    That is the script's own closure. What follows a backward pass is the optimizer's work.
    """
    timed = [index for index, event in enumerate(events) if event[1] is not None]
    before = None
    for index, following in pairwise(timed):
        time, phase, kind, fact = events[index]
        if phase == "optimizer" and before != "backward" and events[following][2] in _IN_CLOSURE:
            events[index] = time, "other", kind, fact
        before = phase
