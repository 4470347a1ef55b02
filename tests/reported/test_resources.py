import mmap
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from explog.logging_core.sampling import resources
from explog.logging_core.sampling.resources import Resources

GIB = 2**30


@pytest.fixture
def gpus(monkeypatch):
    """Stand in for a machine on which torch's device 1, the one in use, is NVML's device 0."""
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 2,
        memory_reserved=[0, 3 * GIB].__getitem__,
        get_device_properties=lambda device: SimpleNamespace(uuid="ba"[device]),
        _get_nvml_device_index=lambda device: 1 - device,
    )
    torch = SimpleNamespace(cuda=cuda, version=SimpleNamespace(cuda="12.1"))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", ["GPU-a", "GPU-b"].index)
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetUtilizationRates", lambda gpu: SimpleNamespace(gpu=[80, 5][gpu])
    )
    cuda.processes, cuda.used = [SimpleNamespace(usedGpuMemory=4 * GIB)], 4.5 * GIB
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: cuda.processes)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: cuda)
    return cuda


def test_memory_follows_an_allocation():
    probe = Resources()
    before = probe.read()["sys/rss_bytes"]
    block = b"x" * 2**26
    assert probe.read()["sys/rss_bytes"] - before == pytest.approx(len(block), rel=0.5)


def test_cpu_use_is_left_out_until_there_is_an_interval_to_measure(monkeypatch):
    now = 0
    clock = SimpleNamespace(monotonic=lambda: now, thread_time=lambda: 0)
    monkeypatch.setattr(resources, "time", clock)
    probe, now = Resources(), 0.001
    assert "sys/cpu_percent" not in probe.read()
    now = 1
    sum(range(5_000_000))
    assert probe.read()["sys/cpu_percent"] > 0


@pytest.mark.parametrize("has_uuid", [True, False])
def test_the_gpu_in_use_is_the_one_measured(gpus, has_uuid):
    if not has_uuid:
        gpus.get_device_properties = lambda device: SimpleNamespace()
    values = Resources().read()
    assert (values["sys/gpu_memory_bytes"], values["sys/gpu_percent"]) == (3 * GIB, 80)


@pytest.mark.parametrize(("processes", "used"), [(2, 4.5), (1, 9), (0, 4.5)])
def test_another_jobs_use_of_the_gpu_is_not_taken_for_the_scripts(gpus, processes, used):
    probe = Resources()
    assert (probe.read()["sys/gpu_percent"], probe.stream_looks) == (80, None)
    gpus.processes, gpus.used = gpus.processes * processes, used * GIB
    assert "sys/gpu_percent" not in probe.read()
    probe.stream_looks += [True, False, False, False]
    assert probe.read()["sys/gpu_percent"] == 25


def test_no_gpu_is_touched_before_torch_has_initialised_it(gpus, monkeypatch, capsys):
    vars(gpus).clear()
    gpus.is_initialized = lambda: False
    monkeypatch.delattr(pynvml, "nvmlInit")
    assert not [column for column in Resources().read() if "gpu" in column]
    assert capsys.readouterr().err == ""


def test_a_failing_probe_warns_once_and_spares_the_others(gpus, monkeypatch, capsys):
    monkeypatch.setattr(resources, "_memory_probe", lambda: lambda: 1 / 0)
    probe = Resources()
    probe.read()
    left = {column for column in probe.read() if "cpu" not in column} - {"sys/worker_bytes"}
    assert left == {"sys/gpu_memory_bytes", "sys/gpu_percent"}
    assert capsys.readouterr().err.count("sys/rss_bytes is no longer measured") == 1


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc.")
HOLDS = "import sys; block = b'x' * 2**27; print(flush=True); sys.stdin.read()"


@linux_only
@pytest.mark.parametrize(("variables", "counted"), [("", 2**27), ("LOCAL_RANK=1", 0)])
def test_memory_counts_every_process_below_but_another_rank(variables, counted):
    probe = Resources()
    before = probe.read()
    command = ["sh", "-c", f'{variables} "$0" -c "$1"; true', sys.executable, HOLDS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        after = probe.read()
    for column in ("sys/rss_bytes", "sys/worker_bytes"):
        assert after.get(column, 0) - before.get(column, 0) == pytest.approx(counted, abs=2**25)


@linux_only
def test_the_pages_of_a_mapped_file_are_not_counted():
    probe = Resources()
    before = probe.read()["sys/rss_bytes"]
    with open("tokens.bin", "w+b") as file:
        file.truncate(2**27)
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            assert data.find(b"x") == -1
            assert probe.read()["sys/rss_bytes"] - before < 2**25
