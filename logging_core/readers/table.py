"""Reads any table of metrics, such as those of Lightning, Keras, YOLO, timm and SB3."""

import itertools
import statistics
from collections.abc import Iterator

from explog.logging_core.errors import LogError
from explog.logging_core.logfile.entries import Damage, Entry, Event
from explog.logging_core.logfile.format import ELAPSED, STEP, is_builtin
from explog.logging_core.readers.caffe2 import arguments_above
from explog.logging_core.readers.converted import Item, convert, count_of
from explog.logging_core.readers.numbers import is_number, text_among_numbers
from explog.logging_core.readers.sheet import HEAD_LINES, Line, Sheet, column_key
from explog.logging_core.readers.steps import Row, add_times, join_passes, metrics_of

# By `column_key`, best first. A name may also follow a prefix, as in `trainer/global_step`.
_COUNTERS = (
    *("global_step", "step", "total_timesteps", "timesteps", "timestep", "total_steps"),
    *("iteration", "iterations", "iter", "itr", "steps", "update", "batch_idx", "batch"),
    *("epoch", "epochs", "episode", "round"),
)
_CLOCKS = ("time_elapsed", "elapsed_time", "elapsed")
# Each tool by the columns that give it away, with its own name for the seconds since the start.
_TOOLS = {
    "Stable-Baselines3 progress": ({"time_total_timesteps"}, None),
    "Stable-Baselines3 monitor": ({"r", "l", "t"}, "t"),
    "YOLO results": ({"epoch", "train_box_loss"}, "time"),
    "YOLO classification results": ({"epoch", "metrics_accuracy_top1"}, "time"),
    "timm summary": ({"epoch", "train_loss", "eval_top1"}, None),
}


def read(sheet: Sheet) -> Iterator[Entry]:
    header = _find_header(sheet)
    found = list(_items(sheet, header))
    rows = {line: item for line, item in found if isinstance(item, dict)}
    if not rows:
        damage = next((item for _, item in found if isinstance(item, Damage)), None)
        reason = f": {damage.reason}" if damage else ""
        raise LogError(f"{sheet.path} has no row of numbers that fits its header{reason}")
    notes = text_among_numbers(rows)
    if not sheet.lines[-1].ended and sheet.lines[-1].number in rows:
        notes.append("The last line has no line end, so its last value may be cut short.")
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    keys = set(map(column_key, names))
    tool = next((tool for tool, (marks, _) in _TOOLS.items() if marks <= keys), None)
    ordered = _in_steps(rows, names, notes)
    _set_clock(ordered, names, _TOOLS[tool][1] if tool else None, notes)
    args = arguments_above(
        [line for line in sheet.lines[:HEAD_LINES] if line.number < header.number]
    )
    start = {"start_time": args.pop("t_start")} if isinstance(args.get("t_start"), float) else {}
    items = [*ordered, *(item for line, item in found if line not in rows)]
    return convert(sheet.path, tool or "CSV table", items, args=args, notes=notes, **start)


def _find_header(sheet: Sheet) -> Line:
    """Return the fullest line of the first stretch of names that is about as wide as the table."""
    head = [line for line in sheet.lines if line.cells][:HEAD_LINES]
    widths = [_filled(line) for line in head if not _is_names(line)]
    if not widths:
        raise LogError(f"{sheet.path} has no row of numbers; it is not a log, or has no rows yet")
    typical = statistics.median(widths)
    for is_names, stretch in itertools.groupby(head, _is_names):
        header = max(stretch, key=lambda line: len(set(line.cells) - {""}))
        if is_names and 2 * _filled(header) > typical:
            return header
    above = [line for line in sheet.lines[:HEAD_LINES] if line.number < head[0].number]
    if above and len(cells := (above[-1].comment or "").split(",")) == head[0].width:
        return Line(above[-1].number, above[-1].text, [cell.strip() for cell in cells])  # NumPy's.
    raise LogError(f"{sheet.path} has no header; put a line of column names above its rows")


def _items(sheet: Sheet, header: Line) -> Iterator[tuple[int, Item]]:
    columns = _names(header)
    for line in sheet.lines:
        if line.number == header.number:
            continue
        is_above = line.number < header.number
        if line.comment is not None or (is_above and not is_number(line.cells[0])):
            yield line.number, Event("text", {"text": line.comment or line.text})
        elif is_above:
            yield line.number, sheet.damage(line, "no header above it")
        elif (row := _row(line, columns, sheet)) is not None:
            yield line.number, row
        elif _is_header(line, columns):
            columns = _names(line)
        else:
            yield line.number, sheet.damage(line, "a row without a number")


