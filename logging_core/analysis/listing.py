"""The runs of a folder, each in a few figures.

The figures are cached beside each log. An entry holds the size, inode and change time of the run's
files, as they were before they were read, and counts only while all are the same.
"""

import json
import operator
import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from explog.logging_core.analysis.judging import Choice, Curve, Judge
from explog.logging_core.errors import LogError
from explog.logging_core.importers import (
    COMMON_FILES,
    event_files,
    is_as_written,
    is_mlflow_run,
    run_files,
)
from explog.logging_core.log import step_axis
from explog.logging_core.log.entries import Damage, Rows
from explog.logging_core.log.format import FIXED_COLUMNS, INPUTS, STEP, TIME, is_metric
from explog.logging_core.log.locks import ignore_in_git, is_restarting, side_file, usual_path
from explog.logging_core.log.paths import located, rank_path
from explog.logging_core.log.reader import RunInfo, RunReader
from explog.logging_core.log.record import mode_for_copy, restrict
from explog.logging_core.names import loss_column

if TYPE_CHECKING:
    from explog.logging_core.analysis.run import Run
    from explog.logging_core.analysis.stats import Metric

# Line 1 of a log, ours or another tool's. Console output and data sets are never read further.
_FIRST_LINE = re.compile(
    rb"\W*#\s*(?:\{|Namespace\()"
    rb'|(?:.*[,;\t/])?\W*(?:epoch|(?:global_)?step|iter(?:ation)?|total_timesteps)"?'
    rb" *(?:[,;\t]|\s*$)"
    rb'|(?:\[\s*\{[^{}]*|\{.*)"(?:epoch|_?step|iter(?:ation)?|training_iteration)": *\d',
    re.IGNORECASE,
)
_FIRST_LINE_BYTES = 4096
EXPORT_START = re.compile(
    (",".join(FIXED_COLUMNS) + r'|\{"' + '":[^,]*,"'.join(FIXED_COLUMNS)).encode()
)
"""How the CSV and JSON Lines files of `explog export` begin. No log does."""
# In a run's folder, these are logs if they begin as one.
_OTHER_FILES = ("log.txt", "metrics.json", "result.json", "vis_data/scalars.json")

# From about here on, polars is faster.
_MOST_SKIMMED_BYTES = 2**19
# A first row with this many times the samples of another may count work from before the log.
_INHERITED_FACTOR = 5

# Another release may draw other figures from the same log.
_INSTALLED = os.stat(__file__).st_mtime_ns

Stamp = list[object]


class MetricResult(TypedDict):
    last: float
    best: float | None
    best_step: int | None


@dataclass(frozen=True)
class ListedRun:
    """The fields mean what they do in a summary. `loss` is the last value of `loss_name`."""

    path: str
    name: str
    status: str
    stalled: bool
    source: str | None
    start_time: float
    world_size: int
    steps: int
    inputs_per_sec: float | None
    loss_name: str | None
    loss: float | None
    args: dict[str, Any]
    constants: dict[str, Any]
    built: dict[str, Any]
    """The first model's size, and the first optimizer with its settings."""
    tags: list[str]
    metrics: dict[str, MetricResult]
    directions: dict[str, int]
    """1 or -1, for each metric of which higher or lower values are known to be better."""
    result: str | None
    at_best: dict[str, float]
    """The other validation and test metrics, at the best step of `result`."""


def list_runs(
    folder: Path, only: Container[str] | None = None
) -> tuple[list[ListedRun], list[str]]:
    """Return the runs in `folder` and right below it, and why any log could not be read.

    `only` names the files of rank 0 that are wanted.
    """
    runs: list[ListedRun] = []
    problems = []
    for first, files in _candidates(folder).items():
        try:
            if only is None or any(path.name in only for path in files):
                runs += _cached(first, files) or _read(first, files)
        except (LogError, OSError) as error:
            problems.append(str(error))
    return runs, problems


def judged_by(choice: Choice, run: ListedRun, shows_others: bool) -> ListedRun:
    """Return a run's figures if the user's choice decides. Its log is read only if need be."""
    if choice.column not in run.metrics:
        return run
    if run.directions.get(choice.column) == choice.direction:
        judge = Judge({}, choice)
        if choice.column == run.result or judge.deciding(run.metrics) != choice.column:
            return run
        if not shows_others and all(map(judge.has_own_best, run.at_best)):
            return replace(run, result=choice.column, at_best={})
    return _skimmed([Path(run.path)], choice) or _loaded(Path(run.path), choice)


