"""`explog.read`: a run for a notebook."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from explog.logging_core.analysis.loading.load import load
from explog.logging_core.analysis.run import step_frame
from explog.logging_core.analysis.summary import Summary, summarize


@dataclass(frozen=True, eq=False)
class LoadedRun:
    name: str
    frame: pl.DataFrame = field(repr=False)
    """One row for each step, global over ranks, under the log's column names."""
    summary: Summary = field(repr=False)
    """What `explog summarize` shows, with the keys of its JSON as attributes."""


def read(path: str | os.PathLike[str]) -> LoadedRun:
    """Read any log that `explog summarize` opens, together with the other ranks of its run."""
    run = load(Path(path).expanduser())
    return LoadedRun(run.name, step_frame(run), summarize(run))
