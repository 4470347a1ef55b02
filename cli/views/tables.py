"""The tables of a summary: metrics, timers and ranks."""

import math
import re
import statistics
import sys
from collections.abc import Mapping, Sequence

from rich.text import Text

from explog.cli.views.charts import sparkline
from explog.cli.views.terminal import grid, shorten
from explog.logging_core.analysis.stats import Metric
from explog.logging_core.analysis.summary import RankSummary
from explog.logging_core.analysis.units import UNKNOWN, counted, duration, figure, quantity
from explog.logging_core.logfile.format import printable
from explog.logging_core.logfile.meanings import TIMER_PREFIX, is_metric

# More rows than these would push the verdict off the screen.
_MOST_METRICS = 12
_MOST_RANKS = 4
# The width of the table of ranks without its hosts.
_RANK_FIGURES = 60
_TELLING = re.compile("loss|acc|val|eval|test|map|top1|reward", re.IGNORECASE)


def metric_table(metrics: Mapping[str, Metric], width: int, everything: bool) -> list[Text]:
    names = list(filter(is_metric, metrics))
    names.sort(key=lambda name: (name != "loss", not _TELLING.search(name)))
    rows: list[list[str | Text]] = []
    for name in names:
        metric = metrics[name]
        figures = map(figure, (metric.first, metric.last, metric.min, metric.max))
        rows.append([name.ljust(10), *figures, sparkline(metric.curve)])
    return _limited(["Metric", "first", "last", "min", "max", ""], rows, width, everything)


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
    return _limited(heads, rows, width, everything)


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


def _limited(
    heads: list[str], rows: list[list[str | Text]], width: int, everything: bool
) -> list[Text]:
    if not rows:
        return []
    hidden = 0 if everything or len(rows) <= _MOST_METRICS else len(rows) - _MOST_METRICS + 1
    charts = [index for index, head in enumerate(heads) if not head]
    lines = grid(heads, rows[: len(rows) - hidden], sys.maxsize if everything else width, charts)
    more = [Text(f"and {hidden:,} more; `explog summarize --all` shows them", "dim")]
    return lines + more if hidden else lines
