"""The successor of `MetricsLogger` in PyTorch's parameter-server benchmark."""

import time
from collections.abc import Hashable
from functools import cached_property

from explog.logging_core.guard import describe
from explog.logging_core.timing.clocks import Clock
from explog.logging_core.timing.spans import HOST, ClockChoice, Span


class Metric:
    """One timer. `start` and `end` are the Unix times of the two calls, or None before them."""

    prefix = ""
    """What stands before the name in the log."""
    _gpu: int | None = None

    def __init__(self, name: str, clock: Clock) -> None:
        self.name = name
        self.clock = clock
        self.start: float | None = None
        self.end: float | None = None
        self._span: Span | None = None

    def record_start(self) -> None:
        self.start, self.end = time.time(), None
        self._span = Span(self.clock, self._gpu)

    def record_end(self) -> None:
        if self._span is None or self.end is not None:
            raise RuntimeError(f"the timer {self.name!r} is not running; call record_start first")
        self.end = time.time()
        self._span.stop(f"{self.prefix}{self.name}")

    def get_name(self) -> str:
        return self.name

    def get_start(self) -> float | None:
        return self.start

    def get_end(self) -> float | None:
        return self.end

    def synchronize(self) -> float | None:
        """Wait for the GPU if need be. Return the seconds, or None if there are none to give."""
        if self._span is None or self.end is None:
            return None
        self._span.wait()
        return self._span.seconds

    def elapsed_time(self) -> float:
        """Return the duration in seconds, after waiting for the GPU if need be."""
        if self.end is None:
            raise RuntimeError(f"the timer {self.name!r} has not ended; call record_end first")
        if (seconds := self.synchronize()) is None:
            raise RuntimeError(f"the timer {self.name!r} {self._why_unknown()}")
        return seconds

    def _why_unknown(self) -> str:
        if self.clock.error is not None:
            return f"has no duration, because the GPU has failed ({describe(self.clock.error)})"
        if self.clock.failed:
            return "was started before a fork; read it in the parent process"
        return "met a CUDA graph capture; time the replay instead"


class CPUMetric(Metric):
    """A timer on the host clock."""

    def __init__(self, name: str) -> None:
        super().__init__(name, HOST)


class CUDAMetric(Metric):
    """A timer on the GPU that holds this process's tensors, whatever its rank."""

    def __init__(self, rank: int, name: str, clocks: ClockChoice | None = None) -> None:
        clock, self._gpu = (clocks or ClockChoice()).get(cuda=True)
        super().__init__(name, clock)
        self.rank = rank


class MetricsLogger:
    """Keeps timers by type and key. An open log gets each duration as `timer/NAME`."""

    def __init__(self, rank: int | None = None) -> None:
        self.rank = rank
        self.metrics: dict[str, dict[Hashable, Metric]] = {}
        self._clocks = ClockChoice()

    def record_start(self, type: str, key: Hashable, name: str, cuda: bool) -> None:
        """Start a timer. With `cuda` it times the GPU's work, if this process uses a GPU."""
        metric = self._new_metric(name, cuda)
        if self.metrics.setdefault(type, {}).setdefault(key, metric) is not metric:
            raise RuntimeError(
                f"metric_type={type} with key={key} already exists; "
                "use a new key, or call clear_metrics"
            )
        if self._first_types.setdefault(name, type) != type:
            metric.prefix = f"{type}/"
        metric.record_start()

    def record_end(self, type: str, key: Hashable) -> None:
        """End a timer. It never waits for the GPU."""
        metric = self.metrics.get(type, {}).get(key)
        if metric is None:
            raise RuntimeError(
                f"metric_type={type} with key={key} not found; call record_start first"
            )
        if metric.end is not None:
            raise RuntimeError(
                f"end for metric_type={type} with key={key} already exists; end a timer once"
            )
        metric.record_end()

    def clear_metrics(self) -> None:
        self.metrics.clear()

    def get_metrics(self) -> dict[str, dict[Hashable, Metric]]:
        return self.metrics

    def get_processed_metrics(self) -> dict[str, list[float]]:
        """Return the seconds of the ended timers under `"type,name"`. It waits for the GPU."""
        processed: dict[str, list[float]] = {}
        for type, metrics in self.metrics.copy().items():  # Other threads may be adding to them.
            for metric in metrics.copy().values():
                if (seconds := metric.synchronize()) is not None:
                    processed.setdefault(f"{type},{metric.name}", []).append(seconds)
        return processed

    @cached_property
    def _first_types(self) -> dict[str, str]:
        """For each name, the type whose timers are logged without a prefix."""
        return {}

    def _new_metric(self, name: str, cuda: bool) -> Metric:
        if not cuda:
            return CPUMetric(name)
        if self.rank is None:
            raise RuntimeError("rank is required for cuda; give a rank such as 0, or cuda=False")
        metric = CUDAMetric(self.rank, name, self._clocks)
        return CPUMetric(name) if metric.clock is HOST else metric
