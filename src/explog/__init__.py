"""An experiment logger for PyTorch.

Every name here is imported on first use, so that `import explog` costs next to nothing.
"""

import sys
from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` would cost more than all the rest.
if TYPE_CHECKING:
    from typing import Any

    from explog.cli.notebook.capturing import capture
    from explog.cli.notebook.reading import read, runs
    from explog.logging_core.api.calls import config, log, step, timer
    from explog.logging_core.api.media import Histogram, Image, Table, Text
    from explog.logging_core.api.model_trainer_log import ModelTrainerLog
    from explog.logging_core.delivery.external_logger import ExternalLogger
    from explog.logging_core.engines.accelerated import AccelerateEngine
    from explog.logging_core.engines.device import AMPEngine, DataParallelEngine, DeviceEngine
    from explog.logging_core.engines.distributed import DistributedDataParallelEngine
    from explog.logging_core.engines.interface import IEngine
    from explog.logging_core.errors import ExplogError
    from explog.logging_core.timing.metrics_logger import CPUMetric, CUDAMetric, MetricsLogger
    from explog.logging_core.timing.timer_metric import TimerMetric
    from explog.logging_core.timing.trainer_base import TrainerBase

__version__ = "0.1.0"

__all__ = [
    "AMPEngine",
    "AccelerateEngine",
    "CPUMetric",
    "CUDAMetric",
    "DataParallelEngine",
    "DeviceEngine",
    "DistributedDataParallelEngine",
    "ExplogError",
    "ExternalLogger",
    "Histogram",
    "IEngine",
    "Image",
    "MetricsLogger",
    "ModelTrainerLog",
    "Table",
    "Text",
    "TimerMetric",
    "TrainerBase",
    "capture",
    "config",
    "log",
    "read",
    "runs",
    "step",
    "timer",
]

_HOMES = {
    "capture": "cli.notebook.capturing",
    "read": "cli.notebook.reading",
    "runs": "cli.notebook.reading",
    "config": "logging_core.api.calls",
    "log": "logging_core.api.calls",
    "step": "logging_core.api.calls",
    "timer": "logging_core.api.calls",
    **dict.fromkeys(("Histogram", "Image", "Table", "Text"), "logging_core.api.media"),
    "AccelerateEngine": "logging_core.engines.accelerated",
    "AMPEngine": "logging_core.engines.device",
    "DataParallelEngine": "logging_core.engines.device",
    "DeviceEngine": "logging_core.engines.device",
    "DistributedDataParallelEngine": "logging_core.engines.distributed",
    "IEngine": "logging_core.engines.interface",
    "ExplogError": "logging_core.errors",
    "ExternalLogger": "logging_core.delivery.external_logger",
    "ModelTrainerLog": "logging_core.api.model_trainer_log",
    "CPUMetric": "logging_core.timing.metrics_logger",
    "CUDAMetric": "logging_core.timing.metrics_logger",
    "MetricsLogger": "logging_core.timing.metrics_logger",
    "TimerMetric": "logging_core.timing.timer_metric",
    "TrainerBase": "logging_core.timing.trainer_base",
}


_before_first_use: "Any" = None
"""Under `explog run`, what loads the rest of capture once the script turns out to use explog."""


def __getattr__(name: str) -> "Any":
    if name not in _HOMES:
        raise AttributeError(f"module 'explog' has no attribute {name!r}")
    if _before_first_use:
        _before_first_use()
    value = globals()[name] = getattr(import_module(f"explog.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _reveal_exit_status() -> None:
    """Make `sys.exit` raise an exception object, as it does from Python 3.12 on.

    Without one, `logging_core/exiting.py` cannot see the status. This cannot wait until a log is
    opened, since `sys.exit(main())` has looked the function up by then.
    """
    original = sys.exit

    def exit(status: "Any" = None, /) -> "Any":
        try:
            original(status)
        except SystemExit as error:  # Catching it is what makes the object.
            error.__traceback__ = None
            raise

    exit.__module__, exit.__qualname__, exit.__doc__ = "sys", "exit", original.__doc__
    for module in (sys, sys.modules.get("__main__")):  # The script may have `from sys import exit`.
        if module and vars(module).get("exit") is original:
            vars(module)["exit"] = exit


if sys.version_info < (3, 12):
    _reveal_exit_status()
