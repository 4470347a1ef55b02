"""Steps for a destination that drops what it has when they go back. See docs/sinks.md."""

import math
from dataclasses import dataclass, field
from typing import Any

from explog.logging_core.logfile.format import ELAPSED, TOTAL_INPUTS
from explog.logging_core.logfile.meanings import loss_column

# The rows of a segment agree on the Unix time at which the elapsed time was 0, but for rounding.
_ORIGIN_ROUNDING = 1e-4


@dataclass
class StepAxis:
    """What is known of the latest timed row. `step` is as shown: the row's own plus `offset`."""

    step: int | None = None
    offset: int = 0
    stride: int = 1
    total: float = math.nan
    wall_time: float = 0.0
    origin: float = 0.0
    first: int = 0
    loss: str | None = None
    laps: list[tuple[float, float, int]] = field(default_factory=list)
    """The time, the samples and the offset at each row where the count started again."""

    def is_resumed(self, wall_time: float, cells: dict[str, Any]) -> bool:
        """Tell whether a row is of another segment than the latest timed one."""
        origin: float = wall_time - cells.get(ELAPSED, 0)
        return self.step is not None and abs(origin - self.origin) > _ORIGIN_ROUNDING

    def advance(
        self, count: int, wall_time: float, cells: dict[str, Any], same_segment: bool
    ) -> int | None:
        """Take a timed row. Return the step from which the run is done again, if it is."""
        total, redone = cells.get(TOTAL_INPUTS, math.nan), None
        # Where the count starts again each epoch, more samples than ever are no step back.
        goes_on = total > self.total and (self.laps or count <= self.first)
        resumed = self.is_resumed(wall_time, cells) and not goes_on
        if self.step is None:
            self.first, self.loss = count, loss_column(cells)
        elif not same_segment and (wall_time <= self.wall_time or resumed):
            self.laps = [lap for lap in self.laps if not (lap[0] > wall_time or lap[1] > total)]
            self.offset = self.laps[-1][2] if self.laps else 0
            # A first row without the loss, such as an evaluation, only adds to its step.
            start = count + self.offset + bool(self.loss and self.loss not in cells)
            redone = start if start <= self.step else None
        elif count + self.offset < self.step:
            self.offset = self.step + self.stride - count
            self.laps.append((wall_time, total, self.offset))
        else:
            self.stride = count + self.offset - self.step or self.stride
        self.step, self.total, self.wall_time = count + self.offset, total, wall_time
        self.origin = wall_time - cells.get(ELAPSED, 0)
        return redone
