"""Splits the bytes of a log into entries: events, blocks of rows, and damage."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, BinaryIO

from explog.logging_core.errors import LogError
from explog.logging_core.log import format as fmt

Cells = dict[str, fmt.Value]

# Turns digits into 0, what may stand before an integer into a comma, and text into ?.
_KINDS = {b"0123456789": b"0", b",-\n": b",", b".+einfa": b"."}
_SHAPE = b"".join(next((v for k, v in _KINDS.items() if byte in k), b"?") for byte in range(256))
_LONG_INTEGER = b"," + b"0" * 19  # orjson would round it.
_BATCH_ROWS = 64
_UNTIMED_COUNT = re.compile(rb"\n,[^,\n]*,,,(\d{1,18}),")

# Small enough for the allocator to reuse one buffer, where a larger one costs page faults.
CHUNK_BYTES = 2**19
CUT_OFF = "cut off before its end"
# JSON may spell a byte with six, and the comment must stay within the limit of a line.
_MAX_DAMAGE_BYTES = fmt.MAX_RECORD_BYTES // 8

# A row of numbers holds none of these bytes, and every comment, header, text and hole holds one.
# Searching for each in turn runs at memory speed, many times faster than a regular expression.
_MARKS = (b"#", b'"', b"_", b"\0")
_QUOTED = rb'"[^"\0]*(?:""[^"\0]*)*'
_CELLS = rb'(?:(?:%b"|[^",\n\0]*),)*' % _QUOTED
_WHOLE_RECORD = re.compile(rb'%b(?:%b"\r?|[^",\n\0]*)\n' % (_CELLS, _QUOTED))
_OPEN_RECORD = re.compile(rb'%b(?:%b(?:"\r?)?|[^",\n\0]*)\Z' % (_CELLS, _QUOTED))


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

    def at_count(self, count: int) -> "Rows":
        """Leave out, without decoding them, rows that cannot have this step count."""
        cell = b",%d," % count
        found = [each for each in self.records() if cell in each] if cell in self.data else []
        return Rows(self.columns, b"\n".join(found) + b"\n")

    def furthest(self) -> "Rows":
        """If all rows only carry values, leave the one with the highest step count and the last."""
        counts = _UNTIMED_COUNT.findall(b"\n" + self.data)
        if len(counts) != self.data.count(b"\n") or b'"' in self.data:
            return self
        records, highest = self.records(), counts.index(max(counts, key=int))
        return Rows(self.columns, b"%b\n%b\n" % (records[highest], records[-1]))

    def decode(self, backwards: bool = False) -> Iterator[Cells | Damage]:
        """Give each row's cells by column name, without the empty ones, as far as they are read."""
        records = [*filter(None, self.records())][:: -1 if backwards else 1]
        batches = (records[at : at + _BATCH_ROWS] for at in range(0, len(records), _BATCH_ROWS))
        return chain.from_iterable(map(self._decode_batch, batches))

    def numbers(self) -> list[list[Any]] | None:
        """Return each row's cells, None where empty, if the rows are whole and all plain numbers.

        Such rows are JSON once their empty cells are filled, and one call reads them all.
        """
        shape = b",%b" % self.data.translate(_SHAPE)
        if b"?" in shape or _LONG_INTEGER in shape:
            return None
        text = b"[[%b]]" % self.data[:-1].replace(b"\n", b"],[")
        text = text.replace(b",,", b",null,").replace(b",,", b",null,")
        try:
            rows = fmt.loads(text.replace(b"[,", b"[null,").replace(b",]", b",null]"))
        except ValueError:
            return None
        return rows if set(map(len, rows)) == {len(self.columns)} else None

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
            if len(cells := fmt.split_cells(record)) == len(own):
                yield template % tuple(map(cells.__getitem__, indices))
            else:
                yield Damage(f"{len(cells)} cells under {len(own)} columns", record)

    def _decode_batch(self, records: list[bytes]) -> Iterable[Cells | Damage]:
        if (rows := Rows(self.columns, b"\n".join(records) + b"\n").numbers()) is None:
            return map(self._decode_record, records)
        named = (zip(self.columns, row, strict=True) for row in rows)
        return ({name: cell for name, cell in row if cell is not None} for row in named)

    def _decode_record(self, record: bytes) -> Cells | Damage:
        cells = fmt.split_cells(record)
        if len(cells) != len(self.columns):
            return Damage(f"{len(cells)} cells under {len(self.columns)} columns", record)
        row = {name: fmt.decode_cell(c) for name, c in zip(self.columns, cells, strict=True) if c}
        if any(isinstance(row.get(name), str) for name in fmt.FIXED_COLUMNS):
            return Damage("a count or time that is no number", record)
        return row


Entry = Event | Rows | Damage


