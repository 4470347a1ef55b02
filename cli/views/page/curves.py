"""A run's curves: which it has, and their points in a range of steps, thinned for a screen."""

import math
import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import polars as pl

from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.analysis.table import Table, as_floats, extremes, finite, means, windows
from explog.logging_core.analysis.units import figure
from explog.logging_core.log import format as fmt
from explog.logging_core.log.format import printable
from explog.logging_core.names import (
    RESOURCE_PREFIX,
    TIMER_PREFIX,
    is_held_out,
    is_result,
    parse,
    plain_name,
)
from explog.logging_core.ranking import loss_column

# About one for each pixel of a chart. Each gives its lowest and its highest value.
STRETCHES = 600
_MOST_READINGS = 1000
# More than a screen shows at once, each whole and zoomed.
_KEPT_CURVES = 64

_TOTAL_TOKENS = "cumulative_token_count"
_CLOCKS = {fmt.ELAPSED: "time", fmt.TOTAL_INPUTS: "samples", _TOTAL_TOKENS: "tokens"}
"""What only goes on the x axis."""
_SPEEDS = {
    fmt.RATE: "Throughput, samples/s",
    fmt.TOKENS: "Throughput, tokens/s",
    fmt.TIME: "Step time",
}
_SECONDS, _SPANS = "seconds", "spans"

Steps = tuple[float, float] | None
Points = dict[str, Any]


class Curves:
    """A curve has the name of the log's column from which it comes."""

    def __init__(self, run: Run) -> None:
        self._run = replace(run)  # Without the columns that a summary leaves on it.
        names = [n for n in run.values.names if not fmt.is_builtin(n) and n != fmt.TOKENS]
        pooled = [n for n in names if n.startswith(RESOURCE_PREFIX) and len(run.counted) > 1]
        self._pooled = {name: own for name in pooled if (own := _mean_of_ranks(run, name))}
        self._names = {printable(name): name for name in (*names, *_SPEEDS, *_CLOCKS)}

    def present(self, titles: dict[str, str]) -> dict[str, str]:
        """Return those of the speeds, or of the clocks, that have any point."""
        table = self._table(next(iter(titles)))
        return {name: title for name, title in titles.items() if table[name].count()}

    def points(self, name: str, steps: Steps = None, stretches: int = STRETCHES) -> Points | None:
        """Return a curve's points, with text for a value that is not finite.

        Of too many, those come that keep its spikes, and beside them the `means` of stretches.
        """
        frame = self.frame(name, steps)
        return _thinned(frame, stretches) | {"isClock": name in _CLOCKS} if len(frame) else None

    def frame(self, name: str, steps: Steps) -> pl.DataFrame:
        """Return `step` and `value` in a range, with one point more on each side."""
        table = self._table(name := self._names.get(name, ""))
        columns = {"step": table[fmt.STEP], "value": as_floats(table[name])}
        if name in _SPEEDS:  # Weighted by time, a mean of rates is their total over their time.
            columns["weight"] = as_floats(table[_SPANS if name == fmt.TIME else _SECONDS])
        frame = pl.DataFrame(columns).drop_nulls().rechunk()
        frame = frame if frame["step"].is_sorted() else frame.sort("step", maintain_order=True)
        if not steps:
            return frame
        first = frame["step"].search_sorted(int(steps[0]), "left")
        return frame[max(first - 1, 0) : frame["step"].search_sorted(int(steps[1]), "right") + 1]

    def _table(self, name: str) -> Table:
        if name in _SPEEDS:
            return _speeds(replace(self._run))
        return _clocks(self._run) if name in _CLOCKS else self._pooled.get(name, self._run.values)


