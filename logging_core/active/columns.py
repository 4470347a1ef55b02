"""A bound on the columns that a script's ever-new names can open."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from explog.logging_core.console.lines import Metrics
from explog.logging_core.guard import say
from explog.logging_core.names import is_headline

if TYPE_CHECKING:
    from explog.logging_core.console.clues import Clue
    from explog.logging_core.console.compared import Compared

Report = Callable[["Values"], None]

# Longer than any name meant for a chart.
MAX_NAME_LENGTH = 250
# Beyond the limit, for a run's main results, which may come after those about each class.
_SPARE_COLUMNS = 32


class Values(dict[str, Any]):
    """The values of one printed line or one call of a logger, by column."""

    line: Metrics | None = None
    """The line as it was read, if they were printed."""
    clues: Mapping[str, "Clue"] = {}
    """What the script's source says of them, by their names, unless the line has that."""
    compared: Sequence[tuple["Compared", float | None]] = ()
    """In place of values: the variables that the script has just compared with their best.

    One whose function has returned before it could be read has None.
    """
    number: int | None = None
    """The step that the script gave to its logger."""
    weights_step: int | None = None
    """The step whose weights were scored, if the script has gone back to earlier ones."""
    overwritten: str | None = None
    """The checkpoint that was scored, if it no longer holds what the run saved."""

    def said(self) -> Mapping[str, "Clue"]:
        return self.clues or (self.line.clues if self.line else {})


class Columns:
    """Reports values as `PREFIX/NAME`, for the first `limit` names that it is given."""

    def __init__(self, prefix: str, limit: int, report: Report) -> None:
        self._prefix = prefix
        self._limit = limit
        self._report = report
        self._columns: dict[str, str] = {}
        self._say_once = functools.cache(say)
        self._is_full = False

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def report(
        self, values: Mapping[str, Any], line: Metrics | None = None, number: int | None = None
    ) -> None:
        row = Values()
        row.number = number
        self.fill(row, values, line)
        if row:
            self._report(row)

    def fill(self, row: Values, values: Mapping[str, Any], line: Metrics | None) -> None:
        row.line = line
        for name, value in values.items():
            if column := self._columns.get(name) or self._open(name):
                row[column] = value

    def _open(self, name: str) -> str | None:
        if len(name) > MAX_NAME_LENGTH:
            self._say_once(
                f"names of over {MAX_NAME_LENGTH} characters get no {self._prefix}/ column"
            )
            return None
        room = self._limit - len(self._columns)
        if room > 0 or (room > -_SPARE_COLUMNS and is_headline(name)):
            return self._columns.setdefault(name, f"{self._prefix}/{name}")
        if not self._is_full:
            self._is_full = True
            say(
                f"there are {self._limit:,} {self._prefix}/ columns, so {name!r} and later new "
                f"names are left out; use explog.log for those that you need"
            )
        return None
