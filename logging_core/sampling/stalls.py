"""Records that training stands still. The supervisor does it for a script that holds the GIL."""

import time
from pathlib import Path
from typing import Any

from explog.logging_core.guard import say
from explog.logging_core.log.writer import LogWriter, secondary_writer
from explog.logging_core.runs.settings import Settings
from explog.logging_core.sampling.heartbeat import beats, frozen_stack, start_sampler
from explog.logging_core.sampling.places import Places, location
from explog.logging_core.sampling.stacks import Place

TRAINER = "trainer"
"""The kind of a training process's heartbeat."""
_said: set[Path] = set()


def record_stall(
    settings: Settings, writer: LogWriter, who: str, place: Place | None, **stall: Any
) -> None:
    """Write a `stall` event. The first of a run is also said on stderr."""
    writer.event("stall", **stall, location=place and location(place))
    if who in ("the script", "rank 0") and writer.path not in _said:
        _said.add(writer.path)
        who = f"a loader's worker of {who}" if stall.get("in_worker") else who
        where = f"at {place[0]}:{place[1]} in {place[2]}" if place else "in C code"
        when = f"for {stall['seconds']:.0f} s at step {stall['step']}"
        say(f"training has stood still {when}; {who} is {where}")


def watch_for_held_gil(settings: Settings) -> None:
    """Look at the heartbeats of this host's training processes from now on, from outside."""
    longest: dict[int, float] = {}
    recorded: dict[int, float] = {}

    def look() -> bool:
        time.sleep(min(settings.stall_after, 1.0))
        for beat in beats(settings.folder, TRAINER):
            pid, pause = beat["pid"], time.monotonic() - beat["time"]
            limit = max(beat["limit"], 4 * longest.get(pid, 0))
            if pause < limit or recorded.get(pid) == beat["time"]:
                continue
            if stack := frozen_stack(beat, settings.folder, TRAINER):
                longest[pid], recorded[pid] = pause, beat["time"]
                place = Places(settings.start_folder).standing_at(stack)
                stall = {"step": beat["step"], "seconds": pause, "elapsed": beat["elapsed"] + pause}
                writer = secondary_writer(Path(beat["log"]))
                record_stall(settings, writer, beat["who"], place, **stall, holds_gil=True)
        return True

    start_sampler(look, "a script that hangs with the GIL held is not noticed")
