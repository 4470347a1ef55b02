"""The interface of a sink."""

import abc
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from explog.logging_core.errors import ExplogError
from explog.logging_core.log.format import FIXED_COLUMNS, STEP, Value
from explog.logging_core.log.media import MediaItem

_UNMEASURED = dict.fromkeys(FIXED_COLUMNS, math.nan)


class LogDict(dict[str, Any]):
    """One row as a sink gets it: the six fixed columns, NaN where not measured, then its values.

    `wall_time` is the Unix time at which the row was first logged. `step` is where the summary
    shows the row, which differs from its `cumulative_batch_count` if that count starts again.
    A row `is_late` if it adds values to a step that earlier rows have passed. It replaces none.
    """

    wall_time: float
    step: int
    is_late: bool

    @classmethod
    def of(
        cls,
        cells: Mapping[str, Value],
        wall_time: float,
        step: int | None = None,
        is_late: bool = False,
    ) -> "LogDict":
        """Make a sink's own copy of a row's cells, which must leave the empty ones out."""
        row = cls(_UNMEASURED)
        row.update(cells)
        row.wall_time, row.is_late = wall_time, is_late
        row.step = int(cells.get(STEP, 0)) if step is None else step
        return row


class _Fields(dict[str, Any]):
    """A dict whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Alert(_Fields):
    """A finding as a sink gets it, with the keys of `--json`."""


class Checkpoint(_Fields):
    """A save as a sink gets it: `path`, `step`, `bytes`, and after a rename `renamed_from`."""


@dataclass
class RunLog:
    """The log that a sink's rows come from. explog keeps it up to date."""

    path: Path
    start_time: float | None = None
    """The Unix time at which the run's first job started, if the log tells."""
    mode: Literal["object", "live", "sync", "again"] = "object"
    """The sink is called in line, follows its run, or is sent the log by `sync [--again]`."""
    end_time: float | None = None
    """The Unix time at which the run ended. It is there by `close`, unless the run goes on."""
    is_wanted_again: bool = field(default=False, repr=False)

    def send_again(self) -> None:
        """Ask for the run from its first row, as it stands now. `rewind(0)` comes before that."""
        self.is_wanted_again = True


class SinkDiedError(ExplogError):
    """A sink can take no more, and only a new one can go on. A named sink is then restarted."""


class ExternalLogger(abc.ABC):
    """A destination for rows. Any object with the two abstract methods serves as well.

    A sink that buffers rows should also define `flush()`: they count as sent once it has returned.
    One that can drop rows should define `rewind(step)`, to drop those after `step` on a resume.
    """

    saved_pictures = False
    """Whether `log_media` also gets the pictures that the script only saved to disk."""

    @abc.abstractmethod
    def set_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        """Called once, before any row. `experiment_id` and `hostname` are among the arguments."""

    @abc.abstractmethod
    def log(self, log_dict: LogDict) -> None:
        """Called once for each row, in order. The dict is the sink's to keep or change."""

    def set_log(self, log: RunLog) -> None:  # noqa: B027
        """Called before `set_runtime_args`, with the log's `path` and times."""

    def update_runtime_args(self, runtime_args: dict[str, Any]) -> None:  # noqa: B027
        """Called with all the arguments whenever some were added after the start."""

    def log_checkpoint(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Called once for each checkpoint that the script saves, copies or renames."""

    def log_media(self, item: MediaItem) -> None:  # noqa: B027
        """Called once for each picture, histogram, text or table that the run keeps."""

    def alert(self, finding: Alert) -> None:  # noqa: B027
        """Called once for each finding that was made while the run was live, such as a NaN loss."""

    def set_status(self, status: str, exit_code: int | None) -> None:  # noqa: B027
        """Called before `close` with `finished`, `failed`, `killed` or `incomplete`."""

    def close(self) -> None:  # noqa: B027
        """Called last. Send whatever is still buffered."""
