"""What a rule reports, and the limits that all rules share."""

from collections.abc import Mapping
from dataclasses import dataclass

from explog.logging_core.analysis.series import number
from explog.logging_core.logfile.info import RunInfo

# Python itself takes a large share of a tiny model's step, and a busy machine stretches it. A
# loss below this many seconds a step is no fault,
_FLOOR = 0.004
# unless it is above this, and comes to a minute over the run.
SMALL_FLOOR = 0.001
_LONG_LOSS = 60
# A line is named if it was seen this often, and in this share of the samples taken in `other`.
_HOTSPOT_SAMPLES = 2
_HOTSPOT_SHARE = 0.2


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line} in {self.function}"


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    evidence: str
    advice: str
    max_speedup: float | None = None
    """How many times as fast the run would be, at most, without this fault."""
    rank: int | None = None
    host: str | None = None
    step: int | None = None
    phase: str | None = None
    metric: str | None = None
    location: Location | None = None


def location_of(fields: object) -> Location | None:
    """Return the place that an event names, if it names one."""
    if not isinstance(fields, Mapping) or not fields.get("file"):
        return None
    line = int(number(fields.get("line")) or 0)
    return Location(str(fields["file"]), line, str(fields.get("function")))


def hotspot(info: RunInfo) -> tuple[Location, float] | None:
    """Return the line at which a rank spent most of its untimed time, and that line's share."""
    hotspots = info.hotspots or {}
    places = hotspots.get("places")
    if not isinstance(places, list) or not places or not (location := location_of(places[0])):
        return None
    seen = number(places[0].get("samples")) or 0.0
    share = seen / max(number(hotspots.get("samples")) or 0.0, seen, 1)
    return (location, share) if seen >= _HOTSPOT_SAMPLES and share >= _HOTSPOT_SHARE else None


def matters(seconds_a_step: float, steps: float) -> bool:
    """Tell whether a loss of time is worth a user's attention."""
    long = seconds_a_step >= SMALL_FLOOR and seconds_a_step * steps >= _LONG_LOSS
    return seconds_a_step >= _FLOOR or long


def speedup(seconds: float, lost: float) -> float | None:
    return seconds / (seconds - lost) if seconds > lost >= 0 else None
