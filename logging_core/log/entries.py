"""What a reader finds in a log, in the order of the file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from explog.logging_core.log.format import FIXED_COLUMNS, Value, decode_cell, split_cells
from explog.logging_core.log.numbers import loads

Cells = dict[str, Value]

# Turns digits into 0, what may stand before an integer into a comma, and text into ?.
_KINDS = {b"0123456789": b"0", b",-\n": b",", b".+einfa": b"."}
_SHAPE = b"".join(next((v for k, v in _KINDS.items() if byte in k), b"?") for byte in range(256))
_LONG_INTEGER = b"," + b"0" * 19  # orjson would round it.


@dataclass(frozen=True)
class Event:
    """A comment line. Line 1 is of kind `start`, and free text is of kind `text`."""

    kind: str
    fields: dict[str, Any]

    def starts_same_log(self, other: "Event") -> bool:
        """Compare two first lines, but for the fields in which a secret may be masked later."""
        masked = dict.fromkeys(("command", "args"))
        return self.fields | masked == other.fields | masked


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

    def count(self) -> int:
        if self.data[:1] == b"\n" or any(mark in self.data for mark in (b'"', b"\r", b"\n\n")):
            return sum(map(bool, self.records()))
        return self.data.count(b"\n")

    def last(self, count: int) -> "Rows":
        """Return the last `count` rows, of which there must be at least one."""
        return Rows(self.columns, b"\n".join([*filter(None, self.records())][-count:]) + b"\n")

    def decode(self) -> Iterator[Cells | Damage]:
        """Give each row's cells by column name, without the empty ones."""
        shape = b",%b" % self.data.translate(_SHAPE)
        is_plain = b"?" not in shape and _LONG_INTEGER not in shape
        decode = self._decode_numbers if is_plain else self.decode_record
        return map(decode, filter(None, self.records()))

    def decode_record(self, record: bytes) -> Cells | Damage:
        cells = split_cells(record)
        if len(cells) != len(self.columns):
            return Damage(f"{len(cells)} cells under {len(self.columns)} columns", record)
        row = {name: decode_cell(c) for name, c in zip(self.columns, cells, strict=True) if c}
        if any(isinstance(row.get(name), str) for name in FIXED_COLUMNS):
            return Damage("a count or time that is no number", record)
        return row

    def widened(self, places: Mapping[str, int]) -> Iterator[bytes | Damage]:
        """Give the rows as lines under a wider header, which has each name at its place."""
        own = list(map(places.__getitem__, self.columns))
        is_plain = b'"' not in self.data and b"\r" not in self.data
        has_all_cells = self.data.count(b",") == self.data.count(b"\n") * (len(own) - 1)
        if is_plain and has_all_cells and own == list(range(len(own))):
            # The common case, in which a long run is widened in a moment.
            yield self.data.replace(b"\n", b"," * (len(places) - len(own)) + b"\n")
            return
        order = sorted({place: index for index, place in enumerate(own)}.items())
        edges = [0, *(place for place, _ in order), len(places) - 1]
        template = b"%b".join(b"," * (stop - start) for start, stop in pairwise(edges)) + b"\n"
        indices = [index for _, index in order]
        for record in filter(None, self.records()):
            if len(cells := split_cells(record)) == len(own):
                yield template % tuple(map(cells.__getitem__, indices))
            else:
                yield Damage(f"{len(cells)} cells under {len(own)} columns", record)

    def _decode_numbers(self, record: bytes) -> Cells | Damage:
        """Do what `decode_record` does. Plain numbers are JSON, which orjson reads far faster."""
        filled = (b",%b," % record).replace(b",,", b",null,").replace(b",,", b",null,")
        try:
            row = dict(zip(self.columns, loads(b"[%b]" % filled[1:-1]), strict=True))
        except ValueError:
            return self.decode_record(record)
        return {k: v for k, v in row.items() if v is not None} if b"null" in filled else row


Entry = Event | Rows | Damage
