"""A job that is appended to a run and does not train scores that run, and changes nothing else."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from explog import read
from explog.cli import show, sync, tag
from support import explog, summary, write
from support.sinks import calls, spec

MODEL = """
    import argparse, sys, torch, safetensors.torch
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    def score(name, value, model=model):
        with torch.no_grad():
            model.eval()(torch.ones(8, 4, dtype=model[0].weight.dtype))
        print(name, value)
    def train(steps):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in steps:
            model.train()(torch.ones(8, 4)).pow(2).mean().backward()
            optimizer.step()
            yield step
"""
TRAIN = """
    from model import *
    import os, shutil
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=int, default=24)
    parser.parse_args()
    os.mkdir("folder")
    for step in train(range(1, 9)):
        if step in (2, 4, 8):
            score("val_acc", {2: 0.5, 4: 0.9, 8: 0.7}[step])
        if step in (2, 4):
            torch.save(model.state_dict(), "best.pt")
        if step == 2:
            os.system("cp best.pt early.pt")
        if step == 3:
            safetensors.torch.save_file(model.state_dict(), "folder/model.safetensors")
        if step == 5:
            torch.save(model, "whole.pt")
        if step == 6:
            average = {name: 0.9 * each for name, each in model.state_dict().items()}
            torch.save({"model": model.state_dict(), "ema": average}, "both.pt")
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write(folder / "model.py", MODEL)
    explog("run", "--name=a", write(folder / "train.py", TRAIN), cwd=folder)
    return folder


@pytest.fixture
def before(trained):
    """Put a copy of the trained run here, and return its record."""
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    Path("a.log").write_text(Path("a.log").read_text().replace(str(trained), os.getcwd()))
    return shown()


def shown():
    return json.loads(CliRunner().invoke(show.command, ["a.log", "--json"]).output)


def append(script, *words, **options):
    return explog("run", "--name=a", "--append", write("test.py", script), *words, **options)


def curve(name):
    steps = read("a.log").frame.select("cumulative_batch_count", name).drop_nulls()
    return dict(steps.iter_rows())


def of_training(record):
    return {key: value for key, value in record.items() if key not in ("metrics", "evaluations")}


def test_each_score_stands_at_its_checkpoint_and_the_record_stays_the_trainings(before):
    write("model.py", MODEL + "    edited_since = True\n")
    Path("elsewhere").mkdir()
    os.rename("whole.pt", "elsewhere/moved.pt")
    before = shown()
    script = """
    import sys; sys.path.append("..")
    from model import *
    import explog
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=int, default=48)
    parser.parse_args()
    model.load_state_dict(torch.load("../best.pt"))
    score("test_acc", 0.84)
    score("val_acc", 0.8)
    model.load_state_dict(torch.load("../early.pt"))
    model(torch.ones(8, 4, requires_grad=True)).sum().backward()  # An attack is no training.
    score("test_acc", 0.82)
    model.load_state_dict(safetensors.torch.load_file("../folder/model.safetensors"))
    score("test_acc", 0.83)
    score("test_acc", 0.85, torch.load("moved.pt", weights_only=False))
    model.bfloat16().load_state_dict(torch.load("../both.pt")["ema"])
    score("test_acc", 0.86)
    explog.log(test_f1=0.6)
    """
    write("elsewhere/test.py", script)
    wall_time, times = summary("a.log")["wall_time"], curve("cumulative_time_spent")
    explog("run", "--name=a", "--append", "--log-dir=..", "test.py", cwd="elsewhere")
    assert curve("printed/test_acc") == {2: 0.82, 3: 0.83, 4: 0.84, 5: 0.85, 6: 0.86}
    assert curve("test_f1") == {6: 0.6}
    assert curve("printed/val_acc") == {2: 0.5, 4: 0.9, 8: 0.7}
    assert curve("printed/reloaded/val_acc") == {4: 0.8}
    assert (summary("a.log")["wall_time"], curve("cumulative_time_spent")) == (wall_time, times)
    after = shown()
    assert of_training(after) == of_training(before)
    assert after["metrics"]["printed/test_acc"]["best"] == 0.84
    (job,) = after["evaluations"]
    assert (job["args"], job["folder"]) == ({"size": 48}, os.path.abspath("elsewhere"))
    screen = CliRunner().invoke(show.command, ["a.log"]).output
    assert "step 4: test_acc=0.84  reloaded/val_acc=0.8" in screen


