"""The host's clock and a GPU's, behind one interface.

A GPU runs its kernels long after the host has queued them. So a clock gives no time of day but a
mark in the queue of work, and the time between two marks is known once both are done.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, TypeVar

from explog.logging_core.guard import raise_if_signalled
from explog.logging_core.provenance import initialized_cuda
from explog.logging_core.timing.phases import NANOSECONDS

if TYPE_CHECKING:
    import torch

Mark = Any
"""A point in a device's queue of work. Only the clock that made it can read it."""

T = TypeVar("T")

_MILLISECONDS = 1e3
_CAPTURE_MODE_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED in cuda.h


def keep_for_ever(holder: object) -> None:
    """Never free `holder`, not even when the interpreter shuts down and clears its globals.

    Freeing a CUDA event or pinned memory calls CUDA, which aborts a forked child, and after a CUDA
    error makes torch print that error again.
    """
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


class HostClock:
    """The monotonic clock of this process. Its marks are nanoseconds, and are done at once."""

    name = "host"

    def mark(self) -> int:
        return perf_counter_ns()

    def is_done(self, mark: int) -> bool:
        return True

    def wait(self, mark: int) -> None:
        pass

    def seconds(self, start: int, end: int) -> float:
        return (end - start) / NANOSECONDS

    def release(self, mark: int) -> None:
        pass


class CudaClock:
    """Pooled events on the current stream of one GPU, such as `tensor.device`.

    Making one does not initialise CUDA, only `wait` ever blocks, and any thread may use it. It
    gives no marks, and none is done, in a forked child, after a CUDA error and during a graph
    capture. Its events are never freed, so keep one clock for each GPU.
    """

    name = "cuda"

    def __init__(self, device: "torch.device | int") -> None:
        import torch

        self.device = device
        self.error: RuntimeError | None = None
        """The CUDA error that has stopped this clock."""
        self._cuda: Any = torch.cuda
        self._process = os.getpid()
        self._pool: list[Mark] = []
        self._events: list[Mark] = []
        keep_for_ever(self._events)

    def is_inherited(self) -> bool:
        """Tell whether this is a forked child's copy of the clock."""
        return os.getpid() != self._process

    def mark(self) -> Mark | None:
        """Mark the end of the work that has been queued so far."""
        return self._call(self._record)

    def is_done(self, mark: Mark) -> bool:
        return bool(self._call(mark.query))

    def wait(self, mark: Mark) -> None:
        self._call(mark.synchronize)

    def seconds(self, start: Mark, end: Mark) -> float:
        """Return the time between two marks that are done, or NaN if CUDA fails."""
        milliseconds = self._call(lambda: float(start.elapsed_time(end)))
        # Marks on two streams can be reached in either order.
        return math.nan if milliseconds is None else max(milliseconds, 0.0) / _MILLISECONDS

    def release(self, mark: Mark) -> None:
        self._pool.append(mark)

    def _record(self) -> Mark:
        try:
            event = self._pool.pop()
        except IndexError:
            event = self._cuda.Event(enable_timing=True)
            self._events.append(event)
        event.record(self._cuda.current_stream(self.device))
        return event

    def _call(self, action: Callable[[], T]) -> T | None:
        """Do something with events, unless that would harm the script."""
        if self.error is not None or self.is_inherited():
            return None
        try:
            with self._cuda.device(self.device):
                if self._cuda.is_current_stream_capturing():
                    return None
                with _relaxed_capture_mode():
                    return action()
        except RuntimeError as error:
            raise_if_signalled(error)
            # A failed kernel fails every later call too, so the script will meet the error itself.
            self.error = error.with_traceback(None)
            return None


Clock = HostClock | CudaClock


@contextmanager
def _relaxed_capture_mode() -> Iterator[None]:
    """Let this thread query and wait for events without ruining a graph capture.

    CUDA forbids both while any other stream is being captured, even by another thread, and has no
    call that tells whether one is. It lets a thread opt out, but torch has no function for that.
    """
    import ctypes

    exchange = _exchange_capture_mode()
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    exchanged = exchange is not None and exchange(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if exchange is not None and exchanged:
            exchange(ctypes.byref(mode))


@functools.cache
def _exchange_capture_mode() -> Callable[[object], int] | None:
    """Return the driver's function, or None without NVIDIA's driver, as on ROCm."""
    import ctypes

    try:
        # The call is so short that releasing the GIL, as `CDLL` does, would cost more.
        return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return None


def gpu_in_use() -> int | None:
    """Return the GPU that holds this process's tensors: the current one, or else the fullest."""
    if (cuda := initialized_cuda()) is None:
        return None
    if cuda.memory_allocated(current := cuda.current_device()):
        return int(current)
    fullest: int = max(range(cuda.device_count()), key=cuda.memory_allocated)
    return fullest if cuda.memory_allocated(fullest) else None
