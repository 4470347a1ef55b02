"""Chooses the file of a process that has begun to log, and tells the supervisor of it."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.exiting import is_multiprocessing_child, parent_pid
from explog.logging_core.guard import Guard, say
from explog.logging_core.log import paths
from explog.logging_core.log.disk import exclusively
from explog.logging_core.log.entries import read_start
from explog.logging_core.log.locks import is_written, usual_path, writer_lock
from explog.logging_core.log.opening import Progress, move_aside, open_log, place_for
from explog.logging_core.log.values import plain_values
from explog.logging_core.log.writer import EMPTY, LogWriter
from explog.logging_core.provenance import host_facts
from explog.logging_core.runs.launchers import find_rank, job_key, rank_in_run
from explog.logging_core.runs.scores import StepScores, note_new_scores, setup_of
from explog.logging_core.runs.settings import Settings

# If so many names are refused, the name is not the problem.
_MAX_REFUSALS = 100
# A rank that had stopped this many seconds before another's `explog run` began is of another run.
_LONGEST_HEAD_START = 60.0


@dataclass(frozen=True)
class Claim:
    """A log that a process below the supervisor has opened."""

    log: str
    """Its usual path, also while it is at its spare one."""
    rank: int
    world_size: int
    pid: int
    parent: int


def read_claims(settings: Settings) -> list[Claim]:
    """Return the claims in the order of their logs' numbers: `e`, `e-2`, ..., `e-10`."""
    claims = []
    for marker in settings.folder.glob("*.claim"):
        with suppress(OSError, ValueError):  # It stays empty until its log is open.
            claims.append(Claim(**json.loads(marker.read_bytes())))
    return sorted(claims, key=lambda claim: (len(claim.log), claim.log))


def open_own_log(
    settings: Settings,
    args: dict[str, Any],
    earlier_runs: int = 0,
    start_time: float | None = None,
    trains: bool = True,
) -> tuple[LogWriter, Progress]:
    """Open this process's log. The first to train takes the run's name, and others number it."""
    rank, world_size = rank_in_run(settings)
    facts = {
        "name": settings.name,
        "experiment_id": settings.experiment_id,
        "command": settings.command,
        "args": args,
        **host_facts(),
        "git": settings.git,
        "folder": settings.start_folder,
        **({"tags": list(settings.tags)} if settings.tags else {}),
        "snapshot": settings.snapshot,
        "rank": rank,
        "world_size": world_size,
        "start_time": start_time or settings.start_time,
        "supervisor": settings.supervisor,
        "group": {"supervisor": settings.supervisor, "job": job_key(world_size)},
    }
    if not earlier_runs and (restarted := _before_restart(settings)) is not None:
        opened = _continue(settings, restarted, facts | {"start_time": time.time()}, trains)
    else:
        opened = _open_first_free(settings, facts, earlier_runs, trains)
    log = usual_path(opened[0].path)
    claim = Claim(str(log), rank, world_size, os.getpid(), os.getppid())
    with Guard(f"explog run cannot be told of {claim.log}, and will not end it or feed its sinks"):
        settings.folder.mkdir(parents=True, exist_ok=True)  # The script may have deleted it.
        _marker(settings, log).write_text(json.dumps(asdict(claim)))
    return opened


