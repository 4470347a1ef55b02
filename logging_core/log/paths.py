"""Where a run's files are: their names, and how one is found again after a rename or deletion."""

import fcntl
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.log.entries import Event, read_start, start_of
from explog.logging_core.log.locks import (
    SPARE_ENDING,
    is_live,
    state_folder,
    usual_path,
    writer_lock,
)

LOG_ENDINGS = (".log", ".csv", ".tsv", ".txt", ".out", ".json", ".jsonl", ".ndjson")
"""Those of the text files that may hold a run, of explog's or of another tool's."""
# Leaves room for the time, the rank and the endings of explog's own files within 255 bytes.
_MAX_NAME_BYTES = 180
_MAX_TAG_LENGTH = 64  # As in W&B.
_RANK_ENDING = re.compile(r"\.rank(\d+)$")

# NFS and FUSE give such a name to a file that is deleted while it is open.
_DELETED_NAMES = (".nfs", ".fuse_hidden")
_COPY_BYTES = 2**20


def home() -> Path:
    """Return the folder of the project's runs: `EXPLOG_DIR`, or else the current one."""
    return Path(os.path.expanduser(os.environ.get("EXPLOG_DIR", "")))


def check_name(name: str) -> None:
    """Refuse a run name that cannot be the stem of its files."""
    if "/" in name or "\\" in name:
        raise UsageError(
            f"the name {name!r} has a path separator; give a plain name, and use --log-dir"
        )
    if not name.strip(". ") or not name.isprintable():
        raise UsageError(f"a name needs one or more printable characters, not {name!r}")
    if (size := len(name.encode())) > _MAX_NAME_BYTES:
        raise UsageError(
            f"a name has at most {_MAX_NAME_BYTES} bytes in UTF-8, and this one has {size}; "
            f"choose a shorter one"
        )
    if _RANK_ENDING.search(name) or f"{name}.log".endswith(SPARE_ENDING):
        raise UsageError(f"the name {name!r} ends as other logs of a run do; choose another")


def find_script(words: Sequence[str]) -> tuple[str, int]:
    """Return the name of what a command runs, and where the arguments of that begin."""
    for index, word in enumerate(words):
        is_module = index > 0 and words[index - 1] == "-m" and word != "torch.distributed.run"
        if word.endswith(".py") or is_module:
            return word.rpartition(".")[2] if is_module else Path(word).stem, index + 1
    return Path(words[0]).stem if words else "", 1


def checked_tags(tags: Iterable[str]) -> list[str]:
    """Return each tag once. Refuse one that a sink or `explog ls` could not take."""
    for tag in (tags := list(dict.fromkeys(tags))):
        if not (tag.strip() and tag.isprintable() and len(tag) <= _MAX_TAG_LENGTH):
            raise UsageError(f"a tag needs 1 to {_MAX_TAG_LENGTH} printable characters: {tag!r}")
    return tags


def new_experiment_id(name: str, folder: Path, as_caffe2: bool = False) -> str:
    """Reserve `<name>_<YYYYmmdd_HHMMSS>_<random>` among the logs of `folder`.

    The id names the run in every sink, where jobs from other folders and machines arrive too.
    Caffe2's has no random ending, and is numbered if it is taken.
    """
    # `random` would draw from the script's own sequence, and the same in each job with that seed.
    ending = "" if as_caffe2 else f"_{os.urandom(3).hex()}"
    for candidate in numbered(f"{name}_{time.strftime('%Y%m%d_%H%M%S')}{ending}", "_"):
        log = folder / f"{candidate}.log"
        marker = state_folder(log) / "ids" / candidate
        with suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(log) and claim(marker):
            break
    return candidate


def record_folder(log: Path, experiment_id: str) -> Path:
    """Return where a run keeps what is too bulky for its log. The folder may not exist."""
    name = Path(experiment_id.replace("\0", "")).name  # A log's id must not lead elsewhere.
    return state_folder(log) / "runs" / (name if name.strip(".") else "unnamed")


def claim(marker: Path) -> bool:
    """Create an empty file. Return False only if someone else has created it before."""
    try:
        marker.touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def numbered(stem: str, separator: str) -> Iterator[str]:
    """Yield `stem`, and then `stem` numbered from 2 on."""
    yield stem
    for number in itertools.count(2):
        yield f"{stem}{separator}{number}"


def spare_path(log: Path) -> Path:
    """Return where a log goes if the script has a file of its name."""
    return log.with_name(usual_path(log).stem + SPARE_ENDING)


def located(log: Path) -> Path:
    """Return `log`, or its spare path if it has gone there."""
    spare = spare_path(log)
    return spare if os.path.isfile(spare) and read_start(log) is None else log


def rank_path(log: Path, rank: int) -> Path:
    """Return the usual file of a rank, given the file of any rank of that run."""
    stem = _RANK_ENDING.sub("", usual_path(log).stem)
    return log.with_name(f"{stem}.rank{rank}{log.suffix}" if rank else f"{stem}{log.suffix}")