def listed(
    path: Path,
    run: "Run",
    metrics: "Mapping[str, Metric] | None" = None,
    choice: Choice | None = None,
) -> ListedRun:
    """Return a loaded run's figures. `metrics` are those of its summary, if that has been made."""
    # Imported late: polars takes longer to load than a thousand cached runs take to list.
    from explog.logging_core.analysis import outcome, stats

    judge = Judge(run.info.facts, choice)
    results = {
        name: MetricResult(last=m.last, best=m.best, best_step=m.best_step)
        for name in filter(is_metric, run.values.names)
        if (
            m := metrics.get(name)
            if metrics
            else stats.metric(run.values, name, judge.direction(name))
        )
    }
    fields = _common_fields(path, run.info, results, judge, run.curve)
    fields.update(name=run.name, tags=run.ranks[0].info.tags)
    return ListedRun(
        **fields,
        status=outcome.status(run),
        stalled=outcome.is_stalled(run),
        world_size=run.world_size,
        steps=run.last_step,
        inputs_per_sec=run.timings.rate(INPUTS, run.timings.seconds()),
    )


def remember(first: Path, stamp: Stamp, runs: Sequence[ListedRun]) -> None:
    """Keep the runs of one name for later listings, unless they may change while their files don't.

    A live run does so when its process dies, and another tool's when a file beside it changes.
    """
    if runs and not any(run.status == "running" or run.source for run in runs):
        keep(first, stamp, [vars(run) | {"path": Path(run.path).name} for run in runs])


def _candidates(folder: Path) -> dict[Path, list[Path]]:
    """Return what may be logs, under the name of rank 0."""
    found: dict[Path, list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir(), key=str):
        try:
            if path.is_dir():
                tables = [path / name for name in _OTHER_FILES + COMMON_FILES]
                if (tables := list(filter(_may_be_log, tables))) or _is_run_folder(path):
                    found[path] = tables[-1:] or [path]
            elif "tfevents" in path.name:
                found[folder] = [folder]
            elif _may_be_log(path):
                found[rank_path(path, 0) if ".rank" in path.name else usual_path(path)].append(path)
        except PermissionError:
            continue
    return found


def _is_run_folder(path: Path) -> bool:
    return bool(event_files(path)) or is_mlflow_run(path)


