"""The steps of a saved console log."""

import pytest

from explog.logging_core.errors import LogError
from explog.logging_core.log.format import ELAPSED, STEP
from support import summary, write
from support.reading import read


def read_rows(lines):
    log = read("nohup.out", "".join(f"{line}\n" for line in lines))
    assert log.start["source"] == "console output"
    return log.rows, log.start["notes"]


def curve(lines, name="loss"):
    return [(row[STEP], row[name]) for row in read_rows(lines)[0] if name in row]


@pytest.mark.parametrize(
    ("template", "steps"),
    [
        ("iter {n}: loss {loss}, time 12.00ms", [10, 20, 30, 40]),
        ("{{'loss': {loss}, 'epoch': 0.5, 'step': {n}}}", [10, 20, 30, 40]),
        ("[{n}/40] loss {loss} | batch 16", [10, 20, 30, 40]),
        ("Epoch: [{epoch}][{i}/25]\tLoss {loss} (9.0)", [10, 20, 35, 45]),
        ("Epoch {epoch}/2, Step {i}, loss={loss}", [10, 20, 30, 40]),
        ("Train: {epoch} [ {i}/25 ( 40%)]  Loss: {loss}", [10, 20, 35, 45]),
        ("epoch {n} loss {loss}", [10, 20, 30, 40]),
        ("Epoch {n}/40\n\x1b[1m19/19\x1b[0m - 12s - loss: {loss}", [10, 20, 30, 40]),
        ("epoch  loss\n{n}  {loss}", [10, 20, 30, 40]),
        ("loss: {loss}", [1, 2, 3, 4]),
    ],
)
def test_steps_are_what_the_lines_count(template, steps):
    places = [(1, 10), (1, 20), (2, 10), (2, 20)]
    text = "\n".join(
        template.format(n=10 * n, epoch=epoch, i=i, loss=n + 0.5)
        for n, (epoch, i) in enumerate(places, 1)
    )
    assert curve(text.split("\n")) == list(zip(steps, [1.5, 2.5, 3.5, 4.5], strict=True))


def test_validation_stands_at_the_step_of_the_training():
    lines = ["step 1 loss 2.0", "step 2 loss 1.0", "Test: [0/9] Loss 4.0 (4.0)"]
    lines += ["Test: [8/9] Loss 2.0 (3.0)", "step 3: val loss 0.75", "step 3 loss 0.5"]
    assert read_rows(lines) == (
        [
            {STEP: 1, "loss": 2},
            {STEP: 2, "loss": 1, "test_loss": 3},
            {STEP: 3, "val_loss": 0.75, "loss": 0.5},
        ],
        [],
    )


@pytest.mark.parametrize("heading", ["Validating...", "12:00:01 INFO == Running validation =="])
@pytest.mark.parametrize(
    ("training", "validation", "steps"),
    [
        ("step {n}0 loss {loss}", "loss: {loss}\nacc: 0.5", [10, 20]),
        ("step {n}0 loss {loss}", "step {n}0 loss {loss}", [10, 20]),
        ("Epoch {n}\n[{n}/9] loss {loss}", "[1/3] loss 7.0\n[3/3] loss {loss}", [1, 2]),
        ("Epoch {n}\nloss: {loss}", "\nloss: {loss}", [1, 2]),
        ("loss: {loss}", "loss: {loss}", [1, 2]),
    ],
)
def test_lines_under_a_heading_leave_the_training_alone(heading, training, validation, steps):
    parts = [(training.format(n=n, loss=n + 0.5), validation.format(n=n, loss=8.5)) for n in (1, 2)]
    lines = "\n".join(f"\n{heading}\n".join(part) for part in parts).split("\n")
    assert curve(lines) == list(zip(steps, [1.5, 2.5], strict=True))
    assert curve(lines, "val_loss") == [(step, 8.5) for step in steps]


@pytest.mark.parametrize("text", ["Testing", "Loading the test set", "Training"])
def test_a_heading_without_metrics_takes_none_from_the_training(text):
    lines = [text, "step 1 loss 2.5", text, "step 2 loss 1.5"]
    assert read_rows(lines) == ([{STEP: 1, "loss": 2.5}, {STEP: 2, "loss": 1.5}], [])