def _before_restart(settings: Settings) -> Path | None:
    """Return a log of the workers that this process's torchrun had before it restarted them."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    siblings = [claim for claim in read_claims(settings) if claim.parent == os.getppid()]
    rank = find_rank()[0]
    restarted = os.getenv("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return next((Path(c.log) for c in siblings if restarted or c.rank == rank), None)


def _open_first_free(
    settings: Settings, facts: dict[str, Any], run: int, trains: bool
) -> tuple[LogWriter, Progress]:
    logs, refusals = _claim_free_logs(settings, facts, run), 0
    while True:
        try:
            log = next(logs)
            if settings.append:
                return _continue(settings, log, facts, trains)
            return _open_anew(settings, log, facts)
        except UsageError as error:
            if (refusals := refusals + 1) > _MAX_REFUSALS:
                raise
            say(f"{str(error).partition(';')[0]}; logging under a numbered name")


def _claim_free_logs(settings: Settings, facts: dict[str, Any], run: int) -> Iterator[Path]:
    """Claim this rank's file under each free name in turn, and yield rank 0's path of that name.

    Each name gets an experiment id of its own, which is put into `facts`.
    """
    first, rank = usual_path(Path(settings.log)), facts["rank"]
    others = (c for c in read_claims(settings) if _is_other_run(c, facts["world_size"]))
    taken = {paths.rank_path(Path(claim.log), 0) for claim in others}
    must_agree = facts["world_size"] > 1
    for stem in paths.numbered(first.stem, "-"):
        log = first.with_name(f"{stem}.log")
        if log in taken or _marker(settings, paths.rank_path(log, rank)).exists():
            continue
        if log != first:
            facts["experiment_id"] = paths.new_experiment_id(settings.name, first.parent)
        if must_agree:
            log, must_agree = first.with_name(_agree(log.name, facts, run)), False
        if paths.claim(_marker(settings, paths.rank_path(log, rank))):
            yield log


def _is_other_run(claim: Claim, world_size: int) -> bool:
    """Tell whether a log cannot be a rank of this process's run, though their ranks may differ."""
    if is_multiprocessing_child() and claim.pid == parent_pid():
        return True  # The parent of `mp.spawn` is no rank.
    # A log that is still open may be that of a rank which has yet to learn its world size.
    return claim.world_size != world_size and not writer_lock(Path(claim.log)).is_held()


def _open_anew(settings: Settings, log: Path, facts: dict[str, Any]) -> tuple[LogWriter, Progress]:
    path = _place(settings, log, facts["rank"])
    if facts["world_size"] > 1:
        _part_from_earlier_run(settings, path, facts)
    opened = open_log(path, facts, append=False)
    if facts["rank"] == 0:
        move_ranks_aside(log, first_rank=facts["world_size"])
    return opened


def _place(settings: Settings, log: Path, rank: int) -> Path:
    usual = paths.rank_path(log, rank)
    is_spared = Path(settings.log) == paths.spare_path(usual)
    path = Path(settings.log) if is_spared else place_for(usual)
    if path != usual and not path.exists():
        say(f"{usual.name} is not explog's, so this run's log is {path.name}")
    return path


def _part_from_earlier_run(settings: Settings, path: Path, facts: dict[str, Any]) -> None:
    """Move aside the files that readers would take for this run's ranks, though they are older.

    Outside a scheduler, a rerun has the same variables as the run before it. So the first rank that
    finds its own earlier file moves those of all ranks, some of which may never start.
    """

    def looks_alike(file: Path) -> bool:
        return (start := read_start(file)) is not None and paths.same_run(start.fields, facts)

    def is_old(file: Path) -> bool:
        with suppress(OSError):
            return file.stat().st_mtime < settings.start_time - _LONGEST_HEAD_START
        return False

    if "launch" in facts["group"] and not looks_alike(path):
        return  # The process group tells the runs apart.
    with exclusively(paths.rank_path(path, 0)):
        is_rerun = looks_alike(path)
        files = paths.rank_files(path).values()
        _move_together(f for f in files if (is_rerun or is_old(f)) and looks_alike(f))


def move_ranks_aside(log: Path, first_rank: int) -> None:
    """Move aside what an earlier run of this name left, from a rank on."""
    _move_together(path for rank, path in paths.rank_files(log).items() if rank >= first_rank)


def _move_together(files: Iterable[Path]) -> None:
    """Move aside the logs that nobody writes. Those of one run keep one name."""
    firsts: list[dict[str, Any]] = []
    for path in files:
        if not is_written(path, sure=True):
            own = start.fields if (start := read_start(path)) else {}
            first = next((other for other in firsts if paths.same_run(other, own)), own)
            firsts += [own] if first is own else []
            move_aside(path, first.get("experiment_id"))


