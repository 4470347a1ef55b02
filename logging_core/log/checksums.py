"""Knows a file again, whatever its name has become, from a small part of its bytes."""

import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from explog.logging_core.log.events import Checkpoint

# torch's files end with the checksums of all their parts, so the end is enough to identify one.
_END_BYTES = 65_536
# A safetensors file has none, and may end with frozen weights. So a bit of each tensor is read.
_TENSOR_BYTES, _MAX_TENSORS, _MAX_HEADER_BYTES = 256, 1024, 2**24


def identify(path: str) -> Checkpoint | None:
    """Return the size and checksums of a file, or of a distributed checkpoint's folder."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):  # Reading a pipe would take the script's data.
            with open(path, "rb") as file:
                return _identify(file)
        if os.path.isfile(index := os.path.join(path, ".metadata")) and (found := identify(index)):
            return found | {"bytes": sum(part.stat().st_size for part in os.scandir(path))}
    return None


def identify_bytes(data: bytes) -> Checkpoint:
    return _identify(io.BytesIO(data))


def alike(path: str, known: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Return those of the known checkpoints whose content is now at `path`."""
    found = identify(path) or {}
    if os.path.isdir(path):  # The script may have added files of its own.
        found.pop("bytes", None)
    return [each for each in known if is_same(found, each)]


def is_same(found: Checkpoint, saved: Checkpoint) -> bool:
    """Compare what both have. Earlier releases took no checksum of the tensors."""
    has_checksums = "checksum" in found and "checksum" in saved
    return has_checksums and all(saved.get(key, value) == value for key, value in found.items())


def _identify(file: BinaryIO) -> Checkpoint:
    size = file.seek(0, os.SEEK_END)
    found = Checkpoint(bytes=size, checksum=_checksum(file, [size - _END_BYTES], _END_BYTES))
    with suppress(ValueError, TypeError, LookupError, AttributeError):  # It is no safetensors file.
        if middles := sorted(_middles_of_tensors(file)):
            some = middles[:: len(middles) // _MAX_TENSORS + 1]
            found["tensors_checksum"] = _checksum(file, some, _TENSOR_BYTES)
    return found


def _middles_of_tensors(file: BinaryIO) -> Iterator[int]:
    file.seek(0)
    if (length := int.from_bytes(file.read(8), "little")) <= _MAX_HEADER_BYTES:
        for name, tensor in json.loads(file.read(length)).items():
            if name != "__metadata__":
                yield 8 + length + (sum(tensor["data_offsets"]) - _TENSOR_BYTES) // 2


def _checksum(file: BinaryIO, starts: Iterable[int], length: int) -> int:
    checksum = 0
    for start in starts:
        file.seek(max(start, 0))
        checksum = zlib.crc32(file.read(length), checksum)
    return checksum
