"""Real torch loops under `explog run`. scripts/loops.py has them, and a clock that they move."""

import json
from pathlib import Path

import pytest
from pytest import approx

from support import column, events, rows, summary
from support.cases import logs_of_cases


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return logs_of_cases(Path(__file__).parent / "scripts/loops.py", tmp_path_factory.mktemp("c"))


def milliseconds(log, phase):
    return [time and round(time * 1000, 6) for time in column(log, f"time_{phase}")]


def expected(logs, case):
    return json.loads(logs[case].with_name(f"{case}.json").read_text())


@pytest.mark.parametrize(
    ("case", "samples"),
    {
        "last_batch": [4, 4, 2],
        "workers": [4, 4, 2] * 2,
        "accumulation": [32] * 3,
        "scaler": [8] * 5,
        "validation": [8] * 10,
        "teacher": [8] * 5,
        "roll_outs": [16] * 5,
        "gan": [32] * 80,
        "gan_with_critic_updates": [32] * 80,
        "gradient_penalty": [8] * 3,
        "no_optimizer": [8] * 5,
        "no_loader": [6] * 5,
        "two_stages": [6] * 6,
        "sequence_first": [10] * 2,
        "packed_sequences": [3] * 2,
        "transposed_inside": [8] * 2,
        "sequence_first_loader": [10, 3],
        "separate_layers": [10] * 2,
        "concatenated": [16, 4],
        "loader_error": [4] * 3,
        "mask": [2] * 2,
        "shapes_of_inputs": [5] * 5,
        "shapes_of_batches": [5] * 5,
        "prefetching_thread": [8] * 5,
        "training_in_a_thread": [6] * 5,
        "closure": [8] * 3,
        "activation_checkpointing": [8] * 4,
        "compiled_model": [8, 8, 4],
        "compiled_step": [8] * 3,
        "compiled_loss_after_a_probe": [8] * 3,
        "declared": [100] * 3,
        "explicit_values": [8] * 3,
    }.items(),
)
def test_steps_and_samples(logs, case, samples):
    assert column(logs[case], "input_count") == samples
    assert column(logs[case], "cumulative_batch_count") == list(range(1, len(samples) + 1))
    assert column(logs[case], "cumulative_input_count")[-1] == sum(samples)


@pytest.mark.parametrize(
    ("case", "tokens"),
    {
        "sequence_first": [80, 80],
        "sequence_first_loader": [80, 24],
        "mask": [11, 11],
        "declared": [700] * 3,
        "last_batch": [None] * 3,
    }.items(),
)
def test_tokens(logs, case, tokens):
    assert column(logs[case], "token_count") == tokens


@pytest.mark.parametrize(
    "case",
    [
        "last_batch",
        "accumulation",
        "undivided_accumulation",
        "accumulation_of_parts",
        "accumulation_of_sums",
        "scaler",
        "compiled_model",
        "compiled_step",
    ],
)
def test_the_loss_is_the_one_that_the_script_computed(logs, case):
    assert column(logs[case], "loss") == approx(expected(logs, case))


def test_each_phase_gets_its_time(logs):
    log = logs["phases"]
    for phase, time in {
        "data": 10,
        "forward": 20,
        "loss": 2,
        "backward": 30,
        "optimizer": 5,
    }.items():
        assert milliseconds(log, phase) == [time] * 10
    assert milliseconds(log, "other") == [30] * 10
    assert column(log, "phase/augment") == [0.003] * 10
    assert milliseconds(log, "checkpoint") == [None] * 9 + [40]
    assert milliseconds(log, "spent") == [100] * 9 + [140]


def test_validation_with_its_loading_is_eval_and_a_look_at_the_data_is_nothing(logs):
    assert milliseconds(logs["validation"], "eval") == [None] * 4 + [162] + [None] * 5
    assert milliseconds(logs["validation"], "data") == [0] * 10


@pytest.mark.parametrize("case", ["agent_that_is_evaluated", "wrapped_model_on_single_files"])
def test_an_evaluation_may_take_one_sample_at_a_time(logs, case):
    assert [time or 0 for time in milliseconds(logs[case], "eval")] == [0, 0, 5] * 2


@pytest.mark.parametrize(
    ("case", "forward"), [("teacher", 12), ("roll_outs", 17), ("acting_in_evaluation_mode", 17)]
)
def test_help_under_no_grad_is_forward(logs, case, forward):
    assert milliseconds(logs[case], "forward") == [forward] * 5
    assert milliseconds(logs[case], "eval") == [None] * 5


def test_each_optimizer_has_a_loss_and_a_rate(logs):
    critic, generator = zip(*expected(logs, "gan"), strict=True)
    assert column(logs["gan"], "loss") == approx(critic)
    assert column(logs["gan"], "loss_2") == approx(generator)
    assert (column(logs["gan"], "lr"), column(logs["gan"], "lr_2")) == ([0.01] * 80, [0.02] * 80)


def test_a_later_optimizer_of_the_same_model_takes_over_the_columns(logs):
    assert column(logs["two_stages"], "lr") == [0.1] * 3 + [0.01] * 3


@pytest.mark.parametrize(
    ("case", "phase"),
    [
        ("no_loader", "data"),
        ("prefetching_thread", "data"),
        ("no_optimizer", "optimizer"),
        ("last_batch", "loss"),
        ("compiled_step", "forward"),
        ("compiled_loss_after_a_probe", "forward"),
    ],
)
def test_what_was_not_measured_is_empty(logs, case, phase):
    assert set(milliseconds(logs[case], phase)) == {None}


def test_a_closure_is_not_counted_again_as_optimizer(logs):
    calls = expected(logs, "closure")
    assert min(calls) > 1
    assert milliseconds(logs["closure"], "forward") == [2 * count for count in calls]
    assert milliseconds(logs["closure"], "backward") == [3 * count for count in calls]
    assert milliseconds(logs["closure"], "optimizer") == [0] * 3


