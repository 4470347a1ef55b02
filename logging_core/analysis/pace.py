"""The earlier name of `timings`."""

from explog.logging_core.analysis.timings import PAUSES

__all__ = ["PAUSES"]