def _continue(
    settings: Settings, log: Path, facts: dict[str, Any], trains: bool
) -> tuple[LogWriter, Progress]:
    """Open this rank's file as part of the run that wrote `log`, or else that file, if any did."""
    path = _place(settings, log, facts["rank"])
    own = read_start(path)
    start = read_start(paths.located(log)) or own
    if start is not None:
        facts = facts | {
            key: start.fields.get(key) or facts[key] for key in ("experiment_id", "group")
        }
    belongs = start == own or bool(start and own and paths.same_run(start.fields, own.fields))
    return open_log(path, facts, belongs, trains)


def _agree(filename: str, facts: dict[str, Any], run: int) -> str:
    """Give `facts` the identity that the first rank to get here proposes. Return its file name.

    It is one request to the key-value store that torch.distributed already runs, and waits for no
    other rank. Launchers' variables alone cannot tell a run from a rerun of the same command.
    """
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is not None and c10d.is_initialized():
        proposal = json.dumps([filename, facts["experiment_id"], os.urandom(8).hex()])
        with Guard("ranks on other nodes are matched by the launcher's variables alone"):
            agreed = c10d._get_default_store().compare_set(f"explog/run/{run}", "", proposal)
            filename, facts["experiment_id"], facts["group"]["launch"] = json.loads(agreed)
    return filename


def _marker(settings: Settings, log: Path) -> Path:
    return settings.folder / f"{log.name}.claim"


def leave_values(settings: Settings, values: Mapping[str, Any], step: int | None) -> None:
    """Keep what a process that claims no log has printed, in case nothing else logs anything.

    It may be scoring a baseline before the training, or be all the training there is. Only the end
    of the run tells which. `step` is that of the checkpoint that it has loaded.
    """
    line = json.dumps(
        [time.time() - settings.start_time, plain_values(values, lambda *_: None), step]
    )
    with suppress(OSError), (settings.folder / f"{os.getpid()}.values").open("a") as file:
        print(line, file=file)


def adopted_args(settings: Settings) -> dict[str, Any]:
    """Return what the helper that has left the most values had parsed, or else the guess."""
    note = _longest_note(settings)
    return dict(settings.read_note(f"{note.stem}.args", settings.args)) if note else settings.args


def adopt_values(settings: Settings, writer: LogWriter) -> bool:
    """Write the rows of the helper that has left the most. Tell whether there was one."""
    if (note := _longest_note(settings)) is None:
        return False
    with writer.lock:
        for step, (elapsed, values, _) in enumerate(_left_in(note), 1):
            writer.write((EMPTY, elapsed, EMPTY, EMPTY, step, EMPTY), values)
    return True


def adopt_scores(settings: Settings, writer: LogWriter, progress: Progress) -> None:
    """Write the scores that helpers gave to the run's checkpoints, as in a shell's loop."""
    last = progress.step if progress.info.is_evaluating else None
    began = progress.info.job.facts.get("elapsed", 0.0)
    left: list[Any] = [
        (*row, setup)
        for note in settings.folder.glob("*.values")
        for setup in [setup_of([], settings.read_note(f"{note.stem}.args", {}))]
        for row in _left_in(note)
    ]
    left.sort(key=lambda row: row[0])
    scores_at = cache(partial(StepScores, writer.path, helpers=[row[-1] for row in left]))
    with writer.lock:
        for elapsed, values, found, setup in left:
            step = found or last
            if step and (scores := scores_at(step).beside(values, setup)):
                note_new_scores(writer, progress.info, scores)
                writer.write((EMPTY, began + elapsed, EMPTY, EMPTY, step, EMPTY), scores)


def _left_in(note: Path) -> Iterator[Any]:
    with suppress(ValueError):  # A kill may have cut the last line off.
        yield from map(json.loads, note.read_bytes().splitlines())


def _longest_note(settings: Settings) -> Path | None:
    return max(settings.folder.glob("*.values"), key=os.path.getsize, default=None)
