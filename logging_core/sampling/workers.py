"""Samples a DataLoader's workers from inside, and reads what they say in the training process."""

import os
import threading
import time
from itertools import count
from pathlib import Path

from explog.logging_core.exiting import parent_pid
from explog.logging_core.runs.settings import Settings
from explog.logging_core.sampling import stacks
from explog.logging_core.sampling.heartbeat import (
    Heartbeat,
    beats,
    frozen_stack,
    start_sampler,
)
from explog.logging_core.sampling.places import Places, Sample
from explog.logging_core.sampling.resources import PrivateMemory
from explog.logging_core.sampling.stacks import Place

_FIRST_BEAT_SECONDS = 0.1


def watch_worker(settings: Settings) -> None:
    """Call it on a worker's main thread, before it loads anything."""
    heartbeat = Heartbeat(settings.folder, _kind(parent_pid()))
    places, memory = Places(settings.start_folder), PrivateMemory()
    thread, looks, since = threading.get_ident(), count(), 0.0
    has_begun = threading.Event()

    def look() -> bool:
        nonlocal since
        stack = _at_work(stacks.stack_of(stacks.frames_of(thread)))
        since = (since or time.monotonic()) if stack else 0.0
        heartbeat.beat(
            thread,
            sample=places.sample(stack)[:2],
            standing_at=places.standing_at(stack),
            busy_since=since,
            cpu=time.process_time(),
            memory=memory.read(),
        )
        has_begun.set()
        stacks.wait_for_look(next(looks))
        return True

    start_sampler(look, "a DataLoader's worker is not sampled")
    # Without a beat, nobody could find this worker if its first item hangs while holding the GIL.
    has_begun.wait(_FIRST_BEAT_SECONDS)


class Workers:
    """The workers of this process. Each method is for one thread."""

    def __init__(self, folder: Path, places: Places) -> None:
        self._where, self._places = (folder, _kind(os.getpid())), places
        self._sampled_at = 0.0
        self._cpu: dict[int, float] = {}

    def sample(self) -> Sample | None:
        """Return where a busy worker was last seen, or None if none was since the last call."""
        found, since = beats(*self._where), self._sampled_at
        if not found:  # They are still starting, which no line of theirs explains.
            return Sample(span="data")
        self._sampled_at = time.monotonic()
        fresh = [beat for beat in found if beat["busy_since"] and beat["time"] > since]
        places = max(fresh, key=lambda beat: beat["time"])["sample"] if fresh else None
        return Sample(_place(places[0]), _place(places[1]), span="data") if places else None

    def standing_at(self) -> Place | None:
        """Return the line of the worker that has been busy for longest. The others are idle."""
        found = beats(*self._where)
        oldest = min(found, key=lambda beat: beat["time"], default=None)
        if oldest and (stack := frozen_stack(oldest, *self._where)):
            return self._places.standing_at(_at_work(stack))
        busy = (beat for beat in found if beat["busy_since"])
        first = min(busy, key=lambda beat: beat["busy_since"], default=None)
        return _place(first["standing_at"]) if first else None

    def usage(self) -> tuple[float, int]:
        """Return their CPU seconds since the last call, and the bytes that are theirs alone."""
        found, before = beats(*self._where), self._cpu
        self._cpu = {beat["pid"]: beat["cpu"] for beat in found}
        seconds = sum(max(used - before.get(pid, 0), 0) for pid, used in self._cpu.items())
        return seconds, sum(beat["memory"] for beat in found)


def _kind(parent: int) -> str:
    return f"worker-of-{parent}"


def _at_work(stack: list[Place]) -> list[Place]:
    """Return the frames inside the worker's loop, or none if it is waiting for work."""
    depth = next((n for n, place in enumerate(stack) if place[2] == "_worker_loop"), 0)
    return [] if not depth or stack[depth - 1][0].endswith("queues.py") else stack[:depth]


def _place(fields: list[object] | None) -> Place | None:
    return tuple(fields) if fields else None  # type: ignore[return-value]
