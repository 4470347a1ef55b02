"""The parts of the page that are text: verdicts, phases, profiles, ranks and arguments."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from explog.cli.views.charts import percentages
from explog.cli.views.profile import profile_statements, profile_tables
from explog.cli.views.ranks import rank_rows
from explog.cli.views.report.markup import Markup, row, table, tag
from explog.cli.views.terminal import shorten
from explog.logging_core.analysis.findings.finding import SPOILS_THE_RESULT, Finding
from explog.logging_core.analysis.listing import ListedRun
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.analysis.units import UNKNOWN, duration, factor, quantity
from explog.logging_core.log.format import PHASES
from explog.logging_core.log.values import dotted

_MOST_RANKS = 8
_PROFILE_ROWS = 12
_RANKS_NOTE = "After the median come the ranks that stopped early, then those that wait least."
_LONGEST_TEXT = 600
# As many as report.css defines.
_TIMER_COLORS = 4


@dataclass(frozen=True)
class ReportedRun:
    """A run as the page needs it."""

    listed: ListedRun
    summary: Summary
    facts: dict[str, Any]
    plots: dict[str, Any]


def verdict(title: Markup, run: Summary) -> Markup:
    tone = {"finished": "good", "failed": "bad", "killed": "bad"}.get(run.state, "plain")
    all_clear = tag(f"div.finding.{'good' if run.is_all_clear else 'plain'}", tag("p", run.verdict))
    return tag(
        "article.card.verdict",
        tag("header", tag("h3", title), tag(f"span.badge.{tone}", run.state)),
        run.ending and tag(f"p.ending.{tone}", shorten(run.ending, _LONGEST_TEXT)),
        *(map(_finding, run.findings) if run.findings else [all_clear]),
        *(tag("p.note", note) for note in run.notes),
        tag("dl.figures", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in _figures(run))),
    )


def _finding(finding: Finding) -> Markup:
    gain = finding.max_speedup and f"up to {factor(finding.max_speedup)} as fast"
    lines = {"Seen": finding.evidence, "Try": finding.advice, "Gain": gain}
    details = (tag("div", tag("dt", k), tag("dd", text)) for k, text in lines.items() if text)
    tone = "bad" if finding.kind in SPOILS_THE_RESULT else "warn"
    return tag(f"div.finding.{tone}", tag("p", finding.message), tag("dl", *details))


def _figures(run: Summary) -> Iterator[tuple[str, str]]:
    figures = (
        ("steady samples/s", quantity(run.steady_inputs_per_sec)),
        ("overall samples/s", quantity(run.inputs_per_sec)),
        ("steady tokens/s", quantity(run.steady_tokens_per_sec)),
        ("median step", duration(run.step_time.p50)),
        ("steps", quantity(run.steps)),
        ("samples", quantity(run.inputs)),
        ("wall time", duration(run.wall_time)),
        ("ranks", quantity(run.world_size if run.world_size > 1 else None)),
    )
    return (figure for figure in figures if figure[1] != UNKNOWN)


def phases(title: Markup, run: Summary) -> Markup | None:
    if not run.phases:
        return None
    shares = percentages([phase.share for phase in run.phases.values()])
    rows = []
    for index, (name, phase) in enumerate(run.phases.items()):
        color = name if name in PHASES else f"timer-{index % _TIMER_COLORS}"
        times = map(duration, (phase.mean, phase.p95, phase.total))
        key = tag("span.key", name, style=f"--color:var(--{color})")
        rows.append(row(key, [_bar({color: phase.share}), shares[index], *times]))
    figures = table("numbers", ["Phase", "", "share", "per step", "p95", "total"], rows)
    return tag("article.card.phases", tag("h3", title), tag("div.drawing"), figures)


def _bar(shares: Mapping[str, float]) -> Markup:
    styles = (f"background:var(--{color});width:{share:.1%}" for color, share in shares.items())
    return tag("span.bar", *(tag("i", style=style) for style in styles))


def profile(title: Markup, run: Summary) -> Markup | None:
    if run.profile is None:
        return None
    statements = list(profile_statements(run.profile))
    if run.profile.trace:
        statements.append(("Trace", f"{run.profile.trace}, for ui.perfetto.dev"))
    parts = [tag("p", tag("b", label), f" {text}") for label, text in statements]
    for heads, rows in profile_tables(run.profile, _PROFILE_ROWS):
        figures = table("numbers", heads, (row(name, cells) for name, *cells in rows))
        parts.append(tag("div", figures, style="margin-top:12px"))
    return tag("article.card", tag("h3", title), *parts)


def ranks(title: Markup, run: Summary) -> Markup | None:
    if len(run.ranks) < 2:
        return None
    shown, rows = rank_rows(run, _MOST_RANKS), []
    longest = max(sum(filter(None, rank.times)) for rank in shown) or 1
    for name, host, status, counts, times in shown:
        shares = zip(("data", "forward", "other"), ((t or 0) / longest for t in times), strict=True)
        figures = [*map(duration, times), *map(quantity, counts)]
        rows.append(row(name, [_bar(dict(shares)), *figures, status, host]))
    heads = ["Rank", "a usual step", "data", "compute", "waiting", "steps", "samples", "", "host"]
    note = tag("p.note", _RANKS_NOTE) if len(run.ranks) > _MOST_RANKS else None
    return tag("article.card", tag("h3", title), table("numbers.ranks", heads, rows), note)


def settings(titles: Sequence[Markup], runs: Sequence[Mapping[str, Any]]) -> str:
    """Set the runs' arguments or facts side by side, with those that differ first and marked."""
    spell = partial(json.dumps, ensure_ascii=False, default=str)
    columns = [{name: spell(value) for name, value in dotted(run).items()} for run in runs]
    names = dict.fromkeys(name for column in columns for name in column)
    texts = {name: [column.get(name, UNKNOWN) for column in columns] for name in names}
    rows = []
    for name, cells in sorted(texts.items(), key=lambda item: len(set(item[1])) == 1):
        selector = "tr.differs" if len(set(cells)) > 1 else "tr"
        rows.append(row(name, (shorten(cell, _LONGEST_TEXT) for cell in cells), selector))
    return tag("div.card", table("settings", ["", *titles], rows)) if rows else ""
