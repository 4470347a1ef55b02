"""Where the time inside a phase went.

Every run has samples of its stack, which name a line or a layer. A run with `--profile` also has
the times and FLOPs of a few steps.
"""

import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.table import ratio
from explog.logging_core.analysis.units import number
from explog.logging_core.log.events import Place, Samples
from explog.logging_core.log.reader import RunInfo

# A line is named if it has this share of a phase's samples, beyond their noise.
_HOT_SHARE = 0.2
# torch.compile's entry point, and what the code that it has generated calls to be built.
_COMPILER = re.compile(r"torch/(_dynamo/convert_frame|_inductor/(cpp_builder|async_compile))\.py")

# TFLOP/s of dense 16-bit products that are summed in 32 bits, as torch's are. That halves the
# advertised figure of a GeForce card. A name must match whole, since a slice ("A10-4Q", "A100 MIG
# 1g.5gb") and a laptop's chip have only a part of the peak.
_PEAKS = {
    name: tflops
    for names, tflops in (
        (["B200"], 2250),
        (["H100", "H200", "H800", "GH200"], 989),
        (["H100 NVL", "H200 NVL"], 835),
        (["H100 PCIE", "H800 PCIE"], 756),
        (["H20"], 148),
        (["A100", "A100 PCIE", "A800", "A800 PCIE"], 312),
        (["A40"], 150),
        (["A30"], 165),
        (["A10"], 125),
        (["A10G"], 70),
        (["L40S"], 362),
        (["L40"], 181),
        (["L20"], 119.5),
        (["L4"], 121),
        (["V100"], 125),
        (["V100 PCIE"], 112),
        (["V100S PCIE"], 130),
        (["T4"], 65),
        (["RTX 6000 ADA"], 364),
        (["RTX A6000"], 155),
        (["RTX A5000"], 111),
        (["RTX 5090"], 209.5),
        (["RTX 4090"], 165),
        (["RTX 4090 D"], 147),
        (["RTX 4080"], 97.5),
        (["RTX 4070 TI", "RTX 3090 TI"], 80),
        (["RTX 4070"], 58),
        (["RTX 3090"], 71),
        (["RTX 3080"], 59.5),
        (["RTX 3070"], 40.6),
        (["RTX 2080 TI"], 53.8),
        (["MI300X", "MI325X"], 1307),
    )
    for name in names
}
# The words of a GPU's name that make no difference to its peak.
_FILLER = re.compile(r"NVIDIA|TESLA|GEFORCE|GENERATION|AMD|INSTINCT|OAM|SXM\d?|HBM\w+|\d+GB?")


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        file = self.file.rpartition("/")[2] if self.file.startswith("/") else self.file
        return f"{file}:{self.line} in {self.function}"


def location_of(place: Place | None) -> Location | None:
    """Return the place that an event names, if it names one."""
    if not (place and place.get("file")):
        return None
    return Location(place["file"], place.get("line", 0), str(place.get("function")))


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
    for place in _phase(info, phase).get("places", []):
        if location := location_of(place):
            key = (location.file, location.function) if by_function else location
            seen[key] += place.get("samples", 0)
            tops.setdefault(key, (location, place.get("inside")))
    for key, count in seen.most_common(1):
        total = max(sample_count(info, phase), count, 1)
        if at_least(count) >= _HOT_SHARE * total:
            location, inside = tops[key]
            return Hotspot(location, count / total, inside)
    return None


def busiest_lines(info: RunInfo, phase: str) -> list[str]:
    """Return the lines that have half the share that it takes to be named, each with its share."""
    total = max(sample_count(info, phase), 1)
    return [
        f"{location} ({seen / total:.0%})"
        for place in _phase(info, phase).get("places", [])[:3]
        if (location := location_of(place))
        and at_least(seen := place.get("samples", 0)) >= _HOT_SHARE / 2 * total
    ]


def is_mostly_compiling(info: RunInfo, phase: str) -> bool:
    compiling = (
        place.get("samples", 0)
        for place in _phase(info, phase).get("places", [])
        if _COMPILER.search(f"{place.get('file')} {place.get('inside')}")
    )
    return sum(compiling) > max(sample_count(info, phase), 0) / 2


