"""The host's clock and the GPU's.

A GPU runs its kernels long after the host has queued them. So its clock gives no time of day. It
puts a CUDA event into the queue, whose time is read once the GPU has passed it.

Importing this module imports no torch, and making a clock calls no CUDA function.
"""

import ctypes
import functools
import os
import threading
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic, perf_counter_ns, sleep
from typing import TYPE_CHECKING, Any, TypeVar

from explog.logging_core.guard import raise_if_signalled
from explog.logging_core.provenance import initialized_cuda

if TYPE_CHECKING:
    from torch import Tensor

Stamp = Any
"""A point in a device's queue of work. Only the clock that made it can read it."""

T = TypeVar("T")

_POLL_INTERVAL = 100_000_000  # Nanoseconds.
_MAX_TIMES = 240_000  # Reached only while no steps are written, which would forget them.
_SLOTS_AT_ONCE = 256
_NOT_READY = 600  # cudaErrorNotReady
_CAPTURE_MODE_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class HostClock:
    """The monotonic clock of this process. Its stamps are nanoseconds, and are reached at once."""

    name = "host"
    failed = False
    error = None

    def stamp(self, gpu: int | None) -> int:
        return perf_counter_ns()

    def seconds(self, start: int, end: int, wait: bool) -> float:
        return (end - start) / 1e9

    def release(self, stamp: int) -> None:
        pass


class LazyScalar:
    """A number on its way from the GPU to a slot of pinned memory."""

    __slots__ = ("_free", "_slot", "_value")

    def __init__(self, slot: "Tensor", free: "list[Tensor]") -> None:
        self._slot, self._free = slot, free
        self._value: float | None = None

    def __float__(self) -> float:
        """Call it only once the GPU has reached a later event."""
        if self._value is None:
            self._value = float(self._slot.item())
            self._free.append(self._slot)
        return self._value

    def __del__(self) -> None:
        if self._value is None:
            self._free.append(self._slot)


class _Event:
    """A CUDA event, which goes back to the pool of its GPU once its time has been read."""

    __slots__ = ("event", "gpu", "handle", "pool")

    def __init__(self, event: Any, stream: Any, pool: "list[_Event]") -> None:
        _keep_for_ever(event)
        event.record(stream)  # Only this makes torch create it.
        self.event, self.gpu, self.pool = event, stream.device_index, pool
        self.handle = ctypes.c_void_p(event.cuda_event)


