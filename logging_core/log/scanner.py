"""Splits the bytes of a format 1 log into entries."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from explog.logging_core.errors import LogError
from explog.logging_core.log import format as fmt
from explog.logging_core.log.entries import Damage, Entry, Event, Rows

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

    def read(self, file: BinaryIO, stop_at_hole: bool = False) -> Iterator[Entry]:
        """Yield the entries from `offset` to the end of `file`, or to its first NUL byte."""
        size = CHUNK_BYTES
        while True:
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
