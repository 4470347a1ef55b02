"""Everything that `explog compare` says about runs. See docs/compare.md."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from explog.logging_core.analysis import stats
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.settings import differing_keys
from explog.logging_core.analysis.stats import PAUSES, StepTimings
from explog.logging_core.analysis.summary import Summary, summarize
from explog.logging_core.analysis.table import median, ratio, windows, zeroed
from explog.logging_core.log.format import INPUTS, TOKENS
from explog.logging_core.log.values import dotted

# Few and long blocks, because noise that outlasts a block would pass for a difference.
_STUDENTS_T_BY_BLOCKS = {3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571, 7: 2.447, 8: 2.365}
_BLOCK_STEPS = 10
_TOO_SHORT = "is too short to tell, which takes 30 steps after the warm-up, in 3 rows or more"
# Without any noise, the rounding of sums must not pass for a difference.
_LEAST_MARGIN = 1e-9
# However wide the interval, noise is no excuse for a throughput of less than this share.
_GROSS = 0.75
# A run with this share of another's work is as long.
_WHOLE = 0.95
_CAUSES = {"data": "data wait", "other": "untimed code", "eval": "evaluation"}


@dataclass(frozen=True)
class Rate:
    """Throughput after warm-up. `error` is its relative standard error, if there is enough."""

    per_sec: float
    error: float | None
    blocks: int
    capped: tuple[tuple[float, float], ...] = field(default=(), repr=False)
    """Throughput and error as they are, and with ever more of the slow blocks cut down."""


@dataclass(frozen=True)
class ComparedRun:
    """One run. `rates` is by unit, the best first, and `phases` has a steady step's seconds."""

    name: str
    path: str
    args: dict[str, Any]
    rates: dict[str, Rate]
    phases: dict[str, float]
    summary: Summary


@dataclass(frozen=True)
class Change:
    """A run against the base. `phases` has the relative change of each one's time per `unit`."""

    name: str
    verdict: str
    sentence: str
    unit: str | None = None
    speedup: float | None = None
    interval: tuple[float, float] | None = None
    phases: dict[str, float] = field(default_factory=dict)
    cause: str | None = None
    unfinished: str | None = None
    """A sentence, if this run or the base did not come to its end."""


def compare(runs: Iterable[Run]) -> tuple[list[ComparedRun], list[Change]]:
    """Return the runs, with only the arguments that differ, and their changes from the first."""
    whole, open_ended = zip(*map(_compared, runs), strict=True)
    # An evaluation at the end weighs more in a shorter run, which is not slower for that.
    shares = (_share_of_work(run, whole[0]) for run in whole)
    compared = list(whole if all(_WHOLE <= x <= 1 / _WHOLE for x in shares) else open_ended)
    names = [run.name for run in compared]
    # Most other tools record no arguments, which is not the same as a run without any.
    differing = set(differing_keys([r.args for r in compared if r.args or not r.summary.source]))
    for index, run in enumerate(compared):
        args = {key: value for key, value in run.args.items() if key in differing}
        name = run.name if names.count(run.name) == 1 else run.path
        compared[index] = replace(run, name=name, args=args)
    base, *others = compared
    return compared, [
        replace(_change(base, run), unfinished=_cut_short(run, base) or _cut_short(base, base))
        for run in others
    ]


