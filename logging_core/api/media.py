"""`explog.Image`, `Histogram`, `Text` and `Table`, which `explog.log` takes as values.

Each copies what it is given, and never raises: one that is unfit is refused when it is logged.
They need neither NumPy nor PIL, and use only the operations that tensors and arrays share.
"""

import io
import math
import os
import re
import struct
import sys
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from ctypes import string_at
from functools import partial
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

from explog.logging_core import masking
from explog.logging_core.dynamo import with_dynamo_off
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import describe, muted, raise_if_signalled
from explog.logging_core.log.format import MAX_TEXT_LENGTH
from explog.logging_core.log.values import Content, plain_number

MAX_BINS = 64
MAX_PIXELS = 2**25
MAX_FILE_BYTES = 2**26
MAX_ROWS, MAX_COLUMNS, MAX_TABLE_LENGTH = 1000, 100, 1_000_000
_MAX_CAPTION_LENGTH = 1000

_SIGNATURES = {
    "png": rb"\x89PNG",
    "jpg": rb"\xff\xd8\xff",
    "gif": rb"GIF8",
    "webp": rb"RIFF....WEBP",
    "pdf": rb"%PDF-",
    "svg": rb"\s*(?:<[?!][^>]*>\s*)*<svg",
}
_COLOR_TYPES = {1: 0, 3: 2, 4: 6}
"""PNG's number for grey, RGB and RGBA, by their channels."""
# As in torchvision's `make_grid`.
_GRID_COLUMNS, _GRID_PADDING = 8, 2
# A model's output overshoots its range a little, and is clipped as torchvision clips it.
_OVERSHOOT = 0.25
# Values that stay below this are no 8-bit levels, but classes or normalized data.
_DARKEST_WHITE = 32


class _Given(Content):
    @with_dynamo_off
    def _take(self, caption: object, *args: Any) -> None:
        try:
            with muted:
                if caption is not None:
                    self.caption = _text(caption, _MAX_CAPTION_LENGTH)
                self._convert(*args)
        except Exception as error:  # noqa: BLE001 - the script's objects may raise anything
            raise_if_signalled(error)
            self.problem = str(error) if isinstance(error, UsageError) else describe(error)

    def _convert(self, *args: Any) -> None:
        raise NotImplementedError


class Image(_Given):
    """A picture: a tensor, an array, a PIL image, a matplotlib figure, a path, or a file's bytes.

    Channels may come first or last, and a batch or a list becomes a grid. `value_range` gives the
    values of black and white. By default they are the first of 0 to 1, -1 to 1 and 0 to 255 that
    fits, or else the lowest and the highest value.
    """

    kind = "image"

    def __init__(
        self,
        data: Any,
        caption: str | None = None,
        *,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        self._data: bytes | partial[bytes] = b""
        self._take(caption, data, value_range)

    def picture(self) -> bytes:
        # Compressing waits until here, since most items of a thinned series are never written.
        if not isinstance(self._data, bytes):
            self._data = self._data()
        return self._data

    def _convert(self, *args: Any) -> None:
        data, value_range = args
        if hasattr(data, "get_figure"):  # Axes, as seaborn and pandas return them.
            data = data.figure
        if isinstance(data, str | os.PathLike):
            self.source = Path(data).absolute()
            if not self.source.is_file():  # Reading a pipe would take the script's data.
                raise UsageError(f"there is no file {data}")
            with self.source.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        elif hasattr(data, "savefig"):
            data.savefig(buffer := io.BytesIO(), format="png")
            data = buffer.getvalue()
        elif _is_pil(data) and data.mode not in ("F", "I"):  # These two have no fixed range.
            is_for_png = data.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
            (data if is_for_png else data.convert("RGB")).save(buffer := io.BytesIO(), "PNG")
            data = buffer.getvalue()
        if not isinstance(data, bytes):
            self._data = _encoder(_on_host(data), value_range)
            return
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"a picture's file has at most {MAX_FILE_BYTES >> 20} MB")
        formats = (name for name, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL))
        self._data, self.format = data, next(formats, "")
        if not self.format:
            raise UsageError("the file is no PNG, JPEG, GIF, WebP, SVG or PDF")


