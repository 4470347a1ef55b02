"""The names, limits and spelling of log format 1. See docs/log-format.md."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from explog.logging_core.names import RESOURCE_PREFIX, TIMER_PREFIX

VERSION = 1

Value = int | float | str

TIME = "time_spent"
ELAPSED = "cumulative_time_spent"
INPUTS = "input_count"
TOTAL_INPUTS = "cumulative_input_count"
STEP = "cumulative_batch_count"
RATE = "inputs_per_sec"
FIXED_COLUMNS = (TIME, ELAPSED, INPUTS, TOTAL_INPUTS, STEP, RATE)
TOKENS = "token_count"
COUNTS = (INPUTS, TOTAL_INPUTS, TOKENS)
"""Whole numbers, which add up over ranks."""
CAPTURED_LOSS = re.compile(r"loss(?:_\d+)?")
GPU_LEAD, GPU_IDLE, GPU_SYNC = "sys/gpu_lead", "sys/gpu_idle", "sys/gpu_sync"
"""A step's seconds: by which the host ran ahead at most, and that each waited for the other."""
GPU_MEMORY = ("sys/gpu_allocated_bytes", "sys/gpu_memory_bytes", "sys/gpu_peak_bytes")

PHASES = ("data", "forward", "loss", "backward", "optimizer", "eval", "checkpoint", "other")
GRAPH_PHASE = "graph"
"""The replay of a CUDA graph, which holds the forward and backward passes themselves."""
_PHASE_OF_COLUMN = {f"time_{phase}": phase for phase in PHASES}

MAX_COLUMNS = 4096
SPARE_COLUMNS = 64
"""Beyond `MAX_COLUMNS`, for a loss or a phase that comes when the log is full."""
FEW_COLUMNS = 128
"""Up to here, naming every column in each header and filling each row costs next to nothing."""
MAX_KEY_LENGTH = 2000
MAX_TEXT_LENGTH = 100_000
MAX_NESTING = 16
# The writer's arguments stay within this, with the event and its `args` around them.
_MAX_EVENT_DEPTH = MAX_NESTING + 2
MAX_RECORD_BYTES = 16 * 2**20
LINE_LIMIT = f"a line has at most {MAX_RECORD_BYTES >> 20} MB"

# How line 1 begins, and how a header line does.
SIGNATURE = b'# {"format":'
HEADER_START = TIME.encode() + b","

_NEEDS_MARK = ("=", "+", "-", "@", "\t", "\r", "'")
_NOT_CSV = re.compile("[\0\ud800-\udfff]")
_NEEDS_QUOTES = re.compile(r'[,"#\r\n]|^\s|\s$')
_CELL = re.compile(rb',("[^"]*(?:""[^"]*)*"(?=,|\Z)|[^,]*)')


def phase_column(phase: str) -> str:
    """Return the column of a built-in phase, or of a user's timer."""
    return f"time_{phase}" if phase in PHASES else f"phase/{phase}"


def column_phase(column: str) -> str | None:
    """Return the phase that a column times, if it times one."""
    return column[6:] if column.startswith("phase/") else _PHASE_OF_COLUMN.get(column)


def is_builtin(column: str) -> bool:
    """Tell whether explog alone fills a column of this name."""
    return column in FIXED_COLUMNS or column_phase(column) is not None


def is_metric(column: str) -> bool:
    """Tell whether a column says something about the model, rather than about time or machine."""
    is_measured = column == TOKENS or column.startswith((TIMER_PREFIX, RESOURCE_PREFIX))
    return not (is_measured or is_builtin(column))


def is_amount(column: str) -> bool:
    """Tell whether a column holds seconds or items that belong to its row alone."""
    is_time = column.startswith(TIMER_PREFIX) or column_phase(column) is not None
    return is_time or column in (TIME, INPUTS, TOKENS)


def ordered_columns(columns: Iterable[str]) -> tuple[str, ...]:
    """Put the fixed columns first, then the phases, then the values in the order given."""
    names = dict.fromkeys(columns)
    phases = [name for name in names if column_phase(name) is not None]
    ordered = [*FIXED_COLUMNS, *(_PHASE_OF_COLUMN if phases else ()), *phases, *names]
    return tuple(dict.fromkeys(ordered))


def encode_header(columns: Iterable[str]) -> bytes:
    names = (escape(name, mark=not name) for name in columns)
    return b",".join(_quote(n) if _NEEDS_QUOTES.search(n) else n.encode() for n in names) + b"\n"


