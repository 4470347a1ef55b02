"""The run of a `ModelTrainerLog` that was unpickled in another process."""

import time
from pathlib import Path

from explog.logging_core.api.recorder import Recorder
from explog.logging_core.logfile.info import RunInfo
from explog.logging_core.logfile.opening import Progress
from explog.logging_core.logfile.scanner import read_start
from explog.logging_core.logfile.writer import secondary_writer
from explog.logging_core.timing.phases import NANOSECONDS, Times


class SecondaryRun:
    """Adds rows to the original's log, as a forked child does. Until then it touches no file."""

    timed = False

    def __init__(self, path: Path, experiment_id: str, started: float) -> None:
        start = read_start(path)
        if start is None or start.fields.get("experiment_id") != experiment_id:
            path = path.with_name(f"{experiment_id}.log")  # A later run has moved it aside.
        info = RunInfo({"experiment_id": experiment_id, "rank": 0})
        origin = time.perf_counter_ns() - round((time.time() - started) * NANOSECONDS)
        self.recorder = Recorder(secondary_writer(path), Progress(info, has_rows=True), origin)

    def drain(self, now: int) -> Times:
        return {}