class GrowingCurves:
    """Those of a long, live run: thinned once up to some step, and from there on its last rows."""

    def __init__(self, run: Run) -> None:
        self._earlier = lru_cache(_KEPT_CURVES)(Curves(run).points)
        self.seam = min(rank.steps for rank in run.counted)
        self._later: Curves | None = None

    def go_on(self, last_rows: Run) -> None:
        self._later = Curves(last_rows)

    def points(self, name: str, steps: Steps = None) -> Points | None:
        earlier, seam = self._earlier(name, steps), self.seam
        if not (earlier and self._later) or (steps and steps[1] < seam):
            return earlier
        frame = self._later.frame(name, steps)
        if name in _CLOCKS:  # The last rows know nothing of what was counted before them.
            at_seam = seam, seam
            ends = self._earlier(name, at_seam), self._later.points(name, at_seam)
            old, new = (own and _value_at(own, seam) for own in ends)
            frame = frame.with_columns(pl.col("value") + (old - new if old and new else 0))
        if (frame := frame.filter(frame["step"] >= seam)).is_empty():
            return earlier
        # The new stretches are as long as the old ones, since the page smooths over their means.
        span = max(seam - earlier["steps"][0], 1)
        share = min((frame["step"][-1] - seam) / span, 1) if "means" in earlier else 1
        later = _thinned(frame, 2 * math.ceil(share * STRETCHES / 2) or 2)
        curve = earlier | _joined(earlier, later, seam)
        if "means" in earlier or "means" in later:
            curve["means"] = _joined(earlier.get("means", earlier), later.get("means", later), seam)
        return curve


def _value_at(points: Points, step: int) -> Any:
    return dict(zip(points["steps"], points["values"], strict=True)).get(step)


def _joined(earlier: Points, later: Points, seam: int) -> Points:
    kept = bisect_left(earlier["steps"], seam)
    return {
        part: earlier.get(part) and later.get(part) and earlier[part][:kept] + later[part]
        for part in ("steps", "values", "weights")
    }