def encode_row(cells: Iterable[Value | None]) -> bytes:
    # Each result of orjson holds kilobytes of memory, so it is copied before the next is made.
    return b"".join([_encode_cell(cell) + b"," for cell in cells])[:-1] + b"\n"


def encode_event(fields: Mapping[str, Any]) -> bytes:
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
    return b"# %b\n" % text.encode(errors="backslashreplace")


def decode_event(text: str | bytes) -> dict[str, Any]:
    """Return the fields of a JSON comment. Values are cut off at a depth that any code can walk."""
    fields: dict[str, Any] = json.loads(text)
    level: list[Any] = [fields]
    for _ in range(_MAX_EVENT_DEPTH):
        items = (item for v in level for item in (v.values() if isinstance(v, dict) else v))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return fields
    for value in level:
        value.clear()
    notes = fields.get("notes")
    note = f"Arguments nest at most {MAX_NESTING} deep; what lies deeper is left out."
    return fields | {"notes": [*(notes if isinstance(notes, list) else ()), note]}


def encode_text(text: str) -> bytes:
    """Return free text as comment lines, none of which can be taken for an event."""
    lines = (escape(line, mark=line.startswith("{")) for line in text.splitlines() or [""])
    return "".join(f"# {line}\n" for line in lines).encode()


def split_cells(record: bytes) -> list[bytes]:
    """Split a record, without its line end, into cells that keep their quotes."""
    return _CELL.findall(b"," + record) if b'"' in record else record.split(b",")


def decode_header(line: bytes) -> tuple[str, ...]:
    line = line.rstrip(b"\r\n")
    if b'"' in line or b"'" in line:
        return tuple(unescape(_unquote(cell)) for cell in split_cells(line))
    return tuple(line.decode(errors="replace").split(","))


def decode_cell(cell: bytes) -> Value:
    """Return the value of a cell that is not empty."""
    text = _unquote(cell)
    number = parse_number(text)
    return unescape(text) if number is None else number


def parse_number(text: str) -> int | float | None:
    if "_" in text:  # Python alone reads 1_0 as a number.
        return None
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        return None


def unescape(text: str) -> str:
    """Remove the mark that keeps text from being read as a formula or a number."""
    if text.startswith("'\\"):
        try:
            return str(json.loads(text[2:]))
        except ValueError:
            return text
    return text.removeprefix("'")


def encodable(text: str) -> str:
    """Spell out the lone surrogates that undecodable file names leave in text."""
    return text.encode(errors="backslashreplace").decode()


def printable(value: object) -> str:
    """Return text from a log with every control character spelled out, and so harmless."""
    if (text := str(value)).isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escape(text: str, mark: bool) -> str:
    """Lead with `'` if `mark` is set, or if a spreadsheet would take the text for a formula."""
    if _NOT_CSV.search(text):
        return "'\\" + json.dumps(text)
    return f"'{text}" if mark or text.startswith(_NEEDS_MARK) else text


def _encode_cell(value: Value | None) -> bytes:
    if value is None:
        return b""
    if isinstance(value, str):
        # Text is always quoted, so that a line without quotes is known to hold only numbers.
        return _quote(escape(value, mark=not value or parse_number(value) is not None))
    if isinstance(value, float) and math.isfinite(value):
        return dumps(float(value))
    return str(value).encode()


def _quote(text: str) -> bytes:
    return b'"%b"' % text.replace('"', '""').encode()


def _unquote(cell: bytes) -> str:
    text = cell.decode(errors="replace")
    return text[1:-1].replace('""', '"') if text.startswith('"') else text


class _Fragment:
    """This and `_dumps` stand in for orjson where the script's environment lacks it."""

    def __init__(self, contents: bytes) -> None:
        self.contents = contents


def _dumps(value: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """Do as orjson for a number or a row. A cell that is no finite number becomes `null`."""

    def cell(item: Any) -> str:
        if type(item) is float:
            return repr(item) if math.isfinite(item) else "null"
        if type(item) is int:
            return repr(item) if -(2**63) <= item < 2**64 else "null"
        return item.contents.decode() if type(item) is _Fragment else "null"

    is_row = isinstance(value, list | tuple)
    return (f"[{','.join(map(cell, value))}]" if is_row else cell(value)).encode()


if TYPE_CHECKING:
    from orjson import Fragment as Fragment
    from orjson import dumps as dumps
    from orjson import loads as loads
else:
    try:
        from orjson import Fragment, dumps, loads
    except ImportError:
        Fragment, dumps, loads = _Fragment, _dumps, json.loads
