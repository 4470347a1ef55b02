"""What this process and its loader's workers use of the machine: the `sys/` columns."""

import functools
import importlib.util
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import explog
from explog.logging_core.guard import Guard
from explog.logging_core.log.format import GPU_MEMORY
from explog.logging_core.provenance import initialized_cuda, physical_memory

# The kernel counts CPU time in ticks of up to 10 ms, which would swamp a shorter interval.
MIN_CPU_INTERVAL = 0.1
# A worker's pages are first counted after so many seconds. Each count is followed by a pause that
# is so many times as long as it took.
_FIRST_WALK, _WALK_FACTOR = 10, 1000
# The driver itself takes up to about so much of a GPU's memory.
_DRIVERS_OWN_BYTES = 2**30
_CGROUPS = "/sys/fs/cgroup"
_STATISTICS = ("memory_allocated", "memory_reserved", "max_memory_allocated")
_GPU_MEMORY = dict(zip(GPU_MEMORY, _STATISTICS, strict=True))


class Resources:
    """Construct it on the training thread, and call `read` from any one thread.

    All imports happen in the constructor, because a fork during another thread's import leaves
    the child with a lock that nobody will release.
    """

    def __init__(self, workers: Callable[[], tuple[float, int]] = lambda: (0, 0)) -> None:
        """`workers` gives their CPU seconds since it was last called, and their memory."""
        self._probes: dict[str, Any] = {}
        self._workers, self._workers_cpu = workers, 0.0
        workers()
        self._add("sys/cpu_percent", _percent(lambda: sum(os.times()[:2]) + self._workers_cpu))
        scheduling = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        if scheduling.exists():
            self._add("sys/cpu_wait_percent", _percent(lambda: _waited_for_cpu(scheduling)))
        with Guard("memory use is not measured"):
            self._add("sys/rss_bytes", _memory_probe())
        for column, statistic in _GPU_MEMORY.items():
            self._add(column, functools.partial(_gpu_memory, statistic))
        self.stream_looks: list[bool] | None = None
        """Whether the model's stream had work, at each look since the last `read`. It is a list,
        for the caller to add to, only while the driver has no figure for this process alone."""
        self._driver_percent: Callable[[], float | None] = lambda: None
        with Guard(lost := "the driver's figure of GPU use is not read"):
            torch = sys.modules.get("torch")
            if torch and torch.version.cuda and (nvml := _import_nvml()):
                self._driver_percent = Guard(lost).wrap(_gpu_percent_probe(nvml))
        self._add("sys/gpu_percent", self._gpu_percent)

    def read(self) -> dict[str, float]:
        """Return the columns that can be measured now. This may be slow, and never raises."""
        seconds, memory = self._workers()
        self._workers_cpu += seconds
        values = {column: probe() for column, probe in self._probes.items()}
        if memory and values.get("sys/rss_bytes"):
            values["sys/rss_bytes"] += memory
            values["sys/worker_bytes"] = memory
        return {column: value for column, value in values.items() if value is not None}

    def _add(self, column: str, probe: Any) -> None:
        self._probes[column] = Guard(f"{column} is no longer measured").wrap(probe)

    def _gpu_percent(self) -> float | None:
        percent, looks = self._driver_percent(), self.stream_looks
        self.stream_looks = [] if percent is None else None
        return round(100 * sum(looks) / len(looks), 1) if percent is None and looks else percent


class PrivateMemory:
    """The bytes that no other process shares. A forked worker's RSS would count its parent's.

    What it allocates shows in its RSS at once. The parent's pages that it copies show only when the
    kernel walks all of them, which must stay a small part of the worker's time.
    """

    def __init__(self) -> None:
        self._shared, self._due = _anonymous_bytes(), time.monotonic() + _FIRST_WALK

    def read(self) -> int:
        if time.monotonic() >= self._due:
            began = time.thread_time()
            with suppress(OSError):
                text = Path("/proc/self/smaps_rollup").read_bytes()
                private = 1024 * sum(map(int, re.findall(rb"Private_Dirty: +(\d+)", text)))
                self._shared = _anonymous_bytes() - private
            self._due = time.monotonic() + _WALK_FACTOR * (time.thread_time() - began)
        return max(_anonymous_bytes() - self._shared, 0)


