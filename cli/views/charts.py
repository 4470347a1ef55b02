"""Charts of one line: sparklines and the bars of phases."""

import math
from collections.abc import Mapping, Sequence

from rich.text import Text

from explog.cli.views.terminal import grid
from explog.logging_core.analysis.stats import Phase
from explog.logging_core.analysis.units import duration
from explog.logging_core.log.format import printable

PHASE_COLORS = {
    "data": "yellow",
    "forward": "blue",
    "loss": "cyan",
    "backward": "magenta",
    "optimizer": "green",
    "eval": "bright_blue",
    "checkpoint": "bright_magenta",
    "other": "bright_black",
}
_LEVELS = "▁▂▃▄▅▆▇█"
_EIGHTHS = " ▏▎▍▌▋▊▉"
# The width of a phase table without its bars.
_PHASE_FIGURES = 50


def sparkline(values: Sequence[float]) -> Text:
    """Draw a character for each value, and `!` for one that is not finite."""
    # Halved, so that the range of the largest floats does not overflow.
    halves = [value / 2 for value in values if math.isfinite(value)]
    low, high = min(halves, default=0), max(halves, default=0)
    flat = math.isclose(low, high)
    line = Text()
    for value in values:
        if math.isfinite(value):
            height = 0 if flat else (value / 2 - low) / (high - low)
            line.append(_LEVELS[round(height * (len(_LEVELS) - 1))], "cyan")
        else:
            line.append("!", "bold red")
    return line


def bar(share: float, width: int, color: str) -> Text:
    whole, eighths = divmod(max(round(min(share, 1) * width * 8), 1), 8)
    return Text(("█" * whole + _EIGHTHS[eighths]).rstrip().ljust(width), color)


def percentages(shares: Sequence[float]) -> list[str]:
    """Round shares to tenths of a percent in such a way that they still add up to 100."""
    tenths = [math.floor(share * 1000) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: tenths[i] - shares[i] * 1000)
    for index in by_remainder[: round(sum(shares) * 1000) - sum(tenths)]:
        tenths[index] += 1
    return [f"{count / 10:.1f}%" for count in tenths]


def phase_bars(phases: Mapping[str, Phase], width: int) -> list[Text]:
    shares = percentages([phase.share for phase in phases.values()])
    room = width - _PHASE_FIGURES - min(max(max(len(printable(n)) for n in phases) - 10, 0), 10)
    rows: list[list[str | Text]] = [
        [
            name.ljust(10),
            share,
            bar(phase.share, max(room, 5), PHASE_COLORS.get(name, "bright_cyan")),
            *map(duration, (phase.mean, phase.p95, phase.total)),
        ]
        for (name, phase), share in zip(phases.items(), shares, strict=True)
    ]
    return grid(["Phase", "share", "", "per step", "p95", "total"], rows, width, left=[2])
