"""Times `explog summarize` as a whole process, on short, long and very long runs.

Run it with `python benchmarks/summarize.py`. It needs pandas, and 4 GB in the temporary folder.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SUMMARIZE = [sys.executable, "-m", "explog", "summarize"]
PANDAS = "import sys, pandas; pandas.read_csv(sys.argv[1], comment='#').describe()"
POLARS = "import sys, polars; polars.read_csv(sys.argv[1], comment_prefix='#')"
_CHUNK_ROWS = 100_000


@dataclass(frozen=True)
class Cost:
    """The median of some runs, their range, and the most memory that any took."""

    seconds: float
    spread: float
    peak_bytes: int


def write_run(path, steps, **facts):
    """Write a finished log of 16 columns, with seeded noise in its times and values."""
    with path.open("wb") as file:
        start = {"format": 1, "name": path.name.partition(".")[0], **facts}
        file.write(f"# {json.dumps(start, separators=(',', ':'))}\n".encode())
        elapsed = 0.0
        for first in range(1, steps + 1, _CHUNK_ROWS):
            rows = _rows(first, min(first + _CHUNK_ROWS, steps + 1), elapsed, facts.get("rank", 0))
            file.write(rows.write_csv(include_header=first == 1).encode())
            elapsed = rows["cumulative_time_spent"][-1]
        file.write(b'# {"event":"end","status":"finished","exit_code":0}\n')
    return path


def _rows(first, stop, elapsed, seed):
    import polars as pl

    step = pl.col("step")

    def noise(stream):
        return step.hash(seed * 16 + stream) / 2**64

    usual = {"data": 1, "forward": 6, "loss": 0.2, "backward": 12, "optimizer": 2, "other": 0.5}
    phases = {
        f"time_{name}": (millis / 1000 * (0.9 + noise(stream) / 5)).round(9)
        for stream, (name, millis) in enumerate(usual.items())
    }
    spent = pl.sum_horizontal(phases.values()).round(9)
    return pl.DataFrame({"step": pl.int_range(first, stop, eager=True)}).select(
        time_spent=spent,
        cumulative_time_spent=(spent.cum_sum() + elapsed).round(9),
        input_count=pl.lit(32),
        cumulative_input_count=step * 32,
        cumulative_batch_count=step,
        inputs_per_sec=32 / spent,
        **phases,
        accuracy=1 - (1 + noise(6)) / (2 + step.sqrt()),
        grad_norm=1 + noise(7),
        loss=(2 + noise(8)) / step.pow(0.2),
        lr=0.01 / step.sqrt(),
    )


def measure(commands, repeats):
    """Run the named commands in turn, `repeats` times over, and return the cost of each."""
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            runs[name].append(_run(command))
    return {
        name: Cost(statistics.median(times), max(times) - min(times), max(peaks))
        for name, results in runs.items()
        for times, peaks in [zip(*results, strict=True)]
    }


def _run(command):
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, usage.ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def short_run(folder, repeats=11):
    """Return the costs of `explog`, on 1,000 steps, and of `python` doing nothing."""
    log = write_run(folder / "short.log", 1000)
    return measure({"explog": [*SUMMARIZE, log], "python": [sys.executable, "-c", "pass"]}, repeats)


def million_rows(folder, repeats=5):
    """Return the costs of `explog`, of `pandas`, and of `polars` parsing alone."""
    log = write_run(folder / "million.log", 10**6)
    peers = {"pandas": PANDAS, "polars": POLARS}
    commands = {name: [sys.executable, "-c", code, log] for name, code in peers.items()}
    return measure({"explog": [*SUMMARIZE, log], **commands}, repeats)


def ten_million_rows(folder, repeats=1):
    """Return the cost of `explog`."""
    log = write_run(folder / "ten_million.log", 10**7)
    return measure({"explog": [*SUMMARIZE, log]}, repeats)["explog"]


def main():
    with tempfile.TemporaryDirectory() as folder:
        short = short_run(Path(folder))
        added = short["explog"].seconds - short["python"].seconds
        print(f"a short run: {added:.2f} s over python -c pass (target: under 0.35 s)")
        million = million_rows(Path(folder))
        for name, cost in million.items():
            print(
                f"a million rows, {name}: {cost.seconds:.2f} s (range {cost.spread:.2f} s), "
                f"{cost.seconds / million['pandas'].seconds:.2f} of pandas' time"
                + (" (target: at most 0.6)" if name == "explog" else "")
            )
        long = ten_million_rows(Path(folder))
        print(
            f"ten million rows: {long.seconds / million['explog'].seconds:.1f} times a million "
            f"(target: at most 12), {long.peak_bytes / 1e9:.2f} GB (target: under 1)"
        )


if __name__ == "__main__":
    main()
