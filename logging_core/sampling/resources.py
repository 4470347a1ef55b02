"""What this process and the processes below it use of the machine: the `sys/` columns."""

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
# The kernel takes about 10 ms to walk the pages of 1 GB. A process is first walked after a second
# for each GB, and each walk is followed by a pause that is so many times as long as it took.
_BYTES_PER_SECOND, _WALK_FACTOR = 1e9, 1000
# A child's own children are looked for at one reading in so many.
_READINGS_PER_SEARCH = 5
_HAS_PROC = sys.platform == "linux"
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

    def __init__(self) -> None:
        self._probes: dict[str, Any] = {}
        if not _HAS_PROC:
            with suppress(ImportError):
                importlib.import_module("psutil")
        self._below = _Descendants()
        self._add("sys/worker_bytes", self._below.read)  # First, as it also updates their CPU time.
        self._add("sys/cpu_percent", _percent(lambda: sum(os.times()[:2]) + self._below.cpu))
        scheduling = f"self/task/{threading.get_native_id()}/schedstat"
        if _proc(scheduling):
            self._add("sys/cpu_wait_percent", _percent(lambda: _waited_for_cpu(scheduling)))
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
        values = {column: probe() for column, probe in self._probes.items()}
        if values.get("sys/rss_bytes"):
            values["sys/rss_bytes"] += values["sys/worker_bytes"] or 0
        return {column: value for column, value in values.items() if value is not None}

    def _add(self, column: str, probe: Any) -> None:
        self._probes[column] = Guard(f"{column} is no longer measured").wrap(probe)

    def _gpu_percent(self) -> float | None:
        percent, looks = self._driver_percent(), self.stream_looks
        self.stream_looks = [] if percent is None else None
        return round(100 * sum(looks) / len(looks), 1) if percent is None and looks else percent


class _Descendants:
    """The processes that work for this one: a loader's workers, a pool, simulators."""

    def __init__(self) -> None:
        self.cpu = 0.0
        """The seconds that they have used since they were first read."""
        self._known: dict[int, _Descendant] = {}
        self._readings = 0

    def read(self) -> int | None:
        """Return the bytes that are theirs alone."""
        # `/proc` lists children by the thread that started them, and not in every kernel.
        own, threads = os.getpid(), {thread.native_id for thread in threading.enumerate()}
        children = {*multiprocessing_children(), *(c for t in threads for c in _children(own, t))}
        before, self._known = self._known, {}
        queue = [(pid, own) for pid in children]
        for pid, parent in queue:
            process = self._known[pid] = before.get(pid) or _Descendant(pid, parent)
            if process.is_helper:
                if pid not in before or self._readings % _READINGS_PER_SEARCH == 0:
                    process.children = _children(pid, pid)
                queue += [(child, pid) for child in process.children if child not in children]
        helpers = [process for process in self._known.values() if process.is_helper]
        seconds = sum(process.cpu_since_last() for process in helpers)
        self.cpu += seconds if self._readings else 0
        self._readings += 1
        return sum(process.private_bytes() for process in helpers) or None


class _Descendant:
    """One process. A forked one's RSS would count the pages that it shares with its parent.

    What it allocates shows in its RSS at once. The parent's pages that it copies show only when the
    kernel walks all of them, which must stay a small part of its time.
    """

    def __init__(self, pid: int, parent: int) -> None:
        self._pid, self._cpu = pid, 0.0
        self.children: list[int] = []
        command, size = _proc(f"{pid}/cmdline"), _anonymous_bytes(pid)
        is_fork = command == _proc(f"{parent}/cmdline")
        is_explogs = re.search(rb"import explog\.[\w.]+; explog\.[\w.]+\.main\(\)", command)
        self.is_helper = not is_explogs and _local_rank(pid) in (None, _local_rank(parent))
        """Not so explog's own processes, nor the ranks that Lightning's rank 0 starts."""
        self._shared = min(size, _anonymous_bytes(parent)) if is_fork else 0
        self._walk_due = time.monotonic() + size / _BYTES_PER_SECOND

    def cpu_since_last(self) -> float:
        before = self._cpu
        if ticks := _proc(f"{self._pid}/stat").rpartition(b")")[2].split()[11:13]:
            self._cpu = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        elif not _HAS_PROC and (psutil := sys.modules.get("psutil")):
            with suppress(psutil.Error):
                self._cpu = sum(psutil.Process(self._pid).cpu_times()[:2])
        return max(self._cpu - before, 0)

    def private_bytes(self) -> int:
        size = _anonymous_bytes(self._pid)
        if time.monotonic() >= self._walk_due:
            began = time.thread_time()
            if private := _bytes_of("Private_Dirty", _proc(f"{self._pid}/smaps_rollup")):
                self._shared = size - private
            self._walk_due = time.monotonic() + _WALK_FACTOR * (time.thread_time() - began)
        return max(size - self._shared, 0) if size else 0


def multiprocessing_children() -> list[int]:
    """Return their ids. `active_children` would also reap them, behind the script's back."""
    processes = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    return [popen.pid for process in processes if (popen := process._popen)]


def _proc(name: str) -> bytes:
    """Read a file of `/proc`, if it is there, in few calls: each takes the GIL from training."""
    with suppress(OSError):
        file = os.open(f"/proc/{name}", os.O_RDONLY)
        try:
            return os.read(file, 2**16)
        finally:
            os.close(file)
    return b""


def _children(pid: int, thread: int | None) -> list[int]:
    return list(map(int, _proc(f"{pid}/task/{thread}/children").split()))


def _local_rank(pid: int) -> bytes | None:
    found = re.search(rb"(?:^|\0)LOCAL_RANK=(\d+)", _proc(f"{pid}/environ"))
    return found[1] if found and found[1] != b"0" else None


def _anonymous_bytes(pid: int) -> int:
    resident, of_files = map(int, _proc(f"{pid}/statm").split()[1:3] or (0, 0))
    return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")


def _bytes_of(field: str, text: bytes) -> int:
    found = re.search(rb"\n%b:\s+(\d+) kB" % field.encode(), text)
    return 1024 * int(found[1]) if found else 0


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


def _waited_for_cpu(schedstat: str) -> float | None:
    """Return the seconds for which a thread could have run, but no CPU was free."""
    fields = _proc(schedstat).split()  # The thread may have ended.
    return int(fields[1]) / 1e9 if fields else None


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
    """Leave out mapped files, such as a data set: the kernel takes those pages back at need."""

    def held() -> int | None:
        status = _proc("self/status")
        return _bytes_of("VmRSS", status) - _bytes_of("RssFile", status) or None

    if not _HAS_PROC and (psutil := sys.modules.get("psutil")):
        return lambda: psutil.Process().memory_info().rss
    return held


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
