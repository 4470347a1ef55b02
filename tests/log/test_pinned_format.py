"""format_1.txt stands for the logs that users keep. Never edit it to make a test pass."""

import math
import shutil
from pathlib import Path

from explog.logging_core.log.format import ELAPSED, RATE, STEP
from support import damage, events, summary
from support.trainer_logs import LOG, column, frame, new_log, values, without_git  # noqa: F401

PINNED = Path(__file__).with_name("format_1.txt")
VALUES = [
    {"loss": 2.5},
    {"time_data": 0.125, "time_other": 0.125, "phase/augment": 0.25, "loss": math.nan}
    | {"a,b": 'two\n"lines" # here', "=c": "=1+1", "user/time_spent": -math.inf},
    {"a,b": "007", "=c": "\0", "user/time_spent": 1e-7},
    {"worker": 1},
    {"loss": 0.5},
]


def test_a_format_1_log_opens_whole():
    assert repr(values(PINNED)) == repr(VALUES)
    assert column(STEP, PINNED) == [1, 2, 2, 2, 5]
    assert column(RATE, PINNED) == [64, 64]
    assert [note["text"] for note in events(PINNED, "text")] == [
        'a note, with a "quote',
        "{not an event}",
    ]
    assert [note.data for note in damage(PINNED)] == [b"0.5,1."]


def test_a_format_1_log_is_summarized():
    found = summary(shutil.copy(PINNED, LOG))
    assert (found["name"], found["status"], found["steps"]) == ("pinned", "finished", 5)
    assert found["args"] == {"lr": 0.01, "seed": 3}
    assert found["metrics"]["loss"]["non_finite"] == 1


def test_a_format_1_log_can_be_continued():
    with new_log(shutil.copy(PINNED, LOG), append=True) as log:
        log.log(192, 6, {"loss": 0.25})
    assert log.experiment_id == "pinned_20250102_030405"
    assert repr(values()) == repr([*VALUES, {"loss": 0.25}])
    assert frame()[ELAPSED].is_monotonic_increasing