def _anonymous_bytes() -> int:
    with suppress(OSError):
        resident, of_files = map(int, Path("/proc/self/statm").read_bytes().split()[1:3])
        return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")
    return 0


def memory_limit() -> int:
    """Return the bytes at which the kernel kills: a container's or job's limit, or the host's."""
    limits = [physical_memory()]
    with suppress(OSError):
        groups = Path("/proc/self/cgroup").read_text()
        for controller, group in re.findall(r"^\d+:(memory)?:(.*)", groups, re.MULTILINE):
            name = "memory.limit_in_bytes" if controller else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # It may say "max".
                    limits.append(int(Path(f"{_CGROUPS}/{controller}{folder}/{name}").read_text()))
    return min(limits)


def _percent(seconds_so_far: Callable[[], float | None]) -> Callable[[], float | None]:
    """Return a probe for how fast a count of seconds has grown since it was last read."""
    last = time.monotonic(), seconds_so_far()

    def probe() -> float | None:
        nonlocal last
        now, (since, before) = time.monotonic(), last
        if now - since < MIN_CPU_INTERVAL:
            return None
        last = now, (used := seconds_so_far())
        if used is None or before is None:
            return None
        return round(100 * (used - before) / (now - since), 1)

    return probe


def _waited_for_cpu(schedstat: Path) -> float | None:
    """Return the seconds for which a thread could have run, but no CPU was free."""
    with suppress(OSError):  # The thread may have ended.
        return int(schedstat.read_bytes().split()[1]) / 1e9
    return None


def gpu_memory() -> dict[str, int | None]:
    return {column: _gpu_memory(statistic) for column, statistic in _GPU_MEMORY.items()}


def _gpu_memory(statistic: str) -> int | None:
    """Ask torch's allocator, which calls no CUDA function for it."""
    if (cuda := initialized_cuda()) is None:
        return None
    return sum(map(getattr(cuda, statistic), range(cuda.device_count()))) or None


def _gpu_percent_probe(nvml: Any) -> Callable[[], float | None]:
    """Return a probe for the mean utilisation of this process's GPUs, while it has them alone."""

    @functools.cache
    def handle(device: int) -> Any:
        # NVML numbers GPUs in its own order, and takes no notice of CUDA_VISIBLE_DEVICES.
        cuda = initialized_cuda()
        nvml.nvmlInit()
        if not (uuid := getattr(cuda.get_device_properties(device), "uuid", None)):  # torch < 2.5
            return nvml.nvmlDeviceGetHandleByIndex(cuda._get_nvml_device_index(device))
        try:
            return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except nvml.NVMLError_NotFound:
            return nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")

    def is_shared(gpu: Any) -> bool:
        # In a container the driver may list no process of another, but it counts their memory.
        listed = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        own = len(listed) == 1 and listed[0].usedGpuMemory
        return not own or nvml.nvmlDeviceGetMemoryInfo(gpu).used > own + _DRIVERS_OWN_BYTES

    def probe() -> float | None:
        cuda = initialized_cuda()
        # Each thread has its own current device, so the allocator is asked which are in use.
        devices = filter(cuda.memory_reserved, range(cuda.device_count())) if cuda else ()
        with suppress(nvml.NVMLError):  # A MIG slice has no utilisation of its own, for example.
            gpus = list(map(handle, devices))
            rates = [nvml.nvmlDeviceGetUtilizationRates(gpu).gpu for gpu in gpus]
            return sum(rates) / len(rates) if rates and not any(map(is_shared, gpus)) else None
        return None

    return probe


def _memory_probe() -> Callable[[], int | None]:
    """Ask psutil, or Linux itself where the script's environment lacks psutil."""
    with suppress(ImportError):
        import psutil

        process = psutil.Process()
        return lambda: process.memory_info().rss
    pages, size = Path("/proc/self/statm"), os.sysconf("SC_PAGE_SIZE")
    return lambda: int(pages.read_bytes().split()[1]) * size if pages.exists() else None


def _import_nvml() -> Any:
    """Take the script's own, or else the single file that is installed beside explog."""
    with suppress(ImportError):
        return importlib.import_module("pynvml")
    path = Path(explog.__file__).parents[1] / "pynvml.py"
    spec = importlib.util.spec_from_file_location("explog._pynvml", path)
    if not (spec and spec.loader and path.exists()):
        return None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
