"""Which column and which step a reported value goes to."""

import pytest

from explog.logging_core.capture.reported.columns import Columns
from explog.logging_core.capture.steps.reports import Reports
from explog.logging_core.console.lines import parse


def step(reports, *lines):
    """Merge the lines of one step, in which "EVAL" stands for an evaluation."""
    found, evaluated = [], False
    columns = Columns("p", 99, lambda values: found.append((values, "other", evaluated)))
    for line in lines:
        evaluated |= line == "EVAL"
        columns.report(metrics := parse(line), line=metrics)
    return {name.removeprefix("p/"): value for name, value in reports.merge(found).items()}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            ["Step 2 Loss 1.0", "EVAL", "Step 1 Loss 7.0", "Step 2 Loss 8.0 (7.5)"],
            {"loss": 1, "eval_loss": 7.5},
        ),
        (["EVAL", "Result: loss 7.0 lr 0.5"], {"after_eval_loss": 7, "lr": 0.5}),
        (["EVAL", "Step 2 Loss 1.0"], {"loss": 1}),
        (["EVAL", "Epoch 1: loss 1.0, val_loss 7.0"], {"loss": 1, "val_loss": 7}),
        (["EVAL", "Train: loss 1.0"], {"loss": 1}),
        (["EVAL", "acc 0.5"], {"acc": 0.5}),
    ],
)
def test_what_follows_an_evaluation_stays_out_of_the_trainings_columns(lines, expected):
    reports = Reports()
    assert step(reports, "Step 1 Loss 2.0", "loss 2.0 lr 0.5") == {"loss": 2, "lr": 0.5}
    assert step(reports, *lines) == expected


def logged(numbers, phase="other"):
    found = []
    columns = Columns("l", 99, lambda values: found.append((values, phase, False)))
    for number in numbers:
        columns.report({"curve": number}, number=number)
    return found


@pytest.mark.parametrize(
    ("numbers", "steps"),
    [
        (range(20), range(1, 21)),
        (range(1, 21), range(1, 21)),
        (range(0, 20, 5), [1, 6, 11, 16]),
        (range(0, 21, 10), [0, 10, 20]),
        (range(4), [5, 10, 15, 20]),
    ],
)
def test_a_curve_logged_after_the_loop_goes_to_its_steps_or_epochs(numbers, steps):
    reports = Reports()
    assert reports.merge(logged(numbers), last_step=20) == {}
    assert reports.take_earlier() == [
        (s, {"l/curve": n}) for s, n in zip(steps, numbers, strict=True)
    ]


@pytest.mark.parametrize(
    ("before", "last"),
    [
        ([], logged(range(7))),
        ([], logged([3, 3])),
        ([], logged(range(0, 640, 32))),
        ([], logged(range(4), "eval")),
        (logged(range(4)), logged(range(4))),
    ],
)
def test_numbers_that_count_something_else_move_nothing(before, last):
    reports = Reports()
    reports.merge(before)
    assert reports.merge(last, last_step=20) == last[-1][0]
    assert reports.take_earlier() == []
