"""`explog run` is never in the way of training on a GPU.

Besides what a test asserts, its `run` fixture demands the script's usual exit status, and no
complaint from torch, explog or the simulation.
"""

import contextlib
import gc
import io
import math
import os
import re
import signal
import sys
import threading
import time

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import explog
from support import events
from support.gpu import (
    BATCH,
    SIMULATED,
    Model,
    Training,
    count,
    expect_unused,
    fail_a_kernel,
    kernel,
    loader,
    runs,
    simulation_only,
    two_gpus,
)

# Long enough for explog's background threads to wake.
PAUSE = 1.5


class Collecting(torch.utils.data.IterableDataset):
    """Its worker collects garbage, as any that makes many objects does, and uses explog."""

    def __iter__(self):
        gc.collect()
        for _ in range(5 * BATCH):
            with explog.timer("decode"):
                item = torch.ones(4)
            yield item


def forked_workers():
    training = Training(Model(0.01, 0.02))
    batches = torch.utils.data.DataLoader(
        Collecting(), BATCH, num_workers=1, multiprocessing_context="fork", pin_memory=True
    )
    for _ in range(3):
        for batch in batches:
            training.step(batch.cuda(non_blocking=True))


@runs(forked_workers)
def test_forked_workers_may_collect_garbage(run):
    assert run.counts == (15, 15 * BATCH)


def child_that_shuts_down():
    training = Training(Model(0.01, 0.02))
    for step in range(20):
        training.step()
        if step == 10:
            if (child := os.fork()) == 0:
                sys.exit()
            status = os.waitpid(child, 0)[1]
    return status


@runs(child_that_shuts_down, alone=True)
def test_a_forked_child_may_shut_its_interpreter_down(run):
    assert run.result == 0
    assert run.counts == (20, 20 * BATCH)


def capture(graph, work):
    """Capture without the wait of `torch.cuda.graph`, so that earlier steps are still queued."""
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        work()
        graph.capture_end()


def slow_capture():
    training, graph = Training(Model(0.01, 0.02)), torch.cuda.CUDAGraph()
    result = torch.zeros(4, device="cuda")

    def work():
        result.fill_(3)
        time.sleep(PAUSE)
        with explog.timer("capture"):
            explog.log({"captured": 1})

    for step in range(20):
        training.step()
        if step == 10:
            capture(graph, work)
    graph.replay()
    return result.tolist()


@runs(slow_capture)
def test_a_slow_capture_with_steps_still_queued_is_left_alone(run):
    assert run.result == [3] * 4
    assert run.counts == (20, 20 * BATCH)


def failed_capture():
    training = Training(Model(0.005, 0.005))
    for step in range(20):
        training.step()
        if step == 5:
            with pytest.raises(RuntimeError, match="non-default stream"):
                torch.cuda.CUDAGraph().capture_begin()


@runs(failed_capture)
def test_steps_are_timed_on_after_a_capture_that_the_script_got_wrong(run):
    assert run.counts == (20, 20 * BATCH)
    assert len(run.column("loss")) == 20


def capture_on_another_thread():
    training, graph = Training(Model(0.005, 0.005)), torch.cuda.CUDAGraph()
    result = torch.zeros(4, device="cuda")
    begun, trained = threading.Event(), threading.Event()

    def work():
        result.fill_(3)
        begun.set()
        trained.wait(60)

    thread = threading.Thread(target=capture, args=[graph, work])
    for step in range(60):
        training.step()
        time.sleep(0.01)
        if step == 10:  # By now torch has all the memory that a step needs, and asks for no more.
            thread.start()
            assert begun.wait(60)
        if step == 50:
            trained.set()
            thread.join()
    graph.replay()
    return result.tolist()


@runs(capture_on_another_thread)
def test_training_goes_on_while_another_thread_captures(run):
    assert run.result == [3] * 4
    assert run.counts == (60, 60 * BATCH)


def graphed_callable():
    model = Model(0.004, 0.006)
    sample = torch.ones(BATCH, 4, device="cuda")
    training = Training(torch.cuda.make_graphed_callables(model, (sample,)))
    for batch in loader(30):
        training.step(batch.cuda())


@runs(graphed_callable)
def test_make_graphed_callables_works_and_its_warm_up_makes_no_steps(run):
    assert run.counts == (30, 30 * BATCH)


class Checkpointed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.block = torch.nn.Embedding(4, 4), Model(0.025, 0.05)

    def forward(self, input_ids, attention_mask):
        return checkpoint(self.block, self.embedding(input_ids), use_reentrant=False)


def loop_that_never_waits():
    """Everything here has a value on the GPU that a logger might be tempted to read."""
    model, scaler = Checkpointed().cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.25).cuda()
    ids = torch.ones(BATCH, 4, dtype=torch.long).cuda()

    def step():
        loss = model(ids, attention_mask=ids).sum()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    for _ in range(3):
        step()
    torch.cuda.synchronize()
    before = SIMULATED and count("synchronisations")
    torch.cuda.set_sync_debug_mode("error")
    kernel(3)
    first = torch.cuda.current_stream().record_event()
    for _ in range(10):  # So few that they fit into the queue of launches.
        step()
        time.sleep(0.04)
    return {"waited": first.query(), "counted": SIMULATED and count("synchronisations") - before}


@runs(loop_that_never_waits)
def test_it_never_synchronises(run):
    assert not run.result["waited"]
    assert not run.result["counted"]
    assert run.counts == (13, 13 * BATCH)


def one_gpu_of_two(used):
    expect_unused(1 - used)
    training = Training(Model(0.002, 0.002, device=f"cuda:{used}"))
    for step, batch in enumerate(loader(20)):
        training.step(batch.to(f"cuda:{used}")).item()
        time.sleep(PAUSE * (step == 10))
    return torch._C._cuda_hasPrimaryContext(1 - used)


