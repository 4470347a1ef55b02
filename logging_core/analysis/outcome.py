"""How a run ended, and what a reader should know about its logs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from explog.logging_core.analysis.profile import is_mostly_compiling
from explog.logging_core.analysis.run import Rank, Run
from explog.logging_core.analysis.units import counted, number, size, some_of
from explog.logging_core.log.events import Ending
from explog.logging_core.log.format import ELAPSED, GPU_MEMORY, INPUTS, TOKENS

# Where ranks disagree, the first of these stands for the run.
_STATUSES = ("deleted", "running", "failed", "killed", "incomplete", "finished")
_LISTED_RANKS = 5
_BUSY_PERCENT = 25


def status(run: Run) -> str:
    found = {rank.status for rank in run.ranks}
    return next((status for status in _STATUSES if status in found), "incomplete")


def is_stalled(run: Run) -> bool:
    """Tell whether a live run has made no step since its last stall."""
    for info in (rank.info for rank in run.ranks if rank.status == "running"):
        if info.stalls:
            # A stall of an earlier segment lies before the time at which this one began.
            times = (info.facts.get("elapsed"), run.timings.rows.numbers(ELAPSED).max())
            if (info.stalls[-1].get("elapsed") or 0) > max(number(t) or 0 for t in times):
                return True
    return False


def ending(run: Run) -> Ending:
    """Return the `exit_code`, `signal` and `error` of the run, as far as they are known."""
    overall = status(run)
    fields = next((rank.ending for rank in run.ranks if rank.status == overall), Ending())
    error = None if overall == "finished" else first_to_stop(run).ending.get("error")
    return fields | {"error": error or fields.get("error")}


def sentence(run: Run) -> str | None:
    """Say how a run ended that did not finish. Another tool's log cannot tell."""
    fields, overall = ending(run), status(run)
    when = f"after step {run.last_step:,}" if run.last_step else "before its first step"
    if overall == "incomplete" and "source" not in run.info.facts:
        text = f"The log ends {when} without saying how the run ended"
    elif overall in ("failed", "killed") and fields.get("stopped_on"):
        return f"The run was stopped {when} by --stop-on {fields['stopped_on']}."
    elif overall in ("failed", "killed"):
        code, signal = fields.get("exit_code"), fields.get("signal")
        how = f" by {signal}" if signal else f" with exit code {code}" if code else ""
        text = f"The run {'failed' if overall == 'failed' else 'was stopped'}{how} {when}"
    else:
        return None
    return f"{text}: {fields['error']}" if fields["error"] else f"{text}."


def first_to_stop(run: Run) -> Rank:
    stopped = [rank for rank in run.ranks if rank.status not in ("running", "finished")]

    def earliness(rank: Rank) -> tuple[float, int, bool]:
        # With no order, as between nodes, a rank that was killed precedes those that it failed.
        return rank.ending.get("order") or 0, rank.steps, rank.info.exit is not None

    return min(stopped or run.ranks, key=earliness)


def notes(run: Run) -> Iterator[str]:
    yield from run.info.facts.get("notes", [])
    if survived := ending(run).get("survived"):
        step = survived.get("step") or 0
        yield f"The script handled {survived.get('signal')} after step {step:,.0f}, and trained on."
    yield from _evaluation_notes(run)
    yield from _capture_notes(run)
    yield from _rank_notes(run)
    yield from run.counted[0].notes
    if run.info.segments > 1:
        yield f"The run has {run.info.segments} segments; the time between them is in no figure."
    if run.timings.rows[INPUTS].null_count() and run.timings.spans[0] is None:
        yield "The first row counts work from before the log began, and is in no rate."
    damage = sum((rank.damage for rank in run.ranks), Counter[str]())
    for reason, count in damage.items():
        where = _listed([rank.number for rank in run.ranks if rank.damage[reason]])
        place = f" in {where}" if len(run.ranks) > 1 else ""
        yield f"Left out {counted(count, 'damaged line')}{place}: {reason}."
    if lost := sum(rank.info.lost_rows for rank in run.ranks):
        yield f"Lost {counted(lost, 'row')} while the disk took no writes."


