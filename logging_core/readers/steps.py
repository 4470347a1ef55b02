"""Makes one run of another tool's rows, whose steps and clock may start again."""

from collections.abc import Iterable
from typing import Any

from explog.logging_core.logfile.format import ELAPSED, FIXED_COLUMNS, STEP, TIME

Row = dict[str, Any]


def metrics_of(row: Row) -> list[str]:
    """Return the columns that say something about a step, rather than count it."""
    return [name for name in row if name not in FIXED_COLUMNS and name.lower() != "epoch"]


def merged(rows: Iterable[Row]) -> list[Row]:
    """Join neighbouring rows of one step, unless they have a metric or a time in common."""
    result: list[Row] = []
    for row in rows:
        own = {*metrics_of(row), *row.keys() & {TIME}}
        if result and result[-1][STEP] == row[STEP] and not result[-1].keys() & own:
            result[-1].update(row)
        else:
            result.append(row)
    return result


def join_passes(rows: list[Row], notes: list[str], epoch: str = "") -> None:
    """Number on where the count starts afresh; where it steps back, keep the later values.

    A row that is left without values is emptied. Each metric is followed by itself, because
    tools often count validation apart from training. A count that goes back while the column
    `epoch` goes on has started afresh.
    """
    history: dict[str, list[tuple[int, Row]]] = {}
    restarts = replaced = repeated = offset = top = 0
    for row in rows:
        step, names = row[STEP], metrics_of(row)
        known = [history[name] for name in names if name in history]
        if known and all(_is_afresh(row, past, epoch) for past in known):
            restarts, offset = restarts + 1, top + (step == 0)
            history.clear()
        for name in names:
            past = history.setdefault(name, [])
            stepped_back = bool(past) and step < past[-1][0]
            while stepped_back and past and step <= past[-1][0]:
                earlier = past.pop()[1]
                del earlier[name]
                replaced += 1
                if not metrics_of(earlier):
                    earlier.clear()
            repeated += bool(past) and step == past[-1][0]
            past.append((step, row))
        row[STEP] = step + offset
        top = max(top, step + offset)
    if restarts:
        times = "once" if restarts == 1 else f"{restarts:,} times"
        notes.append(f"The count starts afresh {times}; the steps are numbered on.")
    if replaced:
        notes.append(
            "The count steps back, as after a resume; later values replace "
            f"{replaced:,} earlier ones."
        )
    if repeated:
        notes.append(
            f"{repeated:,} values repeat a metric within a step; a table of steps has the last."
        )


def _is_afresh(row: Row, past: list[tuple[int, Row]], epoch: str) -> bool:
    step, (last, before) = row[STEP], past[-1]
    is_later = epoch in row and epoch in before and row[epoch] > before[epoch]
    return bool(step <= last if is_later else step <= past[0][0] and step < last)


def add_times(rows: Iterable[Row]) -> None:
    """Give each row that moves both the step and the clock on the time since the last such row."""
    step, since, latest, offset = 0, 0.0, 0.0, 0.0
    for row in rows:
        if ELAPSED not in row:
            continue
        if row[ELAPSED] + offset < latest:
            offset = latest
        row[ELAPSED] = latest = row[ELAPSED] + offset
        if row[STEP] > step and latest > since:
            row.setdefault(TIME, latest - since)
        if TIME in row or not step:
            step, since = row[STEP], latest
