"""A run: the steps of all its ranks together, and what is known of each rank."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from explog.logging_core.analysis.fields import integer, mapping, sequence
from explog.logging_core.analysis.rank import Rank
from explog.logging_core.analysis.series import mean
from explog.logging_core.analysis.table import Table
from explog.logging_core.analysis.timings import StepTimings, timings_of
from explog.logging_core.log import format as fmt
from explog.logging_core.log.info import RunInfo
from explog.logging_core.log.meanings import COUNTS

CPU_WAIT = "sys/cpu_wait_percent"


@dataclass(frozen=True)
class Checkpoint:
    path: str
    step: int | None
    bytes: int | None


@dataclass(frozen=True)
class Run:
    ranks: tuple[Rank, ...]
    """Every rank whose log was found, in order."""
    counted: tuple[Rank, ...]
    """The ranks that totals come from: if some joined with a `ModelTrainerLog`, those alone."""
    steps: Table
    """One row for each step, global over the counted ranks."""
    values: Table
    """The rows that metrics come from: each row of a single rank, or else `steps`."""
    starts: tuple[int, ...]
    """The first step of each segment."""
    eval_rank_steps: Table | None = None
    """If one rank evaluates or saves while the rest wait, `steps` with that rank's times."""

    @property
    def info(self) -> RunInfo:
        return self.counted[0].info

    @property
    def name(self) -> str:
        return str(self.info.facts.get("name") or self.counted[0].path.stem)

    @property
    def world_size(self) -> int:
        declared = (integer(rank.info.facts.get("world_size")) or 1 for rank in self.ranks)
        return max(*declared, self.ranks[-1].number + 1)

    @property
    def last_step(self) -> int:
        return max(rank.steps for rank in self.counted)

    @property
    def has_true_phases(self) -> bool:
        """False if a device that runs behind the host was not timed by its own clock."""
        facts = self.info.facts
        if self.model_gpus > 1:
            return False
        return facts.get("device", "cpu") == "cpu" or facts.get("clock") != "host"

    @property
    def model_gpus(self) -> int:
        """The number of GPUs that hold one process's models."""
        return integer(self.info.facts.get("model_gpus")) or 0

    @property
    def loader_workers(self) -> int | None:
        """The `num_workers` of the DataLoader that was trained on, if there was one."""
        return integer(self.fact("loader").get("num_workers"))

    @property
    def cpu_wait(self) -> float:
        """The percentage of the time in which the training could have run, but had no CPU."""
        return mean(self.steady.rows.numbers(CPU_WAIT))

    def fact(self, name: str) -> dict[str, Any]:
        """Return the fields of a fact that has some, such as `loader` or `hardware`."""
        return mapping(self.info.facts.get(name))

    def is_partial(self, count: str) -> bool:
        """Tell whether some steps lack their `samples` or `tokens`, so that there is no total."""
        return any(count in sequence(rank.info.facts.get("partial")) for rank in self.counted)

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        """What any rank has saved, by step."""
        saved = {
            path: Checkpoint(path, integer(fields.get("step")), integer(fields.get("bytes")))
            for rank in reversed(self.ranks)
            for path, fields in rank.info.checkpoints.items()
        }
        return tuple(sorted(saved.values(), key=lambda checkpoint: checkpoint.step or 0))

    @cached_property
    def timings(self) -> StepTimings:
        return timings_of(self.steps, self.info)

    @cached_property
    def steady(self) -> StepTimings:
        """The timed rows after warm-up, with times in which evaluation and checkpoints show."""
        rows = self.eval_rank_steps
        timings = timings_of(rows, self.info) if rows else self.timings
        return timings.steady(self.starts).unprofiled(self.ranks[0].info)


def step_frame(run: Run) -> pl.DataFrame:
    """Return one row for each step, global over ranks, with every column that has a value."""
    present = {*fmt.FIXED_COLUMNS, *run.steps.names}
    names = (name for name in fmt.ordered_columns(run.steps.names) if name in present)
    return pl.DataFrame({fmt.encodable(name): _readable(run.steps, name) for name in names})


def _readable(steps: Table, name: str) -> pl.Series:
    cells = steps[name]
    if name in COUNTS and cells.dtype.is_float():
        integers = cells.cast(pl.Int64, strict=False)
        return integers if integers.eq_missing(cells).all() else cells
    if name not in COUNTS and name != fmt.STEP and fmt.is_builtin(name):
        return steps.numbers(name)
    if cells.dtype == pl.String and len(marked := cells.filter(cells.str.starts_with("'"))):
        return cells.replace({cell: fmt.encodable(fmt.unescape(cell)) for cell in marked.unique()})
    return cells
