"""Makes a run of another tool's table: finds the columns that hold its step, time and split."""

import re
from dataclasses import dataclass

import polars as pl

from explog.logging_core.importers import console
from explog.logging_core.importers.frames import (
    EXACT_INTEGERS,
    LINE,
    ForeignLog,
    Imported,
    as_numbers,
    column_key,
    count_of,
    pivoted,
    seconds_of_dates,
    stacked,
    text_among_numbers,
)
from explog.logging_core.log.format import ELAPSED, STEP, is_builtin
from explog.logging_core.names import SPLIT
from explog.logging_core.ranking import loss_column

# Columns that count steps, as `column_key` spells them, best first.
# They may follow a prefix, as in `trainer/step`.
COUNTERS = (
    *("training_iteration", "global_step", "step", "total_timesteps", "timesteps", "timestep"),
    *("current_steps", "total_steps", "iteration", "iterations", "iter", "itr", "steps"),
    *("update", "batch_idx", "batch", "epoch", "epochs", "episode", "round"),
)
_CLOCKS = (
    "time_elapsed",
    "elapsed_time",
    "elapsed",
    "time_total_s",
    "wall_time",
    "timestamp",
    "datetime",
)
_METRIC_NAMES = ("metric", "name", "key", "tag")
_SPLIT_NAME = rf"^({SPLIT})([^a-z]|$)"
_MAX_SPLITS = 50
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
    result: str = "(?!)"
    """Matches the scores by which the tool judges a run. The last of them counts."""


_RAY_OWN = (
    r"pid|done|date|timestamp|time_this_iter_s|\w+_since_restore|node_ip|hostname|trial_id"
    r"|experiment_(id|tag)|should_checkpoint|checkpoint_dir_name|warmup_time|config/.*"
)
_FASTAI = _Tool("fastai history", ("epoch", "train_loss", "valid_loss", "time"), "time")
_MMENGINE = _Tool(
    "MMEngine scalars",
    ("step", "loss", "data_time", "time"),
    result=r"mIoU|accuracy/top1|coco/(bbox_mAP|segm_mAP|AP)",
)
_TOOLS = (
    _Tool("Stable-Baselines3 progress", ("time_total_timesteps",)),
    _Tool("Stable-Baselines3 monitor", ("r", "l", "t"), "t"),
    _Tool("YOLO results", ("epoch", "train_box_loss"), "time", result=r"metrics/mAP.*95.*"),
    _Tool(
        "YOLO classification results", ("epoch", "metrics_accuracy_top1"), "time", result=".*top1"
    ),
    _Tool("timm summary", ("epoch", "train_loss", "eval_top1")),
    _Tool("Ray results", ("training_iteration", "time_total_s"), own=_RAY_OWN),
    _Tool("TensorBoard download", ("wall_time", "step", "value")),
    _Tool("W&B history", ("step", "runtime", "timestamp"), "runtime", own=r"_.*"),
    _Tool("Detectron2 metrics", ("iteration", "eta_seconds"), own="eta_seconds"),
    _Tool("DETR or DeiT log", ("epoch", "n_parameters"), result=r"test_(acc1|coco_eval_\w+/AP)"),
    _FASTAI,
    _MMENGINE,
)


def run_of_table(log: ForeignLog, rows: pl.DataFrame) -> Imported:
    """Give a table explog's columns of steps and times, and return its entries."""
    for lines in () if counter_of(rows) else _printed_lines(rows):
        if printed := console.read(log.path, lines):
            return printed
    keys = set(map(column_key, rows.columns))
    tool = next((tool for tool in _TOOLS if keys.issuperset(tool.marks)), _Tool(log.source, ()))
    log.source = tool.source
    if results := [name for name in rows.columns if re.fullmatch(tool.result, name)]:
        log.start["monitor"] = results[-1]
    if tool is _MMENGINE and "loss" in rows and rows["loss"].has_nulls():
        rows = _with_split_by_loss(rows, log)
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
    """Return the column that counts the steps. One that never changes may be a planned total."""

    def is_constant(name: str) -> bool:
        cells = rows[name].drop_nulls()
        return cells[:1].equals(cells[-1:]) and cells.min() == cells.max()

    names = sorted(_named(rows, *COUNTERS), key=is_constant)
    return next((name for name in names if _counts(rows, name)), None)


