"""One run in a few figures: what `explog ls` and the page's table know of it."""

import operator
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from explog.logging_core.analysis.judging import Choice, Curve, Judge
from explog.logging_core.importers import is_as_written
from explog.logging_core.log import step_axis
from explog.logging_core.log.entries import Damage, Rows
from explog.logging_core.log.events import BUG_KINDS
from explog.logging_core.log.format import FIXED_COLUMNS, INPUTS, STEP, TIME, is_metric
from explog.logging_core.log.paths import find_script, located
from explog.logging_core.log.reader import RunInfo, RunReader
from explog.logging_core.names import SOURCE_PREFIXES, is_held_out, is_loss, plain_name
from explog.logging_core.ranking import loss_column, most_telling
from explog.logging_core.runs.scores import marks_of, setups_in

if TYPE_CHECKING:
    from explog.logging_core.analysis.run import Run
    from explog.logging_core.analysis.stats import Metric

# From about here on, polars is faster.
_MOST_SKIMMED_BYTES = 2**19
# A first row with this many times the samples of another may count work from before the log.
_INHERITED_FACTOR = 5
# Of the folders in which a run has saved checkpoints, so many of the latest are kept.
_MOST_FOLDERS = 20


Load = Callable[[Path], "ListedRun"]
"""Loads and lists a run, for a caller that keeps runs or follows live ones."""


class MetricResult(TypedDict):
    last: float
    best: float | None
    best_step: int | None


class Traces(TypedDict):
    """What relates a run to other records of it, and its scores to those of other runs."""

    jobs: list[list[float]]
    """The Unix times at which each job began and ended."""
    saves: list[str]
    """The folders of its checkpoints."""
    tables: list[str]
    """The tables and logs that its script has written."""
    setup: list[str]
    """The options of its first evaluation, as they would stand in the name of a score."""
    evaluated: list[str]
    """The metrics that name no split, and yet are an evaluation's."""
    picks: list[str]
    """The scores by any of which it may have picked its weights, if that is known."""
    picked_test: float | None
    """The best value of its result, if that is a test score by which it has picked its weights."""
    parts: list[str]
    """The scores that it reports for each batch, class or horizon."""
    has_scores: bool
    """Whether it has scored its model during the training by more than a loss."""
    training: int
    """Which of its process's folds or trials it is."""


@dataclass(frozen=True)
class ListedRun:
    """The fields mean what they do in a summary. `loss` is the last value of `loss_name`."""

    path: str
    name: str
    experiment_id: str | None
    status: str
    stalled: bool
    replaced: bool
    """Whether a later run has taken its name, and moved its log aside."""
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
    """The first model's class and size, the seed, and the first optimizer with its settings."""
    tags: list[str]
    note: str | None
    bugs: list[str]
    """The kinds of silent bug that it had."""
    metrics: dict[str, MetricResult]
    directions: dict[str, int]
    """1 or -1, for each metric of which higher or lower values are known to be better."""
    result: str | None
    at_best: dict[str, float]
    """The other validation and test metrics, at the best step of `result`."""
    traces: Traces

    @property
    def is_unfinished(self) -> bool:
        """Another tool's log may not say how its run ended."""
        return self.status != "finished" and not (self.source and self.status == "incomplete")

    def column(self, metric: str) -> str:
        """Return its own name for a metric, which one run may log and another only print."""
        if metric in self.metrics:
            return metric
        return next(filter(self.metrics.__contains__, spellings(metric)), metric)


def spellings(metric: str) -> list[str]:
    """Return the names that one value can have, the most exact first: printing rounds it."""
    return [prefix + plain_name(metric) for prefix in ("", *SOURCE_PREFIXES)]


def in_common_names(runs: Sequence[ListedRun]) -> Sequence[ListedRun]:
    """Call a run's `test_acc` what another calls it that was first scored on other data."""
    scored = [run for run in runs if run.traces["setup"]]
    names = {name for run in scored for name in run.metrics if "/" in plain_name(name)}

    def renamed(run: ListedRun) -> ListedRun:
        new = {}
        for name in sorted(names - run.metrics.keys()) if run.traces["setup"] else ():
            mark = plain_name(name).partition("/")[0]
            if mark == "_".join(word for word in run.traces["setup"] if f"_{word}_" in f"_{mark}_"):
                new[name.replace(f"{mark}/", "", 1)] = name
        return _renamed(run, new)

    return list(map(renamed, runs)) if names else runs


