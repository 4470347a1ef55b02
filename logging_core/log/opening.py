"""Starts a log, or continues one. Nothing that exists is ever overwritten."""

import glob
import itertools
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.log import format as fmt
from explog.logging_core.log.disk import Appender, exclusively
from explog.logging_core.log.entries import (
    CUT_OFF,
    Damage,
    Event,
    Rows,
    encode_damage,
    read_start,
    start_of,
)
from explog.logging_core.log.locks import SHORT_LEASE, Lock, usual_path, writer_lock
from explog.logging_core.log.paths import (
    claim,
    located,
    numbered,
    rank_path,
    same_run,
    spare_path,
)
from explog.logging_core.log.reader import RunInfo, RunReader
from explog.logging_core.log.writer import LogWriter

# The seconds that another process is given to finish renaming a log.
_RENAME_PATIENCE = 2.0


@dataclass
class Progress:
    """How far a log had come when it was opened."""

    info: RunInfo = field(default_factory=RunInfo)
    elapsed: float = 0.0
    step: int = 0
    inputs: int = 0
    has_rows: bool = False
    has_timed_rows: bool = False


def open_log(
    path: Path, facts: dict[str, Any], append: bool, trains: bool = True
) -> tuple[LogWriter, Progress]:
    """Start a job at `path` that is described by `facts`.

    An earlier log there is continued if `append` is set, and otherwise moved aside. A job that is
    not known to train counts as an evaluation, unless it repeats the command of an unfinished run.
    """
    with _locked(path, writer_lock(path), supervisor=facts.get("supervisor")) as lock:
        check_ours(path)
        if append and _exists(path) and not _lacks_first_line(path):
            writer, progress = _resume(path, lock)
            kept = dict(facts)
            if "experiment_id" in progress.info.facts:
                kept.pop("experiment_id", None)
            if "tags" in kept:
                kept["tags"] = list(dict.fromkeys([*progress.info.tags, *kept["tags"]]))
            is_finished = (progress.info.end or {}).get("status") == "finished"
            is_retry = not is_finished and progress.info.facts.get("command") == kept.get("command")
            kind = "segment" if trains or is_retry or not progress.has_rows else "evaluation"
            event = _fitted(Event(kind, kept | {"elapsed": progress.elapsed}))
            writer.event(event.kind, **event.fields)
        else:
            move_aside(path)
            event = _fitted(Event("start", {"format": fmt.VERSION, **facts}))
            appender = Appender(path, first_line=fmt.encode_event(event.fields))
            writer, progress = LogWriter(appender, lock), Progress()
        lock.cover_log()
    progress.info.add(event)
    return writer, progress


def take_over(path: Path) -> tuple[LogWriter, Progress]:
    """Open a log whose writer has gone, in order to say how its run ended."""
    with _locked(path, writer_lock(path, SHORT_LEASE)) as lock:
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
    if _is_foreign(path):
        raise UsageError(
            f"{path} exists and is not an explog log (is output redirected to it?); "
            f"move it or choose another name"
        )


def place_for(log: Path) -> Path:
    """Return where `explog run` has this log: at its spare path if another file has its name."""
    return spare_path(log) if _is_foreign(log) else located(log)


def give_way(log: Path) -> None:
    """Take the log at this path, if there is one, to its spare path. Its writer follows it."""
    if read_start(log) is None:
        return
    with exclusively(log):
        spare = spare_path(log)
        if read_start(log) and claim(spare):  # Ranks on several nodes may get here at once.
            log.replace(spare)
            say(f"the script writes {log.name}, so this run's log is {spare.name}")
        deadline = time.monotonic() + _RENAME_PATIENCE
        while read_start(log) and time.monotonic() < deadline:
            time.sleep(_RENAME_PATIENCE / 100)
        if read_start(log):  # Another file has the spare name.
            move_aside(log)