def rank_files(log: Path) -> dict[int, Path]:
    """Return the files that are named as ranks of `log`, whichever run wrote them."""
    first = rank_path(log, 0)
    ending = f"(?:{re.escape(first.suffix)}|({re.escape(SPARE_ENDING)}))"
    pattern = re.compile(rf"{re.escape(first.stem)}(?:\.rank([1-9]\d*))?{ending}")
    matches = list(filter(None, map(pattern.fullmatch, os.listdir(log.parent))))
    has_spare = {int(match[1] or 0) for match in matches if match[2]}
    files = {rank: rank_path(first, rank) for rank in sorted(int(m[1] or 0) for m in matches)}
    return {rank: located(path) if rank in has_spare else path for rank, path in files.items()}


def run_files(
    log: Path, first_line: Callable[[Path], Event | None] = read_start
) -> dict[int, Path]:
    """Return the files of the run that `log` belongs to, by rank."""
    start = first_line(log)
    if start is None:
        return {0: log}
    files = {
        rank: path
        for rank, path in rank_files(log).items()
        if path != log and (other := first_line(path)) and same_run(start.fields, other.fields)
    }
    return dict(sorted((files | {start.fields.get("rank", 0): log}).items()))


def same_run(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Tell from their first lines whether two logs are ranks of one run."""
    mine, theirs = one.get("group") or {}, other.get("group") or {}
    if mine.get("supervisor") and mine["supervisor"] == theirs.get("supervisor"):
        return True
    key = "launch" if mine.get("launch") and theirs.get("launch") else "job"
    return bool(mine.get(key)) and mine[key] == theirs.get(key)


def path_of(fd: int) -> Path | None:
    """Ask the system for the name that an open file has now, or had last."""
    with suppress(OSError, ValueError):
        if sys.platform == "darwin":
            return Path(os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
        return Path(os.readlink(f"/proc/self/fd/{fd}").removesuffix(" (deleted)"))
    return None


def is_deleted(fd: int) -> bool:
    with suppress(OSError):
        return not os.fstat(fd).st_nlink or (path_of(fd) or Path()).name.startswith(_DELETED_NAMES)
    return False


def copy_back(fd: int, path: Path) -> tuple[Path, int]:
    """Copy a deleted log from its open file. Return the copy's path and an open file of it."""
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        start = start_of(file)
    # `explog run` finds its logs by the run's name, and so looks for the spare one too.
    spares = [spare_path(path)] if start and start.fields.get("supervisor") else []
    free = (each for each in [path, *spares] if not os.path.lexists(each))
    target = next(free, path.with_suffix(f".{os.getpid()}{path.suffix}"))
    target.parent.mkdir(parents=True, exist_ok=True)
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL
    copy = os.open(target, flags, os.fstat(fd).st_mode & 0o666)
    try:
        while data := os.pread(fd, _COPY_BYTES, os.fstat(copy).st_size):
            os.write(copy, data)
    except OSError:
        os.close(copy)
        target.unlink()
        raise
    say(f"{path} was deleted while in use; its rows are back in {target.name}")
    return target, copy


class LogTracker:
    """Knows where one run's log is, for a process that does not write it.

    The writer notes a new name in its lock file within seconds. With `hold`, the log is also kept
    open, which shows a new name at once, and after the writer has died.
    """

    def __init__(self, path: Path, hold: bool = True) -> None:
        self.path = self._first_path = path
        self.file: BinaryIO | None = None
        self._hold = hold
        self._start: Event | None = None
        self._status: os.stat_result | None = None
        self.locate()

    def __del__(self) -> None:
        self.close()

    def locate(self) -> Path:
        """Return the log's path now, or its last one if it is nowhere."""
        with suppress(OSError):
            if self._status is not None and os.path.samestat(self._status, self.path.stat()):
                return self.path
        self.path = next(filter(self._take_if_same_run, self._candidates()), self.path)
        return self.path

    def is_live(self) -> bool:
        """Do as `is_live`, also before the writer has noticed a new name."""
        first = self._first_path
        return is_live(self.path) or (not os.path.exists(first) and is_live(first))

    def restore(self) -> None:
        """Bring the log back if it was deleted and its writer did not live to do so."""
        if self.file is not None and is_deleted(self.file.fileno()):
            self.path, copy = copy_back(self.file.fileno(), self.path)
            os.close(copy)

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        self.file = None

    def _candidates(self) -> Iterator[Path]:
        if self.file is not None and (name := path_of(self.file.fileno())):
            yield name
        yield self.path
        yield spare_path(self.path)
        if noted := writer_lock(self.path).holder().get("moved_to"):
            yield Path(noted)
        if self._hold and self._start is not None:  # A later run of its name moves a log here.
            yield self.path.parent / f"{self._start.fields.get('experiment_id')}.log"

    def _take_if_same_run(self, path: Path) -> bool:
        with suppress(OSError, ValueError):
            if path.name.startswith(_DELETED_NAMES) or not path.is_file():
                return False
            with path.open("rb") as file:
                start = start_of(file)
                if start is None or not start.starts_same_log(self._start or start):
                    return False
                self._start, self._status = start, os.fstat(file.fileno())
                if self._hold:
                    self.close()
                    self.file = os.fdopen(os.dup(file.fileno()), "rb", buffering=0)
            return True
        return False
