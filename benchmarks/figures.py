"""What the rows of the table share: variants, the proof of their work, and results."""

import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

BIN = Path(sys.executable).parent
EXPLOG = BIN / "explog"
WORKLOADS = Path(__file__).resolve().parent / "workloads"


class Failed(Exception):
    """A variant crashed or left work undone, so its time means nothing."""


@dataclass(frozen=True)
class Variant:
    command: list
    recorded: Callable[[Path], int] | None = None
    """Counts the steps or rows that it left in its folder. A bare baseline leaves none."""


@dataclass(frozen=True)
class Target:
    label: str
    samples: list[float]
    limit: float
    unit: str


@dataclass(frozen=True)
class Result:
    work: str
    seconds: dict[str, list[float]]
    targets: list[Target]
    unit: str = "µs"


def scratch_folder():
    return Path(tempfile.mkdtemp(dir=Path.cwd()))


def check_recorded(name, variant, folder, expected):
    if variant.recorded and (found := variant.recorded(folder)) != expected:
        raise Failed(f"{name} recorded {found:,} of {expected:,} steps")


def crashed(name, status, folder):
    return Failed(f"{name} ended with status {status}:\n{(folder / 'output').read_text()}")


def minus(samples, baseline):
    return [sample - base for sample, base in zip(samples, baseline, strict=True)]


def over(samples, baseline):
    return [sample / base for sample, base in zip(samples, baseline, strict=True)]


def quartiles(samples):
    return statistics.quantiles(samples, method="inclusive") if samples[1:] else samples * 3
