"""A sink whose faults reach nobody else."""

import copy
from typing import Any

from explog.logging_core.delivery.external_logger import RunLog, SinkDiedError
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import Guard, describe_with_line, muted


def check_sink(sink: object) -> None:
    """Refuse an object that is not a sink."""
    if isinstance(sink, type):
        raise UsageError(f"pass an instance of the sink {sink.__name__}, not the class")
    check_sink_class(sink, type(sink).__name__)


def check_sink_class(candidate: object, name: str) -> None:
    """Refuse a class, or an instance, that lacks one of the two methods."""
    for method in ("set_runtime_args", "log"):
        found = getattr(candidate, method, None)
        if not callable(found) or getattr(found, "__isabstractmethod__", False):
            raise UsageError(f"{name} is not a sink: it has no method {method}")


class ContainedSink:
    """Calls a sink with capture off, and warns once if it raises.

    A sink that fails at set-up gets no rows. One that fails on a row gets the later ones. In a
    process that `can_restart`, one that has died ends the process.
    """

    def __init__(
        self,
        sink: object,
        log: RunLog,
        name: str | None = None,
        remedy: str = "the log has every row",
        can_restart: bool = False,
    ) -> None:
        name = name or type(sink).__name__
        self.sink: Any = sink
        self.log = log
        self._can_restart = can_restart
        self.set_up, self._running = (
            Guard(f"the sink {name} failed {loss}; {remedy}", describe=describe_with_line)
            for loss in ("at set-up and is off", "and may miss rows")
        )

    @property
    def failed(self) -> bool:
        return self.set_up.failed or self._running.failed

    def set_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        with self.set_up, muted:
            if hasattr(self.sink, "set_log"):
                self.sink.set_log(self.log)
            self.sink.set_runtime_args(copy.deepcopy(runtime_args))

    def update_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        self.attempt("update_runtime_args", copy.deepcopy(runtime_args))

    def set_status(self, status: str, exit_code: int | None) -> bool:
        return self.attempt("set_status", status, exit_code)

    def close(self) -> bool:
        return self.attempt("close")

    def attempt(self, method: str, *args: object) -> bool:
        """Call a method, if the sink has it. Return False if that failed or the sink is off."""
        if not self.set_up.failed:
            with self._running, muted:
                try:
                    if hasattr(self.sink, method):
                        getattr(self.sink, method)(*args)
                except SinkDiedError:
                    if self._can_restart:
                        raise SystemExit(1) from None
                    raise
                return True
        return False
