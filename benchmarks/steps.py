"""What `explog run`, with all its defaults, adds to each step of training."""

import json
import socket
import sqlite3
import sys
from contextlib import closing
from statistics import median

import polars as pl
from figures import EXPLOG, WORKLOADS, Result, Target, Variant, minus, over
from turns import Plan, take_turns

TRAIN = WORKLOADS / "train.py"


def python(*args):
    return Variant([sys.executable, TRAIN, *args])


def explog_run(*args):
    def recorded(folder):
        rows = pl.read_csv(folder / "bench.log", comment_prefix="#", infer_schema=False)
        phases = [f"time_{phase}" for phase in ("data", "forward", "backward", "optimizer")]
        return rows.drop_nulls(["input_count", "loss", *phases]).height

    return Variant([EXPLOG, "run", "--name", "bench", TRAIN, *args], recorded)


def train_doctor(*args):
    def recorded(folder):
        texts = (path.read_text() for path in folder.rglob("events.*.jsonl"))
        events = (json.loads(line) for text in texts for line in text.splitlines())
        return sum(event["type"] == "step" for event in events)

    # By default it ends the script after two seconds.
    tool = [EXPLOG.with_name("train-doctor"), "profile", "--steps", "1000000000"]
    return Variant([*tool, "--", *python(*args).command], recorded)


def traceml(*args):
    def recorded(folder):
        with closing(sqlite3.connect(next(folder.rglob("aggregator/telemetry")))) as database:
            query = "SELECT count(DISTINCT step) FROM step_time_samples"
            return database.execute(query).fetchone()[0]

    # It drops all but 2,048 steps in each interval, which by default is two seconds.
    options = ["--interval=1", f"--master-port={_free_port()}", f"--aggregator-port={_free_port()}"]
    tool = [EXPLOG.with_name("traceml"), "run", *options]
    return Variant([*tool, TRAIN, "--args", *args, "--traceml"], recorded)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _added(model, tools, plan, options):
    """Return python's seconds per step, and what each tool adds. A second python shows the noise."""
    tools = {"python": python, "python again": python, "explog": explog_run, **tools}
    seconds = take_turns({name: tool(model) for name, tool in tools.items()}, plan, options)
    plain = seconds.pop("python")
    return {"python": plain} | {f"+ {name}": minus(own, plain) for name, own in seconds.items()}


def tiny_step(options):
    peers = {"train-doctor": train_doctor, "TraceML": traceml} if options.peers else {}
    seconds = _added("tiny", peers, Plan(block=200, samples=4, launches=4), options)
    targets = []
    for peer, limit in zip(peers, (1 / 2, 1 / 6), strict=False):
        # Not pair by pair: noise can bring one sample of a difference close to zero.
        ratios = [added / median(seconds[f"+ {peer}"]) for added in seconds["+ explog"]]
        targets.append(Target(f"of what {peer} adds", ratios, limit, "x"))
    return Result("A step of a tiny model", seconds, targets)


def wide_step(options):
    return _share("A step of about 10 ms", "wide", 0.005, options)


def deep_step(options):
    return _share("A step of 1,000 submodules", "deep", 0.01, options)


def _share(work, model, limit, options):
    seconds = _added(model, {}, Plan(block=4, samples=6, launches=3), options)
    shares = over(seconds["+ explog"], seconds["python"])
    return Result(work, seconds, [Target("added", shares, limit, "%")])
