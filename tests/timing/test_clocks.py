import pytest
import torch

from explog.logging_core.timing import clocks
from explog.logging_core.timing.clocks import CudaClock, HostClock, gpu_in_use
from support.simulated_device import SimulatedDevice


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedDevice(index=2).install(monkeypatch)


def test_host_marks_are_done_at_once(monkeypatch):
    monkeypatch.setattr(clocks, "perf_counter_ns", iter([1_000, 250_001_000]).__next__)
    clock = HostClock()
    start, end = clock.mark(), clock.mark()
    assert clock.is_done(end)
    assert clock.seconds(start, end) == 0.25


def test_kernels_are_charged_to_the_span_that_queued_them(gpu):
    clock = CudaClock(gpu.device)
    marks = [clock.mark()]
    for seconds in (0.02, 0.03):
        gpu.launch(seconds)
        marks.append(clock.mark())
    assert [clock.is_done(mark) for mark in marks] == [True, False, False]
    gpu.pass_time(0.025)
    assert [clock.is_done(mark) for mark in marks] == [True, True, False]
    gpu.finish()
    assert clock.seconds(marks[0], marks[1]) == pytest.approx(0.02)
    assert clock.seconds(marks[1], marks[2]) == pytest.approx(0.03)


def test_wait_blocks_until_the_mark_is_done(gpu):
    clock = CudaClock(gpu.device)
    gpu.launch(1.0)
    mark = clock.mark()
    with gpu.allowing_waits():
        clock.wait(mark)
    assert clock.is_done(mark)


def test_released_events_are_used_again(gpu):
    clock = CudaClock(gpu.device)
    for _ in range(100):
        clock.release(clock.mark())
    assert gpu.events_made == 1


def test_nothing_is_touched_during_graph_capture(gpu):
    clock = CudaClock(gpu.device)
    earlier = clock.mark()
    with gpu.capturing_graph():
        assert clock.mark() is None
        assert not clock.is_done(earlier)
        clock.wait(earlier)
        assert clock.read_later(gpu.tensor(1.0)) is None
    assert clock.is_done(earlier)


def test_a_tensor_is_read_without_waiting(gpu):
    clock = CudaClock(gpu.device)
    gpu.launch(0.5)
    read = clock.read_later(gpu.tensor(2.5))
    mark = clock.mark()
    gpu.launch(10.0)
    gpu.pass_time(0.6)
    assert clock.is_done(mark)
    assert read() == 2.5


def test_a_host_tensor_is_read_before_it_changes(gpu):
    loss = torch.tensor([1.5])
    read = CudaClock(gpu.device).read_later(loss)
    loss /= 3
    assert read() == 1.5


def test_the_gpu_in_use_is_the_one_with_the_tensors(gpu):
    assert torch.cuda.current_device() == 0
    assert gpu_in_use() == 2


def test_making_a_clock_leaves_cuda_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialised"))
    assert CudaClock(torch.device("cuda", 3)).name == "cuda"
    assert gpu_in_use() is None
