"""Logs of any length, made from seeded noise."""

import json

_CHUNK_ROWS = 100_000
_EPOCH_ROWS = 1000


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


def write_other(path, steps, kind):
    """Write the same run as another tool would: `caffe2`, `lightning`, `jsonl` or `csv`."""
    import polars as pl

    with path.open("wb") as file:
        file.write(b"# Namespace(lr=0.01)\n" if kind == "caffe2" else b"")
        elapsed = 0.0
        for first in range(1, steps + 1, _CHUNK_ROWS):
            rows = _rows(first, min(first + _CHUNK_ROWS, steps + 1), elapsed, 0)
            elapsed, step = rows["cumulative_time_spent"][-1], pl.col("cumulative_batch_count")
            values = ("accuracy", "grad_norm", "loss", "lr")
            if kind == "caffe2":
                rows = rows.select(*rows.columns[:6], *values)
            else:
                rows = rows.select(*values, epoch=(step - 1) // _EPOCH_ROWS, step=step)
            if kind == "lightning":  # Validation has rows of its own, and the other cells empty.
                ends = rows.filter(pl.col("step") % _EPOCH_ROWS == 0)
                ends = ends.select("epoch", "step", val_loss=pl.col("loss") + 0.1)
                rows = pl.concat([rows, ends], how="diagonal").sort("step", maintain_order=True)
            if kind == "jsonl":
                rows.write_ndjson(file)
            else:  # Lightning writes through Python's csv, with Windows line ends.
                ending = "\r\n" if kind == "lightning" else "\n"
                rows.write_csv(file, include_header=first == 1, line_terminator=ending)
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