def _evaluation_notes(run: Run) -> Iterator[str]:
    info = run.ranks[0].info
    yield from dict.fromkeys(n for job in info.evaluations for n in job.facts.get("notes", []))
    end = info.job.ending
    if info.is_evaluating and end.get("status") in ("failed", "killed"):
        how = "failed" if end["status"] == "failed" else "was stopped"
        why = f": {end['error']}" if end.get("error") else "."
        yield f"The latest job made no step, so the run keeps its status. That job {how}{why}"


def _capture_notes(run: Run) -> Iterator[str]:
    for name, column in (("samples", INPUTS), ("tokens", TOKENS)):
        if run.is_partial(name):
            cells = run.timings.rows.numbers(column)
            yield (
                f"{name.capitalize()} were counted in only {cells.count():,} of "
                f"{counted(len(cells), 'step')}, so there is no total. "
                f"`explog.step({name}=N)` sets the count."
            )
    if run.info.facts.get("samples_by") == "the model's input" and not run.is_partial("samples"):
        yield (
            "With no DataLoader, each row of the model's input is taken for a sample. "
            "`explog.step(samples=N)` sets the count."
        )
    if run.model_gpus > 1:
        yield (
            f"The models are on {run.model_gpus} GPUs, and only the one with the loss was timed. "
            "A wait for another may show in any phase, so no finding rests on the phases."
        )
    elif not run.has_true_phases:
        yield (
            f"Phases were timed on the host, while the {run.info.facts['device']} device runs "
            "behind it. They show where the host waited, and no finding rests on them."
        )
    if is_mostly_compiling(run.info, "eval"):
        yield "Most of the time in `eval` went to torch.compile, which was compiling the model."
    if run.cpu_wait >= _BUSY_PERCENT:
        yield (
            f"The training waited for a free CPU {run.cpu_wait:.0f}% of the time. "
            "Other processes, or its own workers, stretch every time here."
        )
    for rank in run.ranks:
        if held := rank.info.facts.get("out_of_memory"):
            allocated, reserved, peak = (size(held.get(c) or 0) for c in GPU_MEMORY)
            yield (
                f"The GPU ran out of memory in step {rank.steps + 1:,}, with {allocated} "
                f"allocated, {reserved} reserved and a peak of {peak}."
            )
            return


def _rank_notes(run: Run) -> Iterator[str]:
    found = {rank.number for rank in run.ranks}
    if absent := run.world_size - len(found):
        missing = islice((n for n in range(run.world_size) if n not in found), _LISTED_RANKS)
        yield (
            f"Missing the log of {_listed(list(missing), absent)}; "
            f"totals cover {len(found):,} of {run.world_size:,} ranks."
        )
    if len(run.counted) < len(run.ranks):
        joined = _listed([rank.number for rank in run.counted])
        yield f"Only {joined} joined with a ModelTrainerLog; totals come from there alone."
    overall = status(run)
    if len(run.ranks) > 1 and any(r.status not in ("running", "finished") for r in run.ranks):
        first = first_to_stop(run)
        host = f" on {first.host}" if first.host else ""
        yield f"Rank {first.number}{host} stopped first, after step {first.steps:,}: {_how(first)}."
    # Each restart can cost a rank the step that it had in progress.
    steps = run.last_step
    short = [rank for rank in run.counted if rank.steps <= steps - rank.info.segments]
    if short and overall != "running":
        yield (
            f"The log is shorter for {_listed([rank.number for rank in short])}: "
            f"{min(rank.steps for rank in short):,} of {counted(steps, 'step')}."
        )


def _how(rank: Rank) -> str:
    if error := (rank.info.exit or {}).get("error"):
        return str(error).rstrip(".")
    if rank.info.exit is not None:
        return "it exited"
    return "it was killed by a signal" if rank.info.end else "its log just ends"


def _listed(ranks: Sequence[int], count: int | None = None) -> str:
    noun = "ranks" if (count or len(ranks)) > 1 else "rank"
    return f"{noun} {some_of(ranks, _LISTED_RANKS, count)}"
