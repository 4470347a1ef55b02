"""A kill costs the step in progress or, where steps are shorter, the last 0.1 s of them."""

from pathlib import Path

import pytest

from support import column, explog, write
from support.cases import run_script

# The script's clock is the only one that capture reads, and its thread is kept from draining.
SCRIPT = """
import os, torch
import torch._dynamo  # Or each child's optimizer would import it.
from explog.logging_core.sampling.watcher import Watcher
from support import clock

Watcher.look = lambda self: None

def run(name, milliseconds, steps, optimizers, saves):
    import explog
    explog.config(case=name)
    models = [torch.nn.Linear(4, 1) for _ in range(2)]
    made = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    for epoch in range(2):
        for step in range(1, steps + 1):
            for model, optimizer in list(zip(models, made))[:optimizers]:
                loss = model(torch.ones(8, 4)).sum()
                if epoch and step == steps:
                    os.kill(os.getpid(), 9)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            clock.spend(milliseconds)
            if saves and step == steps - 1:
                torch.save({}, "checkpoint.pt")

for name, case in CASES.items():
    if not (child := os.fork()):
        run(name, *case)
    os.waitpid(child, 0)
"""
CASES = {
    "slow, beside an idle optimizer": (150, 3, 1, False),
    "slow, with two optimizers": (150, 3, 2, False),
    "fast": (3, 100, 1, False),
    "fast, with a checkpoint": (3, 100, 1, True),
}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    run_script(write(folder / "t.py", f"CASES = {CASES}\n{SCRIPT}"), "--name=e", cwd=folder)
    logs = ["e.log", *(f"e-{number}.log" for number in range(2, len(CASES) + 1))]
    return dict(zip(CASES, (len(column(folder / log, "loss")) for log in logs), strict=True))


@pytest.mark.parametrize("case", [name for name in CASES if name.startswith("slow")])
def test_only_the_slow_step_in_progress_is_lost(steps, case):
    assert steps[case] == 5


def test_fast_steps_are_written_in_batches_of_a_tenth_of_a_second(steps):
    # After the first two, steps of 3 ms are written 34 at a time.
    assert steps["fast"] == 2 + 5 * 34


def test_the_steps_of_a_checkpoint_are_written_when_the_next_begins(steps):
    assert steps["fast, with a checkpoint"] == 199


def test_steps_are_written_when_the_training_pauses():
    write(
        "t.py",
        """
        import os, pathlib, time, torch
        model = torch.nn.Linear(4, 1)
        for _ in range(50):
            model(torch.ones(8, 4)).sum().backward()
        while pathlib.Path("e.log").read_text().count(",8,") < 49:
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
        """,
    )
    explog("run", "--name=e", "t.py", status=None)
    assert len(column(Path("e.log"), "loss")) == 49
