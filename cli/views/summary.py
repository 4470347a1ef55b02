"""The screen of `explog summarize`.

`watch` and `show` take some of its parts, and the report lays out the same rows as HTML.
"""

import math
import statistics
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

from explog.cli.views.terminal import (
    LABEL_WIDTH,
    MEASURE,
    bar,
    grid,
    labelled,
    paragraph,
    sections,
    shorten,
    sparkline,
    status_color,
)
from explog.logging_core.analysis.findings import Finding
from explog.logging_core.analysis.profile import Profile
from explog.logging_core.analysis.stats import Metric, Phase
from explog.logging_core.analysis.summary import RankSummary, Summary
from explog.logging_core.analysis.units import (
    UNKNOWN,
    counted,
    duration,
    factor,
    figure,
    quantity,
    size,
)
from explog.logging_core.log.format import GPU_IDLE, GPU_LEAD, is_metric, printable
from explog.logging_core.names import TIMER_PREFIX, is_result
from explog.logging_core.ranking import loss_column

_LONGEST_ENDING = 400
# The share of a run from which its start-up is worth a line.
_LONG_STARTUP = 0.1

_PHASE_COLORS = {
    "data": "yellow",
    "forward": "blue",
    "loss": "cyan",
    "backward": "magenta",
    "optimizer": "green",
    "eval": "bright_blue",
    "checkpoint": "bright_magenta",
    "other": "bright_black",
}
PHASE_TIMES = ("per step", "p95", "total")
# The width of a phase table without its bars.
_PHASE_FIGURES = 50

# More rows than these would push the verdict off the screen.
_MOST_METRICS = 12
_MOST_RANKS = 4
# The width of the table of ranks without its hosts.
_RANK_FIGURES = 60
_SHORTEST_HOST = 8
# Below this width, sparklines and variances make room for the names.
_ROOMY = 70

_PROFILE_ROWS = 5
_MOST_TYPES = 4
_LONGEST_TYPE = 22


def summary_lines(summary: Summary, width: int, everything: bool = False) -> list[Text]:
    return sections(
        headline(summary, width),
        _verdict(summary, width),
        _figures(summary, width),
        _phases(summary, width),
        rank_table(summary, width),
        _profile_lines(summary.profile, width, everything),
        metric_table(summary, width, everything),
        _timer_table(summary.metrics, width, everything),
        _media_table(summary, width, everything),
        [line for note in summary.notes for line in labelled("Note", note, width)],
    )


def headline(summary: Summary, width: int) -> list[Text]:
    parts = [counted(summary.steps, "step")]
    if summary.inputs is not None:
        parts.append(counted(summary.inputs, "sample"))
    if summary.world_size > 1:
        parts.append(counted(summary.world_size, "rank"))
    if summary.wall_time is not None:
        parts.append(duration(summary.wall_time))
    if summary.tags:
        parts.append(printable(", ".join(summary.tags)))
    color = "" if summary.state == summary.source else status_color(summary.state)
    name = Text(shorten(printable(summary.name), width), "bold")
    rest = Text.assemble((printable(summary.state), color), *(f" · {part}" for part in parts))
    title = name + " · " + rest
    lines = [title] if title.cell_len <= width else [name, *rest.wrap(MEASURE, width)]
    if summary.ending:
        lines += paragraph(shorten(summary.ending, _LONGEST_ENDING), width, style=color)
    return lines


def _verdict(summary: Summary, width: int) -> Iterator[Text]:
    if not summary.findings:
        bullet = Text("● ", "green" if summary.is_all_clear else "dim")
        yield from paragraph(summary.verdict, width, bullet, "bold")
    if summary.excuse:
        yield from paragraph(summary.excuse, width, Text("  "))
    for finding in summary.findings:
        color = "red" if finding.is_error else "yellow"
        yield from paragraph(finding.message, width, Text("● ", color), "bold")
        yield from paragraph(finding.evidence, width, Text("  "))
        for label, text in remedy(finding).items():
            yield from paragraph(text, width, Text(f"  {label:6}", color))


def remedy(finding: Finding) -> dict[str, str]:
    """Return what to try, and the most that it can gain if that is known, under their labels."""
    gain = {"Gain": f"up to {factor(finding.max_speedup)} as fast"} if finding.max_speedup else {}
    return {"Try": finding.advice} | gain