class Histogram(_Given):
    """The distribution of the finite numbers in a tensor, an array or a list, in 64 bins."""

    kind = "histogram"

    def __init__(self, values: Any, caption: str | None = None) -> None:
        self._take(caption, values)

    def _convert(self, *args: Any) -> None:
        numbers = _on_host(args[0]) if hasattr(args[0], "shape") else _as_array(args[0])
        if isinstance(numbers, list):
            numbers = [number for number in numbers if math.isfinite(number)]
        else:
            numbers = _as_floats(numbers, "float64").reshape(-1)
            numbers = numbers[abs(numbers) < math.inf]
        if not len(numbers):
            raise UsageError("a histogram needs at least one finite number")
        is_list = isinstance(numbers, list)
        low, high = (min(numbers), max(numbers)) if is_list else _extremes(numbers)
        if not (width := high / MAX_BINS - low / MAX_BINS):
            self.value = {"edges": [low - 0.5, high + 0.5], "counts": [len(numbers)]}
            return
        if is_list:
            counts = [0] * (MAX_BINS + 1)
            for number in numbers:
                counts[int(min((number - low) / width, MAX_BINS))] += 1
        else:
            bins = _cast(((numbers - low) / width).clip(0, MAX_BINS), "int64")
            counts = _library(bins).bincount(bins, minlength=MAX_BINS + 1).tolist()
        counts[MAX_BINS - 1] += counts[MAX_BINS]  # The last bin has both of its edges.
        self.value = {"edges": _even_edges(low, high), "counts": counts[:MAX_BINS]}


class Binned(_Given):
    """A histogram that another logger has counted."""

    kind = "histogram"

    def __init__(self, edges: Iterable[float], counts: Iterable[float]) -> None:
        self._take(None, edges, counts)

    def _convert(self, *args: Any) -> None:
        edges, counts = ([float(number) for number in numbers] for numbers in args)
        if not (counts and len(edges) == len(counts) + 1 and math.isfinite(sum(edges + counts))):
            raise UsageError("a histogram needs finite counts, and one more edge than counts")
        if len(counts) > MAX_BINS:
            totals = [0.0, *accumulate(counts)]

            def below(edge: float) -> int:
                at = min(bisect_right(edges, edge), len(counts)) - 1
                width = edges[at + 1] - edges[at]
                return round(totals[at] + counts[at] * ((edge - edges[at]) / width if width else 1))

            even = _even_edges(edges[0], edges[-1])
            so_far = [0, *map(below, even[1:-1]), round(totals[-1])]
            edges, counts = even, [float(high - low) for low, high in pairwise(so_far)]
        self.value = {"edges": edges, "counts": [int(n) if n.is_integer() else n for n in counts]}


class Text(_Given):
    """A text that is read as a whole, such as a sample of a language model."""

    kind = "text"

    def __init__(self, text: str, caption: str | None = None) -> None:
        self._take(caption, text)

    def _convert(self, *args: Any) -> None:
        self.value = _text(args[0], MAX_TEXT_LENGTH)


class Table(_Given):
    """A short table: the names of its columns, and rows of numbers and text, as lists or dicts."""

    kind = "table"

    def __init__(
        self, columns: Iterable[str], rows: Iterable[Any], caption: str | None = None
    ) -> None:
        self._take(caption, columns, rows)

    def _convert(self, *args: Any) -> None:
        keys, rows, length = list(args[0]), list[list[Any]](), 0
        if not 0 < len(keys) <= MAX_COLUMNS:
            raise UsageError(f"a table has 1 to {MAX_COLUMNS} columns, not {len(keys):,}")
        columns = [_text(key, _MAX_CAPTION_LENGTH) for key in keys]
        given = args[1].itertuples(index=False) if hasattr(args[1], "itertuples") else args[1]
        for row in islice(given, MAX_ROWS + 1):
            if len(rows) == MAX_ROWS or length > MAX_TABLE_LENGTH:
                self.caption = f"{self.caption or ''} (the first {len(rows):,} rows)".strip()
                break
            cells = [row.get(key) for key in keys] if isinstance(row, Mapping) else list(row)
            if len(cells) != len(keys):
                raise UsageError(f"row {len(rows) + 1} has {len(cells)} of {len(keys)} cells")
            rows.append(list(map(_cell, columns, cells)))
            length += sum(len(str(cell)) for cell in rows[-1])
        self.value = {"columns": columns, "rows": rows}