def _thinned(frame: pl.DataFrame, stretches: int) -> Points:
    steps, values, weights = frame["step"], frame["value"], frame.get_column("weight", default=None)
    curve: Points = {}
    if weights is not None:
        curve["mean"] = means(values, weights, 1)[0]
    if len(values) <= 2 * stretches:
        rows = None
        curve["weights"] = None if weights is None else _rounded(weights.to_list())
    elif weights is not None or (rows := _corners(values, stretches)) is None:
        rows = pl.Series(extremes(values, stretches), dtype=pl.UInt32)
        curve["means"] = _means(frame, max(stretches // 2, 1))
    if rows is not None:
        steps, values = steps.gather(rows), values.gather(rows)
    shown = [value if math.isfinite(value) else figure(value) for value in values.to_list()]
    return curve | {"steps": steps.to_list(), "values": shown}


def _corners(values: pl.Series, stretches: int) -> pl.Series | None:
    """Return where a curve that seldom changes does, such as the epoch. That leaves nothing out."""
    changes = values.ne_missing(values.shift(1))
    if changes.sum() > stretches:
        return None
    return (changes | changes.shift(-1, fill_value=True)).arg_true()


def _means(frame: pl.DataFrame, stretches: int) -> Points:
    is_weighted = "weight" in frame.columns
    weights = frame["weight"] if is_weighted else pl.repeat(1.0, len(frame), eager=True)
    totals = [float(part.sum()) for part in windows(weights, stretches)] if is_weighted else None
    count, parts = len(frame), min(stretches, len(frame))
    middles = [count * (2 * part + 1) // (2 * parts) for part in range(parts)]
    return {
        "steps": frame["step"].gather(middles).to_list(),
        "values": _rounded(means(frame["value"], weights, stretches)),
        "weights": totals and _rounded(totals),
    }


def _rounded(values: list[Any]) -> list[float | None]:
    return [value and float(f"{value:.7g}") for value in values]


def _speeds(run: Run) -> Table:
    timings = run.timings
    columns: dict[str, Callable[[], pl.Series]] = {
        fmt.STEP: lambda: timings.rows[fmt.STEP],
        fmt.RATE: lambda: finite(timings.rows.numbers(fmt.INPUTS) / timings.seconds()),
        fmt.TOKENS: lambda: finite(timings.rows.numbers(fmt.TOKENS) / timings.seconds()),
        fmt.TIME: lambda: timings.per_step(timings.seconds()),
        _SECONDS: timings.seconds,
        _SPANS: lambda: timings.spans,
    }
    return Table(columns, timings.rows.height, lambda name: columns[name]())


def _clocks(run: Run) -> Table:
    def fetch(name: str) -> pl.Series:
        if name == _TOTAL_TOKENS:
            return run.steps.numbers(fmt.TOKENS).cum_sum()
        return run.steps[name] if name == fmt.STEP else run.steps.numbers(name)

    names = [name for name in _CLOCKS if not (name == _TOTAL_TOKENS and run.is_partial("tokens"))]
    return Table([fmt.STEP, *names], run.steps.height, fetch)


def _mean_of_ranks(run: Run, name: str) -> Table | None:
    """Return the mean of the ranks' latest readings, since each takes them at other steps."""
    readings = (rank.readings[name] for rank in run.counted if name in rank.readings)
    if not (ranks := [own.get_columns() for own in readings if len(own)]):
        return None
    steps = pl.concat([own for own, _ in ranks]).unique().sort()
    steps = steps.gather_every(len(steps) // _MOST_READINGS + 1)
    latest = (v.gather(own.search_sorted(steps, "right").clip(1) - 1) for own, v in ranks)
    columns = {fmt.STEP: steps, name: reduce(operator.add, latest) / len(ranks)}
    return Table(columns, len(steps), columns.__getitem__)


def outline(curves: Curves, summary: Summary) -> Iterator[dict[str, Any]]:
    """Describe each curve. Those of several runs share a chart if their `title` is the same.

    `lead` orders the charts, and `axis` is the name under which a curve can be put on x.
    """
    own: dict[str, Any]
    for name, title in curves.present(_CLOCKS).items():
        unit, is_whole = ("s", False) if name == fmt.ELAPSED else ("", True)
        own = {"axis": title, "title": title, "section": None, "isWhole": is_whole}
        yield own | {"name": name, "unit": unit}
    names = [n for n in summary.metrics if n not in summary.repeats and n != fmt.TOKENS]
    roles, uses = _main_losses(summary, names), Counter(map(plain_name, names))
    for name in names:
        title = printable(name if uses[plain_name(name)] > 1 else plain_name(name))
        way, role = summary.metrics[name].direction, roles.get(name)
        leads = (name == summary.result, role == "Training loss", is_result(name), way != 0, True)
        own = {"name": printable(name), "title": title, "way": way, "lead": leads.index(True)}
        yield own | {"role": role} | _kind(name, title)
    for name, title in curves.present(_SPEEDS).items():
        own = {"name": name, "title": title, "way": 0, "lead": 4, "isSpeed": True}
        yield own | {"kind": "speed", "section": "Speed", "unit": "s" * (name == fmt.TIME)}


def _kind(name: str, title: str) -> dict[str, Any]:
    if name.startswith(RESOURCE_PREFIX):
        in_seconds = name in (fmt.GPU_LEAD, fmt.GPU_IDLE, fmt.GPU_SYNC)
        unit = "B" if name.endswith("_bytes") else "s" * in_seconds
        return {"kind": "resource", "section": "Resources", "unit": unit}
    if name.startswith(TIMER_PREFIX):
        return {"kind": "timer", "section": "Timers", "unit": "s"}
    axis = f"logged {title}" if title in _CLOCKS.values() else title
    return {"kind": "metric", "section": title.rpartition("/")[0].partition("/")[0], "axis": axis}


def _main_losses(summary: Summary, names: list[str]) -> dict[str, str]:
    """Return a run's names for the two losses that each tool calls something else."""
    names = [name for name in names if summary.metrics[name].direction]
    held_out = [name for name in names if is_held_out(name)]
    validation = [name for name in held_out if parse(name).split == "val"]
    found = {
        loss_column(name for name in names if name not in held_out): "Training loss",
        loss_column(validation) or loss_column(held_out): "Validation loss",
    }
    return {name: role for name, role in found.items() if name}
