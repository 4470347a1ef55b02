"""The logs that are open in this process, for `explog.log` and the timers to find."""

from collections.abc import Mapping
from typing import Any, Protocol

from explog.logging_core.guard import muted
from explog.logging_core.runs.settings import Settings


class Target(Protocol):
    """An open log."""

    def log_values(self, values: Mapping[str, Any]) -> None: ...
    def add_args(self, args: dict[str, Any]) -> None: ...
    def add_duration(self, name: str, seconds: float) -> None: ...
    def enter(self, phase: str) -> None: ...
    def leave(self) -> None: ...


class Captured(Target, Protocol):
    """The open log of a process whose training is captured."""

    settings: Settings

    def begin_step(self, samples: object, tokens: object) -> None: ...
    def number_step(self, number: int) -> None: ...
    def join(self, args: dict[str, Any]) -> Any: ...


run: Captured | None = None
"""The run of `explog run`, if this process is part of one."""
logs: list[Target] = []
"""The open `ModelTrainerLog`s, oldest first."""


def target() -> Target | None:
    open_log = run or (logs[-1] if logs else None)
    return None if open_log is None or muted.depth else open_log


def add_duration(name: str, seconds: float) -> None:
    """Log a duration that may overlap others, as the value `timer/NAME`."""
    if open_log := target():
        open_log.add_duration(name, seconds)
