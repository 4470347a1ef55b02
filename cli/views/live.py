"""The screen of `explog watch`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from rich.text import Text

from explog.cli.views.charts import phase_bars
from explog.cli.views.summary import headline
from explog.cli.views.tables import rank_table
from explog.cli.views.terminal import shorten
from explog.logging_core.analysis.series import number, ratio
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.analysis.units import counted, duration, figure, quantity
from explog.logging_core.logfile.format import RATE, TOKENS, printable
from explog.logging_core.logfile.meanings import RESOURCE_PREFIX

CURVE_POINTS = 256  # Even just after a merge, that is a point for each column of a wide chart.
_CHART_WIDTH, _CHART_HEIGHT, _LABEL_WIDTH = 36, 7, 8
_SILENT_SECONDS = 10  # A shorter gap between rows is not worth a word.


class Curve:
    """The sum and weight of a value in each stretch of steps. Stretches merge as the run grows."""

    def __init__(self) -> None:
        self.value, self.first, self.last, self.stride = math.nan, 0, 0, 1
        self.points: dict[int, tuple[float, float]] = {}

    def add(self, step: int, value: float, weight: float = 1) -> None:
        self.value = value if isinstance(value, float) or number(value) is not None else math.nan
        self.first, self.last = self.first if self.points else step, step
        self._put(step, self.value * weight, weight)
        if len(self.points) > CURVE_POINTS:
            points, self.points, self.stride = self.points, {}, self.stride * 2
            for start, point in points.items():
                self._put(start, *point)

    def _put(self, step: int, total: float, weight: float) -> None:
        before = self.points.get(start := step - step % self.stride, (0.0, 0.0))
        self.points[start] = before[0] + total, before[1] + weight


@dataclass(frozen=True)
class Frame:
    """`summary` has the pace of the last `steps` steps. `behind` says that more is to be read."""

    summary: Summary
    steps: float
    curves: Mapping[str, Curve]
    silence: float
    behind: bool


def live_lines(frame: Frame, width: int, height: int) -> list[Text]:
    """Return at most `height` lines of at most `width` cells."""
    summary, phases = frame.summary, frame.summary.phases
    parts = [f"Last {counted(frame.steps, 'steady step')}"] if frame.steps else []
    if summary.steady_inputs_per_sec:
        parts.append(f"{quantity(summary.steady_inputs_per_sec)} samples/s")
    if summary.step_time.p50 is not None:
        parts.append(f"median step {duration(summary.step_time.p50)}")
    if summary.status == "running" and frame.silence > _SILENT_SECONDS:
        parts.append(f"quiet for {duration(frame.silence)}")
    top = [*headline(summary, width)[:3], Text("Reading…" if frame.behind else " · ".join(parts))]
    ranks = rank_table(summary.ranks, width)
    room = max(height - len(top) - len(ranks) - _CHART_HEIGHT - 4, 2)
    longest = sorted(phases, key=lambda name: -phases[name].share)[:room]
    bars = phase_bars({n: phases[n] for n in phases if n in longest}, width) if phases else []
    below = [line for table in (bars, ranks) if table for line in (Text(), *table)]
    lines = [*top, *_charts(frame, width, height - len(top) - len(below)), *below][:height]
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return lines


def _charts(frame: Frame, width: int, height: int) -> list[Text]:
    """Draw as many curves as fit, the most telling first, and list the last values of the rest."""
    names = [name for name, curve in frame.curves.items() if curve.points and name != TOKENS]
    names = [name for name in names if not name.startswith(RESOURCE_PREFIX)]
    names.sort(key=lambda n: (n != "loss", n != RATE, "loss" not in n, "acc" not in n))
    whose = f", rank {frame.summary.ranks[0].rank}" if frame.summary.world_size > 1 else ""
    named = {name: f"{printable(name)} {figure(frame.curves[name].value)}" for name in names}
    titles = ["samples/s" if name == RATE else named[name] for name in names]
    abreast, lines = 2 if width >= 2 * _CHART_WIDTH else 1, []
    tiers = min(max(height // _CHART_HEIGHT, 1), math.ceil(len(names) / abreast))
    size = (width + 2) // abreast - 2, (height - 1) // max(tiers, 1) - 1
    for at in range(0, tiers * abreast, abreast):
        shown = range(len(names))[at : at + abreast]
        charts = [_chart(titles[i] + whose, frame.curves[names[i]], *size) for i in shown]
        lines += [Text(), *map(Text("  ").join, zip(*charts, strict=True))]
    return [*lines, Text(" · ".join(named[n] for n in names[tiers * abreast :] if n != RATE))]


def _chart(title: str, curve: Curve, width: int, height: int) -> list[Text]:
    """Draw the mean of the steps in each column, and `!` where a value is not finite."""
    first, last, columns = min(curve.points), max(curve.points), max(width - _LABEL_WIDTH - 1, 1)
    rows = max(height - 2, 1)
    means: list[float] = []
    edges = [first - (first - last - 1) * x // columns for x in range(columns + 1)]
    for start, stop in pairwise(edges):  # A column between two values repeats the one before.
        points = [point for step, point in curve.points.items() if start <= step < stop]
        means.append(sum(p[0] for p in points) / sum(p[1] for p in points) if points else means[-1])
    low, high = (end(filter(math.isfinite, means), default=math.nan) for end in (min, max))
    lines, labels = [Text(shorten(title, width).ljust(width), "bold")], {0: low, rows - 1: high}
    for row in reversed(range(rows)):
        label = figure(labels[row]) if row in labels else ""
        lines.append(line := Text.assemble((f"{label:>{_LABEL_WIDTH}} ", "dim")))
        for mean in means:
            share = 0 if math.isclose(low, high) else ratio(mean - low, high - low) or 0
            block = " ▁▂▃▄▅▆▇█"[min(max(1 + round(share * (8 * rows - 1)) - 8 * row, 0), 8)]
            line.append(*((block, "cyan") if math.isfinite(mean) else ("!", "red")))
    axis = f"{'step':>{_LABEL_WIDTH}} {curve.first:,}"
    return [*lines, Text(axis + f"{curve.last:,}".rjust(width - len(axis)), "dim")]
