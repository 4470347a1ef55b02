"""Where the time goes on a GPU, what limits a step, and how much memory it takes."""

import operator
import time
from statistics import median
from types import SimpleNamespace

import pytest
import torch

import explog
from support.gpu import BATCH, Model, Training, kernel, loader, runs, two_gpus

STEPS = 40
FORWARD, BACKWARD = 0.02, 0.04


def about(seconds):
    """A real GPU's clock speed varies, and a busy machine delays the host."""
    return pytest.approx(seconds, rel=0.25)


def assert_device_times(run):
    assert run.summary["clock"] == "cuda"
    assert run.usual("time_forward") == about(FORWARD)
    assert run.usual("time_backward") == about(BACKWARD)


def healthy(reads_loss):
    training = Training(Model(FORWARD, BACKWARD))
    for batch in loader(STEPS, pin_memory=True):
        loss = training.step(batch.cuda(non_blocking=True))
        if reads_loss:
            loss.item()


@runs(healthy)
@pytest.mark.parametrize("reads_loss", [False, True])
def test_kernels_are_charged_to_the_phase_that_queued_them(run, reads_loss):
    assert run.counts == (STEPS, STEPS * BATCH)
    assert_device_times(run)
    assert run.usual("time_spent") == about(FORWARD + BACKWARD)
    assert not run.findings


def running_ahead():
    training = Training(Model(FORWARD, BACKWARD))
    for step in range(25):
        training.step()
        if step == 4:
            torch.cuda.synchronize()


@runs(running_ahead)
def test_the_lead_of_the_host_grows_by_a_step_with_each_step(run):
    leads = run.column("sys/gpu_lead")
    assert len(leads) == 25
    assert leads[5] < 2 * (FORWARD + BACKWARD)
    assert leads[20] - leads[10] == about(10 * (FORWARD + BACKWARD))


def side_stream():
    training, side = Training(Model(0.01, 0.02)), torch.cuda.Stream()
    batches = iter(loader(60, pin_memory=True))
    for step in range(60):
        with torch.cuda.stream(side):
            batch = next(batches).cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        loss = training.step(batch)
        if step % 10 == 9:
            loss.item()
        if step == 9:
            started = time.perf_counter()
    return time.perf_counter() - started


@runs(side_stream)
def test_a_fetch_on_a_side_stream_counts_no_time_twice(run):
    assert run.counts == (60, 60 * BATCH)
    assert sum(run.column("time_spent")[10:]) == pytest.approx(run.result, rel=0.1)
    assert run.usual("time_spent") == about(0.03)
    assert run.usual("time_backward") == about(0.02)
    assert not run.findings


def teacher_on_another_gpu(seconds):
    teacher = Model(seconds, device="cuda:1").eval()
    training = Training(Model(FORWARD, BACKWARD))
    for batch in loader(STEPS):
        with torch.no_grad():
            target = teacher(batch.to("cuda:1")).to("cuda:0")
        loss = (training.model(batch.cuda()) - target).sum()
        training.optimizer.zero_grad()
        loss.backward()
        training.optimizer.step()
        loss.item()


@two_gpus
@runs(teacher_on_another_gpu)
@pytest.mark.parametrize("seconds", [0.001])
def test_the_clock_follows_the_trained_model(run, seconds):
    assert run.counts == (STEPS, STEPS * BATCH)
    assert_device_times(run)
    assert run.summary["phases"]["backward"]["share"] > 0.55
    assert not run.findings


@two_gpus
@runs(teacher_on_another_gpu)
@pytest.mark.parametrize("seconds", [0.1])
def test_a_wait_for_another_gpu_gives_a_note_and_no_finding(run, seconds):
    assert run.summary["verdict"] == "No verdict on speed: the other GPUs' time was not measured."
    assert run.summary["notes"][0].startswith("The models are on 2 GPUs")


def loader_with_kernels():
    def collate(samples):
        kernel(0.1)
        return training.batch

    training = Training(Model(FORWARD, BACKWARD))
    for batch in loader(20, collate_fn=collate):
        training.step(batch)


@runs(loader_with_kernels)
def test_workers_are_not_advised_for_a_loader_that_uses_the_gpu(run):
    assert run.findings["input_bound"]["advice"].startswith("The GPU is busy meanwhile")


def get_batch():
    time.sleep(0.04)
    return torch.ones(BATCH, 4).cuda()


def hot_line():
    training = Training(Model(FORWARD, BACKWARD))
    for _ in range(STEPS):
        loss = training.step(get_batch())
        loss.item()  # The host spends longer here, but the GPU is busy meanwhile.


@runs(hot_line)
def test_the_hot_line_is_the_one_that_the_gpu_waited_for(run):
    assert run.findings["untimed"]["location"]["function"] == "get_batch"


