"""What whole commands take, from start to exit."""

import json
import random
import re
import shutil
import sys
from pathlib import Path
from subprocess import CalledProcessError

import recorded
import steps
from figures import (
    EXPLOG,
    WORKLOADS,
    Result,
    Target,
    Variant,
    check_recorded,
    cost_of,
    crashed,
    minus,
    over,
    scratch_folder,
)
from generated import write_other, write_run

import explog

IN_FOLDER = ["sh", "-c", 'cd "$0" && exec "$@" </dev/null >output 2>&1']
MILLION = 10**6
PANDAS = "import sys, pandas; print(pandas.read_csv(sys.argv[1], comment='#').describe().to_csv())"
PANDAS_JSON = PANDAS.replace("read_csv", "read_json").replace("comment='#'", "lines=True")
POLARS = "import sys, polars; print(polars.read_csv(sys.argv[1], comment_prefix='#'))"


def start_and_end(options):
    tools = {"python": steps.python, "explog": steps.explog_run, "train-doctor": steps.train_doctor}
    variants = {name: (tool("tiny", "--steps", "50"), 50) for name, tool in tools.items()}
    seconds, _ = _alternate(variants, 15, options)
    added = minus(seconds["explog"], seconds["python"])
    return Result("A run of 50 steps", seconds, [Target("added", added, 0.35, "s")], "s")


def summarize(options):
    log = write_run(Path.cwd() / "million.log", MILLION)
    pandas = [sys.executable, "-c", PANDAS, log]
    polars = [sys.executable, "-c", POLARS, log]
    variants = {
        "explog": _summarize(log, MILLION),
        "pandas": (Variant(pandas, _printed(r"count,(\d+)")), MILLION),
        "polars (the floor)": (Variant(polars, _printed(r"shape: \(([\d_]+)")), MILLION),
    }
    seconds, _ = _alternate(variants, 5, options)
    target = Target("of pandas", over(seconds["explog"], seconds["pandas"]), 0.6, "x")
    return Result("Summarizing a million rows", seconds, [target], "s")


def summarize_long(options):
    sizes = {"a million": MILLION, "ten million": 10 * MILLION}
    variants = {
        name: _summarize(write_run(Path.cwd() / f"rows{rows}.log", rows), rows)
        for name, rows in sizes.items()
    }
    seconds, peaks = _alternate(variants, 4, options)
    targets = [
        Target("of a million", over(seconds["ten million"], seconds["a million"]), 12, "x"),
        Target("peak memory", [peaks["ten million"]], 1e9, "GB"),
    ]
    return Result("Summarizing ten million rows", seconds, targets, "s")