def test_a_crash_leaves_the_status_and_the_latest_evaluation_stands(before):
    sink = ["--sink", spec()]
    append("print('accuracy: 0.95')", "--weights=folder", *sink)
    append("print('accuracy: 0.75'); 1 / 0", "--weights=folder", *sink, status=1)
    found = summary("a.log")
    assert (found["status"], found["exit_code"], found["error"]) == ("finished", 0, None)
    assert found["metrics"]["printed/accuracy"]["best"] == 0.75
    assert any("ZeroDivisionError" in note for note in found["notes"])
    assert [(job["status"], job["scores"]) for job in shown()["evaluations"]] == [
        ("finished", {"3": {"printed/accuracy": 0.95}}),
        ("failed", {"3": {"printed/accuracy": 0.75}}),
    ]
    assert CliRunner().invoke(sync.command, ["a.log", *sink, "--again"]).exit_code == 0
    assert [call["status"] for call in calls("set_status")] == ["finished"] * 3
    CliRunner().invoke(tag.command, ["a.log", "--add=paper", "--note=table 2"])
    assert (shown()["tags"], shown()["note"]) == (["paper"], "table 2")


def test_a_score_on_other_data_stands_beside_the_first(before):
    script = """
    import argparse
    parser = argparse.ArgumentParser()
    for option in ("--weights", "--data", "--batch-size"):
        parser.add_argument(option)
    args = parser.parse_args()
    print("test_acc:", len(args.data) / 10 + int(args.batch_size or 0) / 100)
    """
    append(script, "--weights=best.pt", "--data=own")
    append(script, "--weights=best.pt", "--data=noisy")
    append(script, "--weights=./best.pt", "--data=own", "--batch-size=2")
    loop = "for data in blurred own; do $0 test.py --weights=both.pt --data=$data; done"
    explog("run", "--name=a", "--append", "--", "sh", "-c", loop, sys.executable)
    for score in (0.1, 0.2):
        append(f"import explog; explog.log({{'f1': {score}}}, step=2)", f"--fold={score}")
    assert curve("printed/test_acc") == {4: 0.32, 6: 0.3}
    assert curve("printed/data_noisy/test_acc") == {4: 0.5}
    assert curve("printed/data_blurred/test_acc") == {6: 0.7}
    assert (curve("f1"), curve("fold_0.2/f1")) == ({2: 0.1}, {2: 0.2})


def test_runs_that_were_scored_in_another_order_are_listed_by_their_data():
    training = write("train.py", "import explog\nexplog.log(loss=1)")
    script = write("test.py", "import sys\nprint('test_acc:', len(sys.argv[1]) / 100)")
    for name, order in ("a", ("own", "noisy")), ("b", ("noisy", "own")), ("c", ("noisy",)):
        explog("run", "--name", name, training)
        for data in order:
            explog("run", "--name", name, "--append", script, f"--data={data}")
    listed = json.loads(explog("ls", "--json").stdout)
    scores = {
        run["name"]: {k: each["last"] for k, each in run["metrics"].items() if "acc" in k}
        for run in listed
    }
    noisy = {"printed/data_noisy/test_acc": 0.12}
    both = noisy | {"printed/data_own/test_acc": 0.1}
    assert scores == {"a": both, "b": both, "c": noisy}


def test_a_checkpoint_leads_to_its_run_in_a_folder_below_the_home(before, monkeypatch):
    os.renames("a.log", "home/day1/a.log")
    monkeypatch.setenv("EXPLOG_DIR", "home")
    append("print('test_acc: 0.5')", "--weights=best.pt")
    assert summary("home/day1/a.log")["metrics"]["printed/test_acc"]["best_step"] == 4
    assert not Path("home/a.log").exists()
    assert "begins a new run" in append("print('loss: 0.5')").stderr
    assert Path("home/a.log").exists()


