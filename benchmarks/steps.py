"""What `explog run`, with all its defaults, adds to each step of training."""

import socket
import sys
from statistics import median

import recorded
from figures import BIN, EXPLOG, WORKLOADS, Result, Target, Variant, cost_of, minus, over
from turns import Plan, take_turns

TRAIN = WORKLOADS / "train.py"
# What each step of the model `long` spends off the clock.
BALLAST_SECONDS = 0.01


def python(*args):
    return Variant([sys.executable, TRAIN, *args])


def one_write(*args):
    return python(*args, "--tracer=write")


def bare_wrappers(*args):
    return python(*args, "--tracer=bare")


def explog_run(*args):
    return Variant([EXPLOG, "run", "--name", "bench", TRAIN, *args], recorded.explog_steps)


def train_doctor(*args):
    # By default it ends the script after two seconds.
    tool = [BIN / "train-doctor", "profile", "--steps", "1000000000"]
    updates = 2 if "--loop=gan" in args else 1  # It takes each update for a step.
    command = [*tool, "--", *python(*args).command]
    return Variant(command, lambda folder: recorded.train_doctor(folder) // updates)


def traceml(*args):
    # It drops all but 2,048 steps in each interval, which by default is two seconds.
    options = ["--interval=1", f"--master-port={_free_port()}", f"--aggregator-port={_free_port()}"]
    tool = [BIN / "traceml", "run", *options]
    return Variant([*tool, TRAIN, "--args", *args, "--tracer=traceml"], recorded.traceml)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


PEERS = {"train-doctor": train_doctor, "TraceML": traceml}
BARE = "bare wrappers (a floor)"
FLOORS = {"os.write (a floor)": one_write, BARE: bare_wrappers}


def _added(model, tools, plan, options, *args):
    """Return python's seconds per step and what each tool adds. A second python shows the noise."""
    tools = {"python": python, "python again": python, "explog": explog_run, **tools}
    seconds = take_turns({name: tool(model, *args) for name, tool in tools.items()}, plan, options)
    plain = seconds.pop("python")
    return {"python": plain} | {f"+ {name}": minus(own, plain) for name, own in seconds.items()}


def tiny_step(options):
    peers = PEERS if options.peers else {}
    seconds = _added("tiny", FLOORS | peers, Plan(block=200, samples=2, launches=4), options)
    return Result("A step of a tiny model", seconds, _against("train-doctor", 1, seconds))


def other_loop(loop, work, block, rival, limit):
    """Return a row for another shape of loop, in which explog may cost `limit` times a `rival`."""

    def row(options):
        tools = {BARE: bare_wrappers} | ({"train-doctor": train_doctor} if options.peers else {})
        plan = Plan(block, samples=2, launches=3)
        seconds = _added("tiny", tools, plan, options, f"--loop={loop}")
        return Result(work, seconds, _against(rival, limit, seconds))

    return row


def printed_line(options):
    """What explog adds to `print`: reading the line, keeping it, and writing its three columns."""
    variants = {
        f"{tool.__name__} {shape}": tool("tiny", f"--prints={shape}")
        for tool in (python, explog_run)
        for shape in ("none", "seen", "new")
    }
    del variants["python new"]
    seconds = take_turns(variants, Plan(block=200, samples=2, launches=3), options)
    bare = minus(seconds["python seen"], seconds["python none"])
    seen, new = (
        minus(minus(seconds[f"explog_run {shape}"], seconds["explog_run none"]), bare)
        for shape in ("seen", "new")
    )
    figures = {"python": bare, "+ explog": seen, "+ explog, by the full rules": new}
    target = Target("of the full rules", [t / median(new) for t in seen], 1 / 4, "x")
    return Result("A printed line of three metrics", figures, [target])


def _against(rival, limit, seconds):
    if not (theirs := seconds.get(f"+ {rival}")):
        return []
    # Not pair by pair: noise can bring one sample of a difference close to zero.
    return [Target(f"of {rival}", [t / median(theirs) for t in seconds["+ explog"]], limit, "x")]


def memory(options):
    """Peak memory after five times the iterations, which is the same if explog's own stays flat."""
    peaks, targets = {}, []
    for loop in ("plain", "no_backward"):
        for steps in (20_000, 100_000):
            command = explog_run("tiny", f"--loop={loop}", f"--steps={steps}").command
            quietly = ["sh", "-c", 'exec "$@" 2>/dev/null', "sh", *command]
            peaks[f"{loop}, {steps:,} iterations"] = [cost_of(quietly)[1]]
        (short,), (long,) = list(peaks.values())[-2:]
        targets.append(Target(f"growth, {loop}", [long / short - 1], 0.05, "%"))
    return Result("Peak memory", peaks, targets, "GB")


def long_step(options):
    seconds = _added(
        "long",
        FLOORS | (PEERS if options.peers else {}),
        Plan(block=4, samples=3, launches=3),
        options,
    )
    seconds["python"] = [rest + BALLAST_SECONDS for rest in seconds["python"]]
    shares = over(seconds["+ explog"], seconds["python"])
    return Result("A step of 10 ms", seconds, [Target("added", shares, 0.005, "%")])


def deep_step(options):
    seconds = _added("deep", {}, Plan(block=2, samples=1, launches=20), options)
    shares = over(seconds["+ explog"], seconds["python"])
    return Result("A step of 1,000 submodules", seconds, [Target("added", shares, 0.01, "%")])
