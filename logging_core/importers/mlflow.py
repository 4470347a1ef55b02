"""Reads a run of MLflow from its folder in `mlruns` or from its SQLite store, without MLflow."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.importers.frames import ForeignLog, Imported, rows_of_scalars
from explog.logging_core.importers.places import RUN_NAME, SINK_TAGS, database
from explog.logging_core.importers.settings import arguments, read_yaml, text_of, value_of
from explog.logging_core.importers.text import read_blocks
from explog.logging_core.log.entries import Damage, Event
from explog.logging_core.log.format import ELAPSED, STEP, TOTAL_INPUTS, is_builtin
from explog.logging_core.masking import scrub

if TYPE_CHECKING:
    from sqlite3 import Connection

# A folder has the number of a status, and a database its name.
_STATUSES = {"3": "FINISHED", "4": "FAILED", "5": "KILLED"}
_UNIX_MILLISECONDS = 1e12
_SCALARS = pl.Schema(
    {STEP: pl.Int64(), ELAPSED: pl.Float64(), "value": pl.Float64(), "name": pl.String()}
)
# A job that logs to the database has to wait while a query runs, so each takes only a moment.
_PAGE_ROWS = 20_000
_PAGE = f"""
    SELECT step, timestamp / 1000.0, CASE WHEN is_nan THEN NULL ELSE value END, key, rowid
    FROM metrics WHERE run_uuid = ? AND rowid > ? ORDER BY rowid LIMIT {_PAGE_ROWS}
