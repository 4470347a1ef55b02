"""Logs of any length, made from seeded noise."""

import json

_CHUNK_ROWS = 100_000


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