def _row(line: Line, columns: list[str], sheet: Sheet) -> Row | Damage | None:
    """Return a line's values by column, or None if there is no number among its cells."""
    values = [sheet.notation.value(cell) for cell in line.cells]
    if all(value is None or isinstance(value, str) for value in values):
        return None
    if not len(line.cells) <= len(columns) <= line.width:
        return sheet.damage(line, f"{line.width} cells under {len(columns)} columns")
    return {name: v for name, v in zip(columns, values, strict=False) if v is not None}


def _names(header: Line) -> list[str]:
    names: list[str] = []
    for place, cell in enumerate(header.cells, 1):
        name = f"user/{cell}" if is_builtin(cell) else cell or f"column {place}"
        names.append(f"{name} (column {place})" if name in names else name)
    return names


def _filled(line: Line) -> int:
    return sum(map(bool, line.cells))


def _is_names(line: Line) -> bool:
    return not any(map(is_number, line.cells))


def _is_header(line: Line, columns: list[str]) -> bool:
    """Tell whether a line is the header again, perhaps with other columns after a resume."""
    keys = set(map(column_key, line.cells))
    shared = keys & set(map(column_key, columns))
    return _filled(line) > len(columns) or (len(keys) > 1 and 2 * len(shared) >= len(keys))


def _in_steps(rows: dict[int, Row], names: list[str], notes: list[str]) -> list[Row]:
    """Give each row its step, and return them in order."""
    ordered = list(rows.values())
    candidates = (name for key in _COUNTERS for name in _named(names, key))
    counter = next((name for name in candidates if _counts(ordered, name)), None)
    if counter is None:
        notes.insert(0, "No column counts the steps, so each row is one.")
        for step, row in enumerate(ordered, 1):
            row[STEP] = step
        return ordered
    # A step is numbered by how many are done, so epoch 0 ends step 1.
    shift = int("epoch" in counter.lower() and any(row.get(counter) == 0 for row in ordered))
    notes.insert(0, f"The step is the column {counter}{', plus 1' * shift}.")
    step, unnumbered = 0, []
    for line, row in rows.items():
        if _is_count(row.get(counter)):
            step = int(row.pop(counter)) + shift
        else:
            unnumbered.append(line)
        row[STEP] = step
    if unnumbered:
        notes.append(f"{count_of(unnumbered, 'row')} without a step went to the step before.")
    epoch = next((name for name in _named(names, "epoch") if _rises(ordered, name)), "")
    if len({row[STEP] for row in ordered}) == len(ordered):  # Someone may have sorted the table.
        ordered.sort(key=lambda row: (row.get(epoch, 0), row[STEP]))
    join_passes(ordered, notes, epoch)
    return sorted(filter(None, ordered), key=lambda row: row[STEP])


def _counts(rows: list[Row], name: str) -> bool:
    """Tell whether a column is whole numbers that mostly rise from one row to the next."""
    counted = [row for row in rows if isinstance(row.get(name), int | float)]
    if 2 * len(counted) <= len(rows) or not all(_is_count(row[name]) for row in counted):
        return False
    if "step" in name.lower() or len({row[name] for row in counted}) == len(counted):
        return True
    pairs = list(itertools.pairwise(counted))
    repeats = sum(a[name] == b[name] and metrics_of(a) == metrics_of(b) for a, b in pairs)
    return 2 * (repeats + sum(a[name] > b[name] for a, b in pairs)) < len(pairs)


def _rises(rows: list[Row], name: str) -> bool:
    cells = [row.get(name, "") for row in rows]
    return not any(isinstance(cell, str) for cell in cells) and cells == sorted(cells)


def _is_count(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 2**53 and value == int(value)


def _set_clock(rows: list[Row], names: list[str], own: str | None, notes: list[str]) -> None:
    clock = next((name for key in (own, *_CLOCKS) if key for name in _named(names, key)), None)
    readings = [row for row in rows if isinstance(row.get(clock or ""), int | float)]
    if clock and readings and all(0 <= row[clock] < float("inf") for row in readings):
        for row in readings:
            row[ELAPSED] = row.pop(clock)
        add_times(rows)
        notes.append(f"The time is the column {clock}, in seconds since the start.")


def _named(names: list[str], key: str) -> list[str]:
    return [name for name in names if column_key(name.rpartition("/")[2]) == key]
