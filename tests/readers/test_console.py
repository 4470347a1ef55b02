"""The steps of a saved console log."""

import pytest

from explog.logging_core.logfile.format import ELAPSED, STEP
from explog.logging_core.readers.console import read_rows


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
    assert read_rows(["width :\t64", "vectors :\tsmall.txt", "lr :\t0.002"]) == ([], [])