class Scanner:
    """Reads a log from its start, and can go on when the file has grown.

    `offset` is the end of the last whole record that was read, and `tail` what follows it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.tail = b""
        self.columns: tuple[str, ...] = ()
        self.header_count = 0
        self._marks: list[tuple[int, tuple[str, ...]]] = [(0, ())]
        """Offsets about a chunk apart, each with the header in force there."""

    def read(self, file: BinaryIO, stop_at_hole: bool = False) -> Iterator[Entry]:
        """Yield the entries from `offset` to the end of `file`, or to its first NUL byte."""
        size = CHUNK_BYTES
        while True:
            if self.offset - self._marks[-1][0] >= CHUNK_BYTES // 2:
                self._marks.append((self.offset, self.columns))
            file.seek(self.offset)
            data = file.read(size)
            hole = data.find(b"\0") if stop_at_hole else -1
            start = self.offset
            yield from self._split(data if hole < 0 else data[:hole])
            self.tail = data[self.offset - start :]
            if len(data) < size or hole >= 0:
                return
            if self.offset > start:
                size = CHUNK_BYTES
            elif size <= fmt.MAX_RECORD_BYTES:
                size = fmt.MAX_RECORD_BYTES + 1
            elif data.endswith(b"\0"):
                self.offset += len(data) - 1
                yield Damage("NUL bytes", b"")
            else:
                raise LogError(
                    f"{self.path}: the line at byte {start:,} is longer than "
                    f"{fmt.MAX_RECORD_BYTES >> 20} MB, so this is not a log"
                )

    def read_back(self, file: BinaryIO) -> Iterator[Entry]:
        """Yield the entries before `offset` once more, the last first."""
        stop = self.offset
        for start, columns in reversed(self._marks):
            part = Scanner(self.path)
            part.offset, part.columns = start, columns
            file.seek(start)
            yield from reversed([*part._split(file.read(stop - start))])
            stop = start

    def _split(self, data: bytes) -> Iterator[Entry]:
        base, position, end = self.offset, 0, data.rfind(b"\n") + 1
        marks = dict.fromkeys(_MARKS, -1)
        while position < end:
            for mark, found in marks.items():
                if found < position:
                    found = data.find(mark, position, end)
                    marks[mark] = end if found < 0 else found
            plain_end = data.rfind(b"\n", position, min(marks.values())) + 1
            if plain_end > position:
                stop, entry = plain_end, self._rows(data[position:plain_end])
            else:
                stop, entry = self._record(data, position, first=base + position == 0)
            if stop == position:
                return
            position = stop
            self.offset = base + stop
            if entry is not None:
                yield entry

    def _record(self, data: bytes, start: int, first: bool) -> tuple[int, Entry | None]:
        """Read the one record at `start`. Return where it ends: `start` if it is not whole yet."""
        stop = data.index(b"\n", start) + 1
        line = data[start:stop]
        if b"\0" in line:
            # What follows a hole may be the end of a row whose start is gone, unless it is marked.
            after = line[line.rindex(b"\0") + 1 :]
            if after.startswith((b"# {", fmt.HEADER_START)) or _has_whole_first_cell(after):
                stop -= len(after)
            return stop, Damage("NUL bytes", data[start:stop].replace(b"\0", b""))
        if line.startswith(b"#"):
            return stop, read_comment(self.path, line, first)
        if b'"' in line:
            if match := _WHOLE_RECORD.match(data, start):
                stop, line = match.end(), match[0]
            elif _OPEN_RECORD.match(data, start):
                return start, None
            else:
                return stop, Damage("a stray quote", line)
        if line.startswith(fmt.HEADER_START):
            self.columns = fmt.decode_header(line)
            self.header_count += 1
            return stop, None
        return stop, self._rows(line)

    def _rows(self, data: bytes) -> Entry | None:
        if data.isspace():
            return None
        return Rows(self.columns, data) if self.columns else Damage("no header above it", data)


def read_comment(path: Path, line: bytes, first: bool) -> Entry:
    """Return what a comment line holds. The `first` line of a log must name a known format."""
    text = line.decode(errors="replace").rstrip("\r\n")[1:].removeprefix(" ")
    if not text.startswith("{"):
        return Event("text", {"text": fmt.unescape(text)})
    try:
        fields = fmt.decode_event(text)
    except (ValueError, RecursionError):
        return Damage("a comment that is not valid JSON", line)
    if first and fields.get("format") != fmt.VERSION:
        raise LogError(
            f"{path} is in log format {fields.get('format')}, and this explog reads "
            f"format {fmt.VERSION}; upgrade explog"
        )
    kind = str(fields.pop("event", "start" if first else "unknown"))
    if kind == "row" and isinstance(fields.get("columns"), list):
        return Rows(tuple(map(str, fields["columns"])), f"{fields.get('cells')}\n".encode())
    if kind == "damage":
        return Damage(str(fields.get("reason")), str(fields.get("text")).encode())
    return Event(kind, fields)


def scan(path: Path) -> Iterator[Entry]:
    """Yield all the entries of a format 1 log, in bounded memory."""
    scanner = Scanner(path)
    with path.open("rb") as file:
        yield from scanner.read(file)
    if scanner.tail.strip():
        yield Damage(CUT_OFF, scanner.tail)


def encode_damage(damage: Damage) -> bytes:
    """Return damage as a comment, which keeps its bytes and cannot be taken for a row."""
    text = damage.data.replace(b"\0", b"")[:_MAX_DAMAGE_BYTES].decode(errors="replace")
    return fmt.encode_event({"event": "damage", "reason": damage.reason, "text": text})


def read_start(path: Path) -> Event | None:
    """Return line 1 of a format 1 log, or None for any other file."""
    with suppress(OSError):
        if path.is_file():  # Opening a pipe would block.
            with path.open("rb") as file:
                return start_of(file)
    return None


def start_of(file: BinaryIO) -> Event | None:
    """Do as `read_start` for a file that was just opened."""
    if file.read(len(fmt.SIGNATURE)) != fmt.SIGNATURE:
        return None
    text = fmt.SIGNATURE[2:] + file.readline(fmt.MAX_RECORD_BYTES)
    try:
        return Event("start", fmt.decode_event(text))
    except (ValueError, RecursionError):
        return None


def _has_whole_first_cell(line: bytes) -> bool:
    """Tell whether the rate of a row vouches for its time, where a hole may have eaten digits."""
    try:
        seconds, _, inputs, _, _, rate = line.split(b",")[: len(fmt.FIXED_COLUMNS)]
        return float(inputs) > 0 and math.isclose(float(inputs), float(seconds) * float(rate))
    except ValueError:
        return False
