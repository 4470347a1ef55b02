"""Finds the columns of a table that count its steps and tell its time, by their names."""

import re
from dataclasses import dataclass

import polars as pl

from explog.logging_core.importers.converted import Converted, ForeignLog
from explog.logging_core.importers.delimited_text import column_key
from explog.logging_core.importers.frames import (
    EXACT_INTEGERS,
    LINE,
    as_numbers,
    column_name,
    count_of,
    stacked,
)
from explog.logging_core.importers.numbers import text_among_numbers
from explog.logging_core.logfile.format import ELAPSED, STEP, is_builtin

# Names are given by `column_key`, best first. They may follow a prefix, as in `trainer/step`.
COUNTERS = (
    *("training_iteration", "global_step", "step", "total_timesteps", "timesteps", "timestep"),
    *("total_steps", "iteration", "iterations", "iter", "itr", "steps", "update", "batch_idx"),
    *("batch", "epoch", "epochs", "episode", "round"),
)
_CLOCKS = ("time_elapsed", "elapsed_time", "elapsed", "time_total_s", "wall_time", "timestamp")
_METRIC_NAMES = ("metric", "name", "key", "tag")
_MAX_NAMES = 200
_SPLITS = ("split", "phase", "mode", "set", "stage")
_SPLIT_NAME = r"(?i)^(train(ing)?|e?val(id|idation)?|test|dev)$"
# No run lasts 30 years, so from here on a clock tells the Unix time: in seconds, or in thousandths.
_UNIX_SECONDS, _UNIX_MILLISECONDS = 1e9, 1e12
# A clock that falls below this share of its last reading has started again.
_RESTART_SHARE = 0.9


@dataclass(frozen=True)
class _Tool:
    source: str
    marks: tuple[str, ...]
    """The columns that give it away."""
    clock: str = ""
    own: str = "(?!)"
    """Matches the columns that are the tool's bookkeeping, and no metrics."""


_RAY_OWN = (
    r"pid|done|date|timestamp|time_this_iter_s|\w+_since_restore|node_ip|hostname|trial_id"
    r"|experiment_(id|tag)|should_checkpoint|checkpoint_dir_name|warmup_time|config/.*"
)
_FASTAI = _Tool("fastai history", ("epoch", "train_loss", "valid_loss", "time"), "time")
_TOOLS = (
    _Tool("Stable-Baselines3 progress", ("time_total_timesteps",)),
    _Tool("Stable-Baselines3 monitor", ("r", "l", "t"), "t"),
    _Tool("YOLO results", ("epoch", "train_box_loss"), "time"),
    _Tool("YOLO classification results", ("epoch", "metrics_accuracy_top1"), "time"),
    _Tool("timm summary", ("epoch", "train_loss", "eval_top1")),
    _Tool("Ray results", ("training_iteration", "time_total_s"), own=_RAY_OWN),
    _Tool("TensorBoard download", ("wall_time", "step", "value")),
    _Tool("W&B history", ("step", "runtime", "timestamp"), "runtime", own=r"_.*"),
    _Tool("Detectron2 metrics", ("iteration", "eta_seconds"), own="eta_seconds"),
    _FASTAI,
)


def convert_table(log: ForeignLog, rows: pl.DataFrame) -> Converted:
    """Give a table explog's columns of steps and times, and return its entries."""
    keys = set(map(column_key, rows.columns))
    tool = next((tool for tool in _TOOLS if keys.issuperset(tool.marks)), _Tool(log.source, ()))
    log.source = tool.source
    # A file downloaded from TensorBoard has its metric's name in its own: run-a-tag-loss.csv.
    if "Value" in rows and (tag := log.path.stem.partition("-tag-")[2]) and tag not in rows:
        rows = rows.rename({"Value": tag})
    rows = _splits_apart(_names_apart(_without_index(rows), log.notes))
    # fastai counts epochs anew in each `fit`, and a fit of one epoch would look like a repeat.
    epochs = _named(rows, "epoch") if keys.issuperset(_FASTAI.marks[:3]) else []
    has_fits = any((as_numbers(rows[name]) == 0).sum() > 1 for name in epochs)
    rows = _with_steps(rows, None if has_fits else counter_of(rows), log.notes)
    epoch = _rising_epoch(rows)
    if _is_shuffled(rows):
        rows = rows.sort([rows[epoch], STEP] if epoch else STEP, maintain_order=True)
    rows = _with_clock(rows, tool, log)
    rows = rows.drop(*(n for n in rows.columns if re.fullmatch(tool.own, n, re.IGNORECASE)))
    log.notes += text_among_numbers(rows)
    return log.convert(rows.drop(LINE), epoch)


