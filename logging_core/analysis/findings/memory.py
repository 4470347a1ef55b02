"""Memory that keeps growing, and a run that died for lack of it."""

from collections.abc import Iterator
from itertools import pairwise

from explog.logging_core.analysis import outcome
from explog.logging_core.analysis.findings import Finding
from explog.logging_core.analysis.run import Rank, Run
from explog.logging_core.analysis.units import size
from explog.logging_core.runs.endings import is_out_of_memory

HOST_BYTES, WORKER_BYTES, GPU_BYTES = "sys/rss_bytes", "sys/worker_bytes", "sys/gpu_memory_bytes"
# Allocators fill their pools early in a run, and then grow by a little now and again.
_SETTLING, _SETTLING_STEPS = 0.2, 3
_FEWEST_READINGS = 3
_PARTS = 4
_LEAST_BYTES = 50e6
_LEAST_SHARE = 0.1
# The last reading is a second old, and other processes need memory too.
_NEAR_THE_LIMIT = 0.8

Reading = tuple[int, float]
"""A step, and the bytes in use at it."""


def out_of_memory(run: Run) -> Iterator[Finding]:
    ending = outcome.ending(run)
    if outcome.status(run) == "failed" and is_out_of_memory(error := ending.get("error") or ""):
        said = next(filter(is_out_of_memory, error.split(". ")))
        yield Finding(
            "out_of_memory",
            f"The run ran out of memory in step {run.last_step + 1:,}.",
            f"Its error says: {said.rstrip('.')}.",
            "Use smaller batches with gradient accumulation, mixed precision or activation "
            "checkpointing, and evaluate under torch.no_grad().",
            step=run.last_step,
        )
        return
    was_killed = (
        ending.get("signal") == "SIGKILL"
        or ending.get("exit_code") == 137
        or "killed by signal: Killed" in str(ending.get("error"))  # torch says so of a worker.
        or outcome.status(run) == "incomplete"
        or any(rank.info.end and not rank.info.exit for rank in run.ranks[1:])
    )
    if not was_killed or ending.get("stopped_on") or outcome.status(run) in ("running", "finished"):
        return
    first = outcome.first_to_stop(run)
    readings = [_readings(rank, HOST_BYTES) for rank in run.ranks if rank.host == first.host]
    used = sum(each[-1][1] for each in readings if each)
    limit = first.info.facts.get("memory_limit") or run.info.facts.get("hardware", {}).get("memory")
    if limit and used >= _NEAR_THE_LIMIT * limit:
        fewer = "fewer loader workers, " if run.loader_workers else ""
        yield Finding(
            "out_of_memory",
            "The run was probably killed for lack of memory.",
            f"It used {size(used)} when it was last measured, of the {size(limit)} that it may.",
            f"Ask for more memory, or use {fewer}smaller batches or less data held in memory.",
            host=first.host,
            step=first.steps,
            metric=HOST_BYTES,
        )


def memory_growth(run: Run) -> Iterator[Finding]:
    for name, place in ((HOST_BYTES, "Host"), (GPU_BYTES, "GPU")):
        growths = [(*growth, rank) for rank in run.ranks if (growth := _growth(rank, name))]
        if not growths:
            continue
        grown, (first_step, first), (last_step, last), rank = max(growths, key=lambda g: g[0])
        whose = f" on rank {rank.number}" if len(run.ranks) > 1 else ""
        advice = "Look for tensors kept across steps, such as a list of losses without .item()."
        workers = _growth(rank, WORKER_BYTES) if name == HOST_BYTES else None
        is_below = bool(workers and workers[0] > grown / 2)
        if is_below and not run.loader_workers:
            whose = f" in the script's child processes{whose}"
            advice = "Look for what they keep from each task, or for processes that never end."
        elif is_below:
            whose = f" in the loader's workers{whose}"
            advice = (
                "Look for what the data set keeps from each sample. Workers also come to copy "
                "its long Python lists, but not its arrays."
            )
        yield Finding(
            "memory_growth",
            f"{place} memory keeps growing{whose}, "
            f"by {size(grown / (last_step - first_step))} a step.",
            f"It went from {size(first)} at step {first_step:,} to {size(last)} at {last_step:,}.",
            advice,
            rank=rank.number,
            step=first_step,
            metric=name,
        )


def _readings(rank: Rank, name: str) -> list[Reading]:
    return rank.readings[name].rows() if name in rank.readings else []


def _growth(rank: Rank, name: str) -> tuple[float, Reading, Reading] | None:
    """Return the growth and its first and last reading, if the floor rose in every quarter."""
    settled = max(_SETTLING * rank.steps, _SETTLING_STEPS)
    readings = [r for r in _readings(rank, name) if r[0] >= settled]
    # Workers that have ended took their memory with them, whatever it had come to.
    if name == HOST_BYTES and (workers := _readings(rank, WORKER_BYTES)):
        while readings and readings[-1][0] > workers[-1][0] >= (1 - _SETTLING) * rank.steps:
            readings.pop()
    if (parts := min(len(readings), _PARTS)) < _FEWEST_READINGS:
        return None
    edges = [len(readings) * part // parts for part in range(parts + 1)]
    floors = [min(used for _, used in readings[start:stop]) for start, stop in pairwise(edges)]
    grown = floors[-1] - floors[0]
    steadily = all(later - earlier >= grown / 10 for earlier, later in pairwise(floors))
    if not steadily or grown < max(_LEAST_BYTES, _LEAST_SHARE * floors[0]):
        return None
    return readings[-1][1] - readings[0][1], readings[0], readings[-1]
