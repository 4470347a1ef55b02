"""The rows of a table of ranks, for the terminal and for the report."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from explog.logging_core.analysis.summary import RankSummary, Summary
from explog.logging_core.analysis.units import UNKNOWN, counted


class RankRow(NamedTuple):
    name: str
    host: str
    status: str
    counts: list[float | None]
    """Steps and samples."""
    times: list[float | None]
    """The seconds of a step that go to data, compute and waiting."""


def rank_rows(run: Summary, most: int) -> list[RankRow]:
    """Show every rank of a few. Of many, show the median, then the shortest and the slowest."""
    rows = {rank.rank: _row(rank) for rank in run.ranks}
    if len(rows) <= most:
        return list(rows.values())
    counts = _medians(row.counts for row in rows.values())
    times = _medians(row.times for row in rows.values())
    slowest = sorted(run.ranks, key=lambda rank: math.inf if rank.wait is None else rank.wait)
    # Ranks of a live run are a few steps apart merely by being read one after another.
    short = [r for r in run.ranks if r.steps < (counts[0] or 0) and run.status != "running"]
    shortest = sorted(short, key=lambda rank: rank.steps)[: (most - 1) // 2]
    shown = list(dict.fromkeys(rank.rank for rank in (*shortest, *slowest)))[: most - 1]
    median = RankRow("median", counted(len(rows), "rank"), "", counts, times)
    return [median, *(rows[rank] for rank in shown)]


def _row(rank: RankSummary) -> RankRow:
    data = rank.phases["data"].mean if "data" in rank.phases else None
    counts, times = [rank.steps, rank.inputs], [data, rank.compute, rank.wait]
    return RankRow(str(rank.rank), rank.host or UNKNOWN, rank.status, counts, times)


def _medians(rows: Iterable[list[float | None]]) -> list[float | None]:
    known = ([v for v in column if v is not None] for column in zip(*rows, strict=True))
    return [statistics.median_low(column) if column else None for column in known]
