"""What users have from release d5c8b9a keeps working.

captured.txt is that release's log of program.py, and answers.json is what its commands said of it.
"""

import json
import shutil
from pathlib import Path

import pytest

from support import explog, python, summary

HERE = Path(__file__).parent
ANSWERS = json.loads((HERE / "answers.json").read_text())
# These must still be there, but their wording or value may change.
MAY_CHANGE = {"verdict", "findings", "notes", "sentence", "age"}


def assert_kept(old, new, place):
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), place
        for key in old.keys() - MAY_CHANGE:
            assert_kept(old[key], new[key], f"{place}.{key}")
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_kept(*pair, place)
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), place


@pytest.mark.parametrize("command", ANSWERS)
def test_commands_give_the_same_answers_about_its_log(command):
    shutil.copy(HERE / "captured.txt", "captured.log")
    assert_kept(ANSWERS[command], json.loads(explog(*command.split()).stdout), command)


def test_its_program_logs_by_hand_as_it_did():
    printed = python(HERE / "program.py", "by_hand").stdout
    assert printed.splitlines() == ["width 4", "step 1", "step 2", "hand 2 [1.0, 0.5]"]


def test_its_program_continues_its_log():
    shutil.copy(HERE / "captured.txt", "captured.log")
    before = summary("captured.log")
    options = ["--append", "--stall-after=60", r"--pattern=x(?P<x>\d)", "--log-dir=."]
    explog("run", "--name=captured", *options, HERE / "program.py", "captured")
    after = summary("captured.log")
    assert (after["steps"], after["inputs"]) == (80, 640)
    assert after["experiment_id"] == before["experiment_id"]
    for name in ("loss", "lr", "grad_norm", "printed/val_acc"):
        old, new = before["metrics"][name], after["metrics"][name]
        assert (new["count"], new["mean"]) == (2 * old["count"], pytest.approx(old["mean"]))
