"""Replays the events of public training scripts, which public/README.md lists."""

import json
import lzma
import os
from pathlib import Path

import pytest

from explog.logging_core.steps.replay import replay
from support import column, explog, write

FOLDER = Path(__file__).parent / "public"
SCRIPTS = json.loads((FOLDER / "counts.json").read_text())


@pytest.mark.parametrize("name", SCRIPTS)
def test_steps_samples_and_tokens(name):
    steps = [step for path in FOLDER.glob(f"{name}.*.xz") for step in replay(path)]
    samples = [step.samples for step in steps]
    found = {
        "steps": len(steps),
        "samples": None if None in samples else sum(samples),
        "tokens": sum(int(float(count)) for step in steps for count in step.tokens) or None,
    }
    expected = SCRIPTS[name]["counts"]
    assert {key: found[key] for key in expected} == expected


RL = ["actor_critic", "minimalrl_a2c", "ppo", "sac", "sb3_ppo"]
RL += ["cleanrl_dqn", "cleanrl_ppo", "cleanrl_td3"]


@pytest.mark.parametrize("name", [*RL, "lightgcn", "nerf", "pygcn", "regression"])
def test_rl_is_told_from_other_loops_without_a_loader(name):
    signs = replay(FOLDER / f"{name}.1.xz")[-1].history.record["rl_signs"]
    assert bool(signs) == (name in RL)


def test_saved_events_give_the_steps_of_the_log_and_hold_no_text():
    script = """
        import torch, explog
        class Secret(torch.nn.Linear): ...
        model = Secret(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(torch.ones(20, 4), 8):
            with explog.timer("secret"):
                model(x).sum().backward()
            optimizer.step()
            print("secret_loss: 1.5")
        """
    explog("run", "--name=e", write("secret.py", script), env=os.environ | {"EXPLOG_EVENTS": "new"})
    (path,) = Path("new").iterdir()
    assert [step.samples for step in replay(path)] == column("e.log", "input_count") == [8, 8, 4]
    assert b"secret" not in lzma.decompress(path.read_bytes()).lower()