def _without_index(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the row numbers that pandas writes in a first column without a name."""
    first = rows[:, 0]
    is_nameless = first.name == "column 1" and rows.height > 1
    is_index = is_nameless and first.equals(pl.int_range(rows.height, eager=True))
    return rows.drop(first.name) if is_index else rows


def _printed_lines(rows: pl.DataFrame) -> list[pl.Series]:
    """Return the columns that may hold printed lines, as in an export of a cloud's log viewer."""
    texts = [cells.drop_nulls() for cells in rows if cells.dtype == pl.String]
    printed = [cells for cells in texts if cells.str.contains(r"[a-z][ :=]+\d*\.\d").any()]
    if not printed:
        return []
    times = [cells for cells in rows if cells.dtype.is_numeric() and (cells > _UNIX_SECONDS).any()]
    times += (seconds_of_dates(cells, []) for cells in texts)
    is_newest_first = any(t.n_unique() > 1 and (t.diff() <= 0).all() for t in times)
    return [cells.reverse() for cells in printed] if is_newest_first else printed


def _names_apart(rows: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """Where each row has one metric's name and its value, give each metric a column."""
    texts = (name for name in _named(rows, *_METRIC_NAMES) if rows[name].dtype == pl.String)
    if (column := next(texts, None)) is None or not (values := _named(rows, "value")):
        return rows
    rows = rows.filter(rows[column].is_not_null())
    others = [name for name in rows.columns if name not in (column, values[0], LINE)]
    key = [name for name in others if name not in _named(rows, *_CLOCKS)]
    taken = {n: f"user/{n}" for n in rows[column].unique() if n in others or is_builtin(n)}
    names = rows[column].replace(taken) if taken else rows[column]
    return pivoted(rows.drop(column, values[0]), names, as_numbers(rows[values[0]]), key, notes)


def _with_split_by_loss(rows: pl.DataFrame, log: ForeignLog) -> pl.DataFrame:
    """Mark the rows without a loss as validation, since nothing in their names says so."""
    trains = rows["loss"].is_not_null()
    log.start["after_eval"] = [cells.name for cells in rows.filter(trains) if not cells.count()]
    return rows.with_columns(split=pl.when(trains).then(pl.lit("train")).otherwise(pl.lit("val")))


def _splits_apart(rows: pl.DataFrame) -> pl.DataFrame:
    """Where a column mostly says `train` or `val`, give other splits names such as val/loss."""
    if (splits := next((c for c in map(_as_splits, rows) if c is not None), None)) is None:
        return rows
    is_training = splits == "train"
    if splits.name == "mode" and "iter" in rows:  # MMCV gives the number of validation batches.
        rows = rows.with_columns(pl.when(is_training).then("iter").forward_fill())
    shared = [LINE, *_named(rows, *COUNTERS, *_CLOCKS)]
    held_out = splits.filter(~is_training).unique(maintain_order=True)
    columns = []
    for cells in rows.drop(splits.name):
        if cells.name in shared or splits.filter(cells.is_not_null()).n_unique() == 1:
            columns.append(cells)
            continue
        columns.append(cells.set(~is_training, None))
        for split in held_out:
            columns.append(cells.set(splits != split, None).alias(f"{split}/{cells.name}"))
    return stacked([pl.DataFrame({column.name: column for column in columns})])


def _as_splits(cells: pl.Series) -> pl.Series | None:
    """Return a column in one spelling for each split, or None if it mostly says something else."""
    if cells.dtype != pl.String or not 1 < len(labels := cells.unique()) <= _MAX_SPLITS:
        return None
    plain = labels.str.normalize("NFKC").str.to_lowercase().str.strip_chars(" .")
    if 2 * cells.is_in(labels.filter(plain.str.contains(_SPLIT_NAME)).to_list()).sum() < len(cells):
        return None
    return cells.replace(labels, plain.replace("training", "train")).fill_null("train")


def _with_steps(rows: pl.DataFrame, counter: str | None, notes: list[str]) -> pl.DataFrame:
    if counter is None:
        notes.insert(0, "No column counts the steps, so each row is one.")
        return rows.with_columns(pl.int_range(1, rows.height + 1).alias(STEP))
    counts = as_numbers(rows[counter]).cast(pl.Int64, strict=False)
    # A step is numbered by how many are done, so epoch 0 ends step 1.
    shift = int("epoch" in counter.lower() and counts.min() == 0)
    notes.insert(0, f"The step is the column {counter}{', plus 1' * shift}.")
    if counts.has_nulls():
        lines = rows[LINE].filter(counts.is_null())
        notes.append(f"{count_of(lines, 'row')} without a step went to the step before.")
    return rows.drop(counter).hstack([(counts + shift).forward_fill().fill_null(0).alias(STEP)])


def _counts(rows: pl.DataFrame, name: str) -> bool:
    """Tell whether a column is whole numbers that mostly rise from one row to the next."""
    cells = rows[name]
    if cells.dtype == pl.Int64 and "step" in name.lower() and not cells.has_nulls():
        return cells.is_between(0, EXACT_INTEGERS, closed="left").all()  # Most tables, quickly.
    cells = as_numbers(cells).cast(pl.Float64)
    cells = cells.set(~cells.is_finite().fill_null(True), None)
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
    loss = loss_column(rows.columns)  # Validation rows lack it, and may have a count of their own.
    columns = [rows[loss]] if loss else rows.drop(STEP, LINE).get_columns()
    is_one_kind = any(not column.has_nulls() for column in columns)
    return is_one_kind and not rows[STEP].is_sorted() and rows[STEP].is_unique().all()


def _with_clock(rows: pl.DataFrame, tool: _Tool, log: ForeignLog) -> pl.DataFrame:
    """Turn the first column that tells the time into `ELAPSED`. A Unix time gives the start."""
    for name in _named(rows, tool.clock, *_CLOCKS):
        is_text = rows[name].dtype == pl.String
        is_duration = is_text and tool is _FASTAI
        seconds = _seconds(rows[name]) if is_duration else as_numbers(rows[name]).cast(pl.Float64)
        is_date = is_text and not seconds.count()
        seconds = seconds_of_dates(rows[name], log.notes) if is_date else seconds
        readings = seconds.drop_nulls()
        if not len(readings) or not readings.is_between(0, EXACT_INTEGERS).all():
            continue
        falls = int((readings[1:] < readings[:-1]).sum())
        if is_date:
            elapsed, meaning = seconds, "counted from the first row"
        elif readings[0] > _UNIX_SECONDS:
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
