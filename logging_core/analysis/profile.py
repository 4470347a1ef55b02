"""What `--profile` saw in a few steps, set against the speed of the others."""

import os
import re
from dataclasses import dataclass
from typing import Any

from explog.logging_core.analysis.fields import number
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.series import ratio

# The makers' figures in TFLOP/s, for dense 16-bit products. The first name that matches counts.
_PEAKS = {
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "H[12]00": 989,
    "B200": 2250,
    "A100": 312,
    "A40": 150,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "V100-SXM2": 125,
    "V100-PCIE": 112,
    "T4": 65,
    "MI300X": 1307,
}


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
    flops, peak = number(fields["flops_per_step"]), _peak(fields)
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


def _peak(fields: dict[str, Any]) -> float | None:
    gpu = fields.get("gpu") or ""
    # A slice of a GPU has a part of its peak.
    known = (v for name, v in _PEAKS.items() if re.search(rf"\b{name}\b", gpu) and "MIG" not in gpu)
    tflops = number(fields.get("peak_tflops")) or next(known, None)
    return tflops and tflops * 1e12
