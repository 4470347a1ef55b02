"""Puts the sections, the points, the style and the scripts into one file."""

import json
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from plotly.offline import get_plotlyjs

from explog.cli.views.report import sections
from explog.cli.views.report.markup import tag
from explog.cli.views.report.sections import Shown
from explog.logging_core.logfile.format import printable

BEGINNING = "<!doctype html>\n<!-- explog report -->\n"
_SETUP = ("experiment_id", "command", "host", "git", "versions", "hardware", "loader", "clock")
# As many as report.css defines.
_RUN_COLORS = 10


def page(runs: Sequence[Shown]) -> str:
    labels = _labels(runs)
    looks = [(label, f"--run-{index % _RUN_COLORS}") for index, label in enumerate(labels)]
    titles = [tag("span.key", label, style=f"--color:var({color})") for label, color in looks]
    titled = [(title, run.summary) for title, run in zip(titles, runs, strict=True)]
    setups = [{k: r.facts[k] for k in _SETUP if r.facts.get(k)} for r in runs]
    plots = [
        {"label": label, "color": color, **run.plots}
        for (label, color), run in zip(looks, runs, strict=True)
    ]
    return BEGINNING + Template(_asset("report.html")).substitute(
        title=tag("title", f"{', '.join(labels)} · explog report"),
        verdicts="".join(sections.verdict(*pair) for pair in titled),
        phases="".join(sections.phases(title, run) for title, run in titled if run.phases),
        ranks="".join(sections.ranks(title, run) for title, run in titled if len(run.ranks) > 1),
        arguments=sections.settings(titles, [run.summary.args for run in runs]),
        setup=sections.settings(titles, setups),
        # With no "<" in it, nothing in the JSON can end its script element.
        plots=json.dumps(plots, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        style=_asset("report.css"),
        plotly=get_plotlyjs(),
        script=_asset("report.js"),
    )


def _labels(runs: Sequence[Shown]) -> list[str]:
    """Name each run, and tell those of one name apart by their paths."""
    uses = Counter(run.summary.name for run in runs)
    names = ((run.summary.name, run.path) for run in runs)
    return [printable(name if uses[name] == 1 else f"{name} ({path})") for name, path in names]


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
