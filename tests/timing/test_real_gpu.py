"""What the simulated device assumes, checked on a real one."""

import pytest
import torch

import explog
from explog.logging_core.timing.clocks import CudaClock

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# About a second on a GPU: far longer than the host needs to queue and poll.
CYCLES = 2_000_000_000


@pytest.fixture
def tensor():
    tensor = torch.full((), 2.5, device="cuda")
    tensor.to("cpu", non_blocking=True)  # The first pinned allocation may itself wait.
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return tensor


def test_a_kernel_is_charged_to_the_span_that_queued_it(tensor):
    clock = CudaClock(tensor.device)
    start = clock.mark()
    torch.cuda._sleep(CYCLES)
    middle = clock.mark()
    read = clock.read_later(tensor)
    end = clock.mark()
    assert not clock.is_done(end)
    clock.wait(end)
    assert read() == 2.5
    assert clock.seconds(start, middle) > 10 * clock.seconds(middle, end)
    assert 0.1 < clock.seconds(start, middle) < 60


def test_a_graph_is_captured_with_timers_inside(tensor):
    logger, graph = explog.MetricsLogger(rank=0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logger.record_start("graph", 1, "capture", True)
        tensor += 1
        logger.record_end("graph", 1)
    logger.record_start("graph", 2, "replay", True)
    graph.replay()
    logger.record_end("graph", 2)
    assert list(logger.get_processed_metrics()) == ["graph,replay"]
    assert tensor.item() == 3.5


def test_the_rank_does_not_choose_the_device(tensor):
    logger = explog.MetricsLogger(rank=99)
    logger.record_start("pass", 1, "forward", True)
    torch.cuda._sleep(CYCLES)
    logger.record_end("pass", 1)
    assert not torch.cuda.current_stream().query()
    assert 0.1 < logger.get_processed_metrics()["pass,forward"][0] < 60
