"""A score or a save belongs to the step whose weights are loaded, in this process or a later."""

from pathlib import Path

import pytest

from support import column, events, explog, rows, summary, write
from support.cases import logs_of_cases


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    script = Path(__file__).parent / "scripts/reloading.py"
    return logs_of_cases(script, tmp_path_factory.mktemp("reloading"))


def curve(log, name):
    return {row["cumulative_batch_count"]: row[name] for row in rows(log) if name in row}


def saves(log):
    return {Path(each["path"]).name: each["step"] for each in events(log, "checkpoint")}


@pytest.mark.parametrize("case", ["copy", "clones", "by_hand", "file", "new_model", "kept_model"])
def test_scores_of_the_best_weights_stand_at_their_step(logs, case):
    assert curve(logs[case], "printed/test_acc") == {4: 0.75}
    assert curve(logs[case], "printed/val_acc") == {2: 0.5, 4: 0.9, 6: 0.6}
    assert summary(logs[case])["steps"] == 6


def test_a_score_that_differs_replaces_nothing(logs):
    assert curve(logs["differs"], "val_acc") == {2: 0.5, 4: 0.9, 6: 0.6}
    assert curve(logs["differs"], "reloaded/val_acc") == {4: 0.8}


def test_a_save_has_the_step_of_its_weights(logs):
    assert saves(logs["saved_late"]) == {"best.pt": 4, "last.pt": 6, "reloaded.pt": 4}
    assert saves(logs["by_hand"]) == {"by_hand.pt": 4}
    assert list(saves(logs["standing_still"]).values()) == [1, 2, 3, 4, 5, 6]


def test_training_goes_on_from_reloaded_weights(logs):
    assert curve(logs["trains_on"], "printed/val_acc") == {2: 0.5, 4: 0.9, 6: 0.6, 7: 0.7}
    assert curve(logs["trains_on"], "printed/train_loss") == {7: 0.25}


@pytest.mark.parametrize("case", ["target_network", "average", "standing_still"])
def test_a_second_model_or_weights_that_stand_still_move_no_score(logs, case):
    assert list(curve(logs[case], "printed/reward")) == [1, 2, 3, 4, 5, 6]


def test_lightning_tests_its_best_checkpoint_at_that_step(logs):
    assert curve(logs["lightning"], "logged/test_loss") == {4: 0.25}


def test_the_trainers_closing_evaluation_shows_no_recovery(logs):
    assert curve(logs["trainer"], "logged/eval_score") == {2: 0.5, 4: 0.9, 6: 0.6}
    assert saves(logs["trainer"])["model.safetensors"] == 4


def test_making_an_optimizers_state_is_no_step(logs):
    assert column(logs["state_dict"], "input_count") == [8] * 6


def test_a_later_job_scores_a_checkpoint_at_its_step():
    script = """
    import sys, torch
    model = torch.nn.Linear(4, 1)
    if sys.argv[1:]:
        model.load_state_dict(torch.load("2.pt"))
        model.eval()(torch.ones(8, 4))
        sys.exit(print("test_acc: 0.75"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 6):
        model(torch.ones(8, 4)).mean().backward()
        optimizer.step()
        torch.save(model.state_dict(), f"{step}.pt")
    """
    explog("run", "--name=a", write("t.py", script))
    explog("run", "--name=a", "--append", "t.py", "test")
    assert curve("a.log", "printed/test_acc") == {2: 0.75}
    assert summary("a.log")["steps"] == 5
