"""When a GPU reached each event, and its scalars, without ever waiting for it.

A GPU runs its kernels long after the host has queued them. So each timed event also queues a CUDA
event, whose time is read once the GPU has passed it.

Freeing a CUDA event or pinned memory calls CUDA, which aborts a forked child and repeats a CUDA
error. So all of them are kept for good, also while Python shuts down.
"""

import ctypes
import functools
import threading
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, perf_counter_ns, sleep
from typing import Any

import torch
from torch import Tensor

from explog.logging_core.steps.events import MAX_EVENTS
from explog.logging_core.timing.clocks import keep_for_ever

_POLL_INTERVAL = 100_000_000
_NOT_READY = 600  # cudaErrorNotReady
_SLOTS_AT_ONCE = 256

# It is what `Event.record` calls. A build without CUDA has none.
_record: Any = getattr(torch._C._CudaEventBase, "record", None)


class LazyScalar:
    """A number on its way from the GPU to a slot of pinned memory."""

    __slots__ = ("_free", "_slot", "_value")

    def __init__(self, slot: Tensor, free: list[Tensor]) -> None:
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

    __slots__ = ("event", "handle", "pool")

    def __init__(self, stream: Any, pool: "list[_Event]") -> None:
        self.event, self.pool = torch.cuda.Event(enable_timing=True), pool  # type: ignore[no-untyped-call]
        keep_for_ever(self.event)
        self.event.record(stream)  # Only this makes torch create it.
        self.handle = ctypes.c_void_p(self.event.cuda_event)


class CudaTimestamps:
    """Follows the stream on which the model trains. After a CUDA error it only stands still."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.captures = 0
        """How many CUDA graphs are being captured. Any query would then invalidate them."""
        self.failed = False
        self._stream: Any = None
        self._handle = (-1, 0)
        self._pools: dict[int, list[_Event]] = defaultdict(list)
        self._pool: list[_Event] = []
        self._queued: deque[tuple[int, _Event, bool]] = deque()
        """The host's time, the CUDA event, and whether it is a timestamp or only awaits a copy."""
        self._last: _Event | None = None
        self._host: list[int] = []
        self._device: list[int] = []
        self._next_poll = 0
        self._slots: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        self._elapsed = _elapsed_time()

    @property
    def device(self) -> int:
        return self._handle[0]

    def follow(self, device: int) -> None:
        """Put the next timestamps on the current stream of a GPU."""
        handle = device, torch._C._cuda_getCurrentRawStream(device)
        if handle != self._handle and not self.captures:
            self._stream, self._handle = torch.cuda.current_stream(device), handle
            self._pool = self._pools[device]

    def mark(self) -> int:
        """Queue a timestamp, and return the host's time."""
        now = perf_counter_ns()
        if not (self.captures or self.failed):
            try:
                if self._pool:
                    _record((event := self._pool.pop()).event, self._stream)
                else:
                    event = _Event(self._stream, self._pool)
                self._queued.append((now, event, True))
            except RuntimeError:
                self.failed = True
            if now > self._next_poll:
                self.poll()
        return now

    def read(self, tensor: Tensor) -> LazyScalar | None:
        """Start copying a one-element tensor to the host."""
        if self.captures or self.failed:
            return None
        try:
            if not (free := self._slots[tensor.dtype]):
                slots = torch.empty(
                    _SLOTS_AT_ONCE, dtype=tensor.dtype, device="cpu", pin_memory=True
                )
                keep_for_ever(slots)
                free += slots.unbind()
            slot, device = free.pop(), tensor.get_device()
            slot.copy_(tensor.data.view(()) if tensor.ndim else tensor.data, non_blocking=True)
            if (device, torch._C._cuda_getCurrentRawStream(device)) != self._handle:
                self._await_stream(device)
        except RuntimeError:
            self.failed = True
            return None
        return LazyScalar(slot, free)

    def poll(self) -> None:
        """Read the times of the events that the GPU has reached."""
        if not self.lock.acquire(blocking=False):
            return
        try:
            self._next_poll = perf_counter_ns() + _POLL_INTERVAL
            if not (self.captures or self.failed):
                self._read_times()
            if len(self._host) > 4 * MAX_EVENTS:
                del self._host[:MAX_EVENTS], self._device[:MAX_EVENTS]
        except RuntimeError:
            self.failed = True
        finally:
            self.lock.release()

    def poll_from_the_side(self) -> None:
        """Poll on a thread of explog's, which would otherwise open a context on GPU 0."""
        with self.lock:
            if self._queued and not (self.captures or self.failed):
                torch.cuda.set_device(self.device)
                self.poll()

    def is_busy(self) -> bool | None:
        """Tell a thread of explog's whether the stream has work, unless it must not be asked."""
        with self.lock:
            if not (self.captures or self.failed):
                with suppress(RuntimeError):  # The next event finds the error too.
                    torch.cuda.set_device(self.device)
                    return not self._stream.query()
        return None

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

    def _await_stream(self, device: int) -> None:
        """Hold back what follows until the current stream of a GPU has done its work so far."""
        stream, pool = torch.cuda.current_stream(device), self._pools[device]
        event = pool.pop() if pool else _Event(stream, pool)
        _record(event.event, stream)
        self._queued.append((perf_counter_ns(), event, False))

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


@functools.cache
def timestamps() -> CudaTimestamps:
    """Return this process's only instance. Making it calls no CUDA function."""
    return CudaTimestamps()


def _elapsed_time() -> Callable[[_Event, _Event], float | None]:
    """Return a function that gives the milliseconds between two events, or None until then."""

    def through_torch(start: _Event, end: _Event) -> float | None:
        return float(start.event.elapsed_time(end.event)) if end.event.query() else None  # type: ignore[no-untyped-call]

    # torch queries both events each time, which triples the calls into the driver.
    runtime = ctypes.PyDLL(None)
    if torch.version.hip or not hasattr(runtime, "cudaEventElapsedTime"):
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
