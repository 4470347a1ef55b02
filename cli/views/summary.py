"""The screen of `explog summarize`."""

from collections.abc import Iterator

from rich.text import Text

from explog.cli.views import tables
from explog.cli.views.charts import phase_bars
from explog.cli.views.profile import profile_lines
from explog.cli.views.terminal import MEASURE, labelled, paragraph, sections, shorten, status_color
from explog.logging_core.analysis.findings.finding import SPOILS_THE_RESULT
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.analysis.units import counted, duration, factor, quantity, size
from explog.logging_core.log.format import GPU_IDLE, GPU_LEAD, printable

_LONGEST_ENDING = 400
# The share of a run from which its start-up is worth a line.
_LONG_STARTUP = 0.1


def summary_lines(summary: Summary, width: int, everything: bool = False) -> list[Text]:
    return sections(
        headline(summary, width),
        _verdict(summary, width),
        _figures(summary, width),
        phase_bars(summary.phases, width) if summary.phases else [],
        tables.rank_table(summary, width),
        profile_lines(summary.profile, width, everything),
        tables.metric_table(summary, width, everything),
        tables.timer_table(summary.metrics, width, everything),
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
    for finding in summary.findings:
        color = "red" if finding.kind in SPOILS_THE_RESULT else "yellow"
        yield from paragraph(finding.message, width, Text("● ", color), "bold")
        yield from paragraph(finding.evidence, width, Text("  "))
        yield from paragraph(finding.advice, width, Text("  Try   ", color))
        if finding.max_speedup is not None:
            yield Text.assemble(("  Gain  ", color), f"up to {factor(finding.max_speedup)} as fast")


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
