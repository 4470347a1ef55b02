"""A sink whose faults reach nobody else."""

import copy
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.external_logger import ExternalLogger, LogDict
from explog.logging_core.guard import Guard, muted


def check_sink(sink: object) -> None:
    """Refuse an object that is not a sink."""
    if isinstance(sink, type):
        raise UsageError(f"pass an instance of the sink {sink.__name__}, not the class")
    for method in ("set_runtime_args", "log"):
        if not callable(getattr(sink, method, None)):
            raise UsageError(f"{type(sink).__name__} is not a sink: it has no method {method}")


class ContainedSink(ExternalLogger):
    """Calls a sink with capture off, and warns once if it raises.

    A sink that fails at set-up gets no rows. One that fails on a row gets the later ones.
    """

    def __init__(self, sink: object, name: str | None = None) -> None:
        name = name or type(sink).__name__
        self.sink = sink
        self._set_up = Guard(f"the sink {name} failed at set-up and is off; the log has every row")
        self._running = Guard(f"the sink {name} failed and may miss rows; the log has them all")

    @property
    def failed(self) -> bool:
        return self._set_up.failed or self._running.failed

    def set_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        self._call(self._set_up, "set_runtime_args", copy.deepcopy(runtime_args))

    def log(self, log_dict: LogDict) -> None:
        self._call(self._running, "log", log_dict)

    def update_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        self._call(self._running, "update_runtime_args", copy.deepcopy(runtime_args))

    def set_status(self, status: str, exit_code: int | None) -> None:
        self._call(self._running, "set_status", status, exit_code)

    def close(self) -> None:
        self._call(self._running, "close")

    def _call(self, guard: Guard, method: str, *args: object) -> None:
        if not self._set_up.failed and hasattr(self.sink, method):
            with guard, muted:
                getattr(self.sink, method)(*args)
