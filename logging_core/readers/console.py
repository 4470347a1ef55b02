"""Reads saved console output, such as `nohup.out`, by the rules for a script's printed metrics."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from explog.logging_core.console.lines import Metrics
from explog.logging_core.console.names import is_held_out
from explog.logging_core.console.reader import MAX_LINE_LENGTH, LineReader, without_codes
from explog.logging_core.logfile.format import ELAPSED, STEP

_MAX_COLUMNS = 200

_COUNT = r"['\"]?[\s:=#\[(|]*(\d{1,3}(?:,\d{3})+(?!\d)|\d{1,15})(?![\d.]*[a-z]|\.\d)"
_EPOCH = re.compile(rf"(?<![a-z_])(?:epoch(?:\(train\))?|ep|train:){_COUNT}(?: ?/ *\d+)?")
_STEP = re.compile(
    rf"(?<![a-z_/])(?:(?:global_|total_time|num_)?(?:step|update)s?|iter(?:ation)?(?:\(train\))?|it"
    rf"|batch(?:_idx?)?|episode){_COUNT}(?: ?/ *(\d{{1,15}}))?"
)
_FRACTION = re.compile(r"(?<![\w/.:-])(\d{1,15}) ?/ *(\d{1,15})(?![\w/.:-])")
_CLOCK = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[ T_](\d\d):(\d\d):(\d\d)(?:[.,](\d{1,6}))?")
# tqdm's bar, unless an ordinary line has been printed onto its end.
_BAR = re.compile(r"%\|[^\]]*\]\s*$")


@dataclass(frozen=True, slots=True)
class _Line:
    """A line that has metrics, with where it says that the training stood."""

    metrics: Metrics
    epoch: int | None
    count: int | None
    """Its step, which may be counted within the epoch."""
    total: int
    clock: float | None


def read_rows(texts: Iterable[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a row for each step that has metrics, and notes on how the steps were found."""
    lines = list(_lines(texts))
    columns = Counter(name for line in lines for name in line.metrics)
    if not columns:
        return [], []
    kept = {name for name, _ in columns.most_common(_MAX_COLUMNS)}
    counted = Counter(name for line in lines if line.count is not None for name in line.metrics)
    main = max(columns, key=lambda name: (not is_held_out(name), columns[name] + 2 * counted[name]))
    steps, note = _steps(lines, main)
    began = next((line.clock for line in lines if line.clock), 0.0)
    rows: list[dict[str, Any]] = []
    for line, step in zip(lines, steps, strict=True):
        if not rows or rows[-1][STEP] != step:
            rows.append({STEP: step})
        rows[-1].update({name: value for name, value in line.metrics.items() if name in kept})
        if line.clock:
            rows[-1].setdefault(ELAPSED, line.clock - began)
    notes = [note] if note else []
    if len(columns) > len(kept):
        notes.append(f"Only the {len(kept)} most frequent of {len(columns):,} names are read.")
    return rows, notes


def _lines(texts: Iterable[str]) -> Iterator[_Line]:
    reader, epoch = LineReader(), None
    for text in texts:
        if len(text) > MAX_LINE_LENGTH:
            continue
        reader.tables.counts = {}
        metrics = reader.read(text := without_codes(text), redrawn=bool(_BAR.search(text)))
        if not metrics and "epoch" not in text.lower():
            continue
        clock = _CLOCK.search(text)
        counts = " ".join(map(" ".join, reader.tables.counts.items())) or text.lower()
        if found := _EPOCH.search(counts):
            epoch, counts = _whole(found[1]), counts.replace(found[0], " ")
        if metrics:
            # A fraction that follows a metric's name is that metric, as in `Accuracy: 45/50`.
            found, fraction = _STEP.search(counts), _FRACTION.search(counts.partition("acc")[0])
            if fraction and (not found or (found[0][0] == "b" and fraction.end() < found.start())):
                found = fraction  # A `batch 16` after it is more likely the batch's size.
            count, total = (_whole(found[1]), int(found[2] or 0)) if found else (None, 0)
            yield _Line(metrics, epoch, count, total, clock and _seconds(clock))


def _whole(digits: str) -> int:
    return int(digits.replace(",", "")[:15])


def _seconds(clock: re.Match[str]) -> float | None:
    with suppress(ValueError):
        year, month, day, hour, minute, second = map(int, clock.groups()[:6])
        moment = datetime(year, month, day, hour, minute, second) - datetime(1970, 1, 1)
        return moment.total_seconds() + float(f"0.{clock[7] or 0}")
    return None


def _steps(lines: list[_Line], main: str) -> tuple[list[int], str]:
    """Return each line's step, by what the lines of the `main` metric count, and a note on it."""
    own = [line for line in lines if main in line.metrics]
    counted = [line for line in own if line.count is not None]
    if 2 * len(counted) >= len(own) and len({line.count for line in counted}) >= min(len(own), 2):
        return _counted_steps(lines, main)
    steps, step = [], 0
    if 3 * len({line.epoch for line in own} - {None}) >= len(own):
        for line in lines:  # Another line may look back, as to the best epoch.
            steps.append(step := max(line.epoch or 0, 0 if main in line.metrics else step))
        return steps, "A step is an epoch here."
    for line in lines:
        steps.append(step := step + (main in line.metrics))
    return steps, f"The lines count no steps, so each one that has {main} is taken for a step."


def _counted_steps(lines: list[_Line], main: str) -> tuple[list[int], str]:
    """Follow the main metric's count, and number on where it starts again with an epoch."""
    steps: list[int] = []
    last: _Line | None = None
    step = offset = 0
    for line in lines:
        if line.count is not None and main in line.metrics:
            if last is not None and line.count <= (last.count or 0):
                is_next_epoch = (line.epoch or 0) > (last.epoch or 0)
                offset += max(last.total, last.count or 0) if is_next_epoch else 0
            step, last = offset + line.count, line
        elif line.count is not None and not (line.total or offset):
            step = max(step, line.count)  # Validation counts its batches with their total.
        steps.append(step)
    return steps, "Steps are the count within each epoch, numbered on." if offset else ""