def test_the_trainings_own_count_ends_a_heading_when_it_starts_again():
    lines = ["[5/9] loss 3.5", "[9/9] loss 2.5", "Validating", "[5/9] loss 1.5"]
    assert [value for _, value in curve(lines)] == [3.5, 2.5, 1.5]


@pytest.mark.parametrize("other", ["batch: 4k", "step 3m 20s"])
def test_a_size_or_a_time_is_no_shortened_count(other):
    assert curve([f"{other}, iter {n}, loss 0.5" for n in (5, 6)]) == [(5, 0.5), (6, 0.5)]


def test_an_epochs_summary_after_an_evaluation_is_neither_training_nor_validation():
    lines = ["epoch 1 step 5 loss 2.5", "Validating", "epoch 1 done, loss 3.5"]
    assert read_rows(lines)[0] == [{STEP: 5, "loss": 2.5, "after_eval_loss": 3.5}]


def test_a_count_of_samples_is_not_taken_for_steps():
    rows, notes = read_rows([f"loss: 0.5  [{n:>5}/60000]" for n in (64, 6464, 12864)])
    assert [row[STEP] for row in rows] == [1, 2, 3]
    assert "[12864/60000] looks like samples" in notes[0]
    assert curve([f"loss: 0.5  [{n}/60000]" for n in (4000, 8000)]) == [(4000, 0.5), (8000, 0.5)]


def test_a_shortened_count_is_read_with_its_factor():
    counts = ["800", "1K", "1K", "2.5k", "1M"]
    rows, notes = read_rows([f"step:{n} ep:{i} loss:0.5" for i, n in enumerate(counts)])
    assert [row[STEP] for row in rows] == [800, 1000, 2500, 1_000_000]
    assert "3k" in notes[0]


def test_ranks_give_their_mean_in_whatever_order_they_print():
    printed = [(0, 1, 4.0), (0, 2, 2.0), (1, 1, 5.0), (1, 2, 3.0)]
    lines = ["[rank{}]: step {} loss {}".format(*each) for each in printed]
    assert curve(lines) == [(1, 4.5), (2, 2.5)]


def test_lines_that_disagree_about_a_step_get_a_note():
    lines = [f"step {n // 2} loss {n}.5" for n in range(4)]
    assert "the last is kept" in read_rows(lines)[1][0]


def test_a_bar_gives_a_value_when_it_changes():
    lines = [f"{n}0%|█ | {n}/10 [00:01, loss={n}.5, val_loss=0.5]" for n in (1, 2, 3)]
    assert curve(lines) == [(1, 1.5), (2, 2.5), (3, 3.5)]
    assert curve(lines, "val_loss") == [(1, 0.5)]


def test_a_line_printed_onto_a_bar_gives_all_its_values():
    lines = [f"100%|█| 9/9 [00:01<00:00, 5.00it/s]epoch {n} | loss: 0.5" for n in (1, 2)]
    assert curve(lines) == [(1, 0.5), (2, 0.5)]


def test_timestamps_give_the_time():
    stamps = ["2031-03-04 23:59:59,500", "2031-03-05 00:00:01,750", "2031-99-99 00:00:00,000"]
    lines = [f"{stamp} - INFO - step {n} loss: 0.5" for n, stamp in enumerate(stamps)]
    assert [row.get(ELAPSED) for row in read_rows(lines)[0]] == [0, 2.25, None]


def test_what_was_assumed_is_said():
    assert "each one that has loss" in read_rows(["loss: 0.5", "loss: 0.25"])[1][0]


def test_settings_are_no_rows():
    with pytest.raises(LogError):
        read_rows(["width :\t64", "vectors :\tsmall.txt", "lr :\t0.002"])


def test_dates_with_the_month_first_give_the_time():
    stamps = ["03/04/2031 23:59:59", "03/05/2031 00:00:01"]
    lines = [f"{stamp} - INFO - step {n} loss: 0.5" for n, stamp in enumerate(stamps)]
    assert [row[ELAPSED] for row in read_rows(lines)[0]] == [0, 2]


@pytest.mark.parametrize(("classes", "kept"), [(1500, 1500), (2500, 1998)])
def test_a_score_for_each_class_leaves_room_for_the_result(classes, kept):
    scores = [f"acc_{n}: 0.25" for n in range(classes)]
    (row,), notes = read_rows(["step 1 loss 0.5", *scores, "val_acc: 0.75"])
    assert (row["loss"], row["val_acc"], len(row)) == (0.5, 0.75, kept + 3)
    assert any("Only 2,000 of 2,502 names" in note for note in notes) == (kept < classes)


