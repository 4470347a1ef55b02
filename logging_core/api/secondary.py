"""The run of a `ModelTrainerLog` that was unpickled in another process."""

from pathlib import Path

from explog.logging_core.api.recorder import Recorder, moment_of
from explog.logging_core.logfile.info import RunInfo
from explog.logging_core.logfile.opening import Progress
from explog.logging_core.logfile.scanner import read_start
from explog.logging_core.logfile.writer import secondary_writer
from explog.logging_core.timing.phases import Times


class SecondaryRun:
    """Adds rows to the original's log, as a forked child does. Until then it touches no file."""

    timed = False

    def __init__(self, path: Path, experiment_id: str, started: float) -> None:
        start = read_start(path)
        if start is None or start.fields.get("experiment_id") != experiment_id:
            path = path.with_name(f"{experiment_id}.log")  # A later run has moved it aside.
        info = RunInfo({"experiment_id": experiment_id, "rank": 0})
        progress = Progress(info, has_rows=True)
        self.recorder = Recorder(secondary_writer(path), progress, moment_of(started))

    def drain(self, now: int) -> Times:
        return {}
