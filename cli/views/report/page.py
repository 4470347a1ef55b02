"""The page's HTML: its sections of text, with the charts' data, the style and the scripts."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from importlib.resources import files
from itertools import chain
from pathlib import Path
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from explog.cli.views.report.data import overlaid, runs_table
from explog.cli.views.summary import (
    PHASE_TIMES,
    phase_rows,
    profile_statements,
    profile_tables,
    rank_rows,
    remedy,
)
from explog.cli.views.terminal import shorten, status_color
from explog.logging_core.analysis.findings import Finding
from explog.logging_core.analysis.listing import ListedRun
from explog.logging_core.analysis.results import Results, differing_keys
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.analysis.units import UNKNOWN, duration, quantity
from explog.logging_core.log.format import PHASES, printable
from explog.logging_core.log.values import dotted

BEGINNING = "<!doctype html>\n<!-- explog report -->\n"
_SETUP = ("experiment_id", "command", "host", "git", "versions", "hardware", "loader", "clock")
_SCRIPTS = ("text.js", "runs.js", "plots.js", "report.js")
_MOST_IN_TITLE = 4

_MOST_RANKS = 8
_PROFILE_ROWS = 12
_RANKS_NOTE = "After the median come the ranks that stopped early, then those that wait least."
_LONGEST_TEXT = 600
# As many as report.css defines.
_TIMER_COLORS = 4


class Markup(str):
    """HTML that needs no more escaping."""


@dataclass(frozen=True)
class ReportedRun:
    """A run as the page needs it."""

    listed: ListedRun
    summary: Summary
    facts: dict[str, Any]
    plots: dict[str, Any]


def page(runs: Sequence[ReportedRun]) -> str:
    labels, summaries = _labels(runs), [run.summary for run in runs]
    titles = [tag("span.key", t, style=f"--color:var(--color-{i})") for i, t in enumerate(labels)]
    setups = [{k: r.facts[k] for k in _SETUP if r.facts.get(k)} for r in runs]
    results = Results([run.listed for run in runs])
    plots = overlaid([run.plots for run in runs], summaries, results.result.name)

    def cards(card: Callable[[Markup, Summary], Markup | None]) -> str:
        made = enumerate(map(card, titles, summaries))
        return "".join(tag(f"div.run-{index}", html) for index, html in made if html)

    name = ", ".join(labels) if len(runs) <= _MOST_IN_TITLE else f"{len(runs):,} runs"
    return BEGINNING + Template(_asset("report.html")).substitute(
        title=tag("title", f"{name} · explog report"),
        verdicts=cards(_verdict),
        phases=cards(_phases),
        profiles=cards(_profile),
        ranks=cards(_ranks),
        arguments=_settings(titles, [run.args for run in summaries]),
        setup=_settings(titles, setups),
        plots=_embedded([{"label": t, **own} for t, own in zip(labels, plots, strict=True)]),
        table=_embedded(runs_table(results, labels, [run.verdict for run in summaries])),
        style=_asset("report.css"),
        plotly=get_plotlyjs(),
        script="\n".join(map(_asset, _SCRIPTS)),
    )


def _labels(runs: Sequence[ReportedRun]) -> list[str]:
    """Label the runs of one folder by their names, and others by where their paths differ."""
    paths = [Path(os.path.abspath(run.listed.path)) for run in runs]
    names = [run.summary.name for run in runs]
    is_plain = len({path.parent for path in paths}) == 1 and not any(r.summary.source for r in runs)
    choices = (
        *([names] if is_plain or len(runs) == 1 else []),
        _differing(path if path.is_dir() else path.parent / path.stem for path in paths),
        _differing(paths),
    )
    distinct = (labels for labels in choices if len(set(labels)) == len(runs))
    return list(map(printable, next(distinct, map(str, paths))))


def _differing(paths: Iterable[Path]) -> list[str]:
    parts = [path.parts for path in paths]
    common = set(parts[0]).intersection(*parts)
    return ["/".join(part for part in own if part not in common) or own[-1] for own in parts]


def _embedded(value: object) -> str:
    # With no "<" in it, nothing in the JSON can end its script element.
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _verdict(title: Markup, run: Summary) -> Markup:
    tone = {"green": "good", "red": "bad"}.get(status_color(run.state), "plain")
    all_clear = tag(f"div.finding.{'good' if run.is_all_clear else 'plain'}", tag("p", run.verdict))
    return tag(
        "article.card.verdict",
        tag("header", tag("h3", title), tag(f"span.badge.{tone}", run.state)),
        run.ending and tag(f"p.ending.{tone}", shorten(run.ending, _LONGEST_TEXT)),
        *(map(_finding, run.findings) if run.findings else [all_clear]),
        *(tag("p.note", note) for note in run.notes),
        terms("dl.figures", _figures(run)),
    )


def _finding(finding: Finding) -> Markup:
    details = terms("dl", ({"Seen": finding.evidence} | remedy(finding)).items())
    tone = "bad" if finding.is_error else "warn"
    return tag(f"div.finding.{tone}", tag("p", finding.message), details)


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


def _phases(title: Markup, run: Summary) -> Markup | None:
    if not run.phases:
        return None
    rows = []
    for index, (name, share, times) in enumerate(phase_rows(run.phases)):
        color = name if name in PHASES else f"timer-{index % _TIMER_COLORS}"
        key = tag("span.key", name, style=f"--color:var(--{color})")
        rows.append(row(key, [_bar({color: run.phases[name].share}), share, *times]))
    figures = table("numbers", ["Phase", "", "share", *PHASE_TIMES], rows)
    return tag("article.card.phases", tag("h3", title), tag("div.drawing"), figures)


def _bar(shares: Mapping[str, float]) -> Markup:
    styles = (f"background:var(--{color});width:{share:.1%}" for color, share in shares.items())
    return tag("span.bar", *(tag("i", style=style) for style in styles))


def _profile(title: Markup, run: Summary) -> Markup | None:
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


def _ranks(title: Markup, run: Summary) -> Markup | None:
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


def _settings(titles: Sequence[Markup], runs: Sequence[Mapping[str, Any]]) -> str:
    """Set the runs' arguments or facts side by side, with those that differ first and marked."""
    spell = partial(json.dumps, ensure_ascii=False, default=str)
    columns = [dotted(run) for run in runs]
    differing = dict.fromkeys(differing_keys(columns))
    rows = []
    for name in dict.fromkeys(chain(differing, *columns)):
        cells = (shorten(spell(c[name]), _LONGEST_TEXT) if name in c else UNKNOWN for c in columns)
        rows.append(row(name, cells, "tr.differs" if name in differing else "tr"))
    return tag("div.card", table("settings", ["", *titles], rows)) if rows else ""


def tag(selector: str, *children: str | None, style: str = "") -> Markup:
    """Return an element, given as `name.class.class`. Children that are None are left out."""
    name, *classes = selector.split(".")
    attributes = {"class": " ".join(classes), "style": style}
    opening = "".join(f' {key}="{escape(text)}"' for key, text in attributes.items() if text)
    inner = (
        c if isinstance(c, Markup) else escape(printable(c)) for c in children if c is not None
    )
    return Markup(f"<{name}{opening}>{''.join(inner)}</{name}>")


def row(name: str, cells: Iterable[str], selector: str = "tr") -> Markup:
    return tag(selector, tag("th", name), *(tag("td", cell) for cell in cells))


def table(kind: str, heads: Iterable[str], rows: Iterable[Markup]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", head) for head in heads)))
    return tag("div.scroll", tag(f"table.{kind}", head, tag("tbody", *rows)))


def terms(selector: str, pairs: Iterable[tuple[str, str]]) -> Markup:
    return tag(selector, *(tag("div", tag("dt", term), tag("dd", text)) for term, text in pairs))
