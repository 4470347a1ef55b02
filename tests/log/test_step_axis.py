"""One rule for counts that start again or go back, row by row and over whole tables."""

import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import explog
from explog.logging_core.analysis.loading import load
from explog.logging_core.importers.steps import renumber
from explog.logging_core.log import format as fmt
from explog.logging_core.log.entries import Event
from explog.logging_core.log.step_axis import StepAxis, final_step
from support.synthetic import steps, values_at, write_log

SEGMENT = {"event": "segment"}
seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)


def timed(count, total=None, **values):
    return {fmt.TIME: 0.5, fmt.INPUTS: 8, fmt.TOTAL_INPUTS: total, fmt.STEP: count, **values}


def curve(run, name):
    return run.frame.select(fmt.STEP, name).drop_nulls().rows()


def foreign(*rows):
    frame = pl.DataFrame([{fmt.STEP: count, **values} for count, values in rows])
    found = renumber(frame[fmt.STEP], frame.columns, frame.get_column)
    return frame.with_columns(found.steps.alias(fmt.STEP)).filter(found.keep)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([0, 10, 20, 0, 10, 20], [0, 10, 20, 30, 40, 50]),
        ([10, 20, 25, 10, 20], [10, 20, 25, 35, 45]),
        ([1, 2, 1, 2, 1], [1, 2, 3, 4, 5]),
    ],
)
def test_a_count_that_starts_again_goes_on_alike_in_our_log_and_in_a_csv(counts, expected):
    write_log("e.log", [timed(count, loss=1.0) for count in counts])
    with open("e.csv", "w") as file:
        file.write("step,loss\n" + "".join(f"{count},1.0\n" for count in counts))
    for path in ("e.log", "e.csv"):
        assert explog.read(path).frame[fmt.STEP].to_list() == expected


def test_validation_by_epoch_is_at_the_step_where_it_was_logged():
    items = [timed(0, 0, val_acc=0.1, lr=1)]
    for epoch in range(3):
        items += steps(20, values={"loss": 1.0, "lr": 1}, first=20 * epoch + 1)
        items.append(timed(epoch, 500, val_acc=epoch, lr=1))
    run = explog.read(write_log("e.log", items))
    assert curve(run, "val_acc") == [(0, 0.1), (20, 0), (40, 1), (60, 2)]
    assert (run.summary.steps, run.summary.inputs) == (60, 60 * 32)
    assert run.frame[fmt.TIME][20] == pytest.approx(0.6)


def test_later_jobs_that_evaluate_old_steps_change_nothing_of_the_training():
    training = steps(100, values=lambda step: {"loss": 1.0} | ({} if step % 20 else {"bleu": 0}))
    job = [SEGMENT, *(timed(step, 8 * step, bleu=step) for step in (20, 40, 60))]
    before = explog.read(write_log("e.log", training))
    after = explog.read(write_log("e.log", [*training, *job, *job]))
    assert curve(after, "bleu") == [(20, 20), (40, 40), (60, 60), (80, 0), (100, 0)]
    assert after.frame.drop("bleu").equals(before.frame.drop("bleu"))


def test_a_resume_replaces_the_rows_values_and_checkpoints_of_the_abandoned_steps():
    def saved(step):
        return {"event": "checkpoint", "path": f"{step}.pt", "step": step, "bytes": 1}

    items = [*steps(80, values={"loss": 9.0}), saved(50), saved(75)]
    items += [values_at(50, val=1), values_at(75, val=9), SEGMENT, values_at(80, ready=1)]
    items.append({"event": "resume", "step": 50, "inputs": 1600})
    assert explog.read(write_log("e.log", items)).summary.steps == 50
    run = explog.read(write_log("e.log", [*items, *steps(10, None, {"loss": 1.0}, first=51)]))
    assert run.frame["loss"].to_list() == [9.0] * 50 + [1.0] * 10
    assert (curve(run, "val"), curve(run, "ready")) == ([(50, 1)], [(50, 1)])
    assert [checkpoint.path for checkpoint in run.summary.checkpoints] == ["50.pt"]
    assert run.summary.inputs == 60 * 32
    assert "from step 80 to 51" in run.summary.notes[0]


