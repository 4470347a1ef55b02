"""What the page's scripts draw: each run's curves, thinned to keep it small, and their table."""

import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import polars as pl

from explog.cli.views.listing import cells, long_head
from explog.logging_core.analysis.results import (
    ARGUMENT,
    RUN,
    Column,
    Results,
    as_number,
    in_order,
    influences,
)
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.stats import StepTimings
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.analysis.table import as_floats, extremes, finite, means, windows, zeroed
from explog.logging_core.analysis.units import figure, number
from explog.logging_core.log import format as fmt
from explog.logging_core.log.format import printable
from explog.logging_core.names import (
    RESOURCE_PREFIX,
    TIMER_PREFIX,
    direction,
    is_held_out,
    is_loss,
    is_result,
    loss_column,
    parse,
)

# A stretch takes up to 110 bytes, and plotly.js takes half of the page's 10 MB.
_PAGE_STRETCHES = 32_000
# About one for each pixel of a wide chart.
_CURVE_STRETCHES = 1500
_MEAN_STRETCHES = 120
_FEWEST_IN_A_MEAN = 10
_MOST_READINGS = 1000

_MOST_ARGUMENTS = 40
_MOST_METRICS = 8
_MOST_PLOTTED = 8
# As many as report.css defines. More runs are coloured by the argument that matters most.
_RUN_COLORS = 10


