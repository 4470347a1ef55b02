"""`explog.read` and `explog.runs`: a run, and the table of runs, for a notebook."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl
from rich.console import Console
from rich.text import Text

from explog.cli.log_path import log_path, runs_below
from explog.cli.views.summary import headline, summary_lines
from explog.cli.views.terminal import WIDTH
from explog.logging_core.analysis.loading import load
from explog.logging_core.analysis.results import METRIC, Results
from explog.logging_core.analysis.run import step_frame
from explog.logging_core.analysis.settings import spelled
from explog.logging_core.analysis.summary import Summary, summarize
from explog.logging_core.log.format import encodable
from explog.logging_core.log.paths import home

_HTML = '<pre style="line-height: 1.25">{code}</pre>'
_RUN_FIELDS = ("path", "name", "status", "start_time", "world_size", "steps", "inputs_per_sec")
_LAST_FIELDS = ("replaced", "note")


class ShownSummary(Summary):
    """A summary that Jupyter shows as `explog summarize` does."""

    def __repr__(self) -> str:
        return f"<Summary {' '.join(line.plain for line in headline(self, WIDTH))}>"

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        text = Text("\n").join(summary_lines(self, WIDTH))
        console = Console(file=io.StringIO(), record=True, force_jupyter=False)
        console.print(text, soft_wrap=True)
        html = console.export_html(code_format=_HTML, inline_styles=True)
        return {"text/plain": text.plain, "text/html": html}


@dataclass(frozen=True, eq=False)
class LoadedRun:
    name: str
    frame: pl.DataFrame = field(repr=False)
    """One row for each step, global over ranks, under the log's column names."""
    summary: ShownSummary = field(repr=False)
    """What `explog summarize` shows, with the keys of its JSON as attributes."""

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        return self.summary._repr_mimebundle_()


def read(path: str | os.PathLike[str]) -> LoadedRun:
    """Read any log that `explog summarize` opens, together with the other ranks of its run."""
    run = load(log_path(os.path.expanduser(path)))
    return LoadedRun(run.name, step_frame(run), ShownSummary(**vars(summarize(run))))


def runs(folder: str | os.PathLike[str] | None = None) -> pl.DataFrame:
    """Return the table of `explog ls` with all its columns, and a row for each run.

    It has the runs in and below `folder`. By default that is `$EXPLOG_DIR`, or the current one.
    """
    found = runs_below([home() if folder is None else Path(folder).expanduser()])
    table = Results(found)
    columns = {name: [getattr(run, name) for run in found] for name in _RUN_FIELDS}
    for column in (*table.arguments, *table.metrics):
        name = column.qualified if column.name in {*columns, "tags", *_LAST_FIELDS} else column.name
        has_best = column.kind == METRIC and column.direction
        columns[name] = table.parts(column.name, "best") if has_best else column.values
        for part in ("last", "best_step") if has_best else ():
            columns[f"{name}.{part}"] = table.parts(column.name, part)
    columns |= {name: [getattr(run, name) for run in found] for name in _LAST_FIELDS}
    tags = [list(map(encodable, run.tags)) for run in found]
    frame = pl.DataFrame({encodable(name): _series(values) for name, values in columns.items()})
    return frame.insert_column(len(_RUN_FIELDS), pl.Series("tags", tags, pl.List(pl.String)))


def _series(values: list[Any]) -> pl.Series:
    """Return numbers or truth values as they are, and a column of anything else as text."""
    known = [value for value in values if value is not None]
    kinds = set(map(type, known))
    if kinds == {bool} or (kinds <= {int, float} and not any(abs(v) >= 2**63 for v in known)):
        return pl.Series(values, dtype=pl.Float64 if float in kinds else None)
    return pl.Series([None if value is None else encodable(spelled(value)) for value in values])
