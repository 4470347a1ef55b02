"""Rows as an MLflow run."""

import os
import re
import time
import zlib
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from itertools import filterfalse
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from explog.logging_core.delivery.external_logger import ExternalLogger, LogDict, RunLog
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.log.format import encodable
from explog.logging_core.log.locks import Lock, state_folder
from explog.logging_core.log.media import MediaItem
from explog.logging_core.log.paths import numbered
from explog.sinks.common import (
    as_float,
    flat_args,
    has_pixels,
    keep_private,
    split_row,
    writable_folder,
)

_ID_TAG, _REPLACED_TAG = "explog.run", "explog.replaced"
# These say where a run came from, and MLflow has its own places for two of them.
_FACT_TAGS = {
    "run_command": "mlflow.source.name",
    "git_commit": "mlflow.source.git.commit",
    "git_dirty": "explog.git_dirty",
    "run_tags": "explog.tags",
}
_STATUSES = {"finished": "FINISHED", "failed": "FAILED"}
_MAX_KEY, _MAX_VALUE = 250, 6000
_FILE_KEY = (r"[^a-zA-Z0-9_./ -]", 120)
"""What a key may not hold if it becomes part of a file's name, and how long it may then be."""
_SEND_SECONDS = 2.0
_REFUSES_FOLDERS_FROM = [3, 13]
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