"""
_SHORTEST_ID = 4


@dataclass(frozen=True)
class _Stored:
    """A run, as both kinds of store have it."""

    meta: dict[str, Any]
    experiment: dict[str, Any]
    params: dict[str, str]
    tags: dict[str, str]
    scalars: list[pl.DataFrame]


def read_folder(path: Path) -> Imported:
    """Read the folder of a run, or the file of one metric."""
    log = ForeignLog(path, "MLflow metrics")
    files = _files_in(path / "metrics") if path.is_dir() else {path.name: path}
    scalars = [_lines(key, block, log) for key in files for block in read_blocks(files[key])]
    params, tags = (
        {key: _setting(file) for key, file in _files_in(path / part).items()}
        for part in ("params", "tags")
    )
    meta, above = read_yaml(path / "meta.yaml", log.notes), path.absolute().parent
    experiment = read_yaml(above / "meta.yaml", []) if meta else {}
    if above.parent.name == ".trash":
        experiment["lifecycle_stage"] = "deleted"
    return _converted(log, _Stored(meta, experiment, params, tags, scalars))


def _files_in(folder: Path) -> dict[str, Path]:
    """Return the files by key. A key with a slash lies in a folder."""
    files = (file for file in sorted(folder.rglob("[!.]*")) if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def _setting(file: Path) -> str:
    with suppress(LogError):  # A param may hold anything, and the others still count.
        return text_of(file)
    return "?"


def _lines(name: str, block: bytes, log: ForeignLog) -> pl.DataFrame:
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
    return whole.with_columns(name=pl.lit(name))


def read_database(file: Path, wanted: str = "") -> Imported:
    """Read the run that has this name or id, or an id that begins so, or else the only run."""
    import sqlite3  # Late, as in `database`.

    try:
        with database(file) as store:
            run = _run_id(store, file, wanted)
            meta = _record(store, "SELECT * FROM runs WHERE run_uuid = ?", run)
            query = "SELECT * FROM experiments WHERE experiment_id = ?"
            params, tags = (
                dict(store.execute(f"SELECT key, value FROM {table} WHERE run_uuid = ?", [run]))
                for table in ("params", "tags")
            )
            experiment = _record(store, query, meta["experiment_id"])
            stored = _Stored(meta, experiment, params, tags, _pages(store, run))
    except sqlite3.Error as error:
        raise LogError(f"{file} cannot be read as an MLflow store: {error}") from None
    return _converted(ForeignLog(file / run, "MLflow metrics"), stored)


def _record(store: "Connection", query: str, key: object) -> dict[str, Any]:
    cursor = store.execute(query, [key])
    names = (column[0] for column in cursor.description)
    return dict(zip(names, next(iter(cursor.fetchall()), ()), strict=False))


def _run_id(store: "Connection", file: Path, wanted: str) -> str:
    names = dict(store.execute(f"SELECT run_uuid, {RUN_NAME} FROM runs"))
    is_id = len(wanted) >= _SHORTEST_ID or not wanted
    found = [run for run in names if names[run] == wanted != ""]
    found = found or [run for run in names if is_id and run.startswith(wanted)]
    if len(found) == 1:
        return str(found[0])
    which = f" of the name or id {wanted!r}" if wanted else ""
    if not found:
        raise LogError(f"{file} has no run{which}; `explog ls {file.parent}` lists the runs")
    raise LogError(f"{file} has {len(found):,} runs{which}; name one, such as {file / found[0]}")


def _pages(store: "Connection", run: str) -> list[pl.DataFrame]:
    pages, last = [], 0
    while rows := store.execute(_PAGE, [run, last]).fetchall():
        page = pl.DataFrame(rows, {**_SCALARS, "row": pl.Int64()}, orient="row")
        value = pl.col("value").fill_null(float("nan"))
        # The store has the largest float in place of infinity.
        scale = pl.when(value.abs() == sys.float_info.max).then(2).otherwise(1)
        pages.append(page.with_columns(value * scale).drop("row"))
        last = rows[-1][-1]
    return pages


def _converted(log: ForeignLog, run: _Stored) -> Imported:
    is_copy = any(tag in run.tags for tag in SINK_TAGS)
    scalars = pl.concat([pl.DataFrame(schema=_SCALARS), *run.scalars])
    scalars = scalars.sort(ELAPSED, STEP, maintain_order=True)
    start = scalars[ELAPSED].first()
    if isinstance(stated := run.meta.get("start_time"), int) and stated > _UNIX_MILLISECONDS:
        start = min(start, stated / 1000) if isinstance(start, float) else stated / 1000
    elif scalars.height:
        log.notes.append("The time is counted from the first value.")
    log.start = _facts(run, is_copy) | ({"start_time": start} if start else {})
    _add_ending(log, run, [start, *scalars[ELAPSED].unique(maintain_order=True)] if start else [])
    if (is_system := scalars["name"].str.starts_with("system/")).any():
        log.notes.append("The system/ metrics count samples and not steps, so they are left out.")
    scalars = scalars.filter(~is_system)
    if is_copy:
        scalars = scalars.filter(~pl.col("name").is_in([ELAPSED, TOTAL_INPUTS]))
    elif taken := {name: f"user/{name}" for name in scalars["name"].unique() if is_builtin(name)}:
        scalars = scalars.with_columns(pl.col("name").replace(taken))
    scalars = scalars.with_columns((pl.col(ELAPSED) - (start or 0)).round(3))
    return log.convert(rows_of_scalars(scalars, log.notes))


def _facts(run: _Stored, is_copy: bool) -> dict[str, Any]:
    own = {k: v for k, v in run.tags.items() if not k.startswith(("mlflow.", "explog."))}
    # A param cannot change, so explog's sink gives its later value as a tag.
    texts = run.params | {k if is_copy and k in run.params else f"tags.{k}": own[k] for k in own}
    facts: dict[str, Any] = {
        "args": arguments({key: value_of(text or "") for key, text in texts.items()}, is_copy)
    }
    name = run.tags.get("mlflow.runName") or run.meta.get("run_name") or run.meta.get("name")
    given = {"name": name, "note": run.tags.get("mlflow.note.content")}
    facts |= {fact: scrub(str(text)) for fact, text in given.items() if text}
    if is_copy:
        with suppress(ValueError):
            facts["tags"] = json.loads(run.tags.get("explog.tags", "[]"))
    elif (experiment := run.experiment.get("name")) not in (None, "Default"):
        facts["tags"] = [scrub(str(experiment))]
    return facts


def _add_ending(log: ForeignLog, run: _Stored, times: list[Any]) -> None:
    status = str(run.meta.get("status", ""))
    status = _STATUSES.get(status, status)
    if "deleted" in (run.meta.get("lifecycle_stage"), run.experiment.get("lifecycle_stage")):
        log.notes.append("This run was deleted in MLflow.")
        log.others.append(Event("end", {"status": "deleted"}))
    elif status in _STATUSES.values():
        log.others.append(Event("end", {"status": status.lower()}))
    elif status:
        log.end_by_silence(times)
