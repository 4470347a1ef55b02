"""Watches a run for alerts, and then prints its summaries, from a process of its own.

The libraries that read a log can abort, as they do under a limit on memory. That must neither end
the supervisor while the script runs nor change the exit status afterwards.
"""

import json
import os
import resource
import select
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TextIO

from explog.cli.supervisor.alerts import Alerts
from explog.logging_core.delivery.children import outlast_job_signals, start_child
from explog.logging_core.guard import Guard, say
from explog.logging_core.log.format import printable
from explog.logging_core.runs.settings import Settings
from explog.logging_core.threads import start_hidden_thread

# A sweep's summaries would fill the screen, so its runs get a line each.
_MAX_SUMMARIES = 3
# A job must not keep its machines for the sake of a summary.
_PATIENCE = 300
# The seconds to wait for the alerts of the last rows; longer if the exit status depends on them.
_LAST_LOOK = 1.0
_DECIDING_LOOK = 20.0
_POLL_INTERVAL = 0.5
_UNWATCHED = "there will be no more alerts"


class Summaries:
    """Start it with the script, so that its imports are done when the script is."""

    def __init__(self, stream: TextIO | None, alerts: Alerts) -> None:
        self._stream, self._alerts = stream, alerts
        self._taking, self._watched = threading.Lock(), threading.Event()
        self._is_ending = self._is_too_late = False
        self._process: subprocess.Popen[bytes] | None = None
        # The real stderr is handed on, so that the summary can suit a terminal.
        output = 2 if stream and stream is sys.__stderr__ else subprocess.PIPE
        with Guard("there will be no summary"):
            reading, writing = os.pipe()
            try:
                self._process = start_child(
                    __name__,
                    os.environ,
                    awaited=True,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[writing],
                )
            finally:
                os.close(writing)
            # Without their long fields, the settings fit into the pipe, so the write cannot block.
            settings = asdict(replace(alerts.settings, words=[], patterns=(), tags=()))
            self._send([writing, settings])
            with Guard(_UNWATCHED):
                start_hidden_thread(lambda: self._take_alerts(reading))

    def end_alerts(self) -> None:
        """Take the alerts of the last rows. Call it before the logs are ended."""
        self._is_ending = True
        self._send(None)
        decides = self._alerts.stop_on and not self._alerts.has_failed_run
        if self._process is not None:
            self._watched.wait(_DECIDING_LOOK if decides else _LAST_LOOK)
        with self._taking:
            self._is_too_late = True

    def show(self, logs: list[Path]) -> None:
        paths = list(map(str, logs))
        if len(paths) > _MAX_SUMMARIES:
            say(f"wrote {len(paths)} logs; see one in full with: explog summarize LOG")
        if paths and self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                text = self._process.communicate(json.dumps(paths).encode() + b"\n", _PATIENCE)[0]
                if text and self._stream:
                    self._stream.write(text.decode(errors="replace"))
            if self._process.returncode != 0:
                log = os.path.relpath(paths[0])
                say(f"no summary could be made here; try: explog summarize {log}")

    def close(self) -> None:
        self._is_ending = True
        if self._process is not None:
            with self._process:
                self._process.kill()

    def _send(self, message: object) -> None:
        if self._process is not None and self._process.stdin is not None:
            with suppress(OSError):
                os.write(self._process.stdin.fileno(), json.dumps(message).encode() + b"\n")

    def _take_alerts(self, pipe: int) -> None:
        with Guard(_UNWATCHED), open(pipe, "rb") as lines:
            for line in lines:
                with self._taking:
                    if not self._is_too_late:
                        self._alerts.take(**json.loads(line))
        if not self._is_ending and self._alerts.stop_on:
            say("the run is no longer watched, so --stop-on will not stop it")
        self._watched.set()


def main() -> None:
    outlast_job_signals()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.stderr = sys.stdout  # The real stderr is discarded, with whatever a crash prints there.
    from explog.cli.summarize import print_summary

    pipe, settings = _receive() or os._exit(0)
    with open(pipe, "w", buffering=1) as alerts, Guard(_UNWATCHED):
        _watch(Settings(**settings), alerts)
    _receive()  # The script has ended.
    paths = [Path(os.path.relpath(path)) for path in _receive() or ()]
    if len(paths) > _MAX_SUMMARIES:
        with Guard("could not list the runs"):
            _print_table(paths)
    else:
        for path in paths:
            with Guard(f"could not summarize {path}"):
                print(f"\n{printable(path)}:" if len(paths) > 1 else "")
                print_summary(path, sys.stdout)
    os._exit(0)  # Nothing is buffered, and unloading the libraries takes a while.


def _receive() -> Any:
    """Read one line, and no more. A forked child of a notebook may keep the pipe from ending."""
    return json.loads(sys.stdin.buffer.raw.readline() or "null")  # type: ignore[union-attr]


def _watch(settings: Settings, alerts: TextIO) -> None:
    from explog.cli.supervisor.watching import Watch

    watch, is_last = Watch(settings), False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], _POLL_INTERVAL)[0])
        for alert in watch.poll(is_last):
            print(json.dumps(alert), file=alerts)


def _print_table(paths: list[Path]) -> None:
    from explog.cli.views.listing import listing_lines
    from explog.cli.views.terminal import console_for, show
    from explog.logging_core.analysis.listing import list_runs

    console, folder = console_for(sys.stdout), paths[0].parent
    by_name = {
        Path(run.path).name: run for run in list_runs(folder, only={path.name for path in paths})[0]
    }
    runs = [by_name[path.name] for path in paths if path.name in by_name]
    show(console, listing_lines(runs, Path(), time.time(), console.width))
