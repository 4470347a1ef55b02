"""The one reader of a log. Commands, sinks, alerts and a job that continues a log all ask it.

It needs only the standard library, since it also runs in the script's process.
"""

import os
import shlex
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from explog.logging_core.log.entries import (
    CUT_OFF,
    Cells,
    Damage,
    Entry,
    Event,
    Rows,
    Scanner,
    read_comment,
    start_of,
)
from explog.logging_core.log.events import (
    BUG_KINDS,
    Bug,
    Checkpoint,
    Ending,
    Facts,
    Guess,
    Hotspots,
    Lost,
    Replica,
    Resume,
    Stall,
    checked,
)
from explog.logging_core.log.format import SIGNATURE
from explog.logging_core.log.locks import is_live, is_restarting
from explog.logging_core.log.paths import LogTracker
from explog.logging_core.log.step_axis import begins_job

# An NFS client shows NUL bytes where data is still on its way. After this long they are damage.
_HOLE_PATIENCE = 5.0
_BOOKMARK_BYTES = 4096
_NO_BOOKMARK = (-1, 0, b"")
# The user's labels, and what is known of the columns, are the run's, whichever job came last.
_OF_THE_RUN = ("tags", "tag_changes", "note", "after_eval", "scores")
_JOB_BOUNDS = ("start", "segment", "evaluation", "end")


@dataclass
class RunInfo:
    """The events of a log so far, folded together. Later ones override earlier ones.

    They describe the training. What an evaluation says about itself is kept apart.
    """

    facts: Facts = field(default_factory=Facts)
    """The fields of line 1 and of `segment` and `facts` events, except the arguments."""
    args: dict[str, Any] = field(default_factory=dict)
    segments: int = 1
    exit: Ending | None = None
    """The last segment's `exit` event: its process shut down in order, perhaps on an error."""
    end: Ending | None = None
    """The last segment's `end` event."""
    lost_rows: int = 0
    stalls: list[Stall] = field(default_factory=list)
    bugs: dict[str, Bug] = field(default_factory=dict)
    """The first of each kind."""
    replicas: list[Replica] = field(default_factory=list)
    guess: Guess = field(default_factory=Guess)
    """Those of the last segment."""
    hotspots: Hotspots = field(default_factory=Hotspots)
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    """What was last saved under each path, the oldest first."""
    replaced: list[Checkpoint] = field(default_factory=list)
    """Those that the run has since saved over. The user may have kept a copy."""
    evaluations: "list[RunInfo]" = field(default_factory=list)
    """The appended jobs that did not train."""
    is_evaluating: bool = False
    """Whether the latest job is one of them."""
    job_times: dict[float, float | None] = field(default_factory=dict)
    """The Unix time at which each job began, with that at which it ended, if it has said so."""

    @property
    def job(self) -> "RunInfo":
        """The latest job, whether it trains or not."""
        return self.evaluations[-1] if self.is_evaluating else self

    @property
    def ending(self) -> Ending:
        """The fields of the last `exit` and `end` events."""
        return (self.exit or Ending()) | (self.end or Ending())

    def add(self, event: Event) -> None:
        match event.kind:
            case "evaluation":
                self.evaluations.append(RunInfo())
                self.is_evaluating = True
                self.add(Event("facts", event.fields))
            case "facts" | "args" | "exit" | "end" | "hotspots" if self.is_evaluating:
                self.job.add(event)
                self._add_facts({k: event.fields[k] for k in _OF_THE_RUN if k in event.fields})
            case "segment":
                if self.is_evaluating and not begins_job(event):
                    job = self.evaluations.pop()
                    self._add_facts(job.facts | {"args": job.args, "tags": self.tags})
                else:
                    self._add_facts(event.fields)
                self.segments, self.replicas, self.guess = self.segments + 1, [], Guess()
                self.exit, self.end, self.is_evaluating = None, None, False
            case "start" | "facts" | "args":
                self._add_facts(event.fields)
            case "exit":
                self.exit = checked(Ending, event.fields)
            case "end":
                self.end = checked(Ending, event.fields)
            case "lost":
                self.lost_rows += checked(Lost, event.fields).get("rows", 0)
            case "stall":
                self.stalls.append(checked(Stall, event.fields))
            case "bug" if (bug := checked(Bug, event.fields)).get("kind") in BUG_KINDS:
                self.bugs.setdefault(bug["kind"], bug)
            case "replica":
                self.replicas.append(checked(Replica, event.fields))
            case "guess":
                self.guess = checked(Guess, event.fields)
            case "hotspots":
                self.hotspots = checked(Hotspots, event.fields)
            case "checkpoint" if path := (saved := checked(Checkpoint, event.fields)).get("path"):
                self.replaced += [self.checkpoints.pop(path)] if path in self.checkpoints else []
                self.checkpoints.pop(saved.get("renamed_from", path), None)
                self.checkpoints[path] = saved
            case "resume" if (step := checked(Resume, event.fields).get("step")) is not None:
                known = self.checkpoints.items()
                self.checkpoints = {p: each for p, each in known if each.get("step", 0) <= step}
                self.bugs = {k: bug for k, bug in self.bugs.items() if bug.get("step", 0) <= step}
                self.replaced = [each for each in self.replaced if each.get("step", 0) <= step]
        if event.kind in _JOB_BOUNDS and (start := self.job.facts.get("start_time")):
            elapsed = (self.job.end or {}).get("elapsed")
            self.job_times[start] = self.wall_time(elapsed) if elapsed else None

    def _add_facts(self, fields: Mapping[str, Any]) -> None:
        facts = checked(Facts, fields)
        self.args.update(facts.pop("args", {}))
        if "tag_changes" in facts:
            # Its `tags` lack those that another job was adding at the same moment.
            facts["tags"] = self.tags_after(facts.pop("tag_changes"))
        self.facts.update(facts)

    @property
    def tags(self) -> list[str]:
        return self.facts.get("tags", [])

    def tags_after(self, changes: Mapping[str, object]) -> list[str]:
        """Return the tags, with those that `changes` maps to True and without its others."""
        return [
            tag for tag, stays in (dict.fromkeys(self.tags, True) | {**changes}).items() if stays
        ]

    def status(self, path: Path) -> str:
        """Return `finished`, `failed`, `killed`, `running` or `incomplete`."""
        if self.end is None:
            return "running" if is_live(path) else "incomplete"
        status = str(self.end.get("status"))
        # What seems an evaluation of an unfinished run may be about to train on.
        may_train = status != "finished" and self.job.end is None and is_live(path)
        return "running" if may_train or is_restarting(path) else status

    def wall_time(self, elapsed: float) -> float:
        """Return the Unix time of a row of the latest job, from its cumulative time."""
        facts = self.job.facts
        return facts.get("start_time", 0.0) + elapsed - facts.get("elapsed", 0.0)

    def end_time(self, elapsed: float) -> float:
        """Return the Unix time at which the training ended, given that of the last row."""
        elapsed = self.job.facts.get("elapsed", 0.0) if self.is_evaluating else elapsed
        elapsed = (self.end or {}).get("elapsed") or elapsed
        return self.facts.get("start_time", 0.0) + elapsed - self.facts.get("elapsed", 0.0)

    def sink_args(self) -> dict[str, Any]:
        """Return the runtime arguments as a sink gets them, with what tells the run apart."""
        identity = {"experiment_id": "experiment_id", "hostname": "host"}
        args = self.args | {name: self.facts.get(fact) for name, fact in identity.items()}
        if command := self.facts.get("job_command") or self.facts.get("command"):
            args["run_command"] = shlex.join(command)
        if "tags" in self.facts:
            args["run_tags"] = self.tags
        if git := self.facts.get("git"):
            args |= {"git_commit": git.get("commit"), "git_dirty": git.get("dirty")}
        return args