def counter_of(rows: pl.DataFrame) -> str | None:
    """Return the column that counts the steps."""
    return next((name for name in _named(rows, *COUNTERS) if _counts(rows, name)), None)


def _without_index(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the row numbers that pandas writes in a first column without a name."""
    first = rows[:, 0]
    is_nameless = first.name == "column 1" and rows.height > 1
    is_index = is_nameless and first.equals(pl.int_range(rows.height, eager=True))
    return rows.drop(first.name) if is_index else rows


def _names_apart(rows: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """Where each row has one metric's name and its value, give each metric a column."""
    texts = (rows[name] for name in _named(rows, *_METRIC_NAMES) if rows[name].dtype == pl.String)
    names, values = next(texts, None), _named(rows, "value")
    if names is None or not values or names.n_unique() == len(names) > _MAX_NAMES:
        return rows
    cells, rows = as_numbers(rows[values[0]]), rows.drop(names.name, values[0])
    metrics, found = [], names.drop_nulls().unique(maintain_order=True)
    if len(found) > _MAX_NAMES:
        first = f"the first {_MAX_NAMES} of {len(found):,} names"
        notes.append(f"Only {first} in the column {names.name} are read.")
    for name in found[:_MAX_NAMES]:
        column = column_name(f"user/{name}" if name in rows or is_builtin(name) else name)
        metrics.append(cells.set(names.ne_missing(name), None).alias(column))
    return rows.hstack(metrics)


def _splits_apart(rows: pl.DataFrame) -> pl.DataFrame:
    """Where a column says `train` or `val` in each row, give validation names such as val/loss."""
    texts = (rows[name] for name in _named(rows, *_SPLITS) if rows[name].dtype == pl.String)
    splits = next((c for c in texts if c.str.contains(_SPLIT_NAME).all(ignore_nulls=False)), None)
    if splits is None or not (is_training := splits.str.contains("(?i)^train")).any():
        return rows
    if splits.name == "mode" and "iter" in rows:  # MMCV gives the number of validation batches.
        rows = rows.with_columns(pl.when(is_training).then("iter").forward_fill())
    shared = [LINE, *_named(rows, *COUNTERS, *_CLOCKS)]
    held_out = splits.filter(~is_training).unique(maintain_order=True)
    columns = []
    for cells in rows.drop(splits.name):
        if cells.name in shared or not cells.filter(is_training).count():
            columns.append(cells)
            continue
        columns.append(cells.set(~is_training, None))
        for split in held_out:
            columns.append(cells.set(splits != split, None).alias(f"{split}/{cells.name}"))
    return stacked([pl.DataFrame({column.name: column for column in columns})])


def _with_steps(rows: pl.DataFrame, counter: str | None, notes: list[str]) -> pl.DataFrame:
    if counter is None:
        notes.insert(0, "No column counts the steps, so each row is one.")
        return rows.with_columns(pl.int_range(1, rows.height + 1).alias(STEP))
    counts = as_numbers(rows[counter]).cast(pl.Int64)
    # A step is numbered by how many are done, so epoch 0 ends step 1.
    shift = int("epoch" in counter.lower() and counts.min() == 0)
    notes.insert(0, f"The step is the column {counter}{', plus 1' * shift}.")
    if counts.has_nulls():
        lines = rows[LINE].filter(counts.is_null())
        notes.append(f"{count_of(lines, 'row')} without a step went to the step before.")
    return rows.drop(counter).hstack([(counts + shift).forward_fill().fill_null(0).alias(STEP)])


def _counts(rows: pl.DataFrame, name: str) -> bool:
    """Tell whether a column is whole numbers that mostly rise from one row to the next."""
    cells = as_numbers(rows[name])
    counts = cells.drop_nulls()
    is_whole = counts.is_between(0, EXACT_INTEGERS, closed="left") & (counts == counts.floor())
    if 2 * len(counts) <= rows.height or not is_whole.all():
        return False
    if "step" in name.lower() or (counts[1:] > counts[:-1]).all() or counts.is_unique().all():
        return True
    # Rows of one count are a repeat only if they have the same metrics.
    repeats = counts[1:] == counts[:-1]
    for column in (column for column in rows if column.has_nulls()):
        empty = column.is_null().filter(cells.is_not_null())
        repeats &= empty[1:] == empty[:-1]
    return 2 * (repeats | (counts[1:] < counts[:-1])).sum() < len(repeats)


def _rising_epoch(rows: pl.DataFrame) -> str:
    columns = (rows[name].drop_nulls() for name in _named(rows, "epoch"))
    return next((c.name for c in columns if c.dtype.is_numeric() and c.is_sorted()), "")


def _is_shuffled(rows: pl.DataFrame) -> bool:
    """Tell whether someone has sorted the table by a metric: rows of one kind, a step each."""
    is_one_kind = any(not column.has_nulls() for column in rows.drop(STEP, LINE))
    return is_one_kind and not rows[STEP].is_sorted() and rows[STEP].is_unique().all()


def _with_clock(rows: pl.DataFrame, tool: _Tool, log: ForeignLog) -> pl.DataFrame:
    """Turn the first column that tells the time into `ELAPSED`. A date gives the `start_time`."""
    for name in _named(rows, tool.clock, *_CLOCKS):
        is_duration = tool is _FASTAI and rows[name].dtype == pl.String
        seconds = _seconds(rows[name]) if is_duration else as_numbers(rows[name]).cast(pl.Float64)
        readings = seconds.drop_nulls()
        if not len(readings) or not readings.is_between(0, EXACT_INTEGERS).all():
            continue
        falls = int((readings[1:] < readings[:-1]).sum())
        if readings[0] > _UNIX_SECONDS:
            seconds /= 1000 if readings[0] > _UNIX_MILLISECONDS else 1
            log.start["start_time"] = start = seconds.min()
            elapsed, meaning = (seconds - start).round(6), "counted from the first row"
        elif is_duration or falls > max(2, len(readings) / 4):
            elapsed, meaning = seconds.cum_sum(), "as the duration of each row"
        elif column_key(name) == "timestamp":
            continue
        else:
            before = seconds.forward_fill().shift()
            restarts = (before * (seconds < _RESTART_SHARE * before)).fill_null(0)
            elapsed, meaning = seconds + restarts.cum_sum(), "in seconds since the start"
        log.notes.append(f"The time is the column {name}, {meaning}.")
        return rows.drop(name).hstack([elapsed.cum_max().alias(ELAPSED)])
    return rows


def _seconds(durations: pl.Series) -> pl.Series:
    """Read `01:02` or `1:01:02`."""
    parts = durations.str.extract_groups(r"^(?:(\d+):)?(\d+):(\d\d)$").struct.unnest()
    hours, minutes, seconds = parts.cast(pl.Float64)
    return hours.fill_null(0) * 3600 + minutes * 60 + seconds


def _named(rows: pl.DataFrame, *keys: str) -> list[str]:
    own = {name: column_key(name.rpartition("/")[2]) for name in rows.columns}
    return [name for key in keys if key for name in own if own[name] == key]
