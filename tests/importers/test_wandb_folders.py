"""W&B itself writes the folders, offline."""

import json
import math
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from explog.logging_core.errors import LogError
from support import python, summary, write
from support.reading import read

SECRET = "hf_" + "aB3dE5gH7j" * 3 + "K9mN"
JOBS = f"""
    import numpy as np, wandb

    config = {{"lr": 0.03, "model": {{"depth": 2}}, "hub_token": "{SECRET}"}}
    with wandb.init(id="plain", name="first", tags=["base"], notes="why", config=config) as run:
        run.define_metric("val/gap", summary="min")
        run.config.update({{"seed": 1}})
        for epoch, score in enumerate([0.5, 0.8, 0.7]):
            seen = {{"weights": wandb.Histogram(np.arange(9))}}
            run.log({{"loss": [3, float("nan"), 1][epoch], "seen": seen}}, commit=False)
            run.log({{"val": {{"acc": score, "gap": score}}}})
        run.summary["test_acc"] = 0.6
        run.summary["loss"] = 0.5

    for steps, code in (((1, 2, 3), 1), ((3, 4), 0)):
        run = wandb.init(id="resumed", resume="allow", dir=f"job{{code}}")
        for step in steps:
            run.log({{"loss": code + step / 10, "trainer/global_step": 100 * step}})
        run.finish(code)

    with wandb.init(id="long", config={{"words": ["word"] * 9000}}) as run:
        for step in range(1500):
            run.log({{"loss": step}})
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wandb")
    for name in ("job0", "job1"):
        (folder / name).mkdir()
    python(write(folder / "jobs.py", JOBS), cwd=folder)
    return folder


def copied(made, pattern, name=None):
    (source,) = made.glob(pattern)
    target = Path("wandb", name or source.name)
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("logs"))


def test_a_run_has_its_history_config_name_and_ending(made):
    result = summary(folder := copied(made, "wandb/*-plain"))
    assert (result["name"], result["status"]) == ("first", "finished")
    assert result["args"] == {"lr": 0.03, "model": {"depth": 2}, "hub_token": "***", "seed": 1}
    assert (result["metrics"]["val/acc"]["best"], result["metrics"]["val/gap"]["best"]) == (
        0.8,
        0.5,
    )
    log = read(folder)
    assert (log.steps, log.start["tags"], log.start["note"]) == ([0, 1, 2], ["base"], "why")
    assert np.array_equal(log.column("loss"), [3, math.nan, 1], equal_nan=True)
    assert (log.rows[-1]["test_acc"], log.rows[-1]["summary/loss"]) == (0.6, 0.5)
    assert set(result["metrics"]) == {"loss", "val/acc", "val/gap", "test_acc", "summary/loss"}
    assert "media are left out (1, such as weights)" in log.notes


def test_its_file_alone_and_a_link_to_its_folder_read_the_same(made):
    folder = copied(made, "wandb/*-plain")
    os.symlink(folder.name, "wandb/latest-run")
    alone = shutil.copy(folder / "run-plain.wandb", ".")
    assert repr(read("wandb/latest-run").rows) == repr(read(alone).rows) == repr(read(folder).rows)


def test_the_folders_of_a_resumed_run_are_one_run_at_the_trainers_steps(made):
    first = copied(made, "job1/wandb/*-resumed", "offline-run-20240101_100000-resumed")
    assert summary(first)["status"] == "failed"
    second = copied(made, "job0/wandb/*-resumed", "offline-run-20240102_100000-resumed")
    for folder in (first, second):
        metric = (result := summary(folder))["metrics"]["loss"]
        assert (result["status"], result["steps"], metric["last"]) == ("finished", 400, 0.4)


def test_records_that_cross_blocks_are_whole(made):
    log = read(copied(made, "wandb/*-long"))
    assert (log.column("loss"), log.damage) == (list(range(1500)), [])
    assert len(log.start["args"]["words"]) == 9000


def test_a_run_without_an_end_is_running_until_it_has_long_been_silent(made, monkeypatch):
    file = copied(made, "wandb/*-long") / "run-long.wandb"
    os.truncate(file, file.stat().st_size // 2**15 * 2**15 - 3)
    started = read(file).start["start_time"]
    monkeypatch.setattr(time, "time", lambda: started + 300)
    result = summary(file.parent)
    assert result["status"] == "running"
    assert 0 < result["metrics"]["loss"]["last"] == result["steps"] < 1499
    monkeypatch.setattr(time, "time", lambda: started + 3600)
    write(file.parent / "files/wandb-summary.json", '{"_step": 1499, "loss": 7}')
    result = summary(file.parent)
    assert (result["status"], result["steps"]) == ("killed", 1499)
    assert result["metrics"]["loss"]["last"] == 7


def test_a_run_that_has_only_just_begun_has_no_steps(made):
    file = copied(made, "wandb/*-long") / "run-long.wandb"
    os.truncate(file, 1000)
    assert summary(file.parent)["steps"] == 0


def test_a_flipped_bit_costs_its_block_and_gives_no_false_number(made):
    file = copied(made, "wandb/*-long") / "run-long.wandb"
    data = bytearray(file.read_bytes())
    data[data.rindex(b"\x03700") + 1] = ord("9")
    log = read(file, bytes(data))
    assert log.column("loss") == log.steps
    assert (len(log.damage), 700 in log.steps, log.steps[-1]) == (1, False, 1499)


def test_another_file_of_that_ending_is_refused():
    with pytest.raises(LogError, match="not a file that W&B wrote"):
        read("run-a.wandb", "version https://git-lfs.github.com/spec/v1\n")


@pytest.mark.parametrize("has_history", [False, True], ids=["shared", "before 0.10"])
def test_a_folder_without_the_binary_file_gives_what_its_texts_say(has_history):
    folder = Path("wandb/run-20200101_100000-abc")
    texts = folder if has_history else folder / "files"
    rows = [{"_step": step, "_runtime": step + 1, "acc": step / 4} for step in range(3)]
    write(texts / "config.yaml", "wandb_version: 1\n_wandb:\n  value: {}\nlr:\n  value: 1e-3\n")
    write(texts / "wandb-summary.json", json.dumps(rows[-1]))
    if has_history:
        write(texts / "wandb-history.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    log = read(folder)
    assert (log.start["name"], log.start["args"]) == ("abc", {"lr": 0.001})
    assert log.column("acc") == ([0, 0.25, 0.5] if has_history else [0.5])
    assert ("only last values" in log.notes) != has_history
