"""The jobs of a process: the script as a whole, and then each that Hydra runs in it."""

import sys
from dataclasses import dataclass, field
from typing import Any

from explog.logging_core.exiting import is_multiprocessing_child
from explog.logging_core.masking import mask_own_command
from explog.logging_core.runs.settings import Settings


@dataclass
class Job:
    args: dict[str, Any] = field(default_factory=dict)
    overrides: list[str] | None = None
    """What sets a job of a multirun apart."""
    ending: dict[str, Any] | None = None
    """The fields of its `exit` event, once Hydra has told how it ended."""
    has_log: bool = False
    parsed: dict[str, Any] = field(default_factory=dict)
    """Those of the arguments that a parser or Hydra gave."""

    def beside_parsed(self, source: str, config: dict[str, Any]) -> dict[str, Any]:
        """Name a library's values so that none replaces a parsed one that means something else."""
        return {
            key if self.parsed.get(key) in (None, value) else f"{source}.{key}": value
            for key, value in config.items()
            if not (self.parsed and value == self.parsed)  # As in `save_hyperparameters("cfg")`.
        }

    def own_command(self, settings: Settings, world_size: int) -> list[str] | None:
        """Return the command that runs this job alone, if the run's command does more."""
        if world_size > 1 or is_multiprocessing_child():
            return None
        if self.overrides is None:
            words = [] if settings.is_first_process() else sys.orig_argv[1:]
        else:
            start = len(sys.orig_argv) - len(sys.argv) + 1
            given = [word for word in sys.argv[1:] if word not in ("-m", "--multirun")]
            flags = [word for word in given if word[:1] == "-" or "=" not in word]
            words = [*sys.orig_argv[1:start], *flags, *self.overrides]
        return mask_own_command([sys.executable, *words]) if words else None