class CudaClock:
    """Pooled CUDA events on all the GPUs of this process. `cuda_clock` gives the only instance.

    A timer takes a `stamp` at each end, on any thread and stream. Capture takes a `mark` at each
    change of phase, on the one stream that it follows, and later asks for its `device_time`.

    After a CUDA error, and in a forked child, the clock stands still and calls CUDA no more.
    """

    name = "cuda"

    def __init__(self) -> None:
        import torch

        self.failed = False
        self.error: RuntimeError | None = None
        """Why it has failed, unless that was a fork."""
        self.captures = 0
        """How many graphs the hooks have seen to be under capture. A query would ruin them."""
        self.lock = threading.RLock()
        """Held while marks are read."""
        self._torch: Any = torch
        # What `Event.record` and `current_stream` call. A build without CUDA has neither.
        self._raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self._record_on: Any = getattr(torch._C._CudaEventBase, "record", None)
        self._elapsed = _elapsed_time(is_nvidia=not torch.version.hip)
        self._pools: dict[int, list[_Event]] = defaultdict(list)
        self._slots: dict[Any, list[Tensor]] = defaultdict(list)
        """Free pinned memory, by dtype."""
        # The stream that is followed, its GPU and raw handle, and that GPU's pool.
        self._stream: Any = None
        self._handle = (-1, 0)
        self._pool: list[_Event] = []
        self._queued: deque[tuple[int, _Event, bool]] = deque()
        """The host's time, the CUDA event, and whether it is a mark or only awaits a copy."""
        self._next_poll = 0
        # The latest mark that was read, and when each was sent and reached.
        self._last: _Event | None = None
        self._host: list[int] = []
        self._device: list[int] = []
        os.register_at_fork(after_in_child=self._leave_to_parent)

    # Stamps, for timers.

    def stamp(self, gpu: Any) -> Stamp | None:
        """Stamp a GPU's current stream, unless it is being captured or the clock has failed."""
        current_stream = self._torch.cuda.current_stream
        return self._call(gpu, lambda: self._record(current_stream(gpu), self._pools[gpu]))

    def seconds(self, start: Stamp, end: Stamp, wait: bool) -> float | None:
        """Return the time between two stamps, or None until the GPU is seen to pass them."""

        def measure() -> float | None:
            # Stamps on two streams can be reached in either order.
            for stamp in (start, end):
                if not stamp.event.query():
                    if not wait:
                        return None
                    stamp.event.synchronize()
            return max(self._elapsed(start, end) or 0, 0) / 1e3

        return self._call(start.gpu, measure)

    def release(self, stamp: Stamp) -> None:
        stamp.pool.append(stamp)

    # Marks and values, for capture. These run several times in each step, so they ask CUDA nothing
    # that `captures` and `failed` can tell.

    @property
    def device(self) -> int:
        return self._handle[0]

    def follow(self, device: int) -> None:
        """Put the next marks on the current stream of a GPU."""
        handle = device, self._raw_stream(device)
        if handle != self._handle and not self.captures:
            self._stream, self._handle = self._torch.cuda.current_stream(device), handle
            self._pool = self._pools[device]

    def mark(self) -> int:
        """Queue a mark, and return the host's time."""
        now = perf_counter_ns()
        if not (self.captures or self.failed):
            try:
                self._queued.append((now, self._record(self._stream, self._pool), True))
            except RuntimeError as error:
                self._fail(error)
            if now > self._next_poll:
                self.poll()
        return now

    def read(self, tensor: "Tensor") -> LazyScalar | None:
        """Start copying a one-element tensor to the host."""
        if self.captures or self.failed:
            return None
        try:
            if not (free := self._slots[tensor.dtype]):
                free += self._pinned_slots(tensor.dtype)
            slot, device = free.pop(), tensor.get_device()
            slot.copy_(tensor.data.view(()) if tensor.ndim else tensor.data, non_blocking=True)
            if (device, self._raw_stream(device)) != self._handle:
                # Later marks count as reached only once this other stream has made the copy.
                event = self._record(self._torch.cuda.current_stream(device), self._pools[device])
                self._queued.append((perf_counter_ns(), event, False))
        except RuntimeError as error:
            self._fail(error)
            return None
        return LazyScalar(slot, free)

    def poll(self) -> None:
        """Read the times of the marks that the GPU has reached."""
        if not self.lock.acquire(blocking=False):
            return
        try:
            self._next_poll = perf_counter_ns() + _POLL_INTERVAL
            if not (self.captures or self.failed):
                self._read_times()
            if len(self._host) > _MAX_TIMES:
                del self._host[: _MAX_TIMES // 4], self._device[: _MAX_TIMES // 4]
        except RuntimeError as error:
            self._fail(error)
        finally:
            self.lock.release()

    def poll_from_the_side(self) -> None:
        """Poll on a thread of explog's."""
        with self.lock:
            if self._queued and not self.captures:
                self._call(self.device, self.poll)

    def is_busy(self) -> bool | None:
        """Tell a thread of explog's whether the stream has work, unless it must not be asked."""
        with self.lock:
            is_idle = None if self.captures else self._call(self.device, self._stream.query)
        return None if is_idle is None else not is_idle

    def wait(self, interrupted: bool) -> None:
        """Wait for the GPU at the end. After an error or Ctrl-C it may hang, so not for long."""
        deadline = monotonic() + (1 if interrupted else 600)
        self.poll()
        while self._queued and not (self.captures or self.failed) and monotonic() < deadline:
            sleep(0.005)
            self.poll()

    def has_reached(self, moment: int) -> bool:
        return not self._queued or self._queued[0][0] > moment

    def has_timed(self, moment: int) -> bool:
        """Tell whether `device_time` is known. After an error it is only as far as it was read."""
        if self.failed:
            return bool(self._host) and self._host[-1] >= moment
        return self.has_reached(moment)

    def device_time(self, moment: int) -> int:
        """Return when the GPU had done the work that the host had queued by `moment`."""
        count = bisect_right(self._host, moment)
        return reached if count and (reached := self._device[count - 1]) > moment else moment

    def forget_before(self, moment: int) -> None:
        with self.lock:
            count = max(bisect_right(self._host, moment) - 1, 0)
            del self._host[:count], self._device[:count]

    def _read_times(self) -> None:
        queued, elapsed, now = self._queued, self._elapsed, perf_counter_ns()
        reached = self._device[-1] if self._device else 0
        while queued:
            sent, event, is_timed = queued[0]
            last = self._last if is_timed else event
            milliseconds = elapsed(last if last and last.pool is event.pool else event, event)
            if milliseconds is None:
                return
            if is_timed:
                # An event is reached after it was sent and before it is seen, which keeps the two
                # clocks from drifting. On another stream it may be reached before the last one.
                if milliseconds > 0:
                    reached += int(milliseconds * 1e6)
                if reached > now:
                    reached = min(reached, now := perf_counter_ns())
                if reached < sent:
                    reached = sent
                self._device.append(reached)
                self._host.append(sent)
                self._last = event
            queued.popleft()
            if last:
                last.pool.append(last)

    def _pinned_slots(self, dtype: Any) -> Any:
        with self._torch.inference_mode(False):  # Or they could be filled only in that mode.
            slots = self._torch.empty(_SLOTS_AT_ONCE, dtype=dtype, device="cpu", pin_memory=True)
            _keep_for_ever(slots)
            return slots.unbind()

    # What both share.

    def _record(self, stream: Any, pool: list[_Event]) -> _Event:
        try:
            event = pool.pop()
        except IndexError:
            return _Event(self._torch.cuda.Event(enable_timing=True), stream, pool)
        self._record_on(event.event, stream)
        return event

    def _call(self, gpu: int, action: Callable[[], T]) -> T | None:
        """Call CUDA from any thread, with or without hooks, unless that would harm the script."""
        if self.failed:
            return None
        cuda = self._torch.cuda
        try:
            with cuda.device(gpu):  # A new thread would otherwise open a context on GPU 0.
                if cuda.is_current_stream_capturing():
                    return None
                with _relaxed_capture_mode():
                    return action()
        except RuntimeError as error:
            self._fail(error)
            return None

    def _fail(self, error: RuntimeError) -> None:
        """A failed kernel fails every later call too, so the script will meet the error itself."""
        raise_if_signalled(error)
        self.failed, self.error = True, error.with_traceback(None)

    def _leave_to_parent(self) -> None:
        self.failed, self.error, self.lock = True, None, threading.RLock()
        cuda_clock.cache_clear()


Clock = HostClock | CudaClock


@functools.cache
def cuda_clock() -> CudaClock:
    return CudaClock()


def gpu_in_use() -> int | None:
    """Return the GPU that holds this process's tensors: the current one, or else the fullest."""
    if (cuda := initialized_cuda()) is None:
        return None
    if cuda.memory_allocated(current := cuda.current_device()):
        return int(current)
    fullest: int = max(range(cuda.device_count()), key=cuda.memory_allocated)
    return fullest if cuda.memory_allocated(fullest) else None


def _keep_for_ever(holder: object) -> None:
    """Never free `holder`, not even when the interpreter shuts down and clears its globals.

    Freeing a CUDA event or pinned memory calls CUDA, which aborts a forked child, and after a CUDA
    error makes torch print that error again.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


def _elapsed_time(is_nvidia: bool) -> Callable[[_Event, _Event], float | None]:
    """Return a function that gives the milliseconds between two events, or None until then."""

    def through_torch(start: _Event, end: _Event) -> float | None:
        return float(start.event.elapsed_time(end.event)) if end.event.query() else None

    # torch queries both events each time, which triples the calls into the driver.
    runtime = ctypes.PyDLL(None)
    if not (is_nvidia and hasattr(runtime, "cudaEventElapsedTime")):
        return through_torch
    elapsed, result = runtime.cudaEventElapsedTime, ctypes.c_float()
    address = ctypes.byref(result)

    def directly(start: _Event, end: _Event) -> float | None:
        if not (error := elapsed(address, start.handle, end.handle)):
            return result.value
        runtime.cudaGetLastError()  # Or torch would find this code, and take it for its own error.
        if error != _NOT_READY:
            raise RuntimeError(f"CUDA error {error}")
        return None

    return directly


@contextmanager
def _relaxed_capture_mode() -> Iterator[None]:
    """Let this thread query and wait for events without ruining a graph capture.

    CUDA forbids both while any other stream is being captured, even by another thread, and has no
    call that tells whether one is. It lets a thread opt out, but torch has no function for that.
    """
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
    try:
        # The call is so short that releasing the GIL, as `CDLL` does, would cost more.
        return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return None
