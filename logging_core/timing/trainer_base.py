"""The successor of `TrainerBase` in PyTorch's parameter-server benchmark."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from explog.logging_core.errors import UsageError
from explog.logging_core.timing.metrics_logger import MetricsLogger

Method = TypeVar("Method", bound=Callable[..., Any])


class TrainerBase(ABC):
    """A base for trainers that time their own batches, passes and methods."""

    BATCH_LEVEL_METRIC = "batch_level_metric"
    BATCH_ALL = "batch_all"
    FORWARD_METRIC = "forward_metric"
    FORWARD_PASS = "forward_pass"
    BACKWARD_METRIC = "backward_metric"
    BACKWARD = "backward"

    def __init__(self, rank: int | None) -> None:
        # A mangled name leaves every attribute name to the subclass.
        self.__logger = MetricsLogger(rank)

    @abstractmethod
    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train the model."""

    def record_start(self, type: str, key: Hashable, name: str, cuda: bool = True) -> None:
        self.__logger.record_start(type, key, name, cuda)

    def record_end(self, type: str, key: Hashable) -> None:
        self.__logger.record_end(type, key)

    def record_batch_start(self, key: Hashable, cuda: bool = True) -> None:
        self.__logger.record_start(self.BATCH_LEVEL_METRIC, key, self.BATCH_ALL, cuda)

    def record_batch_end(self, key: Hashable) -> None:
        self.__logger.record_end(self.BATCH_LEVEL_METRIC, key)

    def record_forward_start(self, key: Hashable, cuda: bool = True) -> None:
        self.__logger.record_start(self.FORWARD_METRIC, key, self.FORWARD_PASS, cuda)

    def record_forward_end(self, key: Hashable) -> None:
        self.__logger.record_end(self.FORWARD_METRIC, key)

    def record_backward_start(self, key: Hashable, cuda: bool = True) -> None:
        self.__logger.record_start(self.BACKWARD_METRIC, key, self.BACKWARD, cuda)

    def record_backward_end(self, key: Hashable) -> None:
        self.__logger.record_end(self.BACKWARD_METRIC, key)

    def get_metrics(self) -> dict[str, list[float]]:
        """Return the seconds of the ended timers under `"type,name"`. It waits for the GPU."""
        return self.__logger.get_processed_metrics()

    def clear_metrics(self) -> None:
        self.__logger.clear_metrics()

    @staticmethod
    def methodmetric(
        name: str, type: str = "method_metric", cuda: bool = True
    ) -> Callable[[Method], Method]:
        """Return a decorator that times each call of a method, also one that raises."""
        if callable(name):
            raise UsageError('methodmetric needs a name, as in @TrainerBase.methodmetric("step")')

        def decorate(method: Method) -> Method:
            @functools.wraps(method)
            def timed(self: TrainerBase, /, *args: Any, **kwargs: Any) -> Any:
                key = object()
                self.__logger.record_start(type, key, name, cuda)
                metric = self.__logger.metrics[type][key]  # The method may clear the metrics.
                try:
                    return method(self, *args, **kwargs)
                finally:
                    metric.record_end()

            return cast(Method, timed)

        return decorate
