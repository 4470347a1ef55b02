"""The table of `explog ls`, as the page's scripts take it: its runs, columns and orders."""

import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from explog.cli.views.listing import cells, long_head
from explog.cli.views.page.details import Verdict
from explog.logging_core.analysis.copies import second_records
from explog.logging_core.analysis.listed import ListedRun
from explog.logging_core.analysis.query import REPEATED, latest_first, repeat_marks
from explog.logging_core.analysis.results import ARGUMENT, METRIC, RUN, Column, Results, in_order
from explog.logging_core.analysis.settings import as_number, identity, role_of, spelled
from explog.logging_core.analysis.variance import influences
from explog.logging_core.errors import UsageError
from explog.logging_core.log.format import printable
from explog.logging_core.names import is_held_out, is_result, parse

# So many are shown. Further ones, up to the limits below, can still be searched by.
_SHOWN_ARGUMENTS, _SHOWN_METRICS = 40, 8
_MOST_ARGUMENTS, _MOST_METRICS = 200, 24
_LONGEST_VALUE = 300
_EXACT_INTEGERS = 2**53
_BADGES = {"non_finite": "NaN", "stall": "stalled"}
_TONES = {"running": "live", "replaced": "plain", "deleted": "plain", REPEATED: "plain"}


@dataclass(frozen=True, eq=False)
class Row:
    id: str
    listed: ListedRun
    verdict: Verdict | None
    revision: int
    """It changes whenever an answer about the run may."""
    marks: list[int]
    """What a repeat of the run would share with it."""


def row_of(name: str, run: ListedRun, verdict: Verdict | None, revision: int = 0) -> Row:
    marks = [hash(mark) % _EXACT_INTEGERS for mark in repeat_marks(run)]
    return Row(name, run, verdict, revision, marks)


def table_of(rows: Sequence[Row], arrivals: dict[str, int]) -> dict[str, Any]:
    """`arrivals` numbers the runs for their colours. It gains those that are new."""
    now = time.time()
    table = Results([row.listed for row in rows], now)
    labels = labels_of(table.runs)
    shares = influences(table, table.result) if rows else {}
    telling = [column for column in table.differing if not _is_label(table, column)]
    telling.sort(key=lambda column: -shares.get(column.name, 0))
    left_out = dict.fromkeys(second_records(dict(enumerate(table.runs))), REPEATED) | table.unranked
    for row in sorted(rows, key=lambda row: row.listed.start_time):
        arrivals.setdefault(row.id, len(arrivals))
    places = {index: place for place, index in enumerate(latest_first(table, range(len(rows))))}
    runs = [
        _run(row, label, left_out.get(index))
        | {"arrival": arrivals[row.id], "recency": places[index]}
        for index, (row, label) in enumerate(zip(rows, labels, strict=True))
    ]
    return {
        "now": now,
        "runs": runs,
        "columns": list(_columns(table, labels, rows)) if rows else [],
        "result": printable(table.result.qualified),
        "telling": [printable(column.qualified) for column in telling],
    }


def labels_of(runs: Sequence[ListedRun]) -> list[str]:
    """Label the runs of one folder by their names, and others by where their paths differ."""
    paths = [Path(os.path.abspath(run.path)) for run in runs]
    is_plain = len({path.parent for path in paths}) == 1 and not any(run.source for run in runs)

    def choices() -> Iterator[list[str]]:
        if is_plain or len(runs) < 2:
            yield [run.name for run in runs]
        yield _differing(map(_named_path, paths, runs))
        yield _differing(paths)

    distinct = (labels for labels in choices() if len(set(labels)) == len(runs))
    return list(map(printable, next(distinct, map(str, paths))))


def _named_path(path: Path, run: ListedRun) -> Path:
    """A tracker keeps a run under an id, where its name says more."""
    if run.source and run.name not in (*path.parts, path.stem):
        return path.parent / run.name.lstrip(os.sep)
    return path if run.source and path.is_dir() else path.parent / path.stem


def _differing(paths: Iterable[Path]) -> list[str]:
    parts = [path.parts for path in paths]
    common = set(parts[0]).intersection(*parts)
    return ["/".join(part for part in own if part not in common) or own[-1] for own in parts]


def _run(row: Row, label: str, left_out: str | None) -> dict[str, Any]:
    run, verdict = row.listed, row.verdict
    is_lost = run.loss is not None and not math.isfinite(run.loss)
    so_far = Verdict("", next(iter(run.bugs), "non_finite" if is_lost else None))
    badge, tone = _badge(run, left_out or run.status, verdict or so_far)
    words = [label, run.name, *run.tags, run.note or "", badge, verdict.text if verdict else ""]
    return {
        "id": row.id,
        "label": label,
        "revision": row.revision,
        "marks": row.marks,
        "start": run.start_time,
        "badge": printable(badge),
        "tone": tone,
        "verdict": verdict and verdict.text,
        "spoiledAt": verdict and verdict.spoiled_at,
        "leftOut": left_out and printable(left_out),
        "isLive": run.status == "running",
        "isOurs": not run.source,
        "tags": list(map(printable, run.tags)),
        "note": printable(" ".join((run.note or "").split())),
        "searched": printable(" ".join(words[:-1] if tone != "bad" else words)),
    }


def _badge(run: ListedRun, state: str, verdict: Verdict) -> tuple[str, str]:
    """A run that has finished, and is wrong, must not look well."""
    if state in ("failed", "stalled"):
        return state, "bad"
    if verdict.error and state not in ("replaced", "deleted"):
        return _BADGES.get(verdict.error, verdict.error.replace("_", " ")), "bad"
    if run.source and state == "incomplete":  # Other tools do not say how a run ended.
        return "imported", "plain"
    if state == "finished" and not verdict.has_findings:
        return state, "good" if verdict.text else "plain"
    return state, _TONES.get(state, "warn")


