"""Reads a text file in blocks of whole lines, as UTF-8 with Unix line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from explog.logging_core.errors import LogError

BLOCK_BYTES = 2**20
_HEAD_BYTES = 4096
# A quoted cell may hold line ends. A quote that stays open for longer than this is a stray one.
_QUOTED_LINES = 100
_CONTROL = re.compile("[\0-\x07\x0e-\x19\x1c-\x1f]")
_LONE_RETURN = re.compile(rb"\r(?!\n)")
_CODE_FENCE = re.compile(rb"^```\w*$", re.MULTILINE)
_ENCODINGS = {
    rb"\xff\xfe\0\0": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"(?:[^\0]\0){8}": "utf-16-le",
    rb"(?:\0[^\0]){8}": "utf-16-be",
}


def read_blocks(path: Path) -> Iterator[bytes]:
    """Yield the file's content. Only the last block may lack its line end."""
    with _open_as_bytes(path) as file:
        while block := file.read(BLOCK_BYTES) + file.readline():
            if b'"' in block and block.count(b'"') % 2:
                block += _up_to_closing_quote(file)
            if not block.isascii():
                block = _as_utf8(block)
            if b"\r" in block:
                block = _LONE_RETURN.sub(b"\n", block).replace(b"\r", b"")
            yield _CODE_FENCE.sub(b"", block) if b"`" in block else block


def read_lines(path: Path) -> Iterator[str]:
    """Yield the file's lines without their ends."""
    for block in read_blocks(path):
        yield from block.decode().removesuffix("\n").split("\n")


def _open_as_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    encoding = next((name for start, name in _ENCODINGS.items() if re.match(start, head)), None)
    # A log may hold NUL bytes where a crash left a hole, but it does not begin with one.
    sample = re.sub("(?<=\n)\0+", "", head.decode(encoding or "utf-8", errors="ignore"))
    if len(_CONTROL.findall(sample)) * 20 > len(sample):
        raise LogError(f"{path} is a binary file, not a log; unpack it if it is an archive")
    if encoding is None:
        return path.open("rb")
    return io.BytesIO(path.read_bytes().decode(encoding, errors="replace").encode())


def _up_to_closing_quote(file: BinaryIO) -> bytes:
    lines = [file.readline()]
    while lines[-1].count(b'"') % 2 == 0 and len(lines) < _QUOTED_LINES:
        lines.append(file.readline())
    return b"".join(lines)


def _as_utf8(block: bytes) -> bytes:
    try:
        block.decode()
    except UnicodeDecodeError:  # What Excel writes as plain "CSV".
        return block.decode("cp1252", errors="replace").encode()
    return block.replace(codecs.BOM_UTF8, b"")
