"""What one call to log five floats costs the thread that makes it."""

import sys
from statistics import median

import recorded
from figures import WORKLOADS, Result, Target, Variant, over
from turns import Plan, take_turns

LOGGERS = [sys.executable, WORKLOADS / "loggers.py"]
SLOW_PEERS = {
    "offline W&B": Variant([*LOGGERS, "wandb"], recorded.wandb),
    "SummaryWriter": Variant([*LOGGERS, "summary_writer"], recorded.tensorboard),
}
PEERS = {
    "Lightning CSVLogger": Variant([*LOGGERS, "lightning"], recorded.csv_rows),
    "csv with flush": Variant([*LOGGERS, "flushed_csv"], recorded.csv_rows),
    "Trackio": Variant([*LOGGERS, "trackio"], recorded.trackio),
    **SLOW_PEERS,
}
PLAN = Plan(block=300, samples=3, launches=2)


def log(options):
    variants = {
        "explog": Variant([*LOGGERS, "explog"], recorded.explog_rows),
        "os.write (the floor)": Variant([*LOGGERS, "os_write"], recorded.csv_rows),
        "csv with flush, values only": Variant(
            [*LOGGERS, "flushed_csv_of_values"], recorded.csv_rows
        ),
    }
    seconds = take_turns(variants | PEERS, PLAN, options)
    fastest = min(PEERS, key=lambda peer: median(seconds[peer]))
    target = Target(f"of {fastest}", over(seconds["explog"], seconds[fastest]), 1 / 2, "x")
    return Result("Logging five floats", seconds, [target])


def log_to_sinks(options):
    sinks = ["tensorboard", "wandb:every_row=true"]
    explog = Variant([*LOGGERS, "explog", *sinks], recorded.explog_and_sinks)
    seconds = take_turns({"explog": explog, **SLOW_PEERS}, PLAN, options)
    targets = [
        Target(f"of {peer}", over(seconds["explog"], seconds[peer]), 1 / 20, "x")
        for peer in SLOW_PEERS
    ]
    return Result("The same, to TensorBoard and W&B", seconds, targets)
