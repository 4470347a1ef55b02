"""Reads what TensorBoard, MLflow and Hugging Face's Trainer store about a run."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.importers import event_files, tfrecords
from explog.logging_core.importers.frames import (
    EXACT_INTEGERS,
    FINAL,
    FINAL_NOTE,
    ForeignLog,
    Imported,
    frame_of,
    pivoted,
)
from explog.logging_core.importers.resaved import literal
from explog.logging_core.importers.text import read_blocks
from explog.logging_core.log.entries import Cells, Damage, Entry, Event
from explog.logging_core.log.format import ELAPSED, STEP, TOTAL_INPUTS, is_builtin, parse_number
from explog.logging_core.log.values import plain_args, plain_values

# Keras repeats each validation score under this name, with another count than the epoch.
_KERAS_REPEAT = r"^validation/evaluation_.*_vs_iterations$"
# TensorFlow's numeric types: where a tensor lists its values, and how it packs them otherwise.
_TYPES = {
    1: ("float_val", "<f"),
    2: ("double_val", "<d"),
    3: ("int_val", "<i"),
    9: ("int64_val", "<q"),
}
_MLFLOW_ENDINGS = {3: "finished", 4: "failed", 5: "killed"}
_UNIX_MILLISECONDS = 1e12
# The rest of Trainer's state is progress, not settings.
_TRAINER_ARGUMENTS = (
    *("eval_steps", "logging_steps", "max_steps", "num_train_epochs", "save_steps"),
    *("train_batch_size", "trial_name", "trial_params"),
)


@dataclass
class _TensorBoardRun(ForeignLog):
    scalars: list[tuple[int, float, str, float, int]] = field(default_factory=list)
    """The step, Unix time, name and value of each, and the number of its file."""
    spans: list[tuple[float, float]] = field(default_factory=list)
    """The first and the last time of each file."""
    hparams: dict[str, Any] = field(default_factory=dict)
    other_tags: set[str] = field(default_factory=set)
    folders: dict[Path, set[int]] = field(default_factory=dict)
    """The numbers of the files that were read from each folder."""


def read_tensorboard(path: Path) -> Imported:
    """Read an event file, or the folder of a run."""
    files = event_files(path) if path.is_dir() else [path]
    if not files:
        inside = (file for name in ("*/*tfevents*", "*.log", "*.csv") for file in path.glob(name))
        example = next((f", such as {f.parent if f.parent != path else f}" for f in inside), "")
        raise LogError(
            f"{path} is a folder, and not that of a TensorBoard run; name a log{example}"
        )
    run = _TensorBoardRun(path, "TensorBoard events")
    for file in files:
        is_split = path.is_dir() and file.parent != path
        _read_file(file, run, prefix=f"{file.parent.name}/" if is_split else "")
    others = [
        file
        for file in sorted(set(path.glob("*/**/*tfevents*")) - set(files))
        if not _read_if_grouped(file, file.parent.relative_to(path).as_posix(), run)
    ]
    if not run.scalars:
        causes = [f"; a record is {e.reason}" for e in run.others if isinstance(e, Damage)]
        causes += [f"; name a folder inside, such as {file.parent}" for file in others]
        raise LogError(f"{path} holds no scalars{causes[0] if causes else ''}")
    run.start = {"args": plain_args(run.hparams), "start_time": min(run.spans)[0]}
    if run.other_tags:
        tags = f"{len(run.other_tags):,}, such as {min(run.other_tags)}"
        run.notes.append(f"Tags that are not scalars are left out ({tags}).")
    if others:
        run.notes.append(f"Folders inside, such as {others[0].parent.name}, are runs of their own.")
    return run.convert(_rows_of(_in_running_time(run), run.notes))


def _read_if_grouped(file: Path, folder: str, run: _TensorBoardRun) -> bool:
    """Read a file of `add_scalars("loss", {"val": x})`: it lies in loss_val, with the tag loss."""
    values = (value for event in _events(file, []) for value in event.summary.value)
    tag = next((value.tag for value in values if _scalar(value) is not None), None)
    if tag is None or not folder.replace("/", "_").startswith(tag.replace("/", "_") + "_"):
        return False
    _read_file(file, run, suffix=f"/{folder[len(tag) + 1 :]}")
    return True


def _in_running_time(run: _TensorBoardRun) -> pl.DataFrame:
    """Order the scalars by time, and count it only while some file was being written."""
    scalars = pl.DataFrame(run.scalars, [STEP, ELAPSED, "name", "value", "file"], orient="row")
    if scalars["name"].str.starts_with("validation/epoch_").any():
        scalars = scalars.filter(~pl.col("name").str.contains(_KERAS_REPEAT))
    # A coarse clock gives many steps one time. Each file's order stands, and the steps merge them.
    reached = pl.col(STEP).cum_max().over(pl.col(ELAPSED).rle_id(), "file")
    scalars = scalars.sort(ELAPSED, reached if len(run.spans) > 1 else "file", maintain_order=True)
    starts, ends = pl.DataFrame(sorted(run.spans), orient="row")
    idle = (starts - ends.cum_max().shift(fill_value=0)).clip(lower_bound=0).cum_sum()
    latest_file = starts.search_sorted(scalars[ELAPSED], side="right") - 1
    return scalars.with_columns((scalars[ELAPSED] - idle.gather(latest_file)).round(6))


def _events(path: Path, damage: list[Entry]) -> Iterator[Any]:
    from google.protobuf.message import DecodeError  # Protocol buffers are slow to import.
    from tensorboard.compat.proto import event_pb2

    for record in tfrecords.read(path, damage):
        try:
            yield event_pb2.Event.FromString(record)
        except DecodeError:
            damage.append(Damage(f"not an event, in {path.name}", b""))


def _read_file(path: Path, run: _TensorBoardRun, prefix: str = "", suffix: str = "") -> None:
    times, is_ours = [], path.suffix == ".explog"
    (siblings := run.folders.setdefault(path.parent, set())).add(len(run.spans))
    for event in _events(path, run.others):
        if event.HasField("session_log") and event.session_log.status == event.session_log.START:
            # `SummaryWriter(purge_step=N)` discards what its folder has from step N on.
            kept = [each for each in run.scalars if each[0] < event.step or each[4] not in siblings]
            if purged := len(run.scalars) - len(kept):
                run.notes.append(f"A restart at step {event.step:,} purged {purged:,} values.")
            run.scalars = kept
        if event.wall_time or event.summary.value:
            times.append(event.wall_time)
        for value in event.summary.value:
            name = prefix + value.tag + suffix
            if is_ours and name in (ELAPSED, TOTAL_INPUTS):
                continue  # 32 bits are too few for totals, which the rows give anyway.
            if (number := _scalar(value)) is not None:
                name = f"user/{name}" if is_builtin(name) and not is_ours else name
                run.scalars.append((event.step, event.wall_time, name, number, len(run.spans)))
            elif value.metadata.plugin_data.plugin_name == "hparams":
                run.hparams.update(_hparams(value.metadata.plugin_data.content))
            else:
                run.other_tags.add(name)
    if times:
        run.spans.append((min(times), max(times)))


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    is_scalar = value.metadata.plugin_data.plugin_name in ("", "scalars")
    if not is_scalar or tensor.dtype not in _TYPES or tensor.tensor_shape.dim:
        return None
    listed, packing = _TYPES[tensor.dtype]
    if len(tensor.tensor_content) == struct.calcsize(packing):
        return float(struct.unpack(packing, tensor.tensor_content)[0])
    return next(map(float, getattr(tensor, listed)), None)


def _hparams(content: bytes) -> dict[str, Any]:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    given = HParamsPluginData.FromString(content).session_start_info.hparams
    args = {name: getattr(v, v.WhichOneof("kind") or "string_value") for name, v in given.items()}
    # The format has one type of number, so a batch size comes back as 32.0.
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in sorted(args.items())
    }


def _rows_of(scalars: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """Join single values, in the order of time, into rows."""
    rows = pivoted(scalars.select(STEP, ELAPSED), scalars["name"], scalars["value"], [STEP], notes)
    if rows.height > 1 and rows[STEP].n_unique() == 1:  # The script gave no steps.
        return rows.with_columns(pl.int_range(1, rows.height + 1).alias(STEP))
    return rows


def read_mlflow(path: Path) -> Imported:
    """Read the folder of a run in MLflow's file store, or the file of one metric."""
    files = _files_in(path / "metrics") if path.is_dir() else {path.name: path}
    log = ForeignLog(path, "MLflow metrics")
    if len(keys := [key for key in files if not key.startswith("system/")]) < len(files):
        log.notes.append("The system/ metrics count samples and not steps, so they are left out.")
    parts = [_mlflow_scalars(key, block, log) for key in keys for block in read_blocks(files[key])]
    if not any(part.height for part in parts):
        raise LogError(f"{path} is an MLflow run that has logged no metric")
    scalars = pl.concat(parts).sort(ELAPSED, STEP, maintain_order=True)
    start, meta = scalars[ELAPSED][0], _mlflow_meta(path / "meta.yaml")
    if isinstance(stated := meta.get("start_time"), int) and stated > _UNIX_MILLISECONDS:
        start = min(start, stated / 1000)
    else:
        log.notes.append("The time is counted from the first value.")
    if isinstance(status := meta.get("status"), int) and status in _MLFLOW_ENDINGS:
        log.others.append(Event("end", {"status": _MLFLOW_ENDINGS[status]}))
    if meta.get("lifecycle_stage") == "deleted":
        log.notes.append("This run was deleted in MLflow.")
    params = {name: literal(_text(file)) for name, file in _files_in(path / "params").items()}
    log.start = {"args": plain_args(params), "start_time": start}
    if (title := path / "tags" / "mlflow.runName").is_file():
        log.start["name"] = _text(title)
    scalars = scalars.with_columns((pl.col(ELAPSED) - start).round(3))
    return log.convert(_rows_of(scalars, log.notes))


