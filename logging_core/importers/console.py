"""Reads saved console output, such as `nohup.out`, by the rules for a script's printed metrics."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from explog.logging_core.console.lines import Metrics
from explog.logging_core.console.names import in_split, is_held_out
from explog.logging_core.importers.console_lines import Line, metric_lines
from explog.logging_core.logfile.format import ELAPSED, STEP
from explog.logging_core.logfile.merging import merged_row

_MAX_COLUMNS = 200
# People print every 10, 50 or 200 steps. Samples rise by multiples of a batch, such as 640.
_BATCH_MULTIPLE = 16


def read_rows(texts: Iterable[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """Return a row for each step that has metrics, and notes on how the steps were found."""
    notes: list[str] = []
    lines = _merge_ranks(list(metric_lines(texts)), notes)
    if not lines:
        return [], []
    _apply_headings(lines)
    columns = Counter(name for line in lines for name in line.metrics)
    kept = {name for name, _ in columns.most_common(_MAX_COLUMNS)}
    counted = Counter(name for line in lines if line.count is not None for name in line.metrics)
    main = max(columns, key=lambda name: (not is_held_out(name), columns[name] + 2 * counted[name]))
    began = next((line.clock for line in lines if line.clock), 0.0)
    rows: list[dict[str, Any]] = []
    has_repeats = False
    for line, step in zip(lines, _steps(lines, main, notes), strict=True):
        if not rows or rows[-1][STEP] != step:
            rows.append({STEP: step})
        if main in line.metrics and main in rows[-1] and not line.is_bar:
            has_repeats |= line.metrics[main] != rows[-1][main]
        rows[-1].update({name: value for name, value in line.metrics.items() if name in kept})
        if line.clock:
            rows[-1].setdefault(ELAPSED, line.clock - began)
    if has_repeats:
        notes.append(f"Where several lines give {main} for one step, the last is kept.")
    if len(columns) > len(kept):
        notes.append(f"Only the {len(kept)} most frequent of {len(columns):,} names are read.")
    return rows, notes


def _merge_ranks(lines: list[Line], notes: list[str]) -> list[Line]:
    """Where several ranks print the same line, keep the first, with the means of their values."""
    ranks = {line.rank for line in lines} - {None}
    if not ranks >= {0, 1}:
        return lines
    printed: Counter[object] = Counter()
    groups: dict[object, list[Line]] = defaultdict(list)
    for number, line in enumerate(lines):
        place = (*line.metrics, line.names_epoch and line.epoch, line.count)
        printed[line.rank, place] += 1
        groups[number if line.rank is None else (place, printed[line.rank, place])].append(line)
    for group in groups.values():
        merged = merged_row([{**line.metrics} for line in group])
        group[0].metrics.update({name: float(value) for name, value in merged.items()})
    if len(groups) < len(lines):
        notes.append(f"Values that several of the {len(ranks)} ranks print are their mean.")
    return [group[0] for group in groups.values()]


def _apply_headings(lines: list[Line]) -> None:
    """Rename the metrics from a heading such as `Validating...` on, until the training goes on."""
    split, epoch, reached = "", None, (0, 0)
    training: set[tuple[str, int]] = set()  # Each kind of line: its words and its total.
    below_heading: dict[tuple[str, int], tuple[int, int]] = {}
    for line in lines:
        if line.heading:
            split, epoch, below_heading = line.heading, line.epoch, {}
        if line.metrics.names_split and any(map(is_held_out, line.metrics)):
            continue
        kind, place = (line.metrics.shape, line.total), (line.epoch or 0, line.count or 0)
        if kind in training:  # One statement may print for both, so only the counts can tell.
            moves = place != reached if line.total else place > reached
            goes_on = moves or line.is_bar or place <= below_heading.get(kind, (-1, 0))
        else:  # Before any training, a line that counts or repeats is the first of it.
            is_in_loop = line.names_epoch or line.count is not None or kind in below_heading
            goes_on = line.epoch != epoch or (is_in_loop and not training)
        if goes_on or not is_held_out(split) or line.metrics.names_split:
            split, reached = "", place
            training.add(kind)
            continue
        below_heading[kind] = place
        # A line about the whole epoch may as well give the training's average.
        is_summary = line.names_epoch and line.count is None and kind not in training
        prefix = "after_eval" if is_summary else split
        line.metrics = Metrics({in_split(name, prefix): v for name, v in line.metrics.items()})
        line.count = None  # It counts the batches of the evaluation.


def _steps(lines: list[Line], main: str, notes: list[str]) -> list[int]:
    """Return each line's step, by what the lines of the `main` metric count."""
    own = [line for line in lines if main in line.metrics]
    counted = [line for line in own if line.count is not None]
    if 2 * len(counted) >= len(own) and len({line.count for line in counted}) >= min(len(own), 2):
        if not _counts_samples(counted):
            return _counted_steps(lines, main, notes)
        notes.append(f"The count in [{counted[-1].count}/{counted[-1].total}] looks like samples.")
    if 3 * len({line.epoch for line in own} - {None}) < len(own):
        notes.append(f"The lines count no steps, so each one that has {main} is taken for a step.")
        return list(accumulate(int(main in line.metrics) for line in lines))
    notes.append("A step is an epoch here.")
    step = 0  # Another line may look back, as to the best epoch.
    return [step := max(line.epoch or 0, 0 if main in line.metrics else step) for line in lines]


def _counts_samples(lines: list[Line]) -> bool:
    """Tell a count such as `[6464/60000]` from one of steps, by how it mostly rises."""
    counts = [line.count or 0 for line in lines if line.is_bare]
    rises = Counter(b - a for a, b in pairwise(counts) if b > a)
    if 2 * len(counts) < len(lines) or not rises:
        return False
    return int(str(rises.most_common(1)[0][0]).rstrip("0")) % _BATCH_MULTIPLE == 0


def _counted_steps(lines: list[Line], main: str, notes: list[str]) -> list[int]:
    """Follow the main metric's count, and number on where it starts again with an epoch."""
    steps: list[int] = []
    last: Line | None = None
    step = offset = 0
    for line in lines:
        if line.count is not None and main in line.metrics:
            if last is not None and line.count + line.is_rounded <= (last.count or 0):
                is_next_epoch = (line.epoch or 0) > (last.epoch or 0)
                offset += max(last.total, last.count or 0) if is_next_epoch else 0
            step, last = offset + line.count, line
        elif line.count is not None and not (line.total or offset):
            step = max(step, line.count)  # Validation counts its batches with their total.
        steps.append(step)
    if offset:
        notes.append("Steps are the count within each epoch, numbered on.")
    if any(line.is_rounded for line in lines):
        notes.append("Steps that are printed as in 3k are only as exact as that.")
    return steps
