"""Reads the scalars and hyperparameters of TensorBoard's event files."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from explog.logging_core.errors import LogError
from explog.logging_core.importers import tfrecords
from explog.logging_core.importers.converted import Converted, ForeignLog
from explog.logging_core.importers.folders import event_files
from explog.logging_core.importers.frames import frame_of_scalars
from explog.logging_core.logfile.entries import Damage, Entry
from explog.logging_core.logfile.format import ELAPSED, STEP, TOTAL_INPUTS, is_builtin
from explog.logging_core.logfile.values import plain_args

# Keras repeats each validation score under this name, with another count than the epoch.
_KERAS_REPEAT = r"^validation/evaluation_.*_vs_iterations$"
# TensorFlow's numeric types: where a tensor lists its values, and how it packs them otherwise.
_TYPES = {
    1: ("float_val", "<f"),
    2: ("double_val", "<d"),
    3: ("int_val", "<i"),
    9: ("int64_val", "<q"),
}


@dataclass
class _Run(ForeignLog):
    """What the files of one run hold. Scalars have the Unix time in place of the elapsed time."""

    scalars: list[tuple[int, float, str, float, int]] = field(default_factory=list)
    spans: list[tuple[float, float]] = field(default_factory=list)
    hparams: dict[str, Any] = field(default_factory=dict)
    other_tags: set[str] = field(default_factory=set)


def read(path: Path) -> Converted:
    """Read an event file, or the folder of a run."""
    files = event_files(path) if path.is_dir() else [path]
    if not files:
        inside = (file for name in ("*/*tfevents*", "*.log", "*.csv") for file in path.glob(name))
        example = next((f", such as {f.parent if f.parent != path else f}" for f in inside), "")
        raise LogError(
            f"{path} is a folder, and not that of a TensorBoard run; name a log{example}"
        )
    run = _Run(path, "TensorBoard events")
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
    return run.convert(frame_of_scalars(_in_running_time(run)))


def _read_if_grouped(file: Path, folder: str, run: _Run) -> bool:
    """Read a file of `add_scalars("loss", {"val": x})`: it lies in loss_val, with the tag loss."""
    values = (value for event in _events(file, []) for value in event.summary.value)
    tag = next((value.tag for value in values if _scalar(value) is not None), None)
    if tag is None or not folder.replace("/", "_").startswith(tag.replace("/", "_") + "_"):
        return False
    _read_file(file, run, suffix=f"/{folder[len(tag) + 1 :]}")
    return True


def _in_running_time(run: _Run) -> pl.DataFrame:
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
    for record in tfrecords.read(path, damage):
        try:
            yield Event.FromString(record)
        except DecodeError:
            damage.append(Damage(f"not an event, in {path.name}", b""))


def _read_file(path: Path, run: _Run, prefix: str = "", suffix: str = "") -> None:
    times, is_ours = [], path.suffix == ".explog"
    for event in _events(path, run.others):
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
    given = HParamsPluginData.FromString(content).session_start_info.hparams
    args = {name: getattr(v, v.WhichOneof("kind") or "string_value") for name, v in given.items()}
    # The format has one type of number, so a batch size comes back as 32.0.
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in sorted(args.items())
    }