def with_stages_apart(runs: Sequence[ListedRun]) -> Sequence[ListedRun]:
    """Keep a pretraining's `val_loss` from being ranked or pooled with the fine-tuning's.

    A pretraining has only losses, where a later training of its process has scores too.
    """

    def process(run: ListedRun) -> object:
        return os.path.dirname(run.path), run.name, run.replaced

    later = (run for run in runs if run.traces["training"] > 1 and run.traces["has_scores"])
    scored = {process(run): run for run in sorted(later, key=lambda run: run.traces["training"])}

    def renamed(run: ListedRun) -> ListedRun:
        last, traces = scored.get(process(run)), run.traces
        if not last or traces["has_scores"] or traces["training"] >= last.traces["training"]:
            return run
        shared = filter(is_held_out, run.metrics.keys() & last.metrics.keys())
        new = {n: n.removesuffix(own := plain_name(n)) + f"pretraining/{own}" for n in shared}
        return _renamed(run, new)

    return list(map(renamed, runs)) if scored else runs


def _renamed(run: ListedRun, new: Mapping[str, str]) -> ListedRun:
    if not new:
        return run
    fields: dict[str, Any] = {
        field: {new.get(name, name): value for name, value in vars(run)[field].items()}
        for field in ("metrics", "directions", "at_best")
    }
    return replace(run, result=new.get(run.result or "", run.result), **fields)


def common_results(runs: Sequence[ListedRun]) -> list[str | None]:
    """Return each run's result, given what the other runs with its metrics have shown.

    A run whose every evaluation was its best does not show which score its script saves by.
    """
    if len({run.result for run in runs}) == 1:
        return [run.result for run in runs]
    shown: dict[frozenset[str], Counter[str]] = defaultdict(Counter)
    for run in runs:
        shown[frozenset(run.metrics)].update(run.traces["picks"])

    def result(run: ListedRun) -> str | None:
        counts = shown[frozenset(run.metrics)]
        options = run.traces["picks"] or list(counts)
        most = max(map(counts.__getitem__, options), default=0)
        likeliest = [name for name in options if counts[name] == most]
        return run.result if run.result in likeliest else most_telling(likeliest) or run.result

    return list(map(result, runs))


def read_listed(
    files: Sequence[Path], choice: Choice | None = None, load: Load | None = None
) -> ListedRun:
    """Read the figures of a run, given the logs of all its ranks or any one of them."""
    if len(files) == 1 and (skimmed := _skimmed(files[0], choice)):
        return skimmed
    from explog.logging_core.analysis import loading  # Late, as in `listed`.

    return load(files[0]) if load else listed(files[0], loading.load(files[0]), choice=choice)


def listed(
    path: Path,
    run: "Run",
    metrics: "Mapping[str, Metric] | None" = None,
    choice: Choice | None = None,
) -> ListedRun:
    """Return a loaded run's figures. `metrics` are those of its summary, if that has been made."""
    # Imported late: polars takes longer to load than a thousand cached runs take to list.
    from explog.logging_core.analysis import outcome, stats
    from explog.logging_core.analysis.findings.bugs import bugs

    judge = replace(run.judge, choice=choice)
    results = {
        name: MetricResult(last=m.last, best=m.best, best_step=m.best_step)
        for name in filter(is_metric, run.values.names)
        if (m := metrics.get(name) if metrics else stats.metric(run.values, name, judge))
    }
    fields = _common_fields(path, run.info, results, judge)
    first, fields["bugs"] = run.ranks[0].info, [finding.kind for finding in bugs(run)]
    fields.update(name=run.name, tags=first.tags, note=first.facts.get("note") or None)
    return ListedRun(
        **fields,
        status=outcome.status(run),
        stalled=outcome.is_stalled(run),
        world_size=run.world_size,
        steps=run.last_step,
        inputs_per_sec=run.timings.rate(INPUTS, run.timings.seconds()),
    )


