"""What a reader finds in a log, in the order of the file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from explog.logging_core.logfile.format import FIXED_COLUMNS, Value, decode_cell, split_cells

Cells = dict[str, Value]


@dataclass(frozen=True)
class Event:
    """A comment line. Line 1 is of kind `start`, and free text is of kind `text`."""

    kind: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Damage:
    """Bytes that are no whole row or comment. `reason` is a phrase for the user."""

    reason: str
    data: bytes


@dataclass(frozen=True)
class Rows:
    """Consecutive rows, still in the log's own CSV, each with its line end.

    They stay undecoded so that a data-frame library can parse a million of them in one call.
    If `data` holds a quote, it is a single row.
    """

    columns: tuple[str, ...]
    data: bytes

    def records(self) -> list[bytes]:
        """Return each row without its line end."""
        records = [self.data[:-1]] if b'"' in self.data else self.data[:-1].split(b"\n")
        return [record.removesuffix(b"\r") for record in records]

    def decode(self) -> Iterator[Cells | Damage]:
        """Yield each row's cells by column name, without the empty ones."""
        for record in self.records():
            if record:
                yield self.decode_record(record)

    def decode_record(self, record: bytes) -> Cells | Damage:
        cells = split_cells(record)
        if len(cells) != len(self.columns):
            return Damage(f"{len(cells)} cells under {len(self.columns)} columns", record)
        row = {name: decode_cell(c) for name, c in zip(self.columns, cells, strict=True) if c}
        if any(isinstance(row.get(name), str) for name in FIXED_COLUMNS):
            return Damage("a count or time that is no number", record)
        return row


Entry = Event | Rows | Damage
