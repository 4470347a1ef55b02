"""Picks the reader for a file by what it holds, whatever it is called."""

import json
import re
from pathlib import Path

from explog.logging_core.errors import LogError
from explog.logging_core.importers import (
    caffe2,
    console,
    huggingface,
    json_lines,
    mlflow,
    resaved,
    table,
)
from explog.logging_core.importers.converted import Converted, ForeignLog
from explog.logging_core.importers.delimited_text import HEAD_LINES, DelimitedText
from explog.logging_core.importers.folders import is_event_file, is_mlflow_run
from explog.logging_core.importers.frames import frame_of
from explog.logging_core.importers.text import read_blocks, read_lines

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{])')


def read_other(path: Path) -> Converted:
    """Read anything but a format 1 log as it was written."""
    if not path.exists():
        raise LogError(f"{path} does not exist; `explog ls` lists the runs of a folder")
    if not path.is_file() and not path.is_dir():
        raise LogError(f"{path} is a pipe or a device; save the log to a file first")
    if is_mlflow_run(path):
        return mlflow.read(path)
    if path.is_dir() or is_event_file(path):
        from explog.logging_core.importers import (
            tensorboard,  # Protocol buffers are slow to import.
        )

        return tensorboard.read(path)
    start = next(read_blocks(path), b"").decode()
    if not start.strip():
        raise LogError(f"{path} is empty; nothing has been logged to it")
    texts = start.split("\n")
    head = [line for line in texts[:HEAD_LINES] if line.strip()] or [""]
    records = [record for record in map(json_lines.record_of, head) if record]
    if 2 * len(records) >= len(head) > 1:
        return json_lines.read(path, records[0])
    if _JSON_START.match(start) or '"log_history": [' in start:
        return _read_json(path)
    if mlflow.FIRST_LINE.fullmatch(head[0]):
        return mlflow.read(path)
    text = DelimitedText(path, texts)
    if resaved.accepts(text):
        return resaved.read(text)
    if caffe2.accepts(text):
        return caffe2.read(text)
    try:
        return table.read(text)
    except LogError as error:
        return _read_console(path, error)


def _read_json(path: Path) -> Converted:
    """Read a file that begins as one JSON value."""
    try:
        value = json.loads(b"".join(read_blocks(path)))
    except (ValueError, RecursionError) as error:
        refusal = LogError(f"{path} is not one whole JSON object ({error})")
        if str(error).startswith("Extra data"):  # A script printed its settings first.
            return _read_console(path, refusal)
        raise refusal from None
    if isinstance(value, dict) and isinstance(value.get("log_history"), list):
        return huggingface.read(path, value)
    return json_lines.read_list(path, value if isinstance(value, list) else [value])


def _read_console(path: Path, refusal: LogError) -> Converted:
    """Console output has no shape of its own, so it is tried last."""
    rows, notes = console.read_rows(read_lines(path))
    if not rows:
        raise refusal from None
    return ForeignLog(path, "console output", notes=notes).convert(frame_of(rows))