def test_a_line_too_long_to_read_is_counted_in_a_note():
    assert "are not read (1)" in read_rows(["step 1 loss 0.5", "acc 0.5 " * 50_000])[1][0]


def test_a_closing_evaluation_does_not_replace_the_last_score():
    lines = [f"step {n} loss 0.5 val_acc 0.{10 - n}" for n in (1, 2, 3)] + ["val_acc 0.9"]
    assert curve(lines, "val_acc") == [(1, 0.9), (2, 0.8), (3, 0.7)]
    assert curve(lines, "final/val_acc") == [(3, 0.9)]


def test_a_summary_without_a_count_does_not_replace_the_last_steps_loss():
    lines = ["step 1 loss 2.5", "step 2 loss 1.5", "Done. Loss: 2.0", "step 3 loss 0.5"]
    assert curve(lines) == [(1, 2.5), (2, 1.5), (3, 0.5)]
    assert curve(lines, "summary_loss") == [(2, 2.0)]


def test_a_character_that_two_writers_have_torn_spoils_nothing():
    bars = (f"{n}0%|█▏ | {n}/10 [00:01, loss={n}.5]\n".encode() for n in (1, 2, 3))
    log = read("nohup.out", b"\xe2\x96\n".join(bars))
    assert log.column("loss") == [1.5, 2.5, 3.5]


def test_a_bars_percentage_is_no_count():
    lines = [f"Iteration: {n // 4}%|█| {n}/400 [00:01<00:02, loss={1 / n}]" for n in (100, 200)]
    assert curve(["Epoch:  50%|█| 1/2 [00:09<00:09]", *lines]) == [(100, 0.01), (200, 0.005)]


def test_full_bars_of_two_lengths_count_no_steps():
    sizes = enumerate((40, 40, 44, 44), 1)
    lines = [f"100%|█| {size}/{size} [00:09<00:00]INFO train loss: {n}.5" for n, size in sizes]
    assert curve(lines, "train_loss") == [(1, 1.5), (2, 2.5), (3, 3.5), (4, 4.5)]


TERMS = [f"(step {n}0, time: 0.{n}) critic: {n}.25 beta: 0.50" for n in (1, 2, 3)]


def test_without_a_known_metric_the_numbers_that_change_with_the_steps_are_the_curves():
    rows, notes = read_rows(["width: 1.5", *TERMS, "val acc 0.75"])
    assert rows == [
        {STEP: 10, "critic": 1.25},
        {STEP: 20, "critic": 2.25},
        {STEP: 30, "critic": 3.25, "val_acc": 0.75},
    ]
    assert "numbers that change are read, as critic" in notes[0]


def test_beside_a_known_metric_no_other_number_is_guessed_at():
    assert read_rows([*TERMS, "step 40 loss 0.5"]) == ([{STEP: 40, "loss": 0.5}], [])


TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9\n    step()\n'
CANCELLED = "JOB 7 ON n1 CANCELLED AT 2024-05-01T10:00:00 DUE TO TIME LIMIT"


@pytest.mark.parametrize(
    ("text", "status", "error"),
    [
        (f"{TRACEBACK}torch.OutOfMemoryError: full", "failed", "torch.OutOfMemoryError: full"),
        (f"{TRACEBACK}KeyboardInterrupt", "killed", "KeyboardInterrupt"),
        (f"slurmstepd: error: *** {CANCELLED} ***", "killed", CANCELLED),
        (f"{TRACEBACK}OSError: retrying\nstep 3 loss 0.25", "incomplete", None),
        (f"Exception ignored in: <function f>\n{TRACEBACK}OSError: closed", "incomplete", None),
        ("ValueError: only quoted", "incomplete", None),
    ],
)
def test_what_follows_the_last_metric_tells_how_the_job_died(text, status, error):
    found = summary(write("nohup.out", f"step 1 loss 2.5\nstep 2 loss 1.5\n{text}\n"))
    assert (found["status"], found["error"]) == (status, error)


def test_a_secret_in_the_error_is_masked():
    write("nohup.out", f"step 1 loss 2.5\n{TRACEBACK}OSError: https://me:hunter2abc@host/x\n")
    assert summary("nohup.out")["error"] == "OSError: https://***@host/x"
