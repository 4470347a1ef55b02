"""Knows checkpoints and data again from a small part of their bytes."""

import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import BinaryIO

from explog.logging_core.log.events import Checkpoint, Data

# torch's files end with the checksums of all their parts, so the end is enough to identify one.
_END_BYTES = 65_536
# A safetensors file has none, and may end with frozen weights. So a bit of each tensor is read.
_TENSOR_BYTES, _MAX_TENSORS, _MAX_HEADER_BYTES = 256, 1024, 2**24
# Of a data file or folder, so many entries are listed, and so many bytes read from so many files.
_MAX_ENTRIES, _DATA_BYTES, _MAX_READ_FILES = 2000, 2**23, 32
_PARTS_OF_A_FILE = 8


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
    found, is_folder = identify(path) or {}, os.path.isdir(path)
    return [each for each in known if is_same(found, each, is_folder)]


def is_same(found: Checkpoint, saved: Checkpoint, is_folder: bool) -> bool:
    """Compare what both have. To a folder, the script may have added files of its own."""
    keys = found.keys() & saved.keys() - {"bytes" * is_folder}
    return "checksum" in keys and all(found.get(key) == saved.get(key) for key in keys)


def describe_data(path: str) -> Data:
    """Return what tells whether a file or folder has changed. Its size does not set the cost."""
    files, modified, is_listed = (
        _files_in(path) if os.path.isdir(path) else ({"": os.stat(path)}, 0.0, True)
    )
    share = _DATA_BYTES // len(files) if 0 < len(files) <= _MAX_READ_FILES else 0
    checksum = zlib.crc32(ascii([(name, each.st_size) for name, each in files.items()]).encode())
    for name, state in files.items() if share else ():
        part = share // _PARTS_OF_A_FILE
        stride = max((state.st_size - part) / (_PARTS_OF_A_FILE - 1), part)
        with open(os.path.join(path, name) if name else path, "rb") as file:
            starts = (round(index * stride) for index in range(_PARTS_OF_A_FILE))
            checksum = _checksum(file, starts, part, checksum)
    sizes = [state.st_size for state in files.values()]
    return Data(
        bytes=sum(sizes) if is_listed else None,
        checksum=checksum,
        is_whole=is_listed and max(sizes, default=0) <= share - share % _PARTS_OF_A_FILE,
        modified=max([modified, *(state.st_mtime for state in files.values())]),
    )


def _files_in(top: str) -> tuple[dict[str, os.stat_result], float, bool]:
    """Return the nearest files, when any folder last gained or lost one, and if those are all."""
    files, folders, room, modified, is_listed = {}, [top], _MAX_ENTRIES, 0.0, True
    for folder in folders:
        modified = max(modified, os.stat(folder).st_mtime)
        if room <= 0:
            is_listed = False
            continue
        with os.scandir(folder) as listing:
            entries = list(islice(listing, room + 1))
        if (room := room - len(entries)) < 0:  # Which of them come first is up to the file system.
            is_listed = False
            continue
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith((".", "__pycache__")):
                continue
            if entry.is_dir():
                folders.append(entry.path)
            elif entry.is_file():
                files[os.path.relpath(entry.path, top)] = entry.stat()
    return files, modified, is_listed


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


def _checksum(file: BinaryIO, starts: Iterable[int], length: int, checksum: int = 0) -> int:
    for start in starts:
        file.seek(max(start, 0))
        checksum = zlib.crc32(file.read(length), checksum)
    return checksum
