"""The tables of a summary: metrics, timers and ranks."""

import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from itertools import groupby

from rich.text import Text

from explog.cli.views.charts import sparkline
from explog.cli.views.terminal import grid, shorten
from explog.logging_core.analysis.stats import Metric
from explog.logging_core.analysis.summary import RankSummary, Summary
from explog.logging_core.analysis.units import UNKNOWN, counted, duration, figure, quantity
from explog.logging_core.logfile.format import printable
from explog.logging_core.logfile.meanings import (
    TIMER_PREFIX,
    direction,
    is_metric,
    is_result,
    loss_column,
    result_column,
)

# More rows than these would push the verdict off the screen.
_MOST_METRICS = 12
_MOST_RANKS = 4
# The width of the table of ranks without its hosts.
_RANK_FIGURES = 60


def metric_table(summary: Summary, width: int, everything: bool) -> list[Text]:
    """Show the metrics that have a best value, results first, and then the range of the others."""
    names = [
        n for n in filter(is_metric, summary.metrics) if everything or n not in summary.repeats
    ]
    leading = result_column(names), loss_column(names)
    names.sort(key=lambda name: (not direction(name), not is_result(name), name not in leading))
    hidden = _hidden(len(names), everything)
    rows: list[Sequence[str | Text]] = []
    for is_judged, group in groupby(names[: len(names) - hidden], lambda n: bool(direction(n))):
        heads = ["first", "last", *(("best", "at step") if is_judged else ("min", "max")), ""]
        rows.append([Text(head, "dim") for head in ("" if rows else "Metric", *heads)])
        for name in group:
            metric = summary.metrics[name]
            ends = (metric.best, metric.best_step) if is_judged else (metric.min, metric.max)
            figures = map(figure, (metric.first, metric.last, *ends))
            rows.append([name.ljust(10), *figures, sparkline(metric.curve)])
    if not rows:
        return []
    return grid(rows[0], rows[1:], sys.maxsize if everything else width, left=[5]) + _more(hidden)


def timer_table(metrics: Mapping[str, Metric], width: int, everything: bool) -> list[Text]:
    rows: list[list[str | Text]] = [
        [
            name.removeprefix(TIMER_PREFIX).ljust(10),
            quantity(timer.count),
            *map(duration, (timer.min, timer.max, timer.mean)),
            figure(timer.variance),
            duration(timer.stdev),
        ]
        for name, timer in metrics.items()
        if name.startswith(TIMER_PREFIX)
    ]
    heads = ["Timer", "count", "min", "max", "mean", "variance", "stdev"]
    hidden = _hidden(len(rows), everything)
    lines = grid(heads, rows[: len(rows) - hidden], sys.maxsize if everything else width)
    return lines + _more(hidden) if rows else []


def rank_table(ranks: Sequence[RankSummary], width: int) -> list[Text]:
    """Show every rank of a few, and of many the median and those furthest from it."""
    if len(ranks) < 2:
        return []
    figures = {rank.rank: _figures(rank) for rank in ranks}
    middle = [_median(column) for column in zip(*figures.values(), strict=True)]
    shown, rows = ranks, []
    if len(ranks) > _MOST_RANKS:
        shortest = min(ranks, key=lambda rank: rank.steps)
        slowest = sorted(ranks, key=lambda rank: math.inf if rank.wait is None else rank.wait)
        odd = [shortest] if shortest.steps < (middle[0] or 0) else []
        shown = list({rank.rank: rank for rank in (*odd, *slowest)}.values())[: _MOST_RANKS - 1]
        rows.append(_rank_row("median", counted(len(ranks), "rank"), middle))
    for rank in shown:
        host = shorten(printable(rank.host or UNKNOWN), width - _RANK_FIGURES)
        rows.append(_rank_row(str(rank.rank), host, figures[rank.rank]))
    heads = ["Rank", "host", "steps", "samples", "data", "compute", "waiting"]
    return grid(heads, rows, width, left=[1])


def _figures(rank: RankSummary) -> list[float | None]:
    data = rank.phases["data"].mean if "data" in rank.phases else None
    return [rank.steps, rank.inputs, data, rank.compute, rank.wait]


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median_low(known) if known else None


def _rank_row(name: str, host: str, figures: Sequence[float | None]) -> list[str]:
    return [name.ljust(10), host, *map(quantity, figures[:2]), *map(duration, figures[2:])]


def _hidden(rows: int, everything: bool) -> int:
    return 0 if everything or rows <= _MOST_METRICS else rows - _MOST_METRICS + 1


def _more(hidden: int) -> list[Text]:
    note = Text(f"and {hidden:,} more; `explog summarize --all` shows them", "dim")
    return [note] if hidden else []
