"""Unrelated trainings in one process are a run each."""

import json
import re
import sys
from pathlib import Path

import pytest

from support import column, events, explog, rows, summary, write
from support.cases import run_script

TRAIN = """
import torch

def train(size, steps=12):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in torch.utils.data.DataLoader(torch.randn(steps * size, 4), size):
        model(x).mean().backward()
        optimizer.step()
    print(f"val_loss: {size}")
"""


def test_each_fold_has_its_log_arguments_sink_and_summary():
    script = """
import explog, os, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook
from support import clock
if child := os.fork():  # Only a child gets that clock.
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
register_optimizer_step_pre_hook(lambda *_: clock.spend(2))
for size in (2, 3, 5):
    clock.spend(3_600_000)  # Stay ahead of the real clock, by which the first log starts.
    explog.config(size=size)
    train(size)
raise ValueError("after the last fold")
"""
    options = ["--name=e", "--sink=tensorboard"]
    stderr = run_script(write("t.py", TRAIN + script), *options, status=1).stderr
    for log, size in {"e.log": 2, "e-2.log": 3, "e-3.log": 5}.items():
        found = summary(log)
        assert (found["steps"], found["inputs"], found["args"]) == (12, 12 * size, {"size": size})
        assert found["status"] == ("failed" if size == 5 else "finished")
        assert column(log, "time_spent") == [0.002] * 12
        assert rows(log)[-1]["printed/val_loss"] == size
        assert list(Path("runs", found["experiment_id"]).glob("*tfevents*"))
    assert re.findall(r"12 steps · (\d+) samples", stderr) == ["24", "36", "60"]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 itself fails there.")
def test_each_job_of_a_hydra_multirun_is_a_run():
    write("config.yaml", "size: 1")
    script = """
import hydra
hydra.main(".", "config", version_base=None)(lambda config: train(config.size))()
"""
    command = ["--name=e", write("t.py", TRAIN + script), "--multirun", "size=2,3,4,5,6"]
    stderr = explog("run", *command).stderr
    logs = ["e.log", *(f"e-{number}.log" for number in range(2, 6))]
    assert [column(log, "input_count") for log in logs] == [[size] * 12 for size in range(2, 7)]
    assert len({events(log, "start")[0]["experiment_id"] for log in logs}) == 5
    assert all(log.removesuffix(".log") in stderr for log in logs)


def test_folds_of_one_seed_are_pooled_and_a_rerun_repeats_each():
    script = write("t.py", TRAIN + "for size in (2, 3):\n    train(size)\n")
    for name in "ab":
        explog("run", "--name", name, script, "--seed=1", "--lr=1")
    (group,) = json.loads(explog("ls", "--group-by=lr", "--json").stdout)
    assert (group["runs"], group["mean"]) == (2, 2.5)
    assert sorted(group["left_out"]) == ["a-2.log", "a.log"]


@pytest.mark.parametrize(
    ("name", "means"), [("fold", ["e, mean of 3 runs: best val_loss 3.00 ± 1.00"]), ("width", [])]
)
def test_the_listing_gives_the_mean_of_folds_but_not_of_settings(name, means):
    script = f"for size in (2, 3, 4):\n    {name} = size\n    train({name})\n"
    explog("run", "--name=e", write("t.py", TRAIN + script))
    assert re.findall(".*mean of.*", explog("ls").stdout) == means


def test_a_pretrainings_loss_is_not_pooled_with_that_of_the_fine_tuning():
    script = """
train(2)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(3):
    model(torch.randn(3, 4)).mean().backward()
    optimizer.step()
    print(f"val_loss: 0.{epoch}25 val_acc: 0.{epoch}75")
"""
    explog("run", "--name=e", write("t.py", TRAIN + script))
    listed = json.loads(explog("ls", "--json").stdout)
    assert {run["result"] for run in listed} == {"printed/pretraining/val_loss", "printed/val_acc"}
    assert "mean of" not in explog("ls").stdout


def test_a_mean_over_the_folds_does_not_replace_the_last_folds_score():
    script = "for size in (2, 3):\n    train(size)\n    print('test acc', size / 4)\n"
    explog("run", "--name=e", write("t.py", TRAIN + script + "print('test acc', 0.625)"))
    last = rows("e-2.log")[-1]
    assert (last["printed/test_acc"], last["printed/all_runs_test_acc"]) == (0.75, 0.625)


