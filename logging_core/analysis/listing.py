"""The runs of a folder, each in a few figures."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explog.logging_core.errors import LogError
from explog.logging_core.logfile.format import HEADER_START
from explog.logging_core.logfile.meanings import loss_column
from explog.logging_core.logfile.names import rank_path, run_files
from explog.logging_core.readers import is_as_written
from explog.logging_core.readers.converted import COMMON_FILES
from explog.logging_core.readers.skim import skim
from explog.logging_core.readers.tensorboard import event_files

# Line 1 of a log, ours or another tool's. Console output and data sets are never read further.
_FIRST_LINE = re.compile(
    rb"\W*#\s*(?:\{|Namespace\()"
    rb'|(?:.*[,;\t/])?\W*(?:epoch|step|total_timesteps)"? *(?:[,;\t]|\s*$)',
    re.IGNORECASE,
)
_FIRST_LINE_BYTES = 4096
# Live ranks are never at quite the same step. Within this share, no shown figure tells.
_RANK_SPREAD = 0.001


@dataclass(frozen=True)
class Listed:
    """The fields mean what they do in a summary. `loss` is the last value of `loss_name`."""

    path: str
    name: str
    status: str
    source: str | None
    start_time: float
    world_size: int
    steps: int
    inputs_per_sec: float | None
    loss_name: str | None
    loss: float | None


def list_runs(folder: Path) -> tuple[list[Listed], list[str]]:
    """Return the runs in `folder` and right below it, and why any log could not be read."""
    runs, problems = [], []
    for files in _runs(folder):
        try:
            runs.append(_skimmed(files) or _loaded(files[0]))
        except (LogError, OSError) as error:
            problems.append(str(error))
    return runs, problems


def _runs(folder: Path) -> Iterator[list[Path]]:
    """Yield the files of each run, by rank."""
    namesakes: dict[Path, list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        try:
            if path.is_dir():
                tables = [path / name for name in COMMON_FILES if (path / name).is_file()]
                if tables or event_files(path):
                    yield tables[-1:] or [path]
            elif _may_be_log(path):
                namesakes[rank_path(path, 0)].append(path)
        except PermissionError:
            continue
    if any(folder.glob("*tfevents*")):
        yield [folder]
    for paths in namesakes.values():
        while paths:
            files = list(run_files(paths[0]).values()) if len(paths) > 1 else paths
            yield files
            paths = [path for path in paths if path not in files]


def _may_be_log(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            line = file.readline(_FIRST_LINE_BYTES).replace(b"\0", b"")
    except OSError:
        return path.suffix == ".log"  # So that it is reported.
    if line.startswith(HEADER_START):  # An export, whose run is listed already.
        return False
    return path.name.endswith(COMMON_FILES) or bool(_FIRST_LINE.match(line))


def _skimmed(files: list[Path]) -> Listed | None:
    """Return a run from the ends of its files, provided that its ranks are alike."""
    ranks = [rank for file in files if is_as_written(file) and (rank := skim(file))]
    if len(ranks) < len(files):
        return None
    kinds = {
        (r.info.status(file), r.loss_name, r.info.facts.get("joined"), math.isnan(r.inputs))
        for r, file in zip(ranks, files, strict=True)
    }
    steps = max(rank.steps for rank in ranks)
    if len(kinds) > 1 or any(rank.steps < steps * (1 - _RANK_SPREAD) for rank in ranks):
        return None
    status, loss_name, *_ = kinds.pop()
    latest = max(rank.loss_step or 0 for rank in ranks)
    losses = [rank.loss for rank in ranks if rank.loss is not None and rank.loss_step == latest]
    seconds = statistics.fmean(rank.seconds for rank in ranks)
    inputs = sum(rank.inputs for rank in ranks)
    facts = ranks[0].info.facts
    return Listed(
        path=str(files[0]),
        name=str(facts.get("name") or files[0].stem),
        status=status,
        source=None,
        start_time=_start_time(files[0], facts),
        world_size=max(facts.get("world_size", 1), len(files)),
        steps=steps,
        inputs_per_sec=inputs / seconds if seconds and not math.isnan(inputs) else None,
        loss_name=loss_name,
        loss=sum(losses) / len(losses) if losses else None,
    )


def _loaded(path: Path) -> Listed:
    # Imported late: polars takes longer to load than hundreds of logs take to skim.
    from explog.logging_core.analysis.loading.load import load
    from explog.logging_core.analysis.summary import summarize

    run = load(path)
    summary = summarize(run)
    loss_name = loss_column(summary.metrics)
    return Listed(
        path=str(path),
        name=summary.name,
        status=summary.status,
        source=summary.source,
        start_time=_start_time(path, run.info.facts),
        world_size=summary.world_size,
        steps=summary.steps,
        inputs_per_sec=summary.inputs_per_sec,
        loss_name=loss_name,
        loss=summary.metrics[loss_name].last if loss_name else None,
    )


def _start_time(path: Path, facts: dict[str, Any]) -> float:
    start = facts.get("start_time")
    return start if isinstance(start, int | float) else path.stat().st_mtime