def layers(info: RunInfo) -> list[tuple[str, str, float]]:
    """Return the names, classes and samples of the layers that were seen most in `forward`."""
    return [
        (str(layer.get("name")), str(layer.get("type")), layer.get("samples", 0))
        for layer in _phase(info, "forward").get("layers", [])
    ]


def timers_within(info: RunInfo) -> dict[str, str]:
    """Return the phase inside which each `explog.timer` ran, if any."""
    timers = info.hotspots.get("timers", {})
    return {timer: phase for timer, phase in timers.items() if phase}


def sample_count(info: RunInfo, phase: str) -> float:
    return _phase(info, phase).get("samples", 0)


def at_least(count: float) -> float:
    """Return a count of samples less its standard error."""
    return count - math.sqrt(max(count, 0))


def _phase(info: RunInfo, phase: str) -> Samples:
    return info.hotspots if phase == "other" else info.hotspots.get("phases", {}).get(phase, {})


@dataclass(frozen=True)
class Layer:
    """A module's own seconds in a step, without those of the modules that it calls."""

    name: str
    type: str
    forward: float
    backward: float


@dataclass(frozen=True)
class Operator:
    name: str
    seconds: float
    calls: float


@dataclass(frozen=True)
class Profile:
    """A usual step of the first rank. Lists begin with the slowest."""

    steps: int
    clock: str | None
    """`cuda` or `host`. None if a device did the work and its times could not be had."""
    layers: tuple[Layer, ...]
    layer_types: dict[str, float]
    operators: tuple[Operator, ...]
    transfers: tuple[Operator, ...]
    """Copies and collectives."""
    flops_per_step: float | None
    flops_missing: tuple[str, ...]
    flops_per_sec: float | None
    peak_flops_per_sec: float | None
    mfu: float | None
    trace: str | None


def profile_of(run: Run) -> Profile | None:
    fields = run.info.facts.get("profile")
    try:
        return None if fields is None else _profile(run, fields)
    except (TypeError, ValueError, KeyError, AttributeError):  # The line was edited or damaged.
        return None


def _profile(run: Run, fields: dict[str, Any]) -> Profile:
    # The host's times of work that a device does later are only those of launching it.
    is_timed = fields["clock"] != "host" or run.info.facts.get("device", "cpu") == "cpu"
    times = fields if is_timed else {}
    flops, peak = number(fields["flops_per_step"]), _peak(run, fields)
    rate = ratio(flops and flops * run.steady.steps, float(run.steady.training_seconds().sum()))
    trace = run.counted[0].path.parent / (fields["trace"] or "")
    return Profile(
        steps=int(fields["steps"]),
        clock=str(fields["clock"]) if is_timed else None,
        layers=tuple(
            Layer(str(x["name"]), str(x["type"]), float(x["forward"]), float(x["backward"]))
            for x in times.get("layers", ())
        ),
        layer_types={kind: float(time) for kind, time in times.get("layer_types", {}).items()},
        operators=tuple(map(_operator, times.get("operators", ()))),
        transfers=tuple(map(_operator, times.get("transfers", ()))),
        flops_per_step=flops,
        flops_missing=tuple(map(str, fields["flops_missing"])),
        flops_per_sec=rate,
        peak_flops_per_sec=peak,
        mfu=ratio(rate, peak),
        trace=str(trace) if os.path.isfile(trace) else None,
    )


def _operator(fields: dict[str, Any]) -> Operator:
    return Operator(str(fields["name"]), float(fields["seconds"]), float(fields["calls"]))


def _peak(run: Run, fields: dict[str, Any]) -> float | None:
    """Return the FLOP/s of all the GPUs that the profiled process computes on."""
    on_cpu = run.info.facts.get("device") == "cpu"
    words = re.split(r"[ -]+", "" if on_cpu else (fields.get("gpu") or "").upper())
    name = " ".join(word for word in words if not _FILLER.fullmatch(word))
    tflops = number(fields.get("peak_tflops")) or _PEAKS.get(name)
    return tflops and tflops * 1e12 * max(run.model_gpus, int(number(fields.get("gpus")) or 1))
