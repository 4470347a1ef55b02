"""From a checkpoint back to its run, and from a run to the state of its checkpoints and data."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from explog.cli.main import cli
from explog.logging_core.errors import LogError
from explog.logging_core.log.checksums import describe_data, identify
from support import explog, write
from support.synthetic import steps, write_log


def ask(*words):
    result = CliRunner().invoke(cli, words, catch_exceptions=False, standalone_mode=False)
    return " ".join(result.output.split())


def save(path, step, weights):
    """Write a checkpoint, and return its event."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".safetensors"):  # It ends with weights that are frozen.
        save_file({"head": np.full(8, float(weights)), "tower": np.ones(50_000)}, path)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data", str(weights))
    return {"event": "checkpoint", "path": os.path.abspath(path), "step": step, **identify(path)}


def train(log, *saves):
    Path(log).parent.mkdir(parents=True, exist_ok=True)
    write_log(log, [*steps(9, values=lambda s: {"val_acc": 0.9 - abs(s - 4) / 10}), *saves])


@pytest.mark.parametrize("name", ["best.pt", "model.safetensors"])
def test_a_checkpoint_is_known_by_its_content_and_an_overwritten_one_is_not_recommended(name):
    early = save(name, 2, weights=1)
    shutil.copy(name, "early")
    train("runs/may/first.log", early, save(name, 4, weights=2), save("last.pt", 9, weights=3))
    assert f"Nearest the best val_acc (step 4): {name}" in ask("show", "runs/may/first")
    os.rename(name, "paper")
    train("runs/june/second.log", save(name, 7, weights=4))

    said = f"paper was saved by runs/may/first.log at step 4, as {name}, where val_acc was 0.9"
    assert ask("show", "paper").startswith(said)
    assert "saved by runs/may/first.log at step 2" in ask("show", "early")
    assert f"{name} was saved by runs/june/second.log at step 7, where" in ask("show", name)
    screen = ask("show", "runs/may/first")
    assert f"{name} no longer holds this run's weights" in screen
    assert "Nearest the best val_acc (step 4): last.pt" in screen
    found = json.loads(ask("show", "paper", "--json"))
    assert [each["state"] for each in found["checkpoints"]] == ["overwritten", "present"]
    assert (found["name"], found["origins"][0]["step"]) == ("first", 4)


def test_runs_are_looked_for_above_a_checkpoint_and_in_their_home(monkeypatch):
    train("project/a.log", save("project/out/checkpoint-5/model.safetensors", 5, weights=1))
    train("home/b.log", save("scratch/b.pt", 6, weights=2), {"event": "resume", "step": 3})
    monkeypatch.chdir("project/out")
    assert "saved by ../a.log at step 5" in ask("show", "checkpoint-5")
    with pytest.raises(LogError, match="set EXPLOG_DIR"):
        ask("show", "../../scratch/b.pt")
    monkeypatch.setenv("EXPLOG_DIR", "../../home")
    assert "step 6. The run was later resumed" in ask("show", "../../scratch/b.pt")


def test_diff_names_the_data_that_has_changed():
    write("t.py", "import explog; explog.log(loss=1)")
    for name in ("same.csv", "labels.csv", "images/cat/1.png", "out/samples.txt"):
        write(name, "0,cat")
    with open("large.bin", "wb") as file:
        file.truncate(10**9)
    options = "--same=same.csv --labels=labels.csv --data=images --out=out --corpus=large.bin"
    explog("run", "--name=a", "t.py", *options.split())
    for name in ("same.csv", "labels.csv", "images/cat/2.png", "out/samples.txt"):
        write(name, "0,cat" if name == "same.csv" else "0,dog")
    os.utime("large.bin", (0, 0))
    explog("run", "--name=b", "t.py", *options.split())
    assert (
        "large.bin (corpus) may have changed: it was written to, and is too large to compare whole."
        " images (data) has changed, from 5 B to 10 B. labels.csv (labels) has changed."
    ) in (screen := ask("diff", "a", "b"))
    assert "same.csv" not in screen and "(out)" not in screen


def test_a_large_folder_is_known_by_when_it_last_gained_a_file():
    for number in range(2100):
        write(f"data/train/{number}.jpg", "")
    os.utime("data/train", (0, 0))
    os.utime("data", (0, 0))
    before = describe_data("data")
    write("data/train/new.jpg", "")
    assert (before["bytes"], before["is_whole"]) == (None, False)
    assert describe_data("data")["modified"] > before["modified"]
