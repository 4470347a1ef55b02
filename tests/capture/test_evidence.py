"""Real torch loops that need evidence to be counted. scripts/evidence.py has them."""

import json
import re
from pathlib import Path

import pytest
from pytest import approx

from support import column, explog, summary
from support.cases import logs_of_cases


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    script = Path(__file__).parent / "scripts/evidence.py"
    return logs_of_cases(script, tmp_path_factory.mktemp("evidence"))


@pytest.mark.parametrize(
    ("case", "samples"),
    {
        "dump_before_the_optimizer": [6] * 4,
        "scripted_model": [6] * 4,
        "probe_before_set_up": [8] * 3,
        "frozen_encoder_first": [6] * 4,
        "validation_before_backward": [6] * 4,
        "validation_with_gradients": [8] * 4,
        "preview": [8] * 6,
        "sum_without_loader": [15] * 3,
        "two_views_without_loader": [5] * 3,
        "second_batch_now_and_then": [16, 8, 8, 8, 16, 8],
        "cycle": [24] * 4,
        "a_peek_before_each_epoch": [8] * 6,
        "one_batch_for_good": [20] * 4,
        "items_are_batches": [12] * 3,
        "pairs": [4, 4, 2],
        "batches_of_any_size_from_workers": [1, 3, 2],
        "two_loaders": [7] * 9,
        "break_after_the_fetch": [8] * 4,
        "validation_inside_accumulation": [32] * 3,
        "delayed_actor": [16] * 12,
        "inner_critic_loop": [40] * 3,
        "ensemble": [6] * 4,
        "shared_parameters": [8] * 3,
        "foreign_optimizer": [8] * 4,
        "an_update_for_each_group": [8] * 3,
        "updates_in_gradient_hooks": [8] * 4,
        "closure_with_own_work": [6] * 3,
        "sharpness_aware": [8] * 3,
        "attack": [6] * 3,
        "numpy_ids": [6] * 3,
        "columns_of_text": [6] * 3,
        "edges_are_no_text": [10] * 3,
        "edges_before_features": [None] * 3,
        "inputs_that_disagree": [None] * 3,
        "copies_of_a_model": [8] * 6,
        "new_head": [8] * 4,
        "deepspeed": [16] * 8,
        "generator_accumulates": [8] * 4,
        "batch_kept_for_previews": [8] * 3,
        "first_batch_and_more": [24] * 3,
        "new_loaders_for_each_task": [10] * 6,
        "an_optimizer_for_each_parameter": [8] * 12,
    }.items(),
)
def test_steps_and_samples(logs, case, samples):
    assert column(logs[case], "input_count") == samples


@pytest.mark.parametrize(
    ("case", "tokens"),
    {
        "numpy_ids": 30,
        "columns_of_text": 50,
        "source_and_target": 50,
        "edges_are_no_text": None,
    }.items(),
)
def test_tokens(logs, case, tokens):
    assert column(logs[case], "token_count") == [tokens] * 3


@pytest.mark.parametrize(
    "case",
    [
        *("remainders", "sharpness_aware", "attack", "sharded_scaler", "distributed_loss"),
        *("deepspeed", "fake_that_is_not_detached", "gradient_cache"),
    ],
)
def test_the_loss_is_the_one_that_the_script_would_print(logs, case):
    losses = json.loads(logs[case].with_name(f"{case}.json").read_text())
    assert column(logs[case], "loss") == approx(losses)


@pytest.mark.parametrize(
    "case",
    [
        *("both_accumulate", "both_accumulate_without_loader"),
        *("generator_accumulates", "generator_does_not_divide"),
    ],
)
def test_each_optimizer_has_its_own_micro_batches(logs, case):
    for name, losses in json.loads(logs[case].with_name(f"{case}.json").read_text()).items():
        assert column(logs[case], name) == approx(losses, abs=1e-6)


@pytest.mark.parametrize(
    ("case", "phase", "seconds"),
    [
        ("probe_before_set_up", "spent", [0.001] * 3),
        ("validation_with_gradients", "eval", [0.001] * 4),
        ("validation_inside_accumulation", "eval", [0.05, 0.05, 0.1]),
        ("delayed_actor", "eval", [None] * 12),
        ("foreign_optimizer", "optimizer", [0.007] * 4),
        ("closure_with_own_work", "optimizer", [0.003] * 3),
        ("closure_with_own_work", "other", [0.05] * 3),
    ],
)
def test_phases(logs, case, phase, seconds):
    assert column(logs[case], f"time_{phase}") == seconds


def test_the_learning_rate_is_the_one_that_the_update_began_with(logs):
    assert column(logs["scheduler_inside_the_update"], "lr") == [1, 0.5]


def test_each_loss_is_named_by_its_models(logs):
    log = logs["shared_parameters"]
    assert [column(log, name)[-1] for name in ("loss", "loss_2", "loss_3")] == [1, 2, 3]
    assert summary(log)["losses"] == {"loss": "Encoder", "loss_2": "Net", "loss_3": "Encoder, Net"}
    assert "loss: Encoder · loss_2: Net" in explog("summarize", log).stdout


def test_optimizers_that_share_a_loss_and_a_rate_show_them_once(logs):
    log = logs["an_optimizer_for_each_parameter"]
    assert column(log, "lr_4") == [0.1] * 12
    assert summary(log)["losses"] == {}
    assert re.findall(r"^lr\w*", explog("summarize", log).stdout, re.MULTILINE) == [
        "lr",
        "lr_3",
        "lr_4",
    ]


def test_an_unseen_forward_pass_gives_no_all_clear(logs):
    assert summary(logs["own_call_method"])["verdict"] == (
        "No verdict on speed: the forward pass was not seen, and 79% of the time is in no phase."
    )


@pytest.mark.parametrize(
    ("case", "note"),
    [
        ("inputs_that_disagree", "were given 64 and 192 rows, so the samples are unknown"),
        ("items_are_batches", "taken for a batch"),
        ("sum_without_loader", "each row of the model's input is taken for a sample"),
        ("two_threads", "only the first one's steps are logged"),
    ],
)
def test_the_summary_says_what_was_assumed(logs, case, note):
    assert note in summary(logs[case])["notes"][0]


def test_two_threads_are_never_mixed(logs):
    log = logs["two_threads"]
    assert column(log, "loss") in ([3] * 20, [50] * 20)
    assert set(zip(column(log, "input_count"), column(log, "loss"), strict=True)) <= {
        (3, 3),
        (50, 50),
        (None, 3),  # The other thread's call had hidden this one's.
        (None, 50),
    }