def _columns(table: Results, labels: list[str], rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    basics, result = table.basics, table.result
    differing = [c for c in table.differing if not _marks_a_script(table, c)][:_SHOWN_ARGUMENTS]
    metrics = sorted(table.distinct_metrics, key=lambda c: (not is_result(c.name), not c.direction))
    scores = [column for column in metrics if is_result(column.name) or is_held_out(column.name)]
    verdicts = Column(RUN, "verdict", [row.verdict and row.verdict.text for row in rows])
    shown = [
        *(basics["name"], basics["status"], result),
        *(column for column in differing if not _is_label(table, column)),
        *(basics["tag"], *scores[:_SHOWN_METRICS]),
        *(basics[name] for name in ("loss", "steps", "throughput", "age")),
        *([basics["ranks"]] if any(run.world_size > 1 for run in table.runs) else []),
        *(verdicts, basics["note"], *differing),
    ]
    arguments = list(dict.fromkeys([*table.differing, *table.arguments]))[:_MOST_ARGUMENTS]
    for column in dict.fromkeys([*shown, *basics.values(), *arguments, *metrics[:_MOST_METRICS]]):
        has_values = any(value is not None for value in column.values)
        own = _column(table, column, is_shown=column in shown and has_values)
        yield own | ({"head": "run", "texts": labels} if column is basics["name"] else {})


def _column(table: Results, column: Column, is_shown: bool) -> dict[str, Any]:
    key = column.qualified
    is_setting = column in table.differing and is_shown
    is_figure = column.kind == METRIC or key in ("loss", "throughput")
    described: dict[str, Any] = {
        "key": printable(key),
        "names": [] if key == "verdict" else _names(table, column),
        "head": long_head(table, column),
        "role": "setting" if is_setting else "figure" if is_figure else "fact",
        "way": column.direction,
        "isShown": is_shown,
    }
    if not (is_shown or is_figure):  # Most of these are the same in all runs.
        is_same = column.kind == ARGUMENT and not column.varies
        return described | {"values": list(map(_value, column.values[: 1 if is_same else None]))}
    is_text = key in ("verdict", "note")
    described |= _cells(table, column) | {
        "about": printable(column.name),
        "isNumeric": any(as_number(value) is not None for value in column.values)
        and (column.kind != RUN or key not in ("name", "note")),
        # To mark the best of the test scores would invite picking a run by them.
        "marksBest": is_figure and bool(column.direction) and parse(column.name).split != "test",
        "isLabel": is_setting and _is_label(table, column),
        "isSeed": is_setting and role_of(column.name) == "seed",
        "filters": is_setting or key in ("status", "tag"),
    }
    if column.kind == METRIC and not column.part and column.direction:
        described["about"] += f", at the step of the {long_head(table, table.result)}"
        if parse(column.name).split != "test":
            best = replace(column, values=table.parts(column.name, "best"), part="best")
            head = {"head": long_head(table, best), "about": printable(column.name)}
            described["whenSorted"] = _cells(table, best) | head
    return described | ({"role": "sentence"} if is_text else {})


def _marks_a_script(table: Results, column: Column) -> bool:
    """Tell whether a setting differs only in that the runs of unrelated scripts lack it."""
    pairs = list(zip(column.values, table.runs, strict=True))
    if len({identity(value) for value, _ in pairs if value is not None}) > 1:
        return False
    own = next(run.args.keys() for value, run in pairs if value is not None) - {column.name}
    return all(2 * len(own & run.args.keys()) < len(own) for value, run in pairs if value is None)


def _is_label(table: Results, column: Column) -> bool:
    """Tell whether a setting only names its runs or their files, and so explains no result."""
    known = [pair for pair in zip(column.values, table.runs, strict=True) if pair[0] is not None]
    if not all(isinstance(value, str) for value, _ in known) or "device" in column.name:
        return False
    has_own_names = all(os.sep in text and run.name in text for text, run in known)
    return column.is_label or has_own_names or role_of(column.name) == "circumstance"


def _cells(table: Results, column: Column) -> dict[str, Any]:
    is_verdict = column.qualified == "verdict"
    texts = column.values if is_verdict or column.qualified == "name" else cells(table, column)
    return {
        "values": [None] if is_verdict else list(map(_value, column.values)),
        "texts": [printable(text or "")[:_LONGEST_VALUE] for text in texts],
        "orders": [in_order(table, column, reverse) for reverse in (False, True)],
    }


def _value(value: object) -> object:
    """Return a value that JSON and a double can hold, and that compares as it does in `ls`."""
    if isinstance(value, list):
        return list(map(_value, value[:_LONGEST_VALUE]))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float) and abs(value) < (
        _EXACT_INTEGERS if isinstance(value, int) else math.inf
    ):
        return value
    return printable(spelled(value))[:_LONGEST_VALUE]


def _names(table: Results, column: Column) -> list[str]:
    """Return the KEYs that `ls` takes for a column, and first the one that is best to type."""
    name = column.name.replace("-", "_")
    endings = [name[mark.end() :] for mark in re.finditer(r"[\W_]", name)]
    keys = [name.rpartition("/")[2], name, *endings, column.qualified, "tags"]
    # Only those that end as a key does can be meant by it, and a project may have thousands.
    everyone = (*table.basics.values(), *table.arguments, *table.metrics)
    last = (endings or [name])[-1]
    rivals = [other for other in everyone if other.name.endswith(last)]
    found = []
    for key in dict.fromkeys(filter(None, keys if column.qualified == "tag" else keys[:-1])):
        with suppress(UsageError):
            if table.column(key, rivals).qualified == column.qualified:
                found.append(printable(key.replace("-", "_")))
    return found