def _text(value: object, limit: int) -> str:
    # A secret that the cut would divide is masked first.
    text = masking.scrub(str(value)[: 2 * limit + 1000])
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _cell(column: str, value: Any) -> str | float | None:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return masking.MASK if masking.is_secret(column, value) else _text(value, MAX_TEXT_LENGTH)
    if (number := plain_number(value)) is not None:
        return number if abs(number) <= sys.float_info.max else str(number)
    is_plain = isinstance(value, list | tuple | dict | os.PathLike) or hasattr(value, "isoformat")
    return _text(value, MAX_TEXT_LENGTH) if is_plain else f"<{type(value).__name__}>"


def _even_edges(low: float, high: float) -> list[float]:
    """Return the edges of equal bins, with no more digits than tell them apart well."""
    width = high / MAX_BINS - low / MAX_BINS
    digits = 3 - math.floor(math.log10(width)) if width else 17
    inner = (low / MAX_BINS * (MAX_BINS - n) + high / MAX_BINS * n for n in range(1, MAX_BINS))
    return [low, *(min(max(round(edge, digits), low), high) for edge in inner), high]


# Tensors and arrays.


def _is_pil(data: Any) -> bool:
    return hasattr(data, "getbands")


def _is_tensor(data: Any) -> bool:
    return hasattr(type(data), "is_cuda")


def _library(data: Any) -> Any:
    return sys.modules["torch" if _is_tensor(data) else "numpy"]


def _on_host(data: Any) -> Any:
    """Return a tensor on the CPU, or an array. It may share its memory with `data`."""
    if _is_tensor(data):
        if data.is_cuda and _library(data).cuda.is_current_stream_capturing():
            raise UsageError("the GPU cannot be read during the capture of a CUDA graph")
        if hasattr(data, "to_local"):  # To gather it, every rank would have to call.
            raise UsageError("a DTensor is spread over ranks; pass its full_tensor()")
        return data.detach().cpu()
    if isinstance(data, list | tuple) and data and (_is_pil(data[0]) or hasattr(data[0], "shape")):
        parts = [_on_host(part.convert("RGB") if _is_pil(part) else part) for part in data]
        if len({tuple(part.shape) for part in parts}) > 1:
            raise UsageError("the pictures of one grid must have one size")
        return _library(parts[0]).stack(parts)
    is_nested = isinstance(data, list | tuple)
    if is_nested and "numpy" not in sys.modules and "torch" in sys.modules:
        return sys.modules["torch"].tensor(data)
    if is_nested or hasattr(data, "__array__") or _is_pil(data):
        import numpy

        return numpy.asarray(data)
    raise UsageError(
        f"a picture is a tensor, an array, a PIL image, a figure or a path, "
        f"not this {type(data).__name__}"
    )


def _as_array(values: Iterable[Any]) -> Any:
    """Return numbers as a list, and several tensors, such as a model's parameters, as one."""
    parts = list(values)
    if parts and hasattr(parts[0], "shape"):
        parts = [_as_floats(_on_host(part), "float64").reshape(-1) for part in parts]
        return _library(parts[0]).concatenate(parts)
    return _on_host(parts) if parts and isinstance(parts[0], list) else list(map(float, parts))


