"""The records of a TensorBoard file: a length, its checksum, the data, and the data's checksum.

TensorBoard's own code computes checksums in Python and is far slower.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import google_crc32c

from explog.logging_core.log.entries import CUT_OFF, Damage, Entry

_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_HEAD_BYTES = _LENGTH.size + _CHECKSUM.size
_MASK = 0xA282EAD8


def record(data: bytes) -> bytes:
    return _head(len(data)) + data + _checksum(data)


def read(path: Path, damage: list[Entry]) -> Iterator[bytes]:
    """Yield the data of each sound record, and add the others to `damage`."""
    with path.open("rb") as file:
        while head := file.read(_HEAD_BYTES):
            length = _LENGTH.unpack_from(head)[0] if len(head) == _HEAD_BYTES else 0
            if len(head) == _HEAD_BYTES and head != _head(length):
                damage.append(Damage(f"corrupt, as is all of {path.name} from there on", b""))
                return
            data = file.read(length)
            if len(checksum := file.read(_CHECKSUM.size)) < _CHECKSUM.size:
                damage.append(Damage(CUT_OFF, b""))
            elif checksum != _checksum(data):
                damage.append(Damage(f"corrupt, in {path.name}", b""))
            else:
                yield data


def events(path: Path, damage: list[Entry]) -> Iterator[Any]:
    """Do as `read`, but yield TensorBoard's events."""
    from google.protobuf.message import DecodeError  # Protocol buffers are slow to import.
    from tensorboard.compat.proto import event_pb2

    for data in read(path, damage):
        try:
            yield event_pb2.Event.FromString(data)
        except DecodeError:
            damage.append(Damage(f"not an event, in {path.name}", b""))


@lru_cache
def _head(length: int) -> bytes:
    return _LENGTH.pack(length) + _checksum(_LENGTH.pack(length))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF)
