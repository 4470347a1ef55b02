"""The runs below a folder, kept up to date for a page that keeps asking.

Nothing happens between requests. Each does a moment's work and leaves the rest to the next, so
that the page fills while a large project is still being read.
"""

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import orjson

from explog.cli.views.page.answers import Answers
from explog.cli.views.page.curves import Curves
from explog.cli.views.page.details import Verdict, diff_of, is_own_file, output_of, verdict_of
from explog.cli.views.page.table import Row, table_of
from explog.logging_core.analysis.following import Follower
from explog.logging_core.analysis.listing import Found, ListedRun, Listing
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.summary import summarize
from explog.logging_core.errors import LogError
from explog.logging_core.guard import Guard
from explog.logging_core.log.format import printable

_MOMENT = 0.25
# The folder is looked at again after this many times as long as the last look took, but so soon
# that a new step is on the page within three seconds.
_IDLE_FACTOR, _LONGEST_PAUSE = 60, 1.8
# A live run is judged again, and the table of a project that is still being read is made again,
# after this many times as long as that took.
_BUSY_FACTOR = 10

# More than the page draws at once. Of each, at most so many cells stay in memory.
_MOST_OPEN, _MEMORY_CELLS = 220, 200_000
_OUTPUT_BYTES = 100_000

Question = tuple[str, str, str | None, tuple[float, float] | None]
"""What is asked, about which run, under which name, and in which range of steps."""


@dataclass
class _OpenRun:
    curves: Curves
    answers: Answers
    judged_again_at: float
    unjudged: Run | None = None
    """The run as it is now, while `answers` are about an earlier state."""
    whole_curves: dict[str, orjson.Fragment] = field(default_factory=dict)


