"""Writes logs whose truth is known by construction."""

from pathlib import Path

from explog.logging_core.analysis.loading import load
from explog.logging_core.analysis.summary import summarize
from explog.logging_core.log import format as fmt

FINISHED = {"event": "end", "status": "finished", "exit_code": 0}
HEALTHY = {"data": 0.002, "forward": 0.03, "backward": 0.06, "optimizer": 0.005, "other": 0.003}


def steps(count, phases=None, values=None, first=1, batch=32):
    """Return timed rows.

    `phases` changes the seconds of a healthy step, and `values` adds cells. Each is a dict, or a
    function from the step to one. None leaves a phase out.
    """
    made, elapsed = [], 0.0
    for step in range(first, first + count):
        times = HEALTHY | (phases(step) if callable(phases) else phases or {})
        times = {fmt.phase_column(name): t for name, t in times.items() if t is not None}
        spent = sum(times.values())
        elapsed += spent
        counts = (spent, elapsed, batch, step * batch, step, batch / spent)
        cells = values(step) if callable(values) else values or {}
        made.append(dict(zip(fmt.FIXED_COLUMNS, counts, strict=True)) | times | cells)
    return made


def values_at(step, **values):
    """Return a row that only carries values."""
    return {fmt.ELAPSED: 0.0, fmt.STEP: step, **values}


def write_log(path, items, end=FINISHED, **facts):
    """Write rows, events (dicts with the key `event`) and raw bytes as a log. Return its path."""
    path = Path(path)
    rows = [item for item in items if isinstance(item, dict) and "event" not in item]
    columns = fmt.ordered_columns(name for row in rows for name in row)
    start = {"format": fmt.VERSION, "name": path.name.partition(".")[0], "host": "box", **facts}
    with path.open("wb") as file:
        file.write(fmt.encode_event(start) + fmt.encode_header(columns))
        for item in [*items, *([end] if end else [])]:
            if isinstance(item, bytes):
                file.write(item)
            elif "event" in item:
                file.write(fmt.encode_event(item))
            else:
                file.write(fmt.encode_row(map(item.get, columns)))
    return path


def write_rank(rank, world_size, items, **options):
    """Write one rank of the run `e`."""
    path = f"e.rank{rank}.log" if rank else "e.log"
    facts = {"rank": rank, "world_size": world_size, "host": f"node{rank}", "group": {"job": "j"}}
    return write_log(path, items, **facts | options)


def summary_of(items, **options):
    return summarize(load(write_log("e.log", items, **options)))


def kinds(summary):
    return [finding.kind for finding in summary.findings]