def summarize_other(kind, work):
    """Return the row that summarizes a million steps in another tool's format."""

    def measure(options):
        log = write_other(Path.cwd() / "million", MILLION, kind)
        tenth = write_other(Path.cwd() / "tenth", MILLION // 10, kind)
        pandas = [sys.executable, "-c", PANDAS_JSON if kind == "jsonl" else PANDAS, log]
        variants = {
            "explog": _summarize(log, MILLION),
            "pandas": (Variant(pandas, _printed(r"count,(\d+)")), MILLION),
            "explog on a tenth": _summarize(tenth, MILLION // 10),
        }
        seconds, peaks = _alternate(variants, 3, options)
        targets = [
            Target("of pandas", over(seconds["explog"], seconds["pandas"]), 1, "x"),
            Target("of a tenth", over(seconds["explog"], seconds["explog on a tenth"]), 12, "x"),
            Target("peak memory", [peaks["explog"]], 1e9, "GB"),
        ]
        return Result(work, seconds, targets, "s")

    return measure


def start_up(options):
    variants = {
        "python -c pass": (Variant([sys.executable, "-c", "pass"]), 0),
        "--help": (Variant([EXPLOG, "--help"]), 0),
        "summarize": _summarize(write_run(Path.cwd() / "short.log", 1000), 1000),
    }
    seconds, _ = _alternate(variants, 15, options)
    targets = [
        Target(f"added by {name}", minus(seconds[name], seconds["python -c pass"]), limit, "s")
        for name, limit in {"--help": 0.1, "summarize": 0.35}.items()
    ]
    return Result("Help; a summary of 1,000 rows", seconds, targets, "s")


def sync(options):
    rows = 100_000
    with explog.ModelTrainerLog("bench", {}, filename="bench.log") as log:
        for step in range(1, rows + 1):
            log.log(step * 32, step, {"loss": random.random()})

    def full_rows(folder):
        tags = recorded.tensorboard_tags(folder)
        return min(tags[key] for key in log.headers if key != "cumulative_batch_count")

    commands = {
        "explog": [EXPLOG, "sync", log.filename, "--sink", "tensorboard"],
        "SummaryWriter": [sys.executable, WORKLOADS / "replay.py", log.filename],
    }
    variants = {name: (Variant(command, full_rows), rows) for name, command in commands.items()}
    seconds, _ = _alternate(variants, 2, options)
    ratios = over(seconds["explog"], seconds["SummaryWriter"])
    target = Target("of SummaryWriter", ratios, 1 / 10, "x")
    return Result("Sending 100,000 rows to TensorBoard", seconds, [target], "s")


def ls(options):
    runs, folders, project = 2000, 50, Path.cwd() / "project"
    body = write_run(Path.cwd() / "one.log", 300).read_bytes().partition(b"\n")[2]
    for number in range(runs):
        args = {f"option_{n}": n for n in range(30)} | {"lr": number % 20, "seed": number // 20}
        start = {"format": 1, "name": f"run{number}", "start_time": number, "args": args}
        log = project / f"day{number % folders}" / f"run{number}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_bytes(f"# {json.dumps(start, separators=(',', ':'))}\n".encode() + body)
    for number in range(20_000):  # A data set lies beside them.
        image = project / "images" / f"class{number % 500}" / f"{number}.jpg"
        image.parent.mkdir(parents=True, exist_ok=True)
        image.touch()

    def listed(folder):
        return (folder / "output").read_text().count("finished")

    def pooled(folder):
        return sum(int(row.split(",")[-1]) for row in (folder / "output").read_text().split()[1:])

    command = [EXPLOG, "ls", project]
    uncached = ["sh", "-c", 'rm -rf "$2"/day*/.explog && exec "$0" "$@"', *command]
    means = [*command, "--group-by", "lr", "--sort", "accuracy", "--format", "csv"]
    variants = {
        "first pass": (Variant(uncached, listed), runs),
        "nothing changed": (Variant(command, listed), runs),
        "means of 100 seeds": (Variant(means, pooled), runs),
    }
    seconds, _ = _alternate(variants, 4, options)
    target = Target("nothing changed", seconds["nothing changed"], 1, "s")
    return Result("Listing 2,000 runs in 50 folders", seconds, [target], "s")


def _summarize(log, rows):
    return Variant([EXPLOG, "summarize", log], _printed(r"([\d,]+) steps")), rows


def _printed(pattern):
    def count(folder):
        match = re.search(pattern, (folder / "output").read_text())
        return int(match[1].replace(",", "")) if match else 0

    return count


def _alternate(variants, repeats, options):
    """Return paired samples of each variant's seconds, and the most memory that each took."""
    seconds, peaks = {name: [] for name in variants}, dict.fromkeys(variants, 0)
    for repeat in range(1 if options.quick else repeats):
        for name in reversed(variants) if repeat % 2 else variants:
            spent, peak = _run(name, *variants[name])
            seconds[name].append(spent)
            peaks[name] = max(peaks[name], peak)
    return seconds, peaks


def _run(name, variant, expected):
    folder = scratch_folder()
    try:
        cost = cost_of([*IN_FOLDER, folder, *variant.command])
    except CalledProcessError as error:
        raise crashed(name, error.returncode, folder) from None
    check_recorded(name, variant, folder, expected)
    shutil.rmtree(folder)
    return cost
