"""Picks the reader for a file by what it holds, whatever it is called."""

from collections.abc import Iterator
from pathlib import Path

from explog.logging_core.errors import LogError
from explog.logging_core.logfile.entries import Entry
from explog.logging_core.readers import caffe2, huggingface, resaved, table, tensorboard
from explog.logging_core.readers.sheet import read_sheet, read_text


def read_other(path: Path) -> Iterator[Entry]:
    """Read anything but a format 1 log as it was written."""
    if not path.exists():
        raise LogError(f"{path} does not exist; `explog ls` lists the runs of a folder")
    if not path.is_file() and not path.is_dir():
        raise LogError(f"{path} is a pipe or a device; save the log to a file first")
    if path.is_dir() or tensorboard.is_event_file(path):
        return tensorboard.read(path)
    text = read_text(path)
    if text.lstrip().startswith("{") or '"log_history": [' in text:
        return huggingface.read(path, text)
    sheet = read_sheet(path, text)
    if resaved.accepts(sheet):
        return resaved.read(sheet)
    return caffe2.read(sheet) if caffe2.accepts(sheet) else table.read(sheet)
