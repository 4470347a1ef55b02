"""The table that opens a page of several runs: that of `explog ls`, for runs.js to lay out."""

from collections.abc import Sequence
from typing import Any

from explog.cli.views.listing import cells, long_head
from explog.logging_core.analysis import queries
from explog.logging_core.analysis.fields import number
from explog.logging_core.analysis.results import ARGUMENT, RUN, Column, Results, as_number
from explog.logging_core.log.format import printable
from explog.logging_core.names import is_result

_MOST_ARGUMENTS = 40
_MOST_METRICS = 8
_MOST_PLOTTED = 8
# As many as report.css defines. More runs are coloured by the argument that matters most.
_RUN_COLORS = 10


def runs_table(table: Results, labels: Sequence[str], verdicts: Sequence[str]) -> dict[str, Any]:
    basics, arguments = table.basics, table.differing[:_MOST_ARGUMENTS]
    metrics = [column for column in table.metrics if is_result(column.name)][:_MOST_METRICS]
    columns = [
        Column(RUN, "run", list(labels)),
        table.result,
        *(column for column in arguments if not column.is_label),
        basics["status"],
        *(column for column in (*metrics, basics["loss"]) if column is not table.result),
        *(basics[name] for name in ("steps", "throughput", "tag")),
        Column(RUN, "verdict", list(verdicts)),
        *(column for column in arguments if column.is_label),
    ]
    columns = [column for column in columns if any(v is not None for v in column.values)]
    shares = queries.influences(table, table.result)
    telling = [column for column in arguments if not column.is_label]
    telling.sort(key=lambda column: -shares.get(column.name, 0))
    keys = [printable(column.qualified) for column in telling]
    return {
        "columns": [_described(table, column) for column in columns],
        "result": printable(table.result.qualified),
        "color": keys[0] if keys and len(labels) > _RUN_COLORS else "run",
        "plotted": keys[:_MOST_PLOTTED] if table.result in columns and labels[2:] else [],
    }


def _described(table: Results, column: Column) -> dict[str, Any]:
    is_own = column.kind == RUN and column.name not in table.basics
    numbers = [number(as_number(value)) for value in column.values]
    return {
        "key": printable(column.qualified),
        "head": long_head(table, column),
        "kind": "text" if is_own or set(numbers) == {None} else "number",
        "way": 0 if column.qualified == "steps" else column.direction,
        "falls": column.direction > 0,
        "filters": column.kind == ARGUMENT or column.qualified in ("status", "tag"),
        "texts": list(map(printable, column.values)) if is_own else cells(table, column),
        "numbers": numbers,
        "orders": [queries.in_order(table, column, reverse) for reverse in (False, True)],
    }