def rate(amounts: pl.Series, seconds: pl.Series, steps: float) -> Rate | None:
    """Return a total over its time, with the error that shows between consecutive blocks."""
    seconds, amounts = seconds.filter(amounts.is_not_null()), amounts.drop_nulls()
    if not (per_sec := ratio(float(amounts.sum()), float(seconds.sum()))) or per_sec < 0:
        return None
    count = min(max(_STUDENTS_T_BY_BLOCKS), len(amounts), int(steps // _BLOCK_STEPS))
    if count not in _STUDENTS_T_BY_BLOCKS:
        return Rate(per_sec, None, count)
    works, times = ([float(w.sum()) for w in windows(each, count)] for each in (amounts, seconds))
    blocks = list(zip(works, times, strict=True))
    slowness = sorted((time / work for work, time in blocks if min(work, time) > 0), reverse=True)
    capped = [_measured(blocks)] + [
        _measured([(work, min(time, work * limit)) for work, time in blocks])
        for limit in slowness[1 : count // 2]
    ]
    return Rate(per_sec, capped[0][1], count, tuple(capped))


def _measured(blocks: Sequence[tuple[float, float]]) -> tuple[float, float]:
    work, time = map(sum, zip(*blocks, strict=True))
    squares = sum((a / work - s / time) ** 2 for a, s in blocks)
    return work / time, math.sqrt(squares * len(blocks) / (len(blocks) - 1))


def interval(base: Rate, other: Rate) -> tuple[float, float] | None:
    """Return the 95% interval of how many times as fast `other` is."""
    if base.error is None or other.error is None:
        return None
    # One run's degrees of freedom, not both's, leave room for correlation between blocks.
    t = _STUDENTS_T_BY_BLOCKS[min(base.blocks, other.blocks)]

    def at_most(run: Rate, per_sec: float, error: float) -> float:
        # A slow block widens the error, but cannot make a run faster than it would be without.
        margins = ((r, max(t * math.hypot(error, e), _LEAST_MARGIN)) for r, e in run.capped)
        return min(capped / per_sec * math.exp(margin) for capped, margin in margins)

    return 1 / at_most(base, other.per_sec, other.error), at_most(other, base.per_sec, base.error)


def gate(change: Change, percent: float) -> str:
    """Return `failed`, `passed`, `unclear` (the interval spans the limit) or `unjudged`."""
    if change.interval is None or change.unfinished:
        return "unjudged"
    (low, high), limit = change.interval, 1 - percent / 100
    is_gross = (change.speedup or high) < _GROSS * limit
    return "failed" if high < limit or is_gross else "passed" if low >= limit else "unclear"


def _cut_short(run: ComparedRun, base: ComparedRun) -> str | None:
    """Say why a run does not stand for the whole job, unless it does."""
    own = run.summary
    if own.status == "running":
        return f"{run.name} is still running."
    if own.ending:
        return f"{run.name} did not finish. {own.ending}"
    if own.status == "finished":
        return None
    # Another tool's log does not say how its run ended, so only its length can tell.
    if (share := _share_of_work(run, base)) < _WHOLE:
        return f"{run.name} ends after {share:.0%} of the work of {base.name}, without saying why."
    return None


def _share_of_work(run: ComparedRun, base: ComparedRun) -> float:
    own, whole = run.summary, base.summary
    return ratio(own.inputs, whole.inputs) or ratio(own.steps, whole.steps) or 1


def _compared(run: Run) -> tuple[ComparedRun, ComparedRun]:
    """Return a run with and without the evaluation and saving that close it."""
    summary, trimmed = summarize(run), run.steady.before_closing_pause()
    whole = _of_rows(run, summary, run.steady)
    return whole, whole if trimmed is run.steady else _of_rows(run, summary, trimmed)


def _of_rows(run: Run, summary: Summary, steady: StepTimings) -> ComparedRun:
    seconds = _wall_seconds(steady)
    counts = {"samples": steady.rows.numbers(INPUTS), "tokens": steady.rows.numbers(TOKENS)}
    counts["steps"] = steady.spans
    rates = {unit: r for unit, each in counts.items() if (r := rate(each, seconds, steady.steps))}
    phases = {name: phase.mean for name, phase in stats.phases(steady).items() if phase.mean}
    args = dotted(summary.args)
    return ComparedRun(run.name, str(run.ranks[0].path), args, rates, phases, summary)


def _wall_seconds(steady: StepTimings) -> pl.Series:
    """Return times that add up to all that passed, with the usual pauses spread over the steps.

    Pauses must count, since a loader's workers fetch ahead during them. But a block that happens
    to hold one more of them than the next is no noise.
    """
    seconds = steady.seconds()
    for phase in (phase for phase in PAUSES if phase in steady.phases and steady.steps):
        pauses = zeroed(steady.seconds(phase))
        usual = pauses.clip(upper_bound=median(pauses.filter(pauses > 0)))
        seconds = seconds - usual + steady.spans * (float(usual.sum()) / steady.steps)
    return seconds


def _change(base: ComparedRun, other: ComparedRun) -> Change:
    unit = next((unit for unit in base.rates if unit in other.rates), "")
    obstacle = _obstacle(base, unit) or _obstacle(other, unit)
    if obstacle or not (bounds := interval(base.rates[unit], other.rates[unit])):
        return Change(other.name, "unknown", f"No verdict on the speed of {other.name}: {obstacle}")
    (low, high), speedup = bounds, other.rates[unit].per_sec / base.rates[unit].per_sec
    verdict = "faster" if low > 1 else "slower" if high < 1 else "same"
    # Per unit, so that runs of different batch sizes compare.
    scale = other.rates["steps"].per_sec / base.rates["steps"].per_sec / speedup
    shared = [phase for phase in base.phases if phase in other.phases]
    if (base.phases.keys() ^ other.phases.keys()) - set(PAUSES):
        shared = [phase for phase in shared if phase != "other"]  # It holds what one did not time.
    phases = {phase: other.phases[phase] * scale / base.phases[phase] - 1 for phase in shared}
    growth = (1 / speedup - 1) / base.rates["steps"].per_sec
    causes = [*shared, *PAUSES] if verdict != "same" else []
    grown = {p: other.phases.get(p, 0) * scale - base.phases.get(p, 0) for p in causes}
    share, most = max(((seconds / growth, p) for p, seconds in grown.items()), default=(0, ""))
    cause = most if share > 0.5 else None
    figures = [1 / x for x in (speedup, high, low)] if verdict == "slower" else [speedup, low, high]
    sentence = _sentence(other.name, verdict, base.name, unit, figures, cause)
    return Change(other.name, verdict, sentence, unit, speedup, bounds, phases, cause)


def _obstacle(run: ComparedRun, unit: str) -> str | None:
    if len(run.summary.ranks) < run.summary.world_size:
        return f"{run.name} lacks the logs of some ranks."
    if not run.rates and run.summary.steps and not run.summary.step_time.max:
        return f"{run.name} has no timings."
    short = not run.rates or (unit and run.rates[unit].error is None)
    return f"{run.name} {_TOO_SHORT}." if short else None


def _sentence(
    name: str, verdict: str, base: str, unit: str, figures: Sequence[float], cause: str | None
) -> str:
    distinct = (n for n in (1, 2, 3) if len({round(x, n) for x in (*figures, 1)}) > len(figures))
    decimals = next(distinct, 3 if max(figures) < 1.01 else 2)
    times, low, high = (f"{figure:.{decimals}f}" for figure in figures)
    rest = f"{base}{'' if unit == 'samples' else f' in {unit}/s'} (95%: {low} to {high})"
    if verdict == "same":
        doubt = (
            "no clear difference" if _GROSS < figures[0] < 1 / _GROSS else "too uneven to be sure"
        )
        return f"{name} is {times}x as fast as {rest}: {doubt}."
    why = f", mostly {_CAUSES.get(cause, cause)}" if cause else ""
    return f"{name} is {times}x {verdict} than {rest}{why}."