class MlflowSink(ExternalLogger):
    """Sends metrics, params and media to MLflow. It needs explog's extra `mlflow`.

    Args:
        tracking_uri: By default MLFLOW_TRACKING_URI, or else `sqlite:///mlflow.db`.
        experiment: MLflow's group of runs. By default MLFLOW_EXPERIMENT_NAME or
            MLFLOW_EXPERIMENT_ID, or else `explog`.
        saved_pictures: Also send the pictures that the script only saved to disk.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        saved_pictures: bool = False,
    ) -> None:
        self.saved_pictures = saved_pictures
        uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
        local = uri.startswith("sqlite:///")
        for module in ("mlflow", "sqlalchemy", "alembic") if local else ("mlflow",):
            if not getattr(find_spec(module), "origin", None):
                raise UsageError(
                    f"{module} is not installed; pip install mlflow-skinny sqlalchemy alembic"
                )
        if local:
            file = Path(uri.removeprefix("sqlite:///"))
            uri = f"sqlite:///{writable_folder(file.parent, 'tracking_uri') / file.name}"
        elif uri.startswith("file:") or (":" not in uri and uri != "databricks"):
            _check_folders_allowed(uri)
            uri = uri if ":" in uri else str(writable_folder(uri, "tracking_uri"))
        self._uri = uri
        experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._given_id = None if experiment else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment = experiment or "explog"
        if uri.split(":")[0] == "databricks" and not (self._given_id or self._experiment[0] == "/"):
            raise UsageError(
                f"a Databricks experiment is a path in the workspace, not {self._experiment!r}; "
                f"give experiment=/Users/YOU/NAME, or set MLFLOW_EXPERIMENT_ID"
            )
        self._metrics: list[Any] = []
        self._status: str | None = None
        self._log: RunLog | None = None
        self._params: dict[str, str] = {}
        self._has_rows, self._sent_at = False, 0.0

    @property
    def destination(self) -> str:
        return f"mlflow {self._uri} {f'#{self._given_id}' if self._given_id else self._experiment}"

    def set_log(self, log: RunLog) -> None:
        self._log = log

    def set_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # It starts at the import.
        from mlflow import entities

        self._client = _client(self._uri)
        self._entities: Any = entities
        self._args = runtime_args
        self._open_run()

    def update_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        """A param cannot change, so a later value becomes a tag of the same name."""
        self._args = runtime_args
        args = {_key(k): str(v)[:_MAX_VALUE] for k, v in flat_args(runtime_args).items()}
        facts = {tag: args.pop(name) for name, tag in _FACT_TAGS.items() if name in args}
        params = [self._entities.Param(k, v) for k, v in args.items() if k not in self._params]
        tags = [self._entities.RunTag(k, v) for k, v in args.items() if self._params.get(k, v) != v]
        tags += (self._entities.RunTag(*fact) for fact in facts.items())
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)
        self._params = args | self._params

    def log(self, log_dict: LogDict) -> None:
        step, wall_time, cells = split_row(log_dict)
        self._has_rows = True
        self._metrics += (
            self._entities.Metric(_key(key), as_float(value), int(wall_time * 1000), step)
            for key, value in cells.items()
            if not isinstance(value, str)
        )
        if time.monotonic() - self._sent_at >= _SEND_SECONDS:
            self.flush()

    def log_media(self, item: MediaItem) -> None:
        """MLflow has steps for pictures alone. A table gets a column for it, and a file a name."""
        from PIL import Image

        client, key, self._has_rows = self._client, _key(item.name, *_FILE_KEY), True
        file = f"media/{key}/{item.label}"
        if (path := item.path) and self._artifacts.scheme in ("", "file"):
            keep_private(Path(unquote(self._artifacts.path)), path)
        if path and has_pixels(item):
            with Image.open(path) as image:
                moment = _milliseconds(item.wall_time)
                client.log_image(
                    self._id, image, key=key, step=item.step, timestamp=moment, synchronous=True
                )
        elif path:
            client.log_artifact(self._id, path, file)
        elif item.kind == "text":
            client.log_text(self._id, encodable(item.value), f"{file}.txt")
        elif item.kind == "table":
            client.log_table(self._id, _with_steps(item), f"media/{key}.json")
        elif item.kind == "histogram":
            client.log_dict(self._id, item.value, f"{file}.json")

    def rewind(self, step: int) -> None:
        """MLflow cannot drop a value, so a new run takes the place of this one."""
        if self._log is None:
            return
        if self._has_rows:
            self._metrics = []
            name = f"{self._args['experiment_id']} (replaced)"
            self._client.update_run(self._id, status="KILLED", name=name)
            self._client.set_tag(self._id, _REPLACED_TAG, "true", synchronous=True)
            self._client.delete_tag(self._id, _ID_TAG)
            self._open_run()
        self._log.send_again()

    def flush(self) -> None:
        from mlflow.exceptions import MlflowException

        metrics, self._metrics = self._metrics, []
        try:
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)
        except MlflowException as error:
            is_refusal = error.error_code != "INTERNAL_ERROR"  # A dead server is not asked again.
            if not is_refusal or not _is_deleted(self._client.get_experiment(self._group)):
                raise
            self._open_run()
            self._has_rows = True
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)
        finally:
            self._sent_at = time.monotonic()

    def set_status(self, status: str, exit_code: int | None) -> None:
        self._status = _STATUSES.get(status, "KILLED")

    def close(self) -> None:
        self.flush()
        end_time = self._log.end_time if self._log else time.time()
        if self._status or end_time:  # Or else the run goes on, and only this delivery ends.
            self._client.set_terminated(self._id, self._status, _milliseconds(end_time))

    def _open_run(self) -> None:
        """Continue the run, or else make one and ask for any rows that came before."""
        client, log = self._client, self._log
        self._group = group = self._experiment_id()
        key = _key(name := str(self._args["experiment_id"]))
        if runs := client.search_runs([group], f"tags.`{_ID_TAG}` = '{key}'", max_results=1):
            run = runs[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            start_time = _milliseconds(log.start_time) if log else None
            run = client.create_run(group, start_time, {_ID_TAG: key}, name)
            if log:
                log.send_again()
        self._id, self._params = run.info.run_id, dict(run.data.params)
        self._artifacts = urlparse(run.info.artifact_uri)
        self._has_rows, self._sent_at = bool(run.data.metrics), time.monotonic()
        self.update_runtime_args(self._args)

    def _experiment_id(self) -> str:
        """A deleted experiment keeps its name and takes no runs, so a numbered one stands in."""
        name = self._experiment
        if self._given_id:
            if not _is_deleted(given := self._client.get_experiment(self._given_id)):
                return self._given_id
            name = given.name
        experiments = map(self._found_or_created, numbered(name, "-"))
        if _is_deleted(found := next(experiments)):
            found = next(filterfalse(_is_deleted, experiments))
            say(f"the MLflow experiment {name!r} was deleted, so this run goes to {found.name!r}")
            self._given_id, self._experiment = None, found.name
        return str(found.experiment_id)

    def _found_or_created(self, name: str) -> Any:
        from mlflow.exceptions import MlflowException

        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return self._client.get_experiment(self._client.create_experiment(name))
            except MlflowException:  # Another run of a sweep may have been quicker.
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return found


def _client(uri: str) -> Any:
    """Return a client, unless that would migrate a database that another MLflow has made."""
    from mlflow import MlflowClient

    if not uri.startswith(_DATABASES):
        return MlflowClient(uri)
    from sqlalchemy import NullPool, create_engine

    utils = import_module("mlflow.store.db.utils")
    # The runs of a sweep start together, and one must not find a database that is half made.
    is_file = uri.startswith("sqlite:///")
    lock = Lock(state_folder(Path(uri.removeprefix("sqlite:///"))) / "mlflow.lock")
    try:
        if is_file:
            lock.acquire(wait=True)
        found = utils._get_schema_version(create_engine(uri, poolclass=NullPool))
        if found not in (None, utils._get_latest_schema_revision()):
            raise UsageError(
                f"{uri} is of another MLflow release than {version('mlflow-skinny')}, and stays "
                f"as it is; give another tracking_uri, or install that release beside explog"
            )
        return MlflowClient(uri)
    finally:
        lock.release()


def _with_steps(table: MediaItem) -> dict[str, list[Any]]:
    value = table.value
    columns = {"step": [table.step] * len(value["rows"])}
    for place, name in enumerate(value["columns"]):
        free = next(each for each in numbered(name, "_") if each not in columns)
        columns[free] = [row[place] for row in value["rows"]]
    return columns


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


def _is_deleted(experiment: Any) -> bool:
    return bool(experiment.lifecycle_stage == "deleted")


def _check_folders_allowed(uri: str) -> None:
    if os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1"):
        return
    with suppress(PackageNotFoundError):  # The full `mlflow` brings `mlflow-skinny` with it.
        if list(map(int, re.findall(r"\d+", version("mlflow-skinny")))) >= _REFUSES_FOLDERS_FROM:
            raise UsageError(
                f"{uri} is a folder, in which MLflow no longer keeps runs by default; give "
                f"tracking_uri=sqlite:///mlflow.db, or set MLFLOW_ALLOW_FILE_STORE=true"
            )


@lru_cache(maxsize=8192)
def _key(name: str, unfit: str = r"[^\w./: -]", length: int = _MAX_KEY) -> str:
    """Return a name that MLflow takes. One that had to change gets a mark to keep it distinct."""
    parts = re.sub(unfit, "_", name).split("/")
    key = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    if key == name and len(key) <= length:
        return key
    return f"{key[: length - 9]}_{zlib.crc32(ascii(name).encode()):08x}"
