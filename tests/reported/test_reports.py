"""Which column and which step a reported value goes to."""

import pytest

from explog.logging_core.active.columns import Columns
from explog.logging_core.console.lines import parse
from explog.logging_core.console.reader import LineReader
from explog.logging_core.steps.reports import Reports, steps_of_curve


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


def test_a_score_beside_only_a_test_loss_is_the_tests():
    reports = Reports()
    step(reports, "err 9.125 train loss 1.5")
    lines = "EVAL", "err 7.125 test loss 2.5"
    assert step(reports, *lines) == {"test_err": 7.125, "test_loss": 2.5}
    assert step(reports, "EVAL", "err 8.125 val err 7.125") == {"err": 8.125, "val_err": 7.125}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["EVAL", "train_loss=0.584 valid_loss=0.669 accuracy=0.545"], ["p/accuracy"]),
        (["EVAL", "valid_loss=0.669 train_loss=0.584 accuracy=0.545"], []),
        (["EVAL", "loss=0.584 accuracy=0.545 valid_loss=0.669"], []),
        (["EVAL", "epoch 1: perplexity: 42.27 eval_loss: 3.744"], ["p/perplexity"]),
        (["valid_loss=0.669 accuracy=0.545"], []),
    ],
)
def test_a_score_goes_with_the_split_before_it_or_else_with_the_losses(lines, expected):
    step(reports := Reports(), *lines)
    assert reports.after_eval == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (("old nodes --", "new nodes --"), {"val_auc": 0.125, "new_val_auc": 1.125}),
        (("", "final,"), {"val_auc": 1.125}),
        (("cat,", "dog,", "all,"), {"val_auc": 2.125}),
        (("step 5,", "epoch 1,"), {"val_auc": 1.125}),
    ],
)
def test_a_line_for_other_data_does_not_replace_the_score_above_it(labels, expected):
    lines = [f"{label} val auc: {index}.125".strip() for index, label in enumerate(labels)]
    assert step(Reports(), "EVAL", *lines) == expected


def test_a_line_about_another_split_is_no_variant():
    lines = "test iteration 0 loss 0.125", "val loss 0.375 test loss 0.625"
    assert step(Reports(), "EVAL", *lines) == {"val_loss": 0.375, "test_loss": 0.625}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "{'mean return': 1.125, 'best val acc': 0.5}",
            {"mean_return": 1.125, "best_val_acc": 0.5},
        ),
        ("Prec.: 91.25, Rec.: 80.25", {"precision": 91.25, "recall": 80.25}),
    ],
)
def test_names_of_several_words_and_short_ones(line, expected):
    assert parse(line) == expected


def test_a_bar_that_is_drawn_again_after_an_evaluations_says_nothing_new():
    reader, training = LineReader(), "50%|#| 4/8 [00:01<00:01, 4.0it/s, epoch=1, nll=0.251]"
    assert reader.read(training, redrawn=True) == {"nll": 0.251}
    assert reader.read("99%|#| 3/3 [00:01<00:00, 4.0it/s, nll=0.176]", True) == {"nll": 0.176}
    assert reader.read(training, redrawn=True) == {}


def test_the_only_line_about_a_batch_is_not_the_whole():
    step(reports := Reports(), "EVAL", "test iter 0 avg_acc 40.125", "test total_acc 75.125")
    assert reports.kinds == {"p/test_avg_acc": "batches", "p/test_total_acc": "curve"}


def test_the_r_of_an_episode_is_its_reward():
    lines = [f"evaluation episode {n} length:20 R:{n}.125" for n in (1, 2, 6)]
    assert step(Reports(), "EVAL", *lines) == {"eval_episode_reward": 3.125}


def test_the_share_of_an_epoch_that_is_done_is_no_metric():
    assert step(Reports(), "[3] Training: 20.00%, Loss: 0.51234") == {"loss": 0.51234}


def test_the_episodes_that_one_update_learns_from_count_by_their_mean():
    lines = [f"episode 1 reward: {n}.125 average reward: {n}.125" for n in (10, 90, 20)]
    assert step(Reports(), *lines) == {"reward": 40.125, "average_reward": 20.125}


def test_the_episodes_of_one_evaluation_count_by_their_mean():
    lines = [f"eval episode_reward: {reward}" for reward in (10.125, 90.125, 20.125)]
    assert step(Reports(), "EVAL", *lines) == {"eval_episode_reward": 40.125}
    whole = "All done, eval episode_reward: 7.125"
    assert step(Reports(), "EVAL", *lines, whole) == {"eval_episode_reward": 7.125}


@pytest.mark.parametrize(
    ("numbers", "values"), [(range(3), {"l/eval/episodic_return": 40}), ([100, 200, 300], {})]
)
def test_numbered_episodes_after_the_loop_are_the_last_weights_and_no_curve(numbers, values):
    found, reports = [], Reports()
    columns = Columns("l", 99, lambda values: found.append((values, "other", False)))
    for number, reward in zip(numbers, (10, 90, 20), strict=True):
        columns.report({"eval/episodic_return": reward}, number=number)
    assert reports.merge(found, is_last=True) == values
    assert bool(reports.curves) != bool(values)


def logged(numbers, phase="other"):
    found = []
    columns = Columns("l", 99, lambda values: found.append((values, phase, False)))
    for number in numbers:
        columns.report({"curve": number}, number=number)
    return found


@pytest.mark.parametrize(
    ("numbers", "steps", "is_certain"),
    [
        (range(20), range(1, 21), True),
        (range(1, 21), range(1, 21), True),
        (range(0, 20, 5), [1, 6, 11, 16], True),
        (range(0, 21, 10), [0, 10, 20], True),
        (range(4), [5, 10, 15, 20], True),
        ([None] * 4, [5, 10, 15, 20], True),
        (range(160, 641, 160), [5, 10, 15, 20], True),
        (range(7), [2, 5, 8, 11, 14, 17, 20], False),
        ([1000, 2000, 5000], [4, 8, 20], False),
    ],
)
def test_a_curve_logged_after_the_loop_keeps_each_point(numbers, steps, is_certain):
    reports = Reports()
    assert reports.merge(logged(numbers), is_last=True) == {}
    assert reports.curves == {"l/curve": [(number, number) for number in numbers]}
    assert steps_of_curve(numbers, steps=20, samples=640) == (list(steps), is_certain)


@pytest.mark.parametrize(
    ("before", "last"),
    [([], logged([3, 3])), ([], logged(range(4), "eval")), (logged(range(4)), logged(range(4)))],
)
def test_values_that_are_no_curve_move_nothing(before, last):
    reports = Reports()
    reports.merge(before)
    assert reports.merge(last, is_last=True) == last[-1][0]
    assert reports.curves == {}