def _mlflow_meta(path: Path) -> dict[str, Any]:
    import yaml

    try:
        meta = yaml.safe_load(_text(path)) if path.is_file() else None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise LogError(f"{path} is not valid YAML; mend or remove it to read the run") from None
    return meta if isinstance(meta, dict) else {}


def _mlflow_scalars(name: str, block: bytes, log: ForeignLog) -> pl.DataFrame:
    lines = pl.Series(block.decode().split("\n")).str.strip_chars()
    time, value, step = lines.filter(lines != "").str.split_exact(" ", 2).struct.unnest()
    clock = time.cast(pl.Float64, strict=False)
    scalars = pl.DataFrame(
        {
            STEP: step.fill_null("0").cast(pl.Int64, strict=False),
            ELAPSED: (clock / 1000).zip_with((clock > _UNIX_MILLISECONDS).fill_null(True), clock),
            "value": value.cast(pl.Float64, strict=False),
        }
    )
    whole = scalars.drop_nulls()
    damage = Damage(f"not a time, a value and a step, in {name}", b"")
    log.others += [damage] * (scalars.height - whole.height)
    return whole.with_columns(name=pl.lit(f"user/{name}" if is_builtin(name) else name))


def _files_in(folder: Path) -> dict[str, Path]:
    """Return the files by key. A key with a slash lies in a folder."""
    files = (file for file in sorted(folder.rglob("[!.]*")) if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def _text(file: Path) -> str:
    return b"".join(read_blocks(file)).decode().strip()


def read_trainer_state(path: Path, state: dict[str, Any]) -> Imported:
    log = ForeignLog(path, "Hugging Face trainer state")
    settings = {key: state[key] for key in _TRAINER_ARGUMENTS if state.get(key) is not None}
    log.start["args"] = plain_args(settings)
    left_out: dict[str, str] = {}
    rows: list[Cells] = []
    names: set[str] = set()
    runtime = None
    for record in state["log_history"]:
        row = plain_values(record, left_out.__setitem__) if isinstance(record, dict) else {}
        step = parse_number(str(row.pop("step", "")))
        if step is None or not 0 <= step < EXACT_INTEGERS or step != int(step):
            log.others.append(Damage("an entry of log_history without a step", b""))
            continue
        # Any entry may have `train_runtime`, but only the closing one has `train_loss`.
        if "loss" in row or "train_loss" in row:
            runtime = row.get("train_runtime") if "loss" not in row else None
        elif runtime is not None and state.get("best_model_checkpoint"):
            # The best weights may have been loaded, so this is no score of the last step.
            again = {name for name in row if name in names and name.startswith("eval_")}
            row = {FINAL * (name in again) + name: value for name, value in row.items()}
            log.notes += [FINAL_NOTE] * bool(again and FINAL_NOTE not in log.notes)
        names.update(row)
        if rows and rows[-1][STEP] == step and rows[-1].keys() & row.keys() <= {"epoch"}:
            rows[-1].update(row)
        else:
            rows.append({STEP: int(step), **row})
    log.notes += (f"{key} is left out: {reason}." for key, reason in left_out.items())
    if isinstance(runtime, int | float):
        log.others.append(Event("end", {"status": "finished", "elapsed": runtime}))
    elif state.get("max_steps") and state.get("global_step") == state["max_steps"]:
        log.others.append(Event("end", {"status": "finished"}))  # The checkpoint of the last step.
    log.start |= _goal_of(rows, state.get("best_metric"))
    return log.convert(frame_of(rows, log.notes))


def _goal_of(rows: list[Cells], best: object) -> dict[str, Any]:
    """Trainer keeps the best value of `metric_for_best_model`, but not its name or direction."""
    for name in (n for row in rows for n in row if n.startswith("eval_") and row[n] == best):
        values = [value for row in rows if isinstance(value := row.get(name), int | float)]
        goals = [end.__name__ for end in (min, max) if end(values, default=None) == best]
        if goals:
            return {"monitor": name} | ({} if goals[1:] else {"goals": {name: goals[0]}})
    return {}