def _may_be_log(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            line = file.readline(_FIRST_LINE_BYTES).replace(b"\0", b"")
            if line.strip() == b"[":  # The first record of an indented JSON list follows.
                line += file.read(_FIRST_LINE_BYTES)
    except OSError:
        return path.suffix == ".log"  # So that it is reported.
    if EXPORT_START.match(line) or line.startswith(b"PAR1"):  # Its run is listed already.
        return False
    return path.name.endswith(COMMON_FILES) or bool(_FIRST_LINE.match(line))


def _cached(first: Path, files: list[Path]) -> list[ListedRun]:
    try:
        kept = [] if is_restarting(first) else recall(first, stamp_of(files))
        return [ListedRun(**run | {"path": str(first.with_name(run["path"]))}) for run in kept]
    except (OSError, ValueError, TypeError, LookupError):  # There is no entry, or a spoilt one.
        return []


def _read(first: Path, files: list[Path]) -> list[ListedRun]:
    stamp = stamp_of(files)
    runs = [_skimmed(own) or _loaded(own[0]) for own in _by_run(files)]
    remember(first, stamp, runs)
    return runs


def _by_run(paths: list[Path]) -> Iterator[list[Path]]:
    """Yield the files of each run by rank, since an earlier run may have left ranks behind."""
    while paths:
        files = list(run_files(paths[0]).values()) if len(paths) > 1 else paths
        yield files
        paths = [path for path in paths if path not in files]


def _skimmed(files: list[Path], choice: Choice | None = None) -> ListedRun | None:
    """List a short, plain log without polars, which would take twenty times as long.

    Return None for any log that needs the rules for damage, restarts or ranks.
    """
    path = files[0]
    if len(files) > 1 or path.stat().st_size > _MOST_SKIMMED_BYTES or not is_as_written(path):
        return None
    reader = RunReader(path)
    columns, info = _plain_columns(reader), reader.info
    is_alone = info.facts.get("world_size", 1) == 1 and not info.facts.get("rank")
    if not (info.end and is_alone and columns and (totals := _totals(columns))):
        return None

    def curve(name: str) -> Curve:
        known = [row for row, cell in enumerate(columns[name]) if cell is not None]
        return [columns[STEP][row] for row in known], [columns[name][row] for row in known]

    results, judge = {}, Judge(info.facts, choice)
    for name in filter(is_metric, columns):
        if values := [cell for cell in columns[name] if cell is not None]:
            best = (max if way > 0 else min)(values) if (way := judge.direction(name)) else None
            step = None if best is None else columns[STEP][columns[name].index(best)]
            results[name] = MetricResult(last=values[-1], best=best, best_step=step)
    return ListedRun(
        **_common_fields(path, info, results, judge, curve),
        status=info.status(path),
        stalled=False,
        world_size=1,
        steps=totals[0],
        inputs_per_sec=totals[1],
    )


def _loaded(path: Path, choice: Choice | None = None) -> ListedRun:
    from explog.logging_core.analysis.loading import load  # Late, as in `listed`.

    return listed(path, load(path), choice=choice)


def _common_fields(
    path: Path,
    info: RunInfo,
    results: dict[str, MetricResult],
    judge: Judge,
    curve: Callable[[str], Curve],
) -> dict[str, Any]:
    """Return the fields that come from a log's events and results."""
    start, loss_name = info.facts.get("start_time"), loss_column(results)
    directions = {name: way for name in results if (way := judge.direction(name))}
    at_best = judge.at_best({name: each["best_step"] for name, each in results.items()}, curve)
    for name, (step, value) in at_best.items():
        if name in directions and not judge.has_own_best(name):
            results[name].update({"best": value, "best_step": step})
    return {
        "path": str(path),
        "name": str(info.facts.get("name") or path.stem),
        "source": info.facts.get("source"),
        "start_time": path.stat().st_mtime if start is None else start,
        "loss_name": loss_name,
        "loss": results[loss_name]["last"] if loss_name else None,
        "args": dict(info.args),
        "constants": info.facts.get("constants") or {},
        "built": _built(info),
        "tags": info.tags,
        "metrics": results,
        "directions": directions,
        "result": judge.deciding(results),
        "at_best": {name: value for name, (_, value) in at_best.items()},
    }


def _built(info: RunInfo) -> dict[str, Any]:
    model = next(iter(info.facts.get("models", ())), {})
    optimizer = next(iter(info.facts.get("optimizers", ())), {})
    found = {"parameters": model.get("parameters"), "optimizer": optimizer.get("class")}
    found |= settings if isinstance(settings := optimizer.get("settings"), dict) else {}
    return {key: value for key, value in found.items() if value is not None}


def _plain_columns(reader: RunReader) -> dict[str, tuple[Any, ...]] | None:
    """Return a finite number or None for each cell, if the log is one segment of such rows."""
    blocks = []
    for entry in reader.update():
        if isinstance(entry, Rows):
            blocks.append(entry)
        elif isinstance(entry, Damage) or entry.kind in step_axis.EVENTS:
            return None
    headers = {block.columns for block in blocks}
    if len(headers) != 1 or not set(names := headers.pop()) >= set(FIXED_COLUMNS):
        return None
    rows = Rows(names, b"".join(block.data for block in blocks)).numbers()
    return dict(zip(names, zip(*rows, strict=True), strict=True)) if rows else None


def _totals(columns: dict[str, tuple[Any, ...]]) -> tuple[int, float | None] | None:
    """Return the steps and the samples a second, unless the steps or samples are irregular."""
    rows = zip(columns[STEP], columns[TIME], columns[INPUTS], strict=True)
    steps = columns[STEP]
    if set(map(type, steps)) != {int}:
        return None
    if not (timed := [row for row in rows if row[1] is not None]):
        return (steps[-1], None) if all(map(operator.le, steps, steps[1:])) else None
    steps, seconds, inputs = zip(*timed, strict=True)
    if not all(map(operator.lt, steps, steps[1:])):
        return None
    if inputs.count(None) == len(inputs):
        return steps[-1], None
    if None in inputs or min(inputs) < 0 or not sum(seconds):
        return None
    is_inherited = inputs[0] > _INHERITED_FACTOR * sorted(inputs)[(len(inputs) - 1) // 2]
    return None if is_inherited else (steps[-1], sum(inputs) / sum(seconds))


def stamp_of(files: Sequence[Path]) -> Stamp:
    states = ((file.name, file.stat()) for file in sorted(files))
    return [_INSTALLED, *([name, s.st_size, s.st_ino, s.st_ctime_ns] for name, s in states)]


def entry_path(log: Path) -> Path:
    return side_file(log, "listed")


def recall(log: Path, stamp: Stamp) -> Any:
    """Return what was kept under this stamp, or nothing if the stamp was another."""
    kept_stamp, value = json.loads(entry_path(log).read_bytes())
    return value if kept_stamp == stamp else []


def keep(log: Path, stamp: Stamp, value: object) -> None:
    """Write an entry if the folder allows it. Half an entry is no JSON, and counts as none."""
    path = entry_path(log)
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        ignore_in_git(path)
        restrict(path, mode_for_copy(located(log), path.parent))
        path.write_text(json.dumps([stamp, value]))