def test_recomputation_is_part_of_backward(logs):
    assert milliseconds(logs["activation_checkpointing"], "forward") == [2] * 4
    assert milliseconds(logs["activation_checkpointing"], "backward") == [2] * 4


@pytest.mark.parametrize(
    ("case", "steps_by", "samples_by"),
    [
        ("last_batch", "optimizer updates", "DataLoader batches"),
        ("no_optimizer", "backward passes", "DataLoader batches"),
        ("no_loader", "optimizer updates", "the model's input"),
        ("declared", "explog.step", "explog.step"),
    ],
)
def test_the_log_says_how_it_counted(logs, case, steps_by, samples_by):
    facts = {key: value for event in events(logs[case], "facts") for key, value in event.items()}
    assert (facts["steps_by"], facts["samples_by"], facts["clock"]) == (
        steps_by,
        samples_by,
        "host",
    )


@pytest.mark.parametrize("has_loss_module", [False, True])
@pytest.mark.parametrize("has_loader", [False, True])
def test_rows_are_the_same_however_often_they_are_written(logs, has_loader, has_loss_module):
    def cells(is_batched):
        found = rows(logs[f"irregular_{has_loader}_{has_loss_module}_{is_batched}"])
        real_time = ("sys/", "cumulative_time_spent")
        found.sort(key=lambda row: (row["cumulative_batch_count"], "time_spent" in row))
        return [{k: v for k, v in row.items() if not k.startswith(real_time)} for row in found]

    assert cells(is_batched=True) == cells(is_batched=False)


def test_the_events_of_tiny_steps_seldom_set_off_the_garbage_collector(logs):
    assert len(column(logs["collections"], "loss")) == 6000
    assert expected(logs, "collections") < 10


def test_a_signal_handler_that_saves_inside_a_hook_changes_no_step(logs):
    log = logs["saves_from_a_signal_handler"]
    assert column(log, "input_count") == [8] * 200
    assert milliseconds(log, "backward") == [3] * 200
    assert milliseconds(log, "other") == [1] * 200


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_phases_are_right_again_after_the_script_has_caught_a_ctrl_c(logs, seed):
    last_epoch = {
        "data": [4 + 4] + [4] * 9,  # The interrupted step's fetch goes to the next step.
        "forward": [2] * 10,
        "backward": [3] * 10,
        "other": [1] * 10,
    }
    for phase, times in last_epoch.items():
        assert milliseconds(logs[f"caught_interrupts_{seed}"], phase)[-10:] == times


def test_a_ctrl_c_in_the_write_of_some_rows_neither_loses_nor_doubles_one(logs):
    interrupts, calls = expected(logs, "interrupted_writes")
    assert interrupts > 30
    # A write may come in a backward pass. That step then counts as one without an update.
    steps = column(logs["interrupted_writes"], "cumulative_batch_count")
    assert steps == list(range(1, calls + 1))


def test_batches_that_are_dropped_after_their_forward_pass_do_not_count(logs):
    assert column(logs["dropped_batches"], "input_count") == [8] * 32
    assert column(logs["dropped_batches"], "token_count") == [40] * 32
    assert column(logs["summed_batches"], "input_count") == [8] + [16] * 10
    assert column(logs["summed_batches_in_a_later_stage"], "input_count") == [8] * 30 + [16] * 10


def test_an_optimizer_that_comes_late_has_columns_of_its_own(logs):
    for log in (logs["late_optimizer"], logs["late_optimizer_without_loader"]):
        assert (column(log, "loss"), column(log, "lr")) == ([2] * 10, [0.1] * 10)
        assert column(log, "loss_2") == [None] * 4 + [77] * 6


def test_loader_workers_log_to_their_parents_file(logs):
    assert [row["collated"] for row in rows(logs["logging_workers"]) if "collated" in row] == [8, 8]


def test_explicit_values_join_the_step_in_progress(logs):
    def steps(key):
        found = [row for row in rows(logs["explicit_values"]) if key in row]
        return [(row["cumulative_batch_count"], row[key]) for row in found]

    assert steps("before") == steps("after") == [(1, 1), (2, 2), (3, 3)]
    assert (steps("baseline"), steps("parameters")) == ([(1, 9)], [(1, 41)])
    assert steps("user/loss") == [(1, -1), (2, -1), (3, -1)]
    assert len(steps("loss")) == 3


def test_a_model_trainer_log_joins_the_run_and_gets_its_phases(logs):
    log = logs["joined"]
    assert column(log, "cumulative_batch_count") == [3, 6]
    assert column(log, "loss") == [1, 0.5]
    assert events(log, "start")[0]["args"]["depth"] == 2
    assert milliseconds(log, "forward") == [6, 6]
    assert milliseconds(log, "backward") == [9, 9]
    assert not list(log.parent.glob("ignored*"))


def test_the_norm_of_clipped_gradients_is_logged_for_each_optimizer(logs):
    assert column(logs["clipping"], "grad_norm") == [5, 5, 3, None]
    assert column(logs["clipping"], "grad_norm_2") == [None, None, 4, None]
    assert summary(logs["clipping"])["metrics"]["grad_norm"]["last"] == 7


def test_an_engines_calls_count_once(logs):
    log = logs["engine"]
    assert (column(log, "input_count"), column(log, "loss")) == ([4] * 3, [1.5] * 3)
    times = {"forward": 20, "backward": 30, "optimizer": 5, "checkpoint": 40, "spent": 95}
    for phase, time in times.items():
        assert milliseconds(log, phase) == [time] * 3
    assert not [key for row in rows(log) for key in row if key.startswith(("phase/", "timer/"))]
