import json
import math
from pathlib import Path

import pytest

from explog.logging_core.importers import open_reader
from explog.logging_core.log.entries import Rows
from support import summary, write
from support.reading import read

HISTORY = [
    {"epoch": 0.5, "loss": 1.5, "step": 10},
    {"epoch": 0.5, "eval_loss": 1.25, "eval_f1": {"macro": 0.5}, "step": 10},
    {"epoch": 1.0, "loss": 0.75, "grad_norm": math.inf, "step": 20},
]


def state(*more, encoding="utf-8"):
    fields = {"log_history": [*HISTORY, *more], "max_steps": 20, "trial_name": None}
    return read("bert/trainer_state.json", json.dumps(fields).encode(encoding))


def test_training_and_evaluation_of_a_step_share_a_row():
    log = state(encoding="utf-16")
    assert (log.steps, log.column("loss")) == ([10, 20], [1.5, 0.75])
    assert log.rows[0]["eval_f1/macro"] == 0.5
    assert log.column("grad_norm") == [math.inf]
    assert (log.start["name"], log.start["args"], log.events) == ("bert", {"max_steps": 20}, [])


def test_the_closing_entry_marks_the_run_finished():
    log = state({"train_runtime": 12.5, "train_loss": 1.1, "step": 20})
    assert log.events[-1].fields == {"status": "finished", "elapsed": 12.5}


def test_a_running_time_in_every_entry_is_no_sign_of_the_end():
    assert state({"loss": 0.5, "train_runtime": 12.5, "step": 30}).events == []


def test_the_score_of_the_reloaded_best_model_is_not_that_of_the_last_step():
    history = [{"eval_loss": loss, "step": step} for step, loss in ((10, 0.5), (20, 0.75))]
    history += [{"train_runtime": 9, "train_loss": 1, "step": 25}, {"eval_loss": 0.5, "step": 25}]
    fields = {"log_history": history, "best_model_checkpoint": "checkpoint-10"}
    log = read("trainer_state.json", json.dumps(fields))
    assert (log.column("eval_loss"), log.column("final/eval_loss")) == ([0.5, 0.75], [0.5])


def test_what_cannot_be_a_row_or_a_value_is_named():
    log = state({"loss": 0.1}, {"per_class": [1, 2], "step": 20})
    assert "without a step" in log.damage[0].reason
    assert "per_class is left out" in log.notes


def test_a_new_key_in_each_entry_is_read_without_filling_the_other_columns():
    history = [{"step": step, "loss": 0.5, f"k{step}": step} for step in range(1, 1001)]
    found = read("trainer_state.json", json.dumps({"log_history": history}))
    assert found.rows[700] == {"cumulative_batch_count": 701, "loss": 0.5, "k701": 701}
    blocks = [e for e in open_reader(Path("trainer_state.json")).update() if isinstance(e, Rows)]
    assert sum(len(block.data) for block in blocks) < 40 * len(history)


@pytest.mark.parametrize(("step", "status"), [(10, "incomplete"), (20, "finished")])
def test_only_the_checkpoint_of_the_last_step_is_finished(step, status):
    fields = {"log_history": HISTORY[:1], "global_step": step, "max_steps": 20}
    assert summary(write("trainer_state.json", json.dumps(fields)))["status"] == status


@pytest.mark.parametrize(
    ("best", "name", "step"), [(0.25, "eval_loss", 20), (0.875, "eval_zorp", 10)]
)
def test_the_best_value_tells_the_deciding_metric_and_its_direction(best, name, step):
    scores = [(10, 0.5, 0.875), (20, 0.25, 0.75)]
    history = [{"step": n, "eval_loss": loss, "eval_zorp": zorp} for n, loss, zorp in scores]
    found = summary(write("state.json", json.dumps({"log_history": history, "best_metric": best})))
    assert (found["result"], found["metrics"][name]["best_step"]) == (name, step)
