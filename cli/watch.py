"""`explog watch`."""

import math
import os
import signal
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click
from rich.console import Console

from explog.cli.summarize import print_summary
from explog.cli.views.live import Curve, Frame, live_lines
from explog.cli.views.terminal import console_for, show
from explog.logging_core.analysis import stats
from explog.logging_core.analysis.loading.load import combine
from explog.logging_core.analysis.loading.rank_log import RankLoader, RankLog
from explog.logging_core.analysis.pace import pace_of
from explog.logging_core.analysis.series import number
from explog.logging_core.analysis.summary import summarize
from explog.logging_core.guard import say
from explog.logging_core.logfile import format as fmt
from explog.logging_core.logfile.entries import Cells, Damage, Event
from explog.logging_core.logfile.follower import Follower
from explog.logging_core.logfile.format import printable
from explog.logging_core.logfile.info import RunInfo
from explog.logging_core.logfile.names import run_files
from explog.logging_core.readers import is_as_written

REFRESH_SECONDS = 0.5
PIPE_PATIENCE = 10.0  # In a pipe nobody sees that a name is mistyped, so the wait must end.
_ONCE_HEIGHT = 21  # With a prompt above and below, that fits 24 lines.
_RANKS_PER_REFRESH = 16  # More take longer to analyse, and so are refreshed less often.
RECENT_ROWS = 200  # Enough for steady figures, and few enough to analyse at every refresh.


@click.command()
@click.argument("log", type=click.Path(path_type=Path, readable=False))
def command(log: Path) -> None:
    """Show a live run until it ends. LOG need not exist yet. In a pipe, print the view once."""
    console = console_for(sys.stdout)
    live = sys.stdout.isatty() and not console.is_dumb_terminal
    deadline = time.monotonic() + (math.inf if live else PIPE_PATIENCE)
    with suppress(KeyboardInterrupt):
        if not log.exists():
            say(f"waiting for {printable(log)}; a run opens its log at its first step")
        while not (log.exists() and log.stat().st_size) and time.monotonic() < deadline:
            time.sleep(REFRESH_SECONDS / 2)
        if not is_as_written(log):
            print_summary(log, sys.stdout)
            say("only explog's own logs can be followed, so this is the summary")
        elif live:
            _follow(frames(log.resolve(), REFRESH_SECONDS), console)
        else:
            frame = next(frames(log.resolve(), math.inf))
            show(console, live_lines(frame, console.width, _ONCE_HEIGHT))


def frames(log: Path, seconds: float) -> Iterator[Frame]:
    """Yield a frame whenever all that is new is read, or `seconds` have gone on reading."""
    tails: dict[int, _Tail] = {}
    while True:
        if not tails or len(tails) < (number(tails[min(tails)].info.facts.get("world_size")) or 1):
            tails = {rank: _Tail(path) for rank, path in run_files(log).items()} | tails
        spell = seconds * (1 + len(tails) // _RANKS_PER_REFRESH)
        deadline = time.monotonic() + spell
        for rank, tail in tails.items():
            # Asked first, because a run may write its last rows and end while they are read.
            status = tail.info.status(tail.follower.path)
            for entry in tail.follower.poll():
                tail.add(entry, with_curves=rank == min(tails))
                if time.monotonic() > deadline:
                    yield _frame(tails, behind=True)
                    deadline = time.monotonic() + spell
            tail.status = "incomplete" if tail.follower.superseded else status
        yield _frame(tails, behind=False)


class _Tail:
    """The recent rows of one rank, and curves of all its rows."""

    def __init__(self, path: Path) -> None:
        self.follower, self.info, self.status = Follower(path), RunInfo(), "running"
        self._step = self._offset = self._segment = 0
        self.recent: deque[Event | Cells | Damage] = deque(maxlen=RECENT_ROWS)
        self.curves: dict[str, Curve] = defaultdict(Curve)

    def add(self, entry: Event | Cells | Damage, with_curves: bool) -> None:
        if isinstance(entry, Event):
            self.info.add(entry)
        if not isinstance(entry, Event) or entry.kind == "segment":
            self.recent.append(entry)
        if with_curves and isinstance(entry, dict):
            self._draw(int(number(entry.get(fmt.STEP)) or 0), entry)

    def _draw(self, count: int, row: Cells) -> None:
        step = count + self._offset
        if seconds := number(row.get(fmt.TIME)):
            if step < self._step and (self._offset or self._segment == self.info.segments):
                self._offset, step = self._step, self._step + count  # It starts again each epoch.
            for curve in self.curves.values() if step < self._step else ():  # Steps are redone.
                curve.points = {at: point for at, point in curve.points.items() if at < step}
            self._segment = self.info.segments
            if self._step and seconds > 0 and (rate := number(row.get(fmt.RATE))):
                self.curves[fmt.RATE].add(step, rate, seconds)  # The first row is warm-up.
            self._step = step
        for name, value in row.items():
            if not isinstance(value, str) and not fmt.is_builtin(name):
                self.curves[name].add(step, value)

    def log(self) -> RankLog:
        loader = RankLoader(self.follower.path)
        for entry in self.recent:
            loader.add(entry)
        status = self.info.status(self.follower.path) if self.info.end else self.status
        return replace(loader.log(), info=self.info, status=status)


def _frame(tails: dict[int, _Tail], behind: bool) -> Frame:
    logs = {rank: tails[rank].log() for rank in sorted(tails)}
    run = combine(logs.items(), alone=len(logs) == 1)
    # Rank by rank, since their recent rows differ; and steady, since the first has no row before.
    paces = {rank: pace_of(log.steps).steady(log.starts) for rank, log in logs.items()}
    counted, summary = [paces[rank.number] for rank in run.counted], summarize(run)
    rate = sum(pace.rate(fmt.INPUTS, pace.training_seconds()) or 0 for pace in counted)
    ranks = tuple(replace(rank, phases=stats.phases(paces[rank.rank])) for rank in summary.ranks)
    phases = stats.phases(run.steady)
    summary = replace(summary, steady_inputs_per_sec=rate, phases=phases, ranks=ranks)
    silence = time.time() - max(rank.info.wall_time(rank.elapsed or 0) for rank in run.ranks)
    return Frame(summary, counted[0].steps, tails[min(tails)].curves, silence, behind)


def _follow(frames: Iterator[Frame], console: Console) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # It too gives the terminal back.
    frame = next(frames)
    with suppress(KeyboardInterrupt), console.screen():
        while frame.behind or frame.summary.status == "running":
            lines = live_lines(frame, *(size := _size()))
            for line in lines:
                line.truncate(size[0], pad=True)
            print("\x1b[H", end="")  # Writing over the last frame from the top does not flicker.
            show(console, lines)
            print("\x1b[J", end="", flush=True)
            pause = REFRESH_SECONDS * (1 + len(frame.summary.ranks) // _RANKS_PER_REFRESH)
            time.sleep(0 if frame.behind else pause)
            frame = next(frames)
    show(console, live_lines(frame, _size()[0], _ONCE_HEIGHT))


def _size() -> tuple[int, int]:
    width, height = os.get_terminal_size()  # `COLUMNS` would not follow a resize.
    return width or 80, max(height - 1, 1) if height else _ONCE_HEIGHT
