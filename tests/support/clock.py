"""Gives capture a clock that only the script moves, in the children that it forks after this."""

import time

from explog.logging_core.active import pipeline
from explog.logging_core.steps import events

_now = time.perf_counter_ns()


def spend(milliseconds):
    global _now
    _now += round(milliseconds * 1_000_000)


def catch_up():
    """Move on to the real time, so that what other threads stamp with it falls into this step."""
    global _now
    _now = max(_now, time.perf_counter_ns())


events.perf_counter_ns = pipeline.perf_counter_ns = lambda: _now