def _cast(data: Any, dtype: str) -> Any:
    return data.to(getattr(_library(data), dtype)) if _is_tensor(data) else data.astype(dtype)


def _as_floats(data: Any, dtype: str) -> Any:
    if not re.search("float|int|bool", str(getattr(data.dtype, "name", data.dtype))):
        raise UsageError(f"it needs real numbers, not {data.dtype}")
    return _cast(data, dtype)


def _extremes(data: Any) -> tuple[float, float]:
    return float(data.min()), float(data.max())


def _encoder(data: Any, value_range: Sequence[float] | None) -> "partial[bytes]":
    """Take a copy of the pixels, and return what makes a PNG of them."""
    shape = tuple(data.shape)
    if not 2 <= len(shape) <= 4 or 0 in shape:
        raise UsageError(f"a picture has a height and a width, and this has the shape {shape}")
    is_first, is_last = (len(shape) > 2 and shape[at] in _COLOR_TYPES for at in (-3, -1))
    if is_last and not (is_first and _is_tensor(data)):
        data = data.reshape(-1, *shape[-3:])
    elif is_first:
        data = _library(data).moveaxis(data.reshape(-1, *shape[-3:]), 1, 3)
    elif len(shape) < 4:
        data = data.reshape(-1, *shape[-2:], 1)
    else:
        raise UsageError(f"a picture has 1, 3 or 4 channels, and this has the shape {shape}")
    if math.prod(data.shape[:3]) > MAX_PIXELS:
        raise UsageError(f"a picture has at most {MAX_PIXELS:,} pixels, and this is {shape}")
    if value_range is not None or not str(data.dtype).endswith("uint8"):
        data = _levels(_as_floats(data, "float32"), value_range)
    if _is_tensor(data):
        data = data.contiguous()
    pixels = string_at(data.data_ptr(), data.numel()) if _is_tensor(data) else data.tobytes()
    return partial(_png, pixels, *data.shape)


def _levels(data: Any, value_range: Sequence[float] | None) -> Any:
    """Return values as levels from 0 to 255. NaN is black."""
    if value_range is None:
        finite = data[abs(data) < math.inf]
        value_range = _usual_range(*_extremes(finite)) if len(finite) else (0, 1)
    low, high = map(float, value_range)
    if not low < high:
        raise UsageError(f"value_range goes from black up to white, not from {low} to {high}")
    data = _library(data).nan_to_num(data.clip(low, high), nan=low)
    return _cast(((data - low) / (high - low) * 255 + 0.5).clip(0, 255), "uint8")


def _usual_range(low: float, high: float) -> tuple[float, float]:
    if high <= 1 + _OVERSHOOT and low >= -1 - _OVERSHOOT:
        return (0, 1) if low >= -_OVERSHOOT else (-1, 1)
    if low >= 0 and (high >= _DARKEST_WHITE or low == high) and high < 256:
        return 0, 255
    return (low, high) if low < high else (0, 1)


def _png(pixels: bytes, count: int, height: int, width: int, channels: int) -> bytes:
    """Encode pictures that lie one after another, as a grid if there are several."""
    size = width * channels
    lines = [pixels[at : at + size] for at in range(0, len(pixels), size)]
    if count > 1:
        across = min(count, max(_GRID_COLUMNS, math.isqrt(count)))
        gap, width = bytes(_GRID_PADDING * channels), (width + _GRID_PADDING) * across
        width += _GRID_PADDING
        tiles, lines = lines, [b""] * _GRID_PADDING
        for top in range(0, len(tiles), across * height):
            band = tiles[top : top + across * height]
            lines += [gap + gap.join(band[y::height]) for y in range(height)]
            lines += [b""] * _GRID_PADDING
    data = b"".join(b"\0" + line.ljust(width * channels, b"\0") for line in lines)
    header = struct.pack(">IIBBBBB", width, len(lines), 8, _COLOR_TYPES[channels], 0, 0, 0)
    # The default level takes three times as long, for a tenth fewer bytes.
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(data, 1), b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
