"""Capture on a GPU: simulated here, and real where there is one."""

import pytest
import torch
from pytest import approx

from explog.logging_core.capture.loop.device import DeviceRounds
from explog.logging_core.capture.loop.lead import Call
from explog.logging_core.capture.loop.rounds import Rounds
from explog.logging_core.capture.loop.stretch import Loader
from explog.logging_core.timing.clocks import CudaClock
from support import events, explog, rows, write
from support.simulated_device import SimulatedDevice


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedDevice(index=2).install(monkeypatch)


def start(gpu):
    rounds = DeviceRounds(Rounds(0), CudaClock(gpu.device))
    rounds.set_optimizers(0, 1)
    rounds.fetch(0, None)
    rounds.opened(0, 1, Loader(1))
    return rounds


def step(gpu, rounds, loss, data=0.001):
    """Queue 20, 30 and 5 ms of kernels, which takes the host no time."""
    rounds.fetch(gpu.now_ns(), 1)
    gpu.pass_time(data)
    rounds.fetched(gpu.now_ns(), 1, (8,))
    rounds.call(gpu.now_ns(), Call((1, True), True, 8))
    gpu.launch(0.020)
    rounds.leave(gpu.now_ns())
    rounds.backward(gpu.now_ns(), rounds.clock.read_later(gpu.tensor(loss)))
    gpu.launch(0.030)
    rounds.leave(gpu.now_ns())
    rounds.update(gpu.now_ns())
    gpu.launch(0.005)
    rounds.updated(gpu.now_ns(), 0, 0.1)


def finish(gpu, rounds):
    with gpu.allowing_waits():
        rounds.finish(gpu.now_ns())
    return [done for done in rounds.steps.done if done.number]


def milliseconds(done):
    return {phase: time / 1e6 for phase, time in done.times.items() if time > 1000}


def test_kernels_are_charged_to_the_phase_that_queued_them(gpu):
    rounds = start(gpu)
    for loss in (3.0, 2.0, 1.0):
        step(gpu, rounds, loss)
        gpu.finish()  # The script's `loss.item()`, where the host spends nearly all of the step.
    steps = finish(gpu, rounds)
    expected = {"data": 1, "forward": 20, "backward": 30, "optimizer": 5}
    assert [milliseconds(done) for done in steps] == [approx(expected, abs=1e-3)] * 3
    assert [done.updates[0].losses[0]() for done in steps] == [3.0, 2.0, 1.0]


@pytest.mark.parametrize(("data", "waited"), [(0.050, 0), (0.070, 15)])
def test_only_the_wait_for_data_that_starves_the_device_counts(gpu, data, waited):
    rounds = start(gpu)
    for _ in range(3):
        step(gpu, rounds, 1.0, data)
    assert milliseconds(finish(gpu, rounds)[1]).get("data", 0) == approx(waited, abs=1e-3)


def test_rows_wait_for_the_device_while_the_step_in_progress_does_not(gpu):
    rounds = start(gpu)
    for _ in range(4):
        step(gpu, rounds, 1.0)
    assert (rounds.steps.count, rounds.host.step_in_progress()) == (0, 4)
    gpu.finish()
    step(gpu, rounds, 1.0)
    assert rounds.steps.count == 4


def test_events_are_reused(gpu):
    rounds = start(gpu)
    for _ in range(100):
        step(gpu, rounds, 1.0)
        gpu.finish()
    assert gpu.events_made < 100 + 20  # One a step is for the copy of the loss.


def test_after_an_error_a_device_that_hangs_is_not_waited_for(gpu):
    rounds = start(gpu)
    step(gpu, rounds, 1.0)
    gpu.finish()
    step(gpu, rounds, 1.0)
    rounds.finish(gpu.now_ns(), interrupted=True)
    assert rounds.steps.count == 1


def test_graph_capture_is_left_alone(gpu):
    rounds = start(gpu)
    step(gpu, rounds, 1.0)
    with gpu.capturing_graph():
        step(gpu, rounds, 1.0)
    step(gpu, rounds, 1.0)
    assert len(finish(gpu, rounds)) == 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_gpu_is_timed_without_a_synchronisation():
    write(
        "t.py",
        """
        import torch
        class Model(torch.nn.Linear):
            def forward(self, x):
                torch.cuda._sleep(100_000_000)
                return super().forward(x)
        model = Model(4, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x = torch.ones(8, 4, device="cuda")
        for _ in range(10):
            torch.cuda.set_sync_debug_mode("error")
            loss = model(x).sum()
            loss.backward()
            optimizer.step()
            torch.cuda.set_sync_debug_mode("default")
            print(loss.item())
        """,
    )
    printed = explog("run", "t.py", "--name", "e").stdout.split()
    steps = rows("e.log")
    assert [row["loss"] for row in steps] == approx([float(text) for text in printed])
    assert all(row["time_forward"] > row["time_spent"] / 2 for row in steps[2:])
    assert events("e.log", "facts")[0]["clock"] == "cuda"