def _figures(summary: Summary, width: int) -> Iterator[Text]:
    times = summary.step_time
    samples = _rates(summary.steady_inputs_per_sec, summary.inputs_per_sec, "samples")
    if samples or times.p50 is not None:
        yield from labelled("Throughput", samples or "samples were not measured", width)
    if tokens := _rates(summary.steady_tokens_per_sec, summary.tokens_per_sec, "tokens"):
        total = "" if summary.tokens is None else f" · {quantity(summary.tokens)} in all"
        yield from labelled("", tokens + total, width)
    if times.p50 is not None:
        tail = {"median": times.p50, "p95": times.p95, "p99": times.p99, "max": times.max}
        text = " · ".join(f"{name} {duration(seconds)}" for name, seconds in tail.items())
        yield from labelled("Step time", text, width)
    startup, whole = summary.startup_time, summary.wall_time
    if startup and whole and startup >= max(1, _LONG_STARTUP * whole):
        text = f"{duration(startup)} before the first step, or {startup / whole:.0%} of the run"
        yield from labelled("Start-up", text, width)
    lead, idle = summary.metrics.get(GPU_LEAD), summary.metrics.get(GPU_IDLE)
    if lead and idle and lead.mean is not None and idle.mean is not None:
        ahead = f"the host runs {duration(lead.mean)} ahead"
        text = f"idle for up to {duration(idle.mean)} a step · {ahead}"
        yield from labelled("GPU", text, width)
    if resources := list(_resources(summary)):
        yield from labelled("Resources", " · ".join(resources), width)
    ways = {"steps": summary.steps_by, "samples": summary.samples_by, "tokens": summary.tokens_by}
    if known := [f"{name} by {way}" for name, way in ways.items() if way]:
        clock = ["time by CUDA events"] if summary.clock == "cuda" else []
        yield from labelled("Counted", " · ".join(known + clock), width)
    if summary.losses:
        text = " · ".join(f"{column}: {name}" for column, name in summary.losses.items())
        yield from labelled("Losses", text, width)


def _rates(steady: float | None, overall: float | None, unit: str) -> str | None:
    if overall is None:
        return None
    if steady is None:
        return f"{quantity(overall)} {unit}/s overall"
    return f"{quantity(steady)} {unit}/s steady · {quantity(overall)} overall"


def _resources(summary: Summary) -> Iterator[str]:
    for name, label in (("cpu_percent", "CPU"), ("gpu_percent", "GPU")):
        if (use := summary.metrics.get(f"sys/{name}")) and use.mean is not None:
            yield f"{label} {use.mean:.0f}%"
    for name, label in (("rss_bytes", "memory"), ("gpu_memory_bytes", "GPU memory")):
        if use := summary.metrics.get(f"sys/{name}"):
            yield f"peak {label} {size(use.max)}"


def percentages(shares: Sequence[float]) -> list[str]:
    """Round shares to tenths of a percent in such a way that they still add up to 100."""
    tenths = [math.floor(share * 1000) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: tenths[i] - shares[i] * 1000)
    for index in by_remainder[: round(sum(shares) * 1000) - sum(tenths)]:
        tenths[index] += 1
    return [f"{count / 10:.1f}%" for count in tenths]


