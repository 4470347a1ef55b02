"""Puts the sections, the points, the style and the scripts into one file."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from plotly.offline import get_plotlyjs

from explog.cli.views.report import sections
from explog.cli.views.report.markup import Markup, tag
from explog.cli.views.report.plots import overlaid
from explog.cli.views.report.runs import runs_table
from explog.cli.views.report.sections import ReportedRun
from explog.logging_core.analysis.results import Results
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.log.format import printable

BEGINNING = "<!doctype html>\n<!-- explog report -->\n"
_SETUP = ("experiment_id", "command", "host", "git", "versions", "hardware", "loader", "clock")
_SCRIPTS = ("text.js", "runs.js", "plots.js", "report.js")
_MOST_IN_TITLE = 4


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
        verdicts=cards(sections.verdict),
        phases=cards(sections.phases),
        profiles=cards(sections.profile),
        ranks=cards(sections.ranks),
        arguments=sections.settings(titles, [run.args for run in summaries]),
        setup=sections.settings(titles, setups),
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