def test_a_resume_within_a_segment_also_replaces_its_last_values():
    items = [*steps(9), values_at(9, val=9), {"event": "resume", "step": 4}, *steps(2, first=5)]
    run = explog.read(write_log("e.log", items))
    assert (run.frame[fmt.STEP].to_list(), run.summary.metrics) == ([1, 2, 3, 4, 5, 6], {})


def test_a_foreign_metric_with_its_own_count_moves_and_one_that_only_lags_does_not():
    rows = []
    for epoch in (1, 2, 3):
        rows += [(50 * epoch, {"loss": 1}), (epoch, {"acc": 1}), (50 * epoch - 5, {"bleu": 1})]
    frame = foreign(*rows, (20, {"late": 1}), (40, {"late": 1}))
    found = {name: frame.drop_nulls(name)[fmt.STEP].to_list() for name in frame.columns[1:]}
    every_50 = [50, 100, 150]
    assert found == {"loss": every_50, "acc": every_50, "bleu": [45, 95, 145], "late": [20, 40]}


def test_a_foreign_resume_keeps_the_row_just_ahead_of_its_first_loss():
    rows = [(count, {name: 1}) for count in (10, 20, 30, 20) for name in ("lr", "loss")]
    frame = foreign(*rows)
    assert frame[fmt.STEP].to_list() == [10, 10, 20, 20]
    assert frame["lr"].to_list() == [1, None, 1, None]


NAMES = ("loss", "acc", "val_loss")
stretches = st.tuples(
    st.integers(0, 12), st.lists(st.integers(0, 2), max_size=9), st.sets(st.sampled_from(NAMES))
)


def rows_of(stretch):
    count, moves, names = stretch
    for move in moves:
        yield (count := count + move), names


@seeded
@example([(0, [1], set()), (0, [0, 0], {"loss"})], False)
@given(st.lists(stretches | st.just(SEGMENT) | st.integers(0, 12), max_size=8), st.booleans())
def test_a_whole_log_gets_the_steps_that_its_rows_get_one_by_one(parts, totals_rise):
    items, axis, placed = [], StepAxis(), []
    for part in parts:
        if not isinstance(part, tuple):
            items.append(part if part is SEGMENT else {"event": "resume", "step": part})
            axis.note(Event(items[-1]["event"], items[-1]))
            continue
        for count, names in rows_of(part):
            values = dict.fromkeys(names, 1.0) | {"sys/row": len(placed)}
            total = len(placed) if totals_rise else count
            is_timed = len(placed) % 7 != 6
            items.append(timed(count, total, **values) if is_timed else values_at(count, **values))
            placed.append(axis.place_row(items[-1]))
    final = [(row, final_step(axis.rewinds, row, step)) for row, step in enumerate(placed)]
    rows = load(write_log("e.log", items)).values
    found = list(zip(rows["sys/row"], rows[fmt.STEP], strict=True))
    assert found == [(row, step) for row, step in final if step is not None]


@seeded
@given(st.lists(stretches, max_size=6), st.integers(1, 40))
def test_a_foreign_table_gets_the_steps_that_its_rows_get_one_by_one(parts, epoch_rows):
    # Without a loss, no metric is taken to have a count of its own.
    rows = [row for part in parts for row in rows_of(part)]
    rows = [(count, {name.replace("loss", "f1") for name in names}) for count, names in rows]
    axis = StepAxis(foreign=True)
    epochs = [number // epoch_rows for number in range(len(rows))]
    placed = [axis.place(*row, epoch) for row, epoch in zip(rows, epochs, strict=True)]
    found = renumber(
        pl.Series([count for count, _ in rows], dtype=pl.Int64),
        ["f1", "acc", "val_f1"],
        lambda name: pl.Series([name in names or None for _, names in rows], dtype=pl.Boolean),
        pl.Series(epochs, dtype=pl.Int64),
    )
    final = [final_step(axis.rewinds, row, step) for row, step in enumerate(placed)]
    assert found.steps.set(~found.keep, None).to_list() == final
