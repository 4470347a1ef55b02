import pytest
import torch

import explog
from explog.logging_core.timing import clocks
from explog.logging_core.timing.clocks import CudaClock, HostClock, gpu_in_use
from support import summary


def test_host_marks_are_done_at_once(monkeypatch):
    monkeypatch.setattr(clocks, "perf_counter_ns", iter([1_000, 250_001_000]).__next__)
    clock = HostClock()
    start, end = clock.mark(), clock.mark()
    assert clock.is_done(end)
    assert clock.seconds(start, end) == 0.25


def test_making_a_clock_leaves_cuda_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialised"))
    assert CudaClock(torch.device("cuda", 3)).name == "cuda"
    assert gpu_in_use() is None


def test_phases_that_are_timed_by_hand_beside_a_gpu_are_marked_as_the_hosts(monkeypatch):
    monkeypatch.setattr("explog.logging_core.api.standalone.gpu_in_use", lambda: 0)
    with explog.ModelTrainerLog("e", {}, filename="e.log") as log:
        for step in range(1, 31):
            with explog.timer("backward"):
                log.log(step, step)
    assert any("no finding rests on them" in note for note in summary("e.log")["notes"])