def with_trainer_log():
    training = Training(Model(FORWARD, BACKWARD))
    with explog.ModelTrainerLog("x", {}) as log:
        for step, batch in enumerate(loader(STEPS), 1):
            loss = training.step(batch.cuda())
            log.log(BATCH * step, step, {"loss": loss.item()})


@runs(with_trainer_log)
def test_a_trainer_log_gets_device_times_or_no_finding_from_host_times(run):
    assert run.counts == (STEPS, STEPS * BATCH)
    assert not run.findings
    if run.summary["clock"] == "cuda":
        assert_device_times(run)


def slow_loader(seconds):
    def collate(items):
        time.sleep(seconds)
        return torch.stack(items)

    training = Training(Model(0.01, 0.02))
    for batch in loader(STEPS, collate_fn=collate, pin_memory=True):
        training.step(batch.cuda(non_blocking=True))


@runs(slow_loader)
@pytest.mark.parametrize("seconds", [0.015, 0.07])
def test_only_the_wait_for_data_that_starves_the_gpu_counts(run, seconds):
    if seconds < 0.03:
        assert run.usual("time_data") < 0.003
        assert not run.findings
    else:
        assert run.usual("time_data") == about(seconds - 0.03)
        assert list(run.findings) == ["input_bound"]


def tiny_kernels():
    training = Training(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(30))).cuda())
    training.optimizer.param_groups[0]["lr"] = 0.0  # Or a real GPU's loss would overflow.
    for _ in range(200):
        training.step()


@runs(tiny_kernels)
def test_a_step_of_tiny_kernels_is_limited_by_the_host(run):
    assert list(run.findings) == ["host_bound"]
    assert run.findings["host_bound"]["advice"]
    assert len(run.column("sys/gpu_lead")) == 200
    assert run.usual("sys/gpu_lead") < run.usual("time_spent") / 2
    # The first step too, in which explog opens its log.
    assert all(map(operator.le, run.column("sys/gpu_idle"), run.column("time_spent")))


def beside_another_job():
    import pynvml

    pynvml.nvmlDeviceGetUtilizationRates = lambda _: SimpleNamespace(gpu=100)
    pynvml.nvmlDeviceGetComputeRunningProcesses = lambda _: ["this job", "another"]
    training, until = Training(Model()), time.monotonic() + 2.5
    training.model.register_forward_hook(lambda *_: time.sleep(0.003))
    while time.monotonic() < until:
        training.step()


@runs(beside_another_job)
def test_another_job_on_the_gpu_hides_no_finding(run):
    assert "host_bound" in run.findings
    assert max(run.column("sys/gpu_percent")) < 50


def waits_inside_forward():
    training = Training(Model(forward=0.1))
    training.model.register_forward_hook(lambda *_: torch.cuda.synchronize())
    for _ in range(STEPS):
        training.step()


@runs(waits_inside_forward)
def test_a_pass_that_waits_for_its_own_kernels_is_not_limited_by_the_host(run):
    assert not run.findings
    assert median(run.column("sys/gpu_percent")) > 80


class SlowToLaunch(Model):
    def forward(self, x):
        time.sleep(0.025)  # It stands for the launches of many small layers.
        return super().forward(x)


def slow_to_launch(reads_loss):
    training = Training(SlowToLaunch(backward=0.04))
    for _ in range(STEPS):
        loss = training.step()
        if reads_loss:
            loss.item()


@runs(slow_to_launch)
@pytest.mark.parametrize("reads_loss", [False, True])
def test_a_wait_in_each_step_is_found_where_it_leaves_the_gpu_idle(run, reads_loss):
    assert run.usual("time_spent") == about(0.065 if reads_loss else 0.04)
    assert list(run.findings) == (["sync_bound"] if reads_loss else [])
    assert all(finding["advice"] for finding in run.findings.values())


def known_memory():
    training = Training(Model(FORWARD, BACKWARD))
    held = torch.empty(300_000_000, dtype=torch.uint8, device="cuda")
    held.new_empty(400_000_000)
    held.new_empty(500_000_000)  # torch keeps both blocks, so more is reserved than was ever used.
    for _ in range(STEPS):
        training.step().item()
    return {
        "sys/gpu_allocated_bytes": torch.cuda.memory_allocated(),
        "sys/gpu_memory_bytes": torch.cuda.memory_reserved(),
        "sys/gpu_peak_bytes": torch.cuda.max_memory_allocated(),
    }


@runs(known_memory)
def test_allocated_reserved_and_peak_memory_are_logged(run):
    assert run.result["sys/gpu_peak_bytes"] >= 800_000_000  # explog has not reset torch's peak.
    logged = {name: run.summary["metrics"].get(name, {}).get("max") for name in run.result}
    assert logged == pytest.approx(run.result, rel=0.02)
