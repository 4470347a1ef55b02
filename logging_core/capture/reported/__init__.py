"""What the script already reports: printed metrics, calls to other loggers, and its arguments."""

from explog.logging_core.console import METRIC_HINTS as METRIC_HINTS
