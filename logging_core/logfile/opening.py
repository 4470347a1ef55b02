"""Starts a log, or continues one. Nothing that exists is ever overwritten."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.logfile import format as fmt
from explog.logging_core.logfile.appender import Appender
from explog.logging_core.logfile.entries import Damage, Event, Rows
from explog.logging_core.logfile.info import RunInfo
from explog.logging_core.logfile.locks import Lock, writer_lock
from explog.logging_core.logfile.names import numbered, rank_path
from explog.logging_core.logfile.scanner import CUT_OFF, Scanner, encode_damage, read_start
from explog.logging_core.logfile.writer import LogWriter


@dataclass
class Progress:
    """How far a log had come when it was opened."""

    info: RunInfo = field(default_factory=RunInfo)
    elapsed: float = 0.0
    step: int = 0
    inputs: int = 0
    has_rows: bool = False
    has_timed_rows: bool = False


def open_log(path: Path, facts: dict[str, Any], append: bool) -> tuple[LogWriter, Progress]:
    """Start a segment at `path` that is described by `facts`.

    An earlier log there is continued if `append` is set, and otherwise moved aside.
    """
    lock = _lock(path, supervisor=facts.get("group", {}).get("supervisor"))
    try:
        check_ours(path)
        if append and path.exists():
            writer, progress = _resume(path, lock)
            kept = {key: value for key, value in facts.items() if key != "experiment_id"}
            event = Event("segment", kept | {"elapsed": progress.elapsed})
            writer.event(event.kind, **event.fields)
        else:
            move_aside(path)
            writer, progress = LogWriter(Appender(path), lock), Progress()
            event = Event("start", {"format": fmt.VERSION, **facts})
            writer.comment(_first_line(event.fields, writer))
    except BaseException:
        lock.release()
        raise
    progress.info.add(event)
    return writer, progress


def take_over(path: Path) -> tuple[LogWriter, Progress]:
    """Open a log whose writer has gone, in order to say how its run ended."""
    return _resume(path, _lock(path))


def check_folder(folder: Path) -> None:
    """Create the folder for a log, and refuse one that could not hold it."""
    remedy = "choose another folder for the log"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create {folder} ({error.strerror}); {remedy}") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"{folder} is not writable; {remedy}")


def check_ours(path: Path) -> None:
    """Refuse a path that holds anything but a log."""
    if os.path.lexists(path) and (not path.is_file() or read_start(path) is None):
        raise UsageError(
            f"{path} exists and is not an explog log (is output redirected to it?); "
            f"move it or choose another name"
        )


def move_aside(path: Path) -> None:
    """Rename the log at `path`, if there is one, after its experiment id."""
    if (start := read_start(path)) is None:
        return
    rank = start.fields.get("rank", 0)
    stem = Path(str(start.fields.get("experiment_id"))).name
    targets = (rank_path(path.with_name(f"{name}.log"), rank) for name in numbered(stem, "-"))
    target = next(target for target in targets if not os.path.lexists(target))
    path.rename(target)
    if rank == 0:
        say(f"moved the earlier {path.name} to {target.name}")


def in_use(path: Path) -> UsageError:
    return UsageError(f"{path} belongs to a run that is still going; choose another name")


def _lock(path: Path, **notes: Any) -> Lock:
    lock = writer_lock(path)
    if not lock.acquire(**notes):
        raise in_use(path)
    return lock


def _first_line(fields: dict[str, Any], writer: LogWriter) -> bytes:
    line = fmt.encode_event(fields)
    if len(line) <= fmt.MAX_RECORD_BYTES:
        return line
    writer.refuse("runtime_args", f"a line has at most {fmt.MAX_RECORD_BYTES >> 20} MB")
    return fmt.encode_event(fields | {"args": {}})


def _resume(path: Path, lock: Lock) -> tuple[LogWriter, Progress]:
    scanner, progress, ragged = Scanner(path), Progress(), False
    with path.open("rb") as file:
        for entry in scanner.read(file):
            if isinstance(entry, Event):
                progress.info.add(entry)
                progress.elapsed = max(progress.elapsed, entry.fields.get("elapsed") or 0.0)
            elif isinstance(entry, Rows):
                _advance(progress, entry)
                ragged |= entry.columns is not scanner.columns
            else:
                ragged = True
    appender = Appender(path, scanner.offset)
    writer = LogWriter(appender, lock, scanner.columns, ragged or scanner.header_count > 1)
    if scanner.tail:
        # A torn row would fuse with the next one, so its bytes move into a comment.
        writer.comment(encode_damage(Damage(CUT_OFF, scanner.tail)))
    return writer, progress


def _advance(progress: Progress, rows: Rows) -> None:
    """Take the counts from the last timed row, or from the last row where none is timed."""
    records = reversed(rows.records())
    whole = (row for row in map(rows.decode_record, records) if not isinstance(row, Damage))
    for index, row in enumerate(whole):
        progress.has_rows = True
        progress.elapsed = max(progress.elapsed, float(row.get(fmt.ELAPSED, 0.0)))
        timed = fmt.TIME in row
        if timed or (index == 0 and not progress.has_timed_rows):
            progress.step = int(row.get(fmt.STEP, progress.step))
        if timed:
            progress.has_timed_rows = True
            progress.inputs = int(row.get(fmt.TOTAL_INPUTS, progress.inputs))
            return