def test_weights_that_are_not_the_runs_are_said_to_be_so(before):
    Path("best.pt").write_bytes(b"another run's")
    append("print('test_acc: 0.1')", "--weights=best.pt")
    append("print('test_f1: 0.2'); print('val_acc: 0.3')")
    found = summary("a.log")
    assert "printed/test_acc" not in found["metrics"]
    assert curve("printed/other_weights/test_acc") == {8: 0.1}
    assert (curve("printed/test_f1"), curve("printed/val_acc")[8]) == ({8: 0.2}, 0.7)
    assert sum("overwritten" in note or "no checkpoint" in note for note in found["notes"]) == 2


SCORE = """
    from model import *
    model.load_state_dict(torch.load("best.pt"))
    score("Accuracy:", 0.875)
"""


@pytest.mark.parametrize("is_appended", [True, False])
def test_an_evaluations_score_is_the_result_of_a_training_that_has_none(is_appended):
    write("model.py", MODEL)
    write("test.py", SCORE)
    saving = "torch.save(model.state_dict(), 'best.pt')"
    write("train.py", f"from model import *\nfor _ in train(range(3)): print('f1: 0.25')\n{saving}")
    both = "$0 train.py" + " && $0 test.py" * (not is_appended)
    explog("run", "--name=a", "--", "sh", "-c", both, sys.executable)
    if is_appended:
        append(SCORE)
    assert summary("a.log")["result"] == "printed/accuracy"
    assert json.loads(explog("ls", "--json").stdout)[0]["result"] == "printed/accuracy"


def test_an_evaluations_score_does_not_replace_the_validation_as_the_result(before):
    append(SCORE.replace("Accuracy", "F1"))
    assert (curve("printed/f1"), summary("a.log")["result"]) == ({4: 0.875}, "printed/val_acc")


def test_a_shell_script_may_score_several_checkpoints(before):
    write("test.py", "import sys; print('test_acc:', sys.argv[2][-1])")
    loop = "$0 test.py --weights=best.pt n=4; $0 test.py --weights=both.pt n=6"
    explog("run", "--name=a", "--append", "--", "sh", "-c", loop, sys.executable)
    assert curve("printed/test_acc") == {4: 4, 6: 6}
    assert [path.name for path in Path().glob("*.log")] == ["a.log"]
    assert of_training(shown()) == of_training(before)


def test_the_folder_whose_config_was_opened_is_the_checkpoint(before):
    """That is all that shows of `from_pretrained`."""
    write("folder/config.json", "{}")
    append("import torch; open('folder/config.json').close(); print('test_acc: 0.5')")
    assert curve("printed/test_acc") == {3: 0.5}


def test_a_job_that_scores_and_then_trains_is_the_training(before):
    script = """
    from model import *
    import explog
    explog.log(parameters=25)
    model.load_state_dict(torch.load("best.pt"))
    score("test_acc", 0.84)
    list(train(range(2)))
    """
    append(script, "--size=3")
    after = shown()
    assert (after["steps"], after["args"], after["evaluations"]) == (6, {"size": 3}, [])
    assert (curve("parameters"), curve("printed/test_acc")) == ({4: 25}, {4: 0.84})
    assert after["command"][1] == "test.py" and "test.py" in after["sources"]


def test_a_training_that_only_prints_goes_on_under_its_own_script():
    write("train.py", "for loss in (0.5, 0.25): print(f'loss {loss}')")
    explog("run", "--name=a", "train.py")
    append("print('loss 0.75, test_acc 0.5')")
    explog("run", "--name=a", "--append", "train.py", "--resume")
    assert curve("printed/loss") == {1: 0.5, 2: 0.25, 3: 0.5, 4: 0.25}
    assert curve("printed/reloaded/loss") == {2: 0.75}
    assert (shown()["args"], len(shown()["evaluations"])) == ({"resume": True}, 1)
