"""Counts the steps that each tool left in its folder, so that none can win by doing nothing."""

import json
import sqlite3
import subprocess
from collections import Counter
from contextlib import closing

import polars as pl
from figures import BIN
from tensorboard.compat.proto.event_pb2 import Event


def explog_rows(folder):
    return _filled_rows(folder / "bench.log", "loss")


def explog_steps(folder):
    phases = [f"time_{phase}" for phase in ("data", "forward", "backward", "optimizer")]
    return _filled_rows(folder / "bench.log", "input_count", "loss", *phases)


def explog_and_sinks(folder):
    return min(explog_rows(folder), tensorboard(folder), wandb(folder))


def csv_rows(folder):
    return sum(_filled_rows(path, "loss") for path in folder.rglob("*.csv"))


def train_doctor(folder):
    texts = (path.read_text() for path in folder.rglob("events.*.jsonl"))
    return sum(json.loads(line)["type"] == "step" for text in texts for line in text.splitlines())


def traceml(folder):
    query = "SELECT count(DISTINCT step) FROM step_time_samples WHERE events_json LIKE '%forward%'"
    return sum(_count(path, query) for path in folder.rglob("aggregator/telemetry"))


def trackio(folder):
    query = "SELECT count(*) FROM metrics WHERE instr(metrics, 'loss')"
    return sum(_count(path, query) for path in folder.glob("bench.db"))


def wandb(folder):
    rows = 0
    for run in folder.glob("wandb/offline-run-*"):
        lines = subprocess.check_output([BIN / "wandb", "leet", "inspect", "--json", run])
        records = map(json.loads, lines.splitlines())
        rows += sum("loss" in each["history"]["item"] for each in records if "history" in each)
    return rows


def tensorboard(folder):
    return tensorboard_tags(folder)["loss"]


def tensorboard_tags(folder):
    """TensorBoard's own reader would take minutes, as it computes checksums in Python."""
    tags = Counter()
    for path in folder.rglob("*tfevents*"):
        with path.open("rb") as file:
            while head := file.read(12):
                event = Event.FromString(file.read(int.from_bytes(head[:8], "little") + 4)[:-4])
                tags.update(value.tag for value in event.summary.value)
    return tags


def _filled_rows(path, *columns):
    if not path.exists():
        return 0
    rows = pl.read_csv(path, comment_prefix="#", infer_schema=False)
    return rows.drop_nulls(columns).height if set(columns) <= set(rows.columns) else 0


def _count(path, query):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(query).fetchone()[0]
