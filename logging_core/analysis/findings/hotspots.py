"""What the stack samples of a rank say about a phase."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from explog.logging_core.analysis.fields import integer, mapping, number, sequence, text
from explog.logging_core.analysis.findings.finding import Location, location_of
from explog.logging_core.log.reader import RunInfo

# A line is named if it has this share of a phase's samples, beyond their noise.
_SHARE = 0.2
# torch.compile's entry point, and what the code that it has generated calls to be built.
_COMPILER = re.compile(r"torch/(_dynamo/convert_frame|_inductor/(cpp_builder|async_compile))\.py")


@dataclass(frozen=True)
class Hotspot:
    location: Location
    share: float
    inside: str | None
    """The library function that the line had mostly called."""

    def evidence(self, subject: str) -> str:
        inside = f", mostly in {self.inside}" if self.inside else ""
        return f"That {subject} was running in {self.share:.0%} of the samples taken there{inside}."


def hotspot(info: RunInfo, phase: str, by_function: bool = False) -> Hotspot | None:
    """Return the line with most of a phase's time, or the busiest line of such a function."""
    seen: Counter[Any] = Counter()
    tops: dict[Any, tuple[Location, Any]] = {}
    for place in _listed(info, phase, "places"):
        if location := location_of(place):
            key = (location.file, location.function) if by_function else location
            seen[key] += integer(place.get("samples")) or 0
            tops.setdefault(key, (location, place.get("inside")))
    for key, count in seen.most_common(1):
        total = max(sample_count(info, phase), count, 1)
        if at_least(count) >= _SHARE * total:
            location, inside = tops[key]
            return Hotspot(location, count / total, text(inside))
    return None


def busiest_lines(info: RunInfo, phase: str) -> list[str]:
    """Return the lines that have half the share that it takes to be named, each with its share."""
    total = max(sample_count(info, phase), 1)
    return [
        f"{location} ({seen / total:.0%})"
        for place in _listed(info, phase, "places")[:3]
        if (location := location_of(place))
        and at_least(seen := number(place.get("samples")) or 0) >= _SHARE / 2 * total
    ]


def is_mostly_compiling(info: RunInfo, phase: str) -> bool:
    compiling = (
        integer(place.get("samples")) or 0
        for place in _listed(info, phase, "places")
        if _COMPILER.search(f"{place.get('file')} {place.get('inside')}")
    )
    return sum(compiling) > max(sample_count(info, phase), 0) / 2


def layers(info: RunInfo) -> list[tuple[str, str, float]]:
    """Return the names, classes and samples of the layers that were seen most in `forward`."""
    return [
        (str(layer.get("name")), str(layer.get("type")), number(layer.get("samples")) or 0)
        for layer in _listed(info, "forward", "layers")
    ]


def timers_within(info: RunInfo) -> dict[str, str]:
    """Return the phase inside which each `explog.timer` ran, if any."""
    timers = mapping(mapping(info.hotspots).get("timers"))
    return {timer: str(phase) for timer, phase in timers.items() if phase}


def sample_count(info: RunInfo, phase: str) -> float:
    return number(_phase(info, phase).get("samples")) or 0.0


def at_least(count: float) -> float:
    """Return a count of samples less its standard error."""
    return count - math.sqrt(max(count, 0))


def _phase(info: RunInfo, phase: str) -> Mapping[str, Any]:
    event = mapping(info.hotspots)
    return event if phase == "other" else mapping(mapping(event.get("phases")).get(phase))


def _listed(info: RunInfo, phase: str, key: str) -> list[Mapping[str, Any]]:
    return list(map(mapping, sequence(_phase(info, phase).get(key))))
