"""Logs rows of five floats through the logger named, at its defaults, taking turns with others."""

import csv
import itertools
import os
import random
import sys
import time
from contextlib import closing, contextmanager

from blocks import serve

KEYS = ("loss", "accuracy", "lr", "grad_norm", "perplexity")


def explog(*sinks):
    from explog import ModelTrainerLog

    with ModelTrainerLog("bench", {}, list(sinks), filename="bench.log") as log:
        yield lambda step, values: log.log(step * 32, step, values)


def os_write():
    line = ",".join(str(random.random()) for _ in KEYS).encode() + b"\n"
    with open("rows.csv", "ab") as file:
        descriptor = file.fileno()
        os.write(descriptor, ",".join(KEYS).encode() + b"\n")
        yield lambda step, values: os.write(descriptor, line)


def flushed_csv():
    """Write the row that explog writes: six counts and times, and the values."""
    with open("rows.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["time", "elapsed", "inputs", "total", "step", "rate", *KEYS])
        start = last = time.perf_counter()

        def log(step, values):
            nonlocal last
            now = time.perf_counter()
            spent, last = now - last, now
            writer.writerow([spent, now - start, 32, step * 32, step, 32 / spent, *values.values()])
            file.flush()

        yield log


def flushed_csv_of_values():
    with open("rows.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["step", *KEYS])

        def log(step, values):
            writer.writerow([step, *values.values()])
            file.flush()

        yield log


def lightning():
    from lightning.pytorch.loggers import CSVLogger

    logger = CSVLogger(".")
    yield lambda step, values: logger.log_metrics(values, step)
    logger.finalize("success")


def trackio():
    os.environ["TRACKIO_DIR"] = os.getcwd()
    import trackio

    run = trackio.init(project="bench")
    yield lambda step, values: run.log(values, step)
    run.finish()


def wandb():
    import wandb

    with wandb.init(project="bench", mode="offline") as run:
        yield lambda step, values: run.log(values, step)


def summary_writer():
    from torch.utils.tensorboard import SummaryWriter

    with closing(SummaryWriter()) as writer:

        def log(step, values):
            for key, value in values.items():
                writer.add_scalar(key, value, step)

        yield log


def main(logger, *args):
    random.seed(0)
    rows = itertools.cycle([{key: random.random() for key in KEYS} for _ in range(100)])
    steps = itertools.count(1)
    with contextmanager(globals()[logger])(*args) as log:
        serve(map(log, steps, rows).__next__)


if __name__ == "__main__":
    main(*sys.argv[1:])