def move_aside(path: Path, stem: str | None = None) -> None:
    """Rename the log at `path`, if there is one, after `stem` or else its experiment id."""
    with _refusing(path), suppress(FileNotFoundError):  # Another rank may have moved it.
        if start := _start(path):
            rank, stem = start.fields.get("rank", 0), str(stem or _id_of_run(path, start.fields))
        elif _lacks_first_line(path):
            rank, stem = 0, f"{usual_path(path).stem}_cut_off"
        else:
            return
        names = numbered(Path(stem).name, "-")
        targets = (rank_path(path.with_name(f"{name}.log"), rank) for name in names)
        target = next(target for target in targets if not _exists(target))
        path.rename(target)
        if rank == 0:
            say(f"moved the earlier {path.name} to {target.name}")


def _id_of_run(path: Path, own: dict[str, Any]) -> object:
    """Return rank 0's experiment id. Without a process group, each rank has one of its own."""
    if own.get("rank") and "launch" not in (own.get("group") or {}):
        moved = path.parent.glob(f"{glob.escape(str(own.get('name')))}_*.log")
        firsts = (log for log in moved if rank_path(log, 0) == log)
        # Asked in this order, since rank 0 may be moving at this moment.
        for log in itertools.chain([located(rank_path(path, 0))], firsts):
            if (start := read_start(log)) and same_run(start.fields, own):
                return start.fields.get("experiment_id")
    return own.get("experiment_id")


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
def _locked(path: Path, lock: Lock, **notes: Any) -> Iterator[Lock]:
    """Take the writer's lock, and keep it unless the block raises."""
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


def _is_foreign(path: Path) -> bool:
    with _refusing(path), suppress(FileNotFoundError):  # Another rank may be moving it aside.
        is_file = stat.S_ISREG(path.stat().st_mode)
        return not (is_file and (_start(path) or _lacks_first_line(path)))
    return os.path.islink(path)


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


def _resume(path: Path, lock: Lock) -> tuple[LogWriter, Progress]:
    with exclusively(path):  # `explog tag` would mend a torn last line too.
        reader, ragged, elapsed = RunReader(path), False, 0.0
        scanner, names = reader.scanner, dict[str, None]()
        for entry in reader.update():
            if isinstance(entry, Event):
                elapsed = max(elapsed, entry.fields.get("elapsed") or 0.0)
            elif isinstance(entry, Rows):
                names.update(dict.fromkeys(entry.columns))
                ragged |= entry.columns is not scanner.columns
            else:
                ragged |= entry.data is not scanner.tail
        progress = _progress(reader, elapsed)
        with path.open("rb") as file:
            first_line = file.readline(fmt.MAX_RECORD_BYTES)
        appender = Appender(path, scanner.offset, first_line, cut=bool(scanner.tail))
        ragged |= scanner.header_count > 1
        writer = LogWriter(appender, lock, scanner.columns, ragged, names)
        if scanner.tail:
            # A torn row would fuse with the next one, so its bytes move into a comment.
            writer.comment(encode_damage(Damage(CUT_OFF, scanner.tail)))
    return writer, progress


def _progress(reader: RunReader, elapsed: float) -> Progress:
    """Take the counts from the last timed row or resume. Without either, the highest step counts.

    A row that only carries values may be for an earlier step, so the last of those says nothing.
    """
    progress = Progress(reader.info, elapsed)
    for item in reader.backwards(Rows.furthest):
        if isinstance(item, dict):
            progress.has_rows = True
            progress.elapsed = max(progress.elapsed, float(item.get(fmt.ELAPSED, 0.0)))
            step, total, is_timed = item.get(fmt.STEP), item.get(fmt.TOTAL_INPUTS), fmt.TIME in item
        elif item.kind == "resume" and isinstance(item.fields.get("step"), int):
            step, total, is_timed = item.fields["step"], item.fields.get("inputs"), True
        else:
            continue
        if not progress.has_timed_rows:
            progress.step = int(step or 0) if is_timed else max(progress.step, int(step or 0))
            progress.inputs, progress.has_timed_rows = int(total or 0), is_timed
        if progress.has_timed_rows and progress.has_rows:
            break
    return progress
