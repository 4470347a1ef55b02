"""Rows as a TensorBoard run. `SummaryWriter` is not used: it is slow, and imports torch."""

import itertools
import os
import time
from functools import lru_cache
from typing import Any, BinaryIO

from explog.logging_core.delivery.external_logger import ExternalLogger, LogDict
from explog.logging_core.logfile.format import encodable
from explog.sinks.common import as_float, flat_args, split_row, writable_folder

_FILE = "events.out.tfevents.{:06d}.explog"
_VERSION = "brain.Event:2"
# An event with this mark makes TensorBoard drop what it has from the event's step on.
_RESTART = {"status": "START"}
# Rows come in a few sets of keys.
_MAX_TEMPLATES = 64
_BUFFER_BYTES = 2**18


class TensorBoardSink(ExternalLogger):
    """Writes scalars, text and hparams as one TensorBoard run.

    Args:
        log_dir: The folder of runs. This one is the subfolder named by its experiment id.
    """

    def __init__(self, log_dir: str | os.PathLike[str] = "runs") -> None:
        self._root = self._folder = writable_folder(log_dir, "log_dir")
        self._file: BinaryIO | None = None
        self._buffers = False
        self._template = lru_cache(_MAX_TEMPLATES)(_template)

    @property
    def destination(self) -> str:
        return f"tensorboard {self._root}"

    def set_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        from tensorboard.compat.proto import event_pb2

        from explog.logging_core.importers import tfrecords

        self._proto, self._frame = event_pb2, tfrecords.record
        self._folder = self._root / str(runtime_args["experiment_id"]).replace("/", "_")
        self._folder.mkdir(parents=True, exist_ok=True)
        self.update_runtime_args(runtime_args)
        # Files are read in the order of their names, and another host's clock may be behind.
        paths = (self._folder / _FILE.format(number) for number in itertools.count(1))
        self._file = next(path for path in paths if not path.exists()).open("xb", _BUFFER_BYTES)
        self._write(self._record(file_version=_VERSION), flush=True)

    def update_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        """TensorBoard keeps the first hparams that it reads, so they have a file to be replaced."""
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        summary = hparams_pb(flat_args(runtime_args), trial_id=encodable(self._folder.name))
        draft = self._folder / "hparams.draft"
        # The first restart mark of a run is ignored, so that is spent here.
        opening = self._record(file_version=_VERSION) + self._record(session_log=_RESTART)
        draft.write_bytes(opening + self._record(summary=summary))
        draft.replace(self._folder / _FILE.format(0))

    def log(self, log_dict: LogDict) -> None:
        step, wall_time, cells = split_row(log_dict)
        try:  # The fast path fills in the event that these keys had before.
            event, slots = self._template(tuple(cells))
            for slot, value in zip(slots, cells.values(), strict=False):
                slot.simple_value = value
        except (TypeError, OverflowError, ValueError):
            event = _event_of_any(cells)
        event.step, event.wall_time = step, wall_time
        self._write(self._frame(event.SerializeToString()), flush=not self._buffers)

    def rewind(self, step: int) -> None:
        self._write(self._record(step=step + 1, session_log=_RESTART), flush=False)

    def flush(self) -> None:
        """Rows are written one by one until a caller shows, by calling this, that it flushes."""
        self._buffers = True
        self._write(b"", flush=True)

    def close(self) -> None:
        if self._file is not None and not self._file.closed:
            with self._file:
                self.flush()

    def _write(self, data: bytes, flush: bool) -> None:
        assert self._file is not None, "set_runtime_args comes first"
        try:
            self._file.write(data)
            if flush:
                self._file.flush()
        except OSError:
            self._file.close()  # Nothing after a torn record could be read.
            raise

    def _record(self, **fields: Any) -> bytes:
        return self._frame(self._proto.Event(wall_time=time.time(), **fields).SerializeToString())


def _template(tags: tuple[str, ...]) -> tuple[Any, list[Any]]:
    event = _event_of_any(dict.fromkeys(tags, 0.0))
    return event, list(event.summary.value)


def _event_of_any(cells: dict[str, Any]) -> Any:
    from tensorboard.compat.proto import event_pb2, types_pb2

    event = event_pb2.Event()
    for tag, cell in cells.items():
        value = event.summary.value.add(tag=encodable(tag))
        if isinstance(cell, str):
            value.tag += "/text"  # A tag belongs to one plug-in, and this key may hold numbers too.
            value.metadata.plugin_data.plugin_name = "text"
            value.tensor.dtype = types_pb2.DT_STRING
            value.tensor.string_val.append(encodable(cell).encode())
        else:
            value.simple_value = as_float(cell)
    return event
