import pytest
import torch

import explog
from explog.logging_core.timing import clocks
from support import summary


def test_a_timer_leaves_cuda_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialised"))
    monkeypatch.setattr(clocks, "perf_counter_ns", iter([1_000, 250_001_000]).__next__)
    metric = explog.CUDAMetric(3, "forward")
    metric.record_start()
    metric.record_end()
    assert (metric.clock.name, metric.elapsed_time()) == ("host", 0.25)


def test_phases_that_are_timed_by_hand_beside_a_gpu_are_marked_as_the_hosts(monkeypatch):
    monkeypatch.setattr("explog.logging_core.active.run.gpu_in_use", lambda: 0)
    with explog.ModelTrainerLog("e", {}, filename="e.log") as log:
        for step in range(1, 31):
            with explog.timer("backward"):
                log.log(step, step)
    assert any("no finding rests on them" in note for note in summary("e.log")["notes"])