def phase_rows(phases: Mapping[str, Phase]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each phase's name, its percentage, and its times under `PHASE_TIMES`."""
    shares = percentages([phase.share for phase in phases.values()])
    for (name, phase), share in zip(phases.items(), shares, strict=True):
        yield name, share, [duration(seconds) for seconds in (phase.mean, phase.p95, phase.total)]


def shown_phases(summary: Summary) -> tuple[dict[str, Phase], str]:
    """Return the phases whose shares are those of the verdict, and what they leave out."""
    if not (steady := summary.steady_phases):
        return summary.phases, ""
    whole, part = (sum(p.total for p in each.values()) for each in (summary.phases, steady))
    others = "warm-up and profiling" if summary.profile else "warm-up"
    return steady, f"This leaves out {duration(whole - part)} of {others}." if whole > part else ""


def _phases(summary: Summary, width: int) -> list[Text]:
    phases, remark = shown_phases(summary)
    return [*phase_bars(phases, width), *(paragraph(remark, width, style="dim") if remark else ())]


def phase_bars(phases: Mapping[str, Phase], width: int) -> list[Text]:
    if not phases:
        return []
    room = width - _PHASE_FIGURES - min(max(max(len(printable(n)) for n in phases) - 10, 0), 10)
    rows: list[list[str | Text]] = []
    for name, share, times in phase_rows(phases):
        drawn = bar(phases[name].share, max(room, 5), _PHASE_COLORS.get(name, "bright_cyan"))
        rows.append([name.ljust(10), share, drawn, *times])
    return grid(["Phase", "share", "", *PHASE_TIMES], rows, width, left=[2])


class RankRow(NamedTuple):
    name: str
    host: str
    status: str
    counts: list[float | None]
    """Steps and samples."""
    times: list[float | None]
    """The seconds of a step that go to data, compute and waiting."""


def rank_rows(run: Summary, most: int) -> list[RankRow]:
    """Show every rank of a few. Of many, show the median, then the shortest and the slowest."""
    rows = {rank.rank: _rank_row(rank) for rank in run.ranks}
    if len(rows) <= most:
        return list(rows.values())
    counts = _medians(row.counts for row in rows.values())
    times = _medians(row.times for row in rows.values())
    slowest = sorted(run.ranks, key=lambda rank: math.inf if rank.wait is None else rank.wait)
    # Ranks of a live run are a few steps apart merely by being read one after another.
    short = [r for r in run.ranks if r.steps < (counts[0] or 0) and run.status != "running"]
    shortest = sorted(short, key=lambda rank: rank.steps)[: (most - 1) // 2]
    shown = list(dict.fromkeys(rank.rank for rank in (*shortest, *slowest)))[: most - 1]
    median = RankRow("median", counted(len(rows), "rank"), "", counts, times)
    return [median, *(rows[rank] for rank in shown)]


def _rank_row(rank: RankSummary) -> RankRow:
    data = rank.phases["data"].mean if "data" in rank.phases else None
    counts, times = [rank.steps, rank.inputs], [data, rank.compute, rank.wait]
    return RankRow(str(rank.rank), rank.host or UNKNOWN, rank.status, counts, times)


def _medians(rows: Iterable[list[float | None]]) -> list[float | None]:
    known = ([v for v in column if v is not None] for column in zip(*rows, strict=True))
    return [statistics.median_low(column) if column else None for column in known]


def metric_table(summary: Summary, width: int, everything: bool) -> list[Text]:
    """Show the metrics that have a best value, results first, and then the range of the others."""
    names = [
        n for n in filter(is_metric, summary.metrics) if everything or n not in summary.repeats
    ]
    loss, directed = loss_column(names), {n for n in names if summary.metrics[n].direction}
    names.sort(key=lambda n: (n not in directed, n != summary.result, not is_result(n), n != loss))
    hidden = _hidden(len(names), everything)
    rows: list[Sequence[str | Text]] = []
    for has_best, group in groupby(names[: len(names) - hidden], directed.__contains__):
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


def _media_table(summary: Summary, width: int, everything: bool) -> list[Text]:
    rows = [
        [name, series.kind, quantity(series.count), quantity(series.last_step)]
        for name, series in sorted(
            summary.media.items(), key=lambda pair: pair[1].kind == "histogram"
        )
    ]
    return _table(["Media", "kind", "count", "last step"], rows, width, everything)


def _timer_table(metrics: Mapping[str, Metric], width: int, everything: bool) -> list[Text]:
    has_variance = everything or width >= _ROOMY
    rows = [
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
    return _table(heads, rows, width, everything)


def _table(heads: list[str], rows: list[list[str]], width: int, everything: bool) -> list[Text]:
    if not rows:
        return []
    hidden, width = _hidden(len(rows), everything), sys.maxsize if everything else width
    return grid(heads, rows[: len(rows) - hidden], width) + _more(hidden)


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


def _profile_lines(profile: Profile | None, width: int, everything: bool) -> list[Text]:
    if profile is None:
        return []
    lines = []
    for label, text in profile_statements(profile):
        lines += labelled(label, text, width)
    if profile.trace:  # It is not wrapped, so that it can be copied.
        lines.append(Text.assemble(("Trace".ljust(LABEL_WIDTH), "dim"), printable(profile.trace)))
    for heads, rows in profile_tables(profile, None if everything else _PROFILE_ROWS):
        lines += [Text(), *grid(heads, rows, width, left=[1] if heads[1] == "type" else [])]
    return lines


def profile_statements(profile: Profile) -> Iterator[tuple[str, str]]:
    clocks = {"cuda": "in the GPU's time", "host": "in the host's time"}
    clock = clocks.get(profile.clock or "", "without times: the profiler saw no kernels")
    yield "Profile", f"per step, from {counted(profile.steps, 'step')}, {clock}"
    parts, bound = ["none were counted"], "at least " if profile.flops_missing else ""
    if profile.flops_per_step:
        parts = [f"{bound}{_flops(profile.flops_per_step)} a step"]
    if profile.flops_per_sec:
        parts.append(f"{_flops(profile.flops_per_sec)}/s")
    if profile.mfu and profile.peak_flops_per_sec:
        parts.append(f"MFU {bound}{profile.mfu:.1%} of {_flops(profile.peak_flops_per_sec)}/s")
    elif profile.flops_per_sec and profile.clock == "cuda":
        parts.append("for MFU, set EXPLOG_PEAK_TFLOPS")
    yield "FLOPs", " · ".join(parts)
    if profile.flops_missing:
        yield "Not counted", ", ".join(profile.flops_missing)
    if len(kinds := profile.layer_types) > 1 and (total := sum(kinds.values())):
        shares = [f"{kind} {time / total:.0%}" for kind, time in kinds.items()]
        yield "By type", " · ".join(shares[:_MOST_TYPES])


def profile_tables(
    profile: Profile, most: int | None
) -> Iterator[tuple[list[str], list[list[str]]]]:
    if total := sum(profile.layer_types.values()):
        rows = [
            [
                layer.name.ljust(LABEL_WIDTH - 2),
                shorten(layer.type, _LONGEST_TYPE),
                f"{(layer.forward + layer.backward) / total:.1%}",
                *map(duration, (layer.forward, layer.backward)),
            ]
            for layer in profile.layers[:most]
        ]
        yield ["Layer", "type", "share", "forward", "backward"], rows
    for head, operators in (("Operator", profile.operators), ("Transfer", profile.transfers)):
        if operators:
            rows = [[op.name, quantity(op.calls), duration(op.seconds)] for op in operators[:most]]
            yield [head, "calls", "per step"], rows


def _flops(count: float) -> str:
    for scale, prefix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= scale:
            return f"{quantity(count / scale)} {prefix}FLOP"
    return f"{quantity(count)} FLOP"
