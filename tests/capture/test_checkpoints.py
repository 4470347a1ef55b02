"""Checkpoints are logged with their steps, and a run that loads one goes on from its step."""

import os
import statistics
from pathlib import Path

import pytest

from explog.logging_core.analysis.loading import load
from support import column, events, explog, summary, write
from support.cases import logs_by_case, run_script

LOOP = """
    import os, shutil, signal, sys, torch, explog
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    def train(steps):
        for step in steps:
            optimizer.zero_grad()
            model(torch.randn(8, 4)).pow(2).mean().backward()
            optimizer.step()
            yield step
"""


def run(script, *arguments):
    explog("run", "--name=a", "--append", script, *arguments)


def checkpoints(log="a.log"):
    known = load(Path(log)).info.checkpoints.values()
    return {os.path.relpath(each["path"]): each["step"] for each in known}


def test_checkpoints_keep_their_steps_under_any_later_name():
    script = """
    import safetensors.torch, torch.distributed.checkpoint as distributed
    from pathlib import Path
    torch.save(model.state_dict(), "untrained.pt")
    signal.signal(signal.SIGUSR1, lambda *_: torch.save(model, "signalled.pt"))
    for step in train(range(1, 10)):
        state = {"model": model.state_dict(), "step": step}
        if step == 1:
            torch.save(state, "draft")
            os.replace("draft", "renamed.pt")
            shutil.copy("renamed.pt", "best.pt")
        if step == 2:
            with open("renamed.pt", "wb") as file:
                torch.save(obj=state, f=file)
        if step == 3:
            os.mkdir("partial")
            safetensors.torch.save_file(model.state_dict(), "partial/model.safetensors")
            Path("partial").rename("whole")
        if step == 4:
            distributed.save(state, checkpoint_id="sharded")
        if step == 5:
            torch.save(torch.randn(3), "predictions.pt")
            torch.save({"generator": torch.get_rng_state()}, "generator.pt")
        if step == 6:  # In the middle of step 7.
            hook = model.weight.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
        if step == 7:
            hook.remove()
    """
    run(write("train.py", LOOP + script))
    assert checkpoints() == {
        "best.pt": 1,
        "renamed.pt": 2,
        "whole/model.safetensors": 3,
        "sharded": 4,
        "signalled.pt": 6,
    }
    sizes = {Path(each["path"]).name: each["bytes"] for each in events("a.log", "checkpoint")}
    assert sizes["renamed.pt"] == os.path.getsize("renamed.pt")
    facts = load(Path("a.log")).info.facts
    assert facts["models"] == [{"class": "Linear", "parameters": 5, "trainable": 5}]
    ((name, settings),) = [(each["class"], each["settings"]) for each in facts["optimizers"]]
    assert (name, settings["lr"], settings["betas"]) == ("AdamW", 0.01, [0.9, 0.999])


RESUMES = """
    start = 0
    if sys.argv[2:]:
        saved, later = torch.load(sys.argv[1]), torch.load("7.pt")  # It only looks at that one.
        model.load_state_dict(saved["model"])
        start = saved["step"]
    for step in train(range(start + 1, int(sys.argv[-1]) + 1)):
        explog.log(own_step=step)
        if step in (5, 7):
            torch.save({"model": model.state_dict(), "step": step}, f"{step}.pt")
"""


def test_a_run_goes_on_from_a_checkpoint_that_has_moved_and_else_says_that_it_cannot_tell():
    script = write("train.py", LOOP + RESUMES)
    run(script, 8)
    os.rename("5.pt", "moved.pt")
    run(script, "moved.pt", 10)
    assert column("a.log", "cumulative_batch_count") == [*range(1, 9), *range(6, 11)]
    found = summary("a.log")
    assert (found["steps"], found["inputs"], found["metrics"]["own_step"]["count"]) == (10, 80, 10)
    assert not any("no checkpoint" in note for note in found["notes"])
    run(script, 2)
    found = summary("a.log")
    assert (found["steps"], found["inputs"]) == (12, 96)
    assert any("counted on from 10" in note for note in found["notes"])


def test_the_script_can_say_where_it_resumes():
    script = """
    start = int(sys.argv[1])
    explog.step(number=start)
    for step in train(range(start, start + 4)):
        explog.step(number=step + 1)
    """
    run(write("train.py", LOOP + script), 101)
    mean = statistics.mean(column("a.log", "time_spent"))
    assert summary("a.log")["step_time"]["mean"] == pytest.approx(mean)
    run("train.py", 103)
    assert column("a.log", "cumulative_batch_count") == [*range(101, 105), *range(103, 107)]
    assert column("a.log", "cumulative_input_count") == [8, 16, 24, 32, 24, 32, 40, 48]


def test_frameworks_go_on_from_their_checkpoints():
    for _ in range(2):
        run_script(Path(__file__).parent / "scripts/resuming.py", "--name=a", "--append")
    logs = logs_by_case(".")
    for case, last in {
        "lightning": "lightning/step=10.ckpt",
        "trainer": "trainer/checkpoint-10/model.safetensors",
    }.items():
        found = summary(logs[case])
        assert (found["steps"], found["inputs"], found["metrics"]["loss"]["count"]) == (10, 80, 10)
        assert column(logs[case], "cumulative_batch_count") == [*range(1, 9), *range(6, 11)]
        assert checkpoints(logs[case])[last] == 10


def test_ranks_go_on_from_a_checkpoint_that_only_one_of_them_loads():
    script = """
    torch.distributed.init_process_group("gloo")
    is_first, resumes = torch.distributed.get_rank() == 0, os.path.exists("2.pt")
    if is_first and resumes:
        model.load_state_dict(torch.load("2.pt"))
    model = torch.nn.parallel.DistributedDataParallel(model)
    for step in train(range(3, 6) if resumes else range(1, 5)):
        if is_first and step == 2:
            torch.save(model.module.state_dict(), "2.pt")
    torch.distributed.destroy_process_group()
    """
    launch = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for _ in range(2):
        explog("run", "--name=a", "--append", "--", *launch, write("train.py", LOOP + script))
    assert column("a.rank1.log", "cumulative_batch_count") == [1, 2, 3, 4, 3, 4, 5]
    assert summary("a.log")["inputs"] == 2 * 5 * 8
