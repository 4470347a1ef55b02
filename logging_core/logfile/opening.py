"""Starts a log, or continues one. Nothing that exists is ever overwritten."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
from explog.logging_core.logfile.rewrite import draft_path
from explog.logging_core.logfile.scanner import CUT_OFF, Scanner, encode_damage, start_of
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
    with _locked(path, supervisor=facts.get("supervisor")) as lock:
        check_ours(path)
        if append and _exists(path) and not _lacks_first_line(path):
            writer, progress = _resume(path, lock)
            kept = {key: value for key, value in facts.items() if key != "experiment_id"}
            if "tags" in kept:
                kept["tags"] = list(dict.fromkeys([*progress.info.tags, *kept["tags"]]))
            event = _fitted(Event("segment", kept | {"elapsed": progress.elapsed}))
            writer.event(event.kind, **event.fields)
        else:
            move_aside(path)
            event = _fitted(Event("start", {"format": fmt.VERSION, **facts}))
            writer, progress = _create(path, lock, fmt.encode_event(event.fields)), Progress()
    progress.info.add(event)
    return writer, progress


def take_over(path: Path) -> tuple[LogWriter, Progress]:
    """Open a log whose writer has gone, in order to say how its run ended."""
    with _locked(path) as lock:
        return _resume(path, lock)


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
    with _refusing(path):
        if _exists(path) and not (path.is_file() and (_start(path) or _lacks_first_line(path))):
            raise UsageError(
                f"{path} exists and is not an explog log (is output redirected to it?); "
                f"move it or choose another name"
            )


def move_aside(path: Path) -> None:
    """Rename the log at `path`, if there is one, after its experiment id."""
    with _refusing(path), suppress(FileNotFoundError):  # Another rank may have moved it.
        if start := _start(path):
            rank, stem = start.fields.get("rank", 0), str(start.fields.get("experiment_id"))
        elif _lacks_first_line(path):
            rank, stem = 0, f"{path.stem}_cut_off"
        else:
            return
        names = numbered(Path(stem).name, "-")
        targets = (rank_path(path.with_name(f"{name}.log"), rank) for name in names)
        target = next(target for target in targets if not _exists(target))
        path.rename(target)
        if rank == 0:
            say(f"moved the earlier {path.name} to {target.name}")


def in_use(path: Path) -> UsageError:
    return UsageError(f"{path} belongs to a run that is still going; choose another name")


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    """A file that cannot be examined may hold rows, so a new run must not take its place."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot use {path} ({error.strerror}); choose another name") from None


@contextmanager
def _locked(path: Path, **notes: Any) -> Iterator[Lock]:
    """Take the writer's lock, and keep it unless the block raises."""
    lock = writer_lock(path)
    if not lock.acquire(**notes):
        raise in_use(path)
    try:
        with _refusing(path):
            yield lock
    except BaseException:
        lock.release()
        raise


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, raise where the answer is not known."""
    with suppress(FileNotFoundError):
        return bool(path.lstat())
    return False


def _start(path: Path) -> Event | None:
    with path.open("rb") as file:
        return start_of(file)


def _lacks_first_line(path: Path) -> bool:
    """Tell whether this is a log that was cut off within line 1."""
    with path.open("rb") as file:
        line = file.readline(fmt.MAX_RECORD_BYTES)
    is_ours = fmt.SIGNATURE.startswith(line[: len(fmt.SIGNATURE)])
    return is_ours and line != b"" and not line.endswith(b"\n")


def _fitted(event: Event) -> Event:
    if len(fmt.encode_event({"event": event.kind, **event.fields})) <= fmt.MAX_RECORD_BYTES:
        return event
    say(f"the runtime arguments are not logged: {fmt.LINE_LIMIT}")
    return Event(event.kind, event.fields | {"args": {}})


def _create(path: Path, lock: Lock, line: bytes) -> LogWriter:
    # A kill must not leave an empty file, which the next run would take for redirected output.
    try:
        draft_path(path).write_bytes(line)
        draft_path(path).rename(path)
    except OSError:
        writer = LogWriter(Appender(path, 0, line), lock)
        writer.comment(line)
        return writer
    return LogWriter(Appender(path, len(line), line), lock)


def _resume(path: Path, lock: Lock) -> tuple[LogWriter, Progress]:
    scanner, progress, ragged = Scanner(path), Progress(), False
    names: dict[str, None] = {}
    with path.open("rb") as file:
        first_line = file.readline(fmt.MAX_RECORD_BYTES)
        for entry in scanner.read(file):
            if isinstance(entry, Event):
                progress.info.add(entry)
                progress.elapsed = max(progress.elapsed, entry.fields.get("elapsed") or 0.0)
                if entry.kind == "resume" and isinstance(step := entry.fields.get("step"), int):
                    progress.step, progress.inputs = step, int(entry.fields.get("inputs") or 0)
                    progress.has_timed_rows = True
            elif isinstance(entry, Rows):
                _advance(progress, entry)
                names.update(dict.fromkeys(entry.columns))
                ragged |= entry.columns is not scanner.columns
            else:
                ragged = True
    appender = Appender(path, scanner.offset, first_line, cut=bool(scanner.tail))
    writer = LogWriter(appender, lock, scanner.columns, ragged or scanner.header_count > 1, names)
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