class Project:
    """It serves one request at a time."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock = folder, clock
        self._guard = Guard("the page lacks a part of a run")
        self._follower = Follower()
        self._listing = Listing([folder], self._load)
        self._rows: dict[str, Row] = {}
        self._open: OrderedDict[str, _OpenRun] = OrderedDict()
        self._loaded: set[str] = set()
        """The runs that have been loaded since the last look at the folder."""
        self._problems: list[str] = []
        self._unlisted = 0
        self._revisions = count(1)
        self._next_look = self._next_table = 0.0
        self._table, self._version, self._is_changed = b"", "", True

    def table(self, known: str) -> bytes | None:
        """Return the table as JSON, unless it is still the version that the page knows."""
        if self._clock() >= self._next_look or self._unlisted:
            self._look()
        unread = self._unlisted + self._judge_some(_MOMENT if known else 0)
        if self._is_changed and (not unread or self._clock() >= self._next_table):
            began, self._version = self._clock(), str(next(self._revisions))
            own = {"version": self._version, "unread": unread, "problems": self._problems}
            own |= {"title": printable(self._folder.resolve().name or self._folder), "sort": "age"}
            self._table = orjson.dumps(table_of(list(self._rows.values())) | own)
            self._next_table = began + min(_BUSY_FACTOR * (self._clock() - began), _LONGEST_PAUSE)
            self._is_changed = False
        return None if known == self._version else self._table

    def answers(self, questions: Sequence[Question]) -> Iterator[object]:
        """Answer the first questions, as many as a moment allows. What is not there is None."""
        deadline = self._clock() + _MOMENT
        for question in questions:
            answer = None
            # If the run is gone or spoilt, the next look finds that.
            with self._guard, suppress(LogError, OSError):
                answer = self._answer(*question)
            yield answer
            if self._clock() > deadline:
                return

    def picture(self, run: str, name: str, file: str) -> Path | None:
        with suppress(LogError, OSError):
            series = own.answers.series.get(name) if (own := self._opened(run)) else None
            paths = (item.path for item in reversed(series.items if series else ()))
            return next((p for p in paths if p and p.name == file and is_own_file(p)), None)
        return None

    def log_to_change(self, run: str) -> Path | None:
        self._next_look = self._next_table = 0
        return Path(self._rows[run].listed.path) if run in self._rows else None

    def _answer(
        self, what: str, run: str, name: str | None, steps: tuple[float, float] | None
    ) -> object:
        if (own := self._opened(run)) is None:
            return None
        match what, name:
            case "outline", _:
                return own.answers.outline
            case "details", _:
                return own.answers.details
            case "output", _:
                return output_of(own.answers.record, is_own_file, _OUTPUT_BYTES)
            case "media", str():
                return own.answers.media(name)
            case "diff", str() if other := self._opened(name):
                return diff_of(own.answers.record, other.answers.record, is_own_file)
            case "curve", str() if steps:
                return own.curves.points(name, steps)
            case "curve", str():
                if name not in own.whole_curves:
                    own.whole_curves[name] = orjson.Fragment(orjson.dumps(own.curves.points(name)))
                return own.whole_curves[name]
        return None

    # Keeping up with the folder

    def _look(self) -> None:
        began, put_off = self._clock(), set[str]()

        def for_a_moment(unread: list[Found]) -> Iterator[Found]:
            """New runs wait for the next look. One that is on the page would vanish meanwhile."""
            deadline = self._clock() + _MOMENT
            for found in unread:
                if self._clock() < deadline or self._id(found.path) in self._rows:
                    yield found
                else:
                    put_off.add(self._id(found.path))

        self._loaded.clear()
        try:
            runs, problems = self._listing.update(for_a_moment), self._listing.problems
        except OSError as error:
            runs, problems = [], [f"{self._folder}: {error.strerror}"]
        known = {id(row.listed): row for row in self._rows.values()}
        rows = [known.get(id(run)) or self._changed_row(run) for run in runs]
        state = {row.id: row for row in rows}, list(map(printable, problems)), len(put_off)
        self._is_changed |= any(id(run) not in known for run in runs)
        self._is_changed |= (len(self._rows), self._problems) != (len(rows), state[1])
        for gone in self._rows.keys() - state[0].keys():
            self._open.pop(gone, None)
            self._follower.forget(Path(self._rows[gone].listed.path))
        self._rows, self._problems, self._unlisted = state
        self._next_look = began + min(_IDLE_FACTOR * (self._clock() - began), _LONGEST_PAUSE)

    def _changed_row(self, run: ListedRun) -> Row:
        name = self._id(run.path)
        if name not in self._loaded:  # A short log is listed without being loaded.
            self._open.pop(name, None)
            self._follower.forget(Path(run.path))
        verdict = self._open[name].answers.verdict if name in self._open else None
        return Row(name, run, verdict, next(self._revisions))

    def _id(self, path: Path | str) -> str:
        return printable(os.path.relpath(path, self._folder))

    def _judge_some(self, seconds: float) -> int:
        """Find the verdicts that are lacking or out of date. Return how many still lack."""
        for name, own in list(self._open.items()):
            if own.unjudged and self._clock() >= own.judged_again_at and name in self._rows:
                with self._guard:
                    self._keep(name, own.unjudged)
                self._rows[name] = replace(self._rows[name], revision=next(self._revisions))
                self._is_changed = True
        deadline = self._clock() + seconds
        lacking = [row for row in self._rows.values() if row.verdict is None]
        lacking.sort(key=lambda row: row.listed.start_time)
        while lacking and self._clock() < deadline:
            row = lacking.pop()
            verdict = Verdict("The log could not be read.")
            with self._guard, suppress(LogError, OSError):
                verdict = verdict_of(summarize(self._follower.load(Path(row.listed.path))))
            self._rows[row.id], self._is_changed = replace(row, verdict=verdict), True
        return len(lacking)

    # The runs that are open

    def _opened(self, name: str) -> _OpenRun | None:
        if name not in self._rows:
            return None
        if name not in self._open:
            self._load(Path(self._rows[name].listed.path))
        else:
            self._open.move_to_end(name)
        return self._open.get(name)

    def _load(self, path: Path) -> Run:
        run, name = self._follower.load(path), self._id(path)
        self._loaded.add(name)
        own = self._open.get(name)
        is_live = any(rank.status == "running" for rank in run.ranks)
        if own and is_live and self._clock() < own.judged_again_at:
            self._open[name] = _OpenRun(Curves(run), own.answers, own.judged_again_at, run)
        else:
            self._open.pop(name, None)
            with self._guard:
                self._keep(name, run)
        return run

    def _keep(self, name: str, run: Run) -> None:
        began, curves = self._clock(), Curves(run)
        answers = Answers(run, curves)
        self._open[name] = _OpenRun(curves, answers, began + _BUSY_FACTOR * (self._clock() - began))
        is_large = run.values.height * len(run.values.names) > _MEMORY_CELLS
        if is_large and answers.summary.status != "running":
            answers.drop_rows()
            curves.move_to_disk()
        if name in self._rows and self._rows[name].verdict != answers.verdict:
            self._rows[name] = replace(self._rows[name], verdict=answers.verdict)
            self._is_changed = True
        while len(self._open) > _MOST_OPEN:
            self._open.popitem(last=False)
