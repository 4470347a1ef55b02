"""The measured process's side of turns.py."""

import os
import time
from contextlib import contextmanager

_left_out = {time.perf_counter: 0.0, time.thread_time: 0.0}


def serve(step):
    """Call `step` in blocks of the sizes asked for, and answer with the time that each took."""
    with open("asks") as asks, open("answers", "w", buffering=1) as answers:
        print(os.getpid(), file=answers)
        for ask in asks:
            # Untimed: it refills the caches, and lets timers fire that ran out during the pause.
            step()
            began = _clocks()
            for _ in range(int(ask)):
                step()
            print(*(now - then for now, then in zip(_clocks(), began, strict=True)), file=answers)


@contextmanager
def off_the_clock():
    began = {clock: clock() for clock in _left_out}
    yield
    for clock, then in began.items():
        _left_out[clock] += clock() - then


def _clocks():
    wall, cpu = _left_out.values()
    return time.perf_counter() - wall, time.process_time() - cpu
