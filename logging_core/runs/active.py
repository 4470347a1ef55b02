"""The runs that are open in this process, for `explog.log` and the timers to find."""

from typing import TYPE_CHECKING

from explog.logging_core.guard import muted

if TYPE_CHECKING:
    from explog.logging_core.active.run import ActiveRun
    from explog.logging_core.active.training import Training

training: "Training | None" = None
"""It is there below `explog run`, and inside a block of `explog.capture`."""
logs: "list[ActiveRun]" = []
"""The runs of the `ModelTrainerLog`s that are on their own, oldest first."""


def target() -> "ActiveRun | None":
    run = training.run if training else logs[-1] if logs else None
    return None if muted.depth else run


def add_duration(name: str, seconds: float) -> None:
    """Log a duration that may overlap others, as the value `timer/NAME`."""
    if run := target():
        run.add_duration(name, seconds)
