"""Reads the logs of Caffe2's `experiment_util.ModelTrainerLog`."""

import re
import time
from contextlib import suppress
from typing import Any

from explog.logging_core.errors import LogError
from explog.logging_core.importers import reprs
from explog.logging_core.importers.converted import Converted, ForeignLog
from explog.logging_core.importers.csv_rows import Meaning
from explog.logging_core.importers.delimited_text import DelimitedText, Header, Line
from explog.logging_core.importers.frames import count_of
from explog.logging_core.importers.numbers import is_number
from explog.logging_core.importers.resaved import header_of, read_counted
from explog.logging_core.logfile.entries import Event
from explog.logging_core.logfile.format import FIXED_COLUMNS
from explog.logging_core.logfile.scanner import CUT_OFF

_FILE_NAME = re.compile(r"(.+)_(\d{8}_\d{6})")


def accepts(text: DelimitedText) -> bool:
    """Tell whether a file has the six columns, or else arguments and no row yet."""
    if any(map(header_of, text.head)):
        return True
    has_rows = any(is_number(cell) for line in text.head for cell in line.cells)
    return bool(text.head and reprs.OPENING.match(text.head[0].comment or "")) and not has_rows


def read(text: DelimitedText) -> Converted:
    if not text.head[0].ended:
        raise LogError(f"{text.path} is cut off in line 1, so it holds no rows")
    misfits: list[int] = []

    def meaning_of(line: Line, header: Header) -> Meaning:
        cells = _rejoined(line.cells)
        if _is_free_text(cells):
            return header_of(line) or Event("text", {"text": line.comment or line.text})
        if len(cells) == len(header):
            return cells
        if not line.ended:
            return text.damage(line.number, CUT_OFF)
        if not header or len(cells) < len(FIXED_COLUMNS):
            return text.damage(line.number, f"{len(cells)} cells under {len(header)} columns")
        # Caffe2 sorts each row's keys anew, so one more or fewer shifts any of the others.
        if len(cells) > len(FIXED_COLUMNS):
            misfits.append(line.number)
        return cells[: min(len(FIXED_COLUMNS), len(header))]

    body = read_counted(text, meaning_of)
    if misfits:
        body.notes.append(
            f"The values of {count_of(misfits, 'row')} are left out: they do not match the "
            "header, and Caffe2 did not record their names. Their times and counts are used."
        )
    start = _identity(text.path.stem) | {"args": reprs.arguments_above(text.head)}
    log = ForeignLog(text.path, "Caffe2 log", [*body.others.values()], body.notes, start)
    return log.entries(body.rows)


def _is_free_text(cells: list[str]) -> bool:
    """Tell a line of `logstr` from a row, whole or not."""
    counts = cells[: len(FIXED_COLUMNS)]
    return 2 * sum(map(is_number, counts)) <= len(counts)


def _identity(stem: str) -> dict[str, Any]:
    if match := _FILE_NAME.fullmatch(stem):
        with suppress(ValueError, OverflowError):
            start_time = time.mktime(time.strptime(match[2], "%Y%m%d_%H%M%S"))
            return {"name": match[1], "experiment_id": stem, "start_time": start_time}
    return {}


def _rejoined(cells: list[str]) -> list[str]:
    """Join the pieces of values such as `[1, 2]`, which Caffe2 did not quote."""
    whole: list[str] = []
    for cell in cells:
        if whole and sum(map(whole[-1].count, "([{")) > sum(map(whole[-1].count, ")]}")):
            whole[-1] += f", {cell}"
        else:
            whole.append(cell)
    return whole
