"""The tables of a summary: metrics, timers and ranks."""

import sys
from collections.abc import Mapping, Sequence
from itertools import groupby

from rich.text import Text

from explog.cli.views.charts import sparkline
from explog.cli.views.ranks import rank_rows
from explog.cli.views.terminal import grid, shorten
from explog.logging_core.analysis.stats import Metric
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.analysis.units import duration, figure, quantity
from explog.logging_core.log.format import is_metric, printable
from explog.logging_core.names import TIMER_PREFIX, direction, is_result, loss_column, result_column

# More rows than these would push the verdict off the screen.
_MOST_METRICS = 12
_MOST_RANKS = 4
# The width of the table of ranks without its hosts.
_RANK_FIGURES = 60
_SHORTEST_HOST = 8
# Below this width, sparklines and variances make room for the names.
_ROOMY = 70


def metric_table(summary: Summary, width: int, everything: bool) -> list[Text]:
    """Show the metrics that have a best value, results first, and then the range of the others."""
    names = [
        n for n in filter(is_metric, summary.metrics) if everything or n not in summary.repeats
    ]
    leading = result_column(names), loss_column(names)
    names.sort(key=lambda name: (not direction(name), not is_result(name), name not in leading))
    hidden = _hidden(len(names), everything)
    rows: list[Sequence[str | Text]] = []
    for has_best, group in groupby(names[: len(names) - hidden], lambda n: bool(direction(n))):
        heads = ["first", "last", *(("best", "at step") if has_best else ("min", "max")), ""]
        rows.append([Text(head, "dim") for head in ("" if rows else "Metric", *heads)])
        for name in group:
            metric = summary.metrics[name]
            ends = (metric.best, metric.best_step) if has_best else (metric.min, metric.max)
            figures = map(figure, (metric.first, metric.last, *ends))
            curve = sparkline(metric.curve) if everything or width >= _ROOMY else ""
            rows.append([name.ljust(10), *figures, curve])
    if not rows:
        return []
    return grid(rows[0], rows[1:], sys.maxsize if everything else width, left=[5]) + _more(hidden)


def timer_table(metrics: Mapping[str, Metric], width: int, everything: bool) -> list[Text]:
    has_variance = everything or width >= _ROOMY
    rows: list[list[str | Text]] = [
        [
            name.removeprefix(TIMER_PREFIX).ljust(10),
            quantity(timer.count),
            *map(duration, (timer.min, timer.max, timer.mean)),
            *[figure(timer.variance)] * has_variance,
            duration(timer.stdev),
        ]
        for name, timer in metrics.items()
        if name.startswith(TIMER_PREFIX)
    ]
    heads = ["Timer", "count", "min", "max", "mean", *["variance"] * has_variance, "stdev"]
    hidden = _hidden(len(rows), everything)
    lines = grid(heads, rows[: len(rows) - hidden], sys.maxsize if everything else width)
    return lines + _more(hidden) if rows else []


def rank_table(summary: Summary, width: int) -> list[Text]:
    if len(summary.ranks) < 2:
        return []
    rows = [
        [
            row.name.ljust(10),
            shorten(printable(row.host), max(width - _RANK_FIGURES, _SHORTEST_HOST)),
            *map(quantity, row.counts),
            *map(duration, row.times),
        ]
        for row in rank_rows(summary, _MOST_RANKS)
    ]
    heads = ["Rank", "host", "steps", "samples", "data", "compute", "waiting"]
    return grid(heads, rows, width, left=[1])


def _hidden(rows: int, everything: bool) -> int:
    return 0 if everything or rows <= _MOST_METRICS else rows - _MOST_METRICS + 1


def _more(hidden: int) -> list[Text]:
    note = Text(f"and {hidden:,} more; `explog summarize --all` shows them", "dim")
    return [note] if hidden else []
