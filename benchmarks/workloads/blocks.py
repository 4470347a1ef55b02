"""The measured process's side of turns.py."""

import os
import time


def serve(step):
    """Call `step` in blocks of the sizes asked for, and answer with the time that each took."""
    with open("asks") as asks, open("answers", "w", buffering=1) as answers:
        print(os.getpid(), file=answers)
        for ask in asks:
            # Untimed: it refills the caches, and lets timers fire that ran out during the pause.
            step()
            wall, cpu = time.perf_counter(), time.process_time()
            for _ in range(int(ask)):
                step()
            print(time.perf_counter() - wall, time.process_time() - cpu, file=answers)