@two_gpus
@runs(one_gpu_of_two)
@pytest.mark.parametrize("used", [0, 1])
def test_the_other_gpu_gets_no_context(run, used):
    assert run.result is False
    assert (run.summary["clock"], run.summary["steps"]) == ("cuda", 20)


def on_the_cpu():
    expect_unused(0)
    training = Training(torch.nn.Linear(4, 4))
    for step in range(20):
        training.step()
        time.sleep(PAUSE * (step == 10))
    return torch.cuda.is_initialized(), torch._C._cuda_hasPrimaryContext(0)


@runs(on_the_cpu)
def test_training_on_the_cpu_leaves_cuda_unstarted(run):
    assert run.result == [False, False]
    assert (run.summary["clock"], run.summary["steps"]) == ("host", 20)


def failing_kernel(noticed):
    training = Training(Model(0.005, 0.005))
    for _ in range(20):
        training.step().item()
    fail_a_kernel()
    if noticed == "at_once":
        torch.cuda.synchronize()
    time.sleep(PAUSE)  # explog now meets the error before the script does.
    training.step().item()


@runs(failing_kernel, alone=True, status=1)
@pytest.mark.parametrize("noticed", ["at_once", "in_the_next_step"])
def test_a_cuda_error_stays_the_only_one_and_the_log_ends(run, noticed):
    assert len(events(run.log, "end")) == 1
    assert (run.summary["status"], run.summary["exit_code"]) == ("failed", 1)
    assert "CUDA error" in run.summary["error"]
    assert run.counts == (20, 20 * BATCH)


def ends_ahead_of_the_gpu(how):
    training = Training(Model(0.05, 0.05))
    for step in range(1, 46):
        loss = training.step()
        if step == 15:
            loss.item()
            time.sleep(PAUSE)
        if step == 17 and how == "cuda_error":
            kernel(3)  # Even a busy host queues all the steps before the error comes.
            fail_a_kernel()
    if how == "cuda_error":
        loss.item()
    raise ValueError("a bad file")


@simulation_only  # A real driver may report the error before all the steps are queued.
@runs(ends_ahead_of_the_gpu, alone=True, status=1)
@pytest.mark.parametrize("how", ["exception", "cuda_error"])
def test_steps_that_the_gpu_did_not_finish_count_and_have_no_times(run, how):
    assert run.counts == (45, 45 * BATCH)
    times = [time for time in run.column("time_spent") if not math.isnan(time)]
    assert 14 <= len(times) == len(run.column("sys/gpu_idle")) < 40
    assert min(times[1:]) > 0.075
    assert not run.findings
    assert (
        "The GPU was not seen to finish the last steps, so they have no times."
        in run.summary["notes"]
    )


def logs_inside_a_capture():
    training, graph = Training(Model(0.001)), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        training.step()
    torch.cuda.synchronize()
    with contextlib.redirect_stderr(io.StringIO()), torch.cuda.graph(graph):
        explog.log(on_gpu=training.step(), on_host=2)
    for _ in range(10):
        graph.replay()


@runs(logs_inside_a_capture)
def test_a_tensor_that_is_logged_inside_a_capture_is_left_out(run):
    assert run.counts == (11, 11 * BATCH)
    assert (run.column("on_gpu"), run.column("on_host")) == ([], [2])


def out_of_memory():
    training = Training(Model())
    held = torch.empty(1_100_000_000, dtype=torch.uint8, device="cuda")
    held.new_empty(1_000_000_000)
    for _ in range(12):
        training.step()
    held.new_empty(2 * torch.cuda.get_device_properties(0).total_memory)


@runs(out_of_memory, alone=True, status=1)
def test_after_running_out_of_memory_the_summary_gives_the_memory_and_the_step(run):
    assert (run.summary["status"], run.summary["steps"]) == ("failed", 12)
    assert "OutOfMemoryError" in run.summary["error"]
    notes = " ".join(run.summary["notes"])
    assert all(word in notes.lower() for word in ("allocated", "reserved", "peak")), notes
    # cuBLAS's workspaces come on top of the script's 1.1 GB, and of its peak of 2.1.
    assert re.search(r"\b1\.\d+ GB", notes), notes
    assert re.search(r"\b2\.\d+ GB", notes), notes
    assert re.search(r"step 1[23]\b", f"{notes} {run.summary['ending']}")


def killed():
    training = Training(Model(0.02, 0.03))
    for _ in range(30):
        training.step().item()
    os.kill(os.getpid(), signal.SIGKILL)


@runs(killed, status=-signal.SIGKILL)
def test_a_kill_costs_only_the_last_few_steps(run):
    assert 24 <= run.summary["steps"] <= 30


def counted_loop(seconds, steps):
    training, names = Training(Model(seconds / 2, seconds / 2)), ["Query", "CreateWithFlags"]

    def train():
        before = [count(f"cudaEvent{name}") for name in names]
        for batch in loader(steps):
            training.step(batch.cuda())
        return [count(f"cudaEvent{name}") - was for name, was in zip(names, before, strict=True)]

    train()
    return train()


@simulation_only
@runs(counted_loop)
@pytest.mark.parametrize(("seconds", "steps"), [(0, 500), (0.03, 30)])
def test_a_step_costs_at_most_two_queries_and_events_are_reused(run, seconds, steps):
    queries, created = run.result
    assert (run.summary["clock"], run.summary["steps"]) == ("cuda", 2 * steps)
    assert queries <= 2 * steps  # Those that torch makes for explog count too.
    assert created <= 2 * steps