class RunReader:
    """Reads the log of one rank, and decodes no more of it than is asked for.

    Given a path, it reads the file as it stands, so a torn last line or a hole is damage.

    Given a `LogTracker`, it follows the log: it waits for such bytes, and gives each event and row
    once across a rename and the final rewrite. If the log is lost and another run has its name,
    `superseded` is set and nothing more is read.

    An importer's entries, if they are given, stand in for the file's.
    """

    def __init__(self, log: Path | LogTracker, imported: Iterable[Entry] | None = None) -> None:
        self.path = log.path if isinstance(log, LogTracker) else log
        self.info = RunInfo()
        """What the events that have been read say."""
        self.scanner = Scanner(self.path)
        self.superseded = False
        self._tracker = log if isinstance(log, LogTracker) else None
        self._imported = None if imported is None else iter(imported)
        self._damage: Counter[str] = Counter()
        self._is_torn = False
        self._undecoded: Iterator[Event | Cells | Damage] = iter(())
        # The rest serves to follow a log.
        self._start: Event | None = None
        self._opened: os.stat_result | None = None
        self._bookmark = _NO_BOOKMARK
        self._seen: Counter[bool] = Counter()
        """How many events (True), and how many rows or damaged lines, have been given."""
        self._skip: Counter[bool] = Counter()
        self._hole_since: float | None = None

    def update(self) -> Iterator[Entry]:
        """Yield what is new, with the rows undecoded. What is not taken comes the next time."""
        own = self._follow(self._tracker) if self._tracker else self._read_to_end()
        for entry in self._imported or own:
            self._is_torn = isinstance(entry, Damage) and entry.reason == CUT_OFF
            if isinstance(entry, Event):
                self.info.add(entry)
            elif isinstance(entry, Damage):
                self._damage[entry.reason] += 1
            yield entry

    def items(self) -> Iterator[Event | Cells | Damage]:
        """Do as `update`, but decode the rows."""
        yield from self._undecoded
        for entry in self.update():
            self._undecoded = entry.decode() if isinstance(entry, Rows) else iter((entry,))
            yield from self._undecoded

    def skip_rows(self) -> RunInfo:
        """Take all that is new for the sake of its events alone."""
        deque(self.update(), maxlen=0)
        return self.info

    def backwards(self, needed: Callable[[Rows], Rows] | None = None) -> Iterator[Event | Cells]:
        """Yield the events and whole rows from the last to the first. Stop once you have enough.

        `needed` may thin each block of rows before it is decoded, which is most of the cost.
        """
        self.skip_rows()
        with self.path.open("rb") as file:
            for entry in self.scanner.read_back(file):
                if isinstance(entry, Event):
                    yield entry
                elif isinstance(entry, Rows):
                    rows = (needed(entry) if needed else entry).decode(backwards=True)
                    yield from (row for row in rows if isinstance(row, dict))

    def outcome(self) -> tuple[str, Counter[str]]:
        """Return the status as of what has been read, and the damaged lines by reason."""
        status = self.info.status(self.path)
        if self.info.end is None and self.superseded:
            status = "incomplete"
        elif self.info.end is None and self._has_grown():  # It may have ended since it was read.
            status = "running"
        if self._is_torn and status == "running":  # That row is being written.
            return status, self._damage - Counter([CUT_OFF])
        return "incomplete" if self._is_torn and status == "finished" else status, +self._damage

    @property
    def at_hole(self) -> bool:
        """Whether the last update stopped at NUL bytes that later ones will pass."""
        return b"\0" in self.scanner.tail and b"\n" in self.scanner.tail

    def _read_to_end(self) -> Iterator[Entry]:
        with self.path.open("rb") as file:
            yield from self.scanner.read(file)
        if (tail := self.scanner.tail).startswith(b"# {"):  # Some editors strip the last line end.
            last = read_comment(self.path, tail, first=tail.startswith(SIGNATURE))
            yield Damage(CUT_OFF, tail) if isinstance(last, Damage) else last
        elif tail.strip():
            yield Damage(CUT_OFF, tail)

    def _follow(self, tracker: LogTracker) -> Iterator[Entry]:
        self.path = tracker.locate()
        try:
            file = self.path.open("rb")
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            self._opened = None
            return
        with file:
            self._opened = os.fstat(file.fileno())
            if not self._is_same_run(file):
                return
            if self._bookmark != _bookmark(file, self._bookmark[1]):
                self.scanner, self._skip = Scanner(self.path), self._seen.copy()
            since = self._hole_since
            patient = since is None or time.monotonic() - since < _HOLE_PATIENCE
            try:
                yield from filter(None, map(self._unseen, self.scanner.read(file, patient)))
            finally:
                self._bookmark = _bookmark(file, self.scanner.offset)
        self._hole_since = (since or time.monotonic()) if self.at_hole else None

    def _unseen(self, entry: Entry) -> Entry | None:
        """Return what is left of an entry without the part given before the log was replaced."""
        is_event = isinstance(entry, Event)
        count = entry.count() if isinstance(entry, Rows) else 1
        skipped = min(self._skip[is_event], count)
        self._skip[is_event] -= skipped
        self._seen[is_event] += count - skipped
        if isinstance(entry, Rows) and 0 < skipped < count:
            return entry.last(count - skipped)
        return None if skipped else entry

    def _is_same_run(self, file: BinaryIO) -> bool:
        if (start := start_of(file)) is None:
            return False
        self._start = self._start or start
        self.superseded |= not start.starts_same_log(self._start)
        return not self.superseded

    def _has_grown(self) -> bool:
        with suppress(OSError):
            return self._opened is not None and self._opened.st_size != self.path.stat().st_size
        return False


def _bookmark(file: BinaryIO, offset: int) -> tuple[int, int, bytes]:
    """Return what changes when a log is replaced. Its inode alone may be used again at once."""
    size = min(offset, _BOOKMARK_BYTES)
    return os.fstat(file.fileno()).st_ino, offset, os.pread(file.fileno(), size, offset - size)