def _skimmed(path: Path, choice: Choice | None) -> ListedRun | None:
    """List a short, plain log without polars, which would take twenty times as long.

    Return None for any log that needs the rules for damage, restarts or ranks.
    """
    if not is_as_written(path) or path.stat().st_size > _MOST_SKIMMED_BYTES:
        return None
    reader = RunReader(path)
    columns, info = _plain_columns(reader), reader.info
    is_alone = info.facts.get("world_size", 1) == 1 and not info.facts.get("rank")
    if not (info.end and is_alone and columns and (totals := _totals(columns))):
        return None

    def curve(name: str) -> Curve:
        known = [row for row, cell in enumerate(columns.get(name, ())) if cell is not None]
        return [columns[STEP][row] for row in known], [columns[name][row] for row in known]

    results, judge = {}, Judge(info.facts, choice, info.args, curve)
    for name in filter(is_metric, columns):
        if values := [cell for cell in columns[name] if cell is not None]:
            results[name] = MetricResult(last=values[-1], best=None, best_step=None)
            if judge.direction(name):
                place, best = judge.best_of(name, values)
                results[name].update({"best": best, "best_step": curve(name)[0][place]})
    return ListedRun(
        **_common_fields(path, info, results, judge),
        status=info.status(path),
        stalled=False,
        world_size=1,
        steps=totals[0],
        inputs_per_sec=totals[1],
    )


def _common_fields(
    path: Path, info: RunInfo, results: dict[str, MetricResult], judge: Judge
) -> dict[str, Any]:
    """Return the fields that come from a log's events and results."""
    start, loss_name = info.facts.get("start_time"), loss_column(results)
    directions = {name: way for name in results if (way := judge.direction(name))}
    result = judge.deciding(results)
    picks, picked_test = judge.picks(result), None
    if result and picks and not judge.has_own_best(result) and (values := judge.curve(result)[1]):
        picked_test = (judge.record(result, results) or judge.best_of(result, values))[1]
    at_best = judge.at_best({name: each["best_step"] for name, each in results.items()})
    for name, (step, value) in judge.other_bests(at_best, result).items():
        results[name].update({"best": value, "best_step": step})
    return {
        "path": str(path),
        "name": str(info.facts.get("name") or path.stem),
        "experiment_id": info.facts.get("experiment_id"),
        "replaced": _is_replaced(path, info),
        "source": info.facts.get("source"),
        "start_time": path.stat().st_mtime if start is None else start,
        "loss_name": loss_name,
        "loss": results[loss_name]["last"] if loss_name else None,
        "args": dict(info.args),
        "constants": info.facts.get("constants") or {},
        "built": _built(info),
        "tags": info.tags,
        "note": info.facts.get("note") or None,
        "bugs": [kind for kind in BUG_KINDS if kind in info.bugs],
        "metrics": results,
        "directions": directions,
        "result": result,
        "at_best": {name: value for name, (_, value) in at_best.items()},
        "traces": _traces(path, info, picks, picked_test),
    }


def _traces(path: Path, info: RunInfo, picks: list[str], picked_test: float | None) -> Traces:
    times = {} if "source" in info.facts else info.job_times
    scores = info.facts.get("scores") or {}
    return Traces(
        jobs=[[start, end or path.stat().st_mtime] for start, end in times.items()],
        saves=[*dict.fromkeys(map(os.path.dirname, info.checkpoints))][-_MOST_FOLDERS:],
        tables=info.facts.get("tables") or [],
        setup=[mark for setup in setups_in(info)[:1] for mark in marks_of(setup)],
        evaluated=info.facts.get("after_eval") or [],
        picks=picks,
        parts=[name for name, kind in scores.items() if kind == "batches"],
        has_scores=any(kind != "final" and not is_loss(name) for name, kind in scores.items()),
        picked_test=picked_test,
        training=info.facts.get("training", 1),
    )


def _is_replaced(path: Path, info: RunInfo) -> bool:
    """A log that is moved aside bears its id. So does one that is named after its script."""
    name, own_id = info.facts.get("name"), info.facts.get("experiment_id")
    if not (name and own_id and path.name.startswith(own_id)) or "source" in info.facts:
        return False
    script = find_script(info.facts.get("command", []))[0]
    return name != script and has_successor(path, name)


def has_successor(path: Path, name: str) -> bool:
    successor = located(path.parent / f"{name}.log")
    return successor != path and os.path.isfile(successor)


def _built(info: RunInfo) -> dict[str, Any]:
    model = next(iter(info.facts.get("models", ())), {})
    optimizer = next(iter(info.facts.get("optimizers", ())), {})
    found = {"model": model.get("class"), "parameters": model.get("parameters")}
    found["seed"] = next(iter(info.facts.get("seeds", ())), None)
    found["optimizer"] = optimizer.get("class")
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
