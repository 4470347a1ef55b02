"""What the rows of the table share: variants, the proof of their work, and results."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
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


def cost_of(command):
    """Run a command. Return its seconds, and the most bytes of memory that it took."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - started, usage.ru_maxrss * unit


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