def plots_of(run: Run, summary: Summary, runs: int) -> dict[str, Any]:
    """Return what plots.js draws of a run that shares the page with others, `runs` in all."""
    timings, names = run.timings, [name for name in summary.metrics if name != fmt.TOKENS]
    room = _PAGE_STRETCHES // runs
    stretches = max(min(room // (len(names) + len(timings.phases) + 1), _CURVE_STRETCHES), 1)
    # However many metrics there are, the curves that everyone looks at stay fine.
    fine = max(min(room // 30, _CURVE_STRETCHES), stretches)
    losses = sorted(filter(is_loss, names), key=len)[:3]
    curves = list(_speeds(timings, fine))
    for name in names:
        cells = run.values[fmt.STEP], as_floats(run.values[name])
        if name.startswith(RESOURCE_PREFIX) and len(run.counted) > 1:
            cells = _mean_of_ranks(run, name)
        curves.append(_curve(*cells, None, fine if name in losses else stretches) | _kind(name))
    marks = [
        (f.step, f.metric and printable(f.metric)) for f in summary.findings if f.step is not None
    ]
    phases = _phases(timings, min(stretches, _MEAN_STRETCHES))
    axes = {"time": _axis(run, fmt.ELAPSED, fine), "samples": _axis(run, fmt.TOTAL_INPUTS, fine)}
    curves = [curve for curve in curves if curve["steps"]]
    return {"curves": curves, "phases": phases, "marks": marks, "axes": axes}


def overlaid(
    plots: Sequence[dict[str, Any]], runs: Sequence[Summary], result: str
) -> Iterator[dict[str, Any]]:
    """Yield the runs' plots with the `chart` that a loss shares, and each chart's `lead`."""
    needed = {printable(n) for run in runs for n in run.metrics if n not in run.repeats}
    losses = [_main_losses(run) for run in runs]
    spellings = Counter(chart for _, chart in {pair for own in losses for pair in own.items()})
    for own, main in zip(plots, losses, strict=True):
        curves = []
        for curve in own["curves"]:
            name, kind = curve["name"], curve["kind"]
            leads = (
                kind == "metric" and name == printable(result),
                main.get(name) == "Training loss",
                kind == "metric" and is_result(name),
                name == "Throughput, samples/s",
                kind == "metric" and direction(name) != 0,
                True,
            )
            shared = {"chart": main[name]} if spellings[main.get(name, "")] > 1 else {}
            if kind != "metric" or name in needed or shared:
                curves.append(curve | shared | {"lead": leads.index(True)})
        yield own | {"curves": curves}


def _main_losses(run: Summary) -> dict[str, str]:
    """Return a run's names for the two losses that each tool calls something else."""
    names = [printable(name) for name in run.metrics if direction(name)]
    held_out = [name for name in names if is_held_out(name)]
    validation = [name for name in held_out if parse(name).split == "val"]
    found = {
        loss_column(name for name in names if name not in held_out): "Training loss",
        loss_column(validation) or loss_column(held_out): "Validation loss",
    }
    return {name: chart for name, chart in found.items() if name}


def _axis(run: Run, column: str, most: int) -> dict[str, list[float]]:
    """Return some steps and the time or samples at each, between which the page interpolates."""
    frame = pl.DataFrame({"steps": run.steps[fmt.STEP], "values": run.steps.numbers(column)})
    frame = frame.drop_nulls()
    frame = pl.concat([frame[:-1].gather_every(len(frame) // most + 1), frame[-1:]])
    return frame.to_dict(as_series=False)


def _mean_of_ranks(run: Run, name: str) -> tuple[pl.Series, pl.Series]:
    """Return the mean of the ranks' latest readings, since each takes them at other steps."""
    readings = (rank.readings[name] for rank in run.counted if name in rank.readings)
    ranks = [own.get_columns() for own in readings if len(own)]
    if not ranks:
        return run.values[fmt.STEP], as_floats(run.values[name])
    steps = pl.concat([own for own, _ in ranks]).unique().sort()
    steps = steps.gather_every(len(steps) // _MOST_READINGS + 1)
    latest = (v.gather(own.search_sorted(steps, "right").clip(1) - 1) for own, v in ranks)
    return steps, reduce(operator.add, latest) / len(ranks)


def _kind(name: str) -> dict[str, str]:
    if name.startswith(RESOURCE_PREFIX):
        return {"name": printable(name), "kind": "resource", "unit": "B" * name.endswith("_bytes")}
    kind, unit = ("timer", "s") if name.startswith(TIMER_PREFIX) else ("metric", "")
    return {"name": printable(name), "kind": kind, "unit": unit}


def _speeds(timings: StepTimings, stretches: int) -> Iterator[dict[str, Any]]:
    steps, seconds = timings.rows[fmt.STEP], timings.seconds()
    for column, noun in ((fmt.INPUTS, "samples"), (fmt.TOKENS, "tokens")):
        # Weighted by time, a mean of rates is the stretch's total over its time.
        curve = _curve(steps, finite(timings.rows.numbers(column) / seconds), seconds, stretches)
        yield curve | {"name": f"Throughput, {noun}/s", "kind": "throughput", "unit": ""}
    curve = _curve(steps, timings.per_step(seconds), timings.spans, stretches)
    yield curve | {"name": "Step time", "kind": "time", "unit": "s"}


def _curve(
    steps: pl.Series, values: pl.Series, weights: pl.Series | None, stretches: int
) -> dict[str, Any]:
    """Return a curve's extremes, with text for what is not finite, and its means."""
    frame = pl.DataFrame({"step": steps, "value": values})
    frame = frame.with_columns(weight=1.0 if weights is None else weights).drop_nulls()
    if not frame["step"].is_sorted():
        frame = frame.sort("step", maintain_order=True)
    steps, values, weights = frame.get_columns()
    rows = pl.Series(extremes(values, stretches), dtype=pl.UInt32)
    shown = [value if math.isfinite(value) else figure(value) for value in values.gather(rows)]
    count = min(stretches, len(values) // _FEWEST_IN_A_MEAN, _MEAN_STRETCHES)
    return {
        "count": len(values),
        "mean": next(iter(means(values, weights, 1)), None),
        "steps": steps.gather(rows).to_list(),
        "values": shown,
        "middles": [part[len(part) // 2] for part in windows(steps, count)],
        "means": means(values, weights, count),
    }


def _phases(timings: StepTimings, stretches: int) -> dict[str, Any]:
    """Return the steps of each stretch, and each phase's seconds per step in it."""
    parts = {name: timings.per_step(zeroed(timings.seconds(name))) for name in timings.phases}
    return {
        "ends": [part[-1] for part in windows(timings.rows[fmt.STEP], stretches)],
        "spans": [part.sum() for part in windows(timings.spans, stretches)],
        "seconds": [
            (printable(name), means(s, timings.spans, stretches)) for name, s in parts.items()
        ],
    }


def runs_table(table: Results, labels: Sequence[str], verdicts: Sequence[str]) -> dict[str, Any]:
    """Return the table that opens a page of several runs, for runs.js. It is that of `ls`."""
    basics, arguments = table.basics, table.differing[:_MOST_ARGUMENTS]
    metrics = [column for column in table.metrics if is_result(column.name)][:_MOST_METRICS]
    columns = [
        Column(RUN, "run", list(labels)),
        table.result,
        *(column for column in arguments if not column.is_label),
        basics["status"],
        *(column for column in (*metrics, basics["loss"]) if column is not table.result),
        *(basics[name] for name in ("steps", "throughput", "tag")),
        Column(RUN, "verdict", list(verdicts)),
        *(column for column in arguments if column.is_label),
    ]
    columns = [column for column in columns if any(v is not None for v in column.values)]
    shares = influences(table, table.result)
    telling = [column for column in arguments if not column.is_label]
    telling.sort(key=lambda column: -shares.get(column.name, 0))
    keys = [printable(column.qualified) for column in telling]
    return {
        "columns": [_described(table, column) for column in columns],
        "result": printable(table.result.qualified),
        "color": keys[0] if keys and len(labels) > _RUN_COLORS else "run",
        "plotted": keys[:_MOST_PLOTTED] if table.result in columns and labels[2:] else [],
    }


def _described(table: Results, column: Column) -> dict[str, Any]:
    is_own = column.kind == RUN and column.name not in table.basics
    numbers = [number(as_number(value)) for value in column.values]
    return {
        "key": printable(column.qualified),
        "head": long_head(table, column),
        "kind": "text" if is_own or set(numbers) == {None} else "number",
        "way": 0 if column.qualified == "steps" else column.direction,
        "falls": column.direction > 0,
        "filters": column.kind == ARGUMENT or column.qualified in ("status", "tag"),
        "texts": list(map(printable, column.values)) if is_own else cells(table, column),
        "numbers": numbers,
        "orders": [in_order(table, column, reverse) for reverse in (False, True)],
    }