@pytest.mark.parametrize(
    ("each_fold", "own"), [("", None), ("print(size, ': %.2f' % acc_list[-1])", 0.75)]
)
def test_the_mean_of_what_the_folds_return_is_not_the_last_folds_score(each_fold, own):
    script = f"""
def fit(size):
    train(size)
    acc_test = size / 4
    return acc_test
acc_list = []
for size in (2, 3):
    acc_list.append(fit(size))
    {each_fold}
print("Test acc: %.3f" % (sum(acc_list) / 2))
"""
    explog("run", "--name=e", write("t.py", TRAIN + script))
    last = rows("e-2.log")[-1]
    assert (last.get("printed/test_acc"), last["printed/all_runs_test_acc"]) == (own, 0.625)


@pytest.mark.parametrize(("outputs", "logs"), [(8, 1), (3, 3)])
def test_linear_probes_belong_to_their_encoders_run_but_a_linear_rival_does_not(outputs, logs):
    script = f"""
        import torch
        from torch.nn import Linear, Sequential
        def train(model, width):
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for _ in range(5):
                model(torch.randn(2, width)).mean().backward()
                optimizer.step()
        train(first := Sequential(Linear(8, 8), Linear(8, {outputs})), 8)
        for _ in range(2):
            train(Linear(8, 3), 8)
    """
    explog("run", "--name=e", write("t.py", script))
    assert len(list(Path().glob("*.log"))) == logs


def test_declared_steps_keep_one_run():
    script = "import explog\nfor size in (2, 3):\n    explog.step()\n    train(size)\n"
    explog("run", "--name=e", write("t.py", TRAIN + script))
    assert [path.name for path in Path().glob("*.log")] == ["e.log"]


@pytest.fixture(scope="module")
def attempts(tmp_path_factory):
    """Return the summaries of each case's logs, in the order of their trainings."""
    folder, found = tmp_path_factory.mktemp("retries"), {}
    run_script(Path(__file__).parent / "scripts/retries.py", "--name=c", cwd=folder)
    for log in sorted(folder.glob("*.log"), key=lambda log: (len(log.name), log.name)):
        found.setdefault((each := summary(log))["args"]["case"], []).append(each)
    return found


DIED, RETRY = ("failed", 3, 30), ("finished", 6, 54)


@pytest.mark.parametrize(
    ("case", "expected"),
    {
        "accelerate": [DIED, RETRY],
        "forward": [DIED, RETRY],
        "backward": [DIED, RETRY],
        "update": [DIED, RETRY],
        "copy": [DIED, RETRY],
        "same_model": [DIED, RETRY],
        "first_update": [RETRY],
        "in_the_handler": [DIED, RETRY],
        "printed": [DIED, ("failed", 4, 36)],
        "logged_later": [DIED],
        "break": [("finished", 3, 30), RETRY],
        "pruned": [("finished", 3, 30), RETRY],
        "skips_a_batch": [("finished", 5, 50), ("finished", 5, 45)],
        "side_task": [("finished", 6, 60)],
    }.items(),
)
def test_an_attempt_that_a_caught_error_ended_is_a_failed_run_of_its_own(attempts, case, expected):
    assert [(each["status"], each["steps"], each["inputs"]) for each in attempts[case]] == expected


def test_a_dead_attempt_says_what_it_died_of(attempts):
    assert "CUDA out of memory" in attempts["accelerate"][0]["error"]


def test_the_seeds_of_one_process_tell_its_runs_apart_and_a_drawn_one_does_not():
    script = """
for seed in (None, 7, 11):
    if seed:
        torch.manual_seed(seed)
    train(2)
"""
    explog("run", "--name=e", write("t.py", TRAIN + script))
    listed = json.loads(explog("ls", "--json", "--sort=seed").stdout)
    seeds = [(Path(run["path"]).name, run["built"].get("seed")) for run in listed]
    assert seeds == [("e-2.log", 7), ("e-3.log", 11), ("e.log", None)]
