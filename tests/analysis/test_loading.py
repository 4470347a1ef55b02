"""From the bytes of a log to its steps."""

import json
import math
import os
import random
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import explog
from explog.cli.views.summary import summary_lines
from explog.logging_core.analysis import loading, table
from explog.logging_core.analysis.loading import combine, load
from explog.logging_core.analysis.run import step_frame
from explog.logging_core.analysis.summary import as_json, summarize
from explog.logging_core.errors import LogError
from explog.logging_core.log import entries
from explog.logging_core.log import format as fmt
from explog.logging_core.log.paths import LogTracker
from explog.logging_core.log.reader import RunReader
from support import rows
from support.sinks import Log
from support.synthetic import steps, summary_of, values_at, write_log

SEGMENT = {"event": "segment"}
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Send a small log down the paths of a huge one: many blocks, kept in a temporary file."""

    def shrink():
        monkeypatch.setattr(entries, "CHUNK_BYTES", 1024)
        monkeypatch.setattr(loading, "_BLOCK_BYTES", 512)
        monkeypatch.setattr(table, "MEMORY_CELLS", 100)

    return shrink


def eventful():
    def values(step):
        late = {"acc": step / 7, "note": "a,\n#b" if step % 9 else 2} if step > 40 else {}
        return {"loss": 1 / step, "seed": step if step < 30 else 0.5, **late}

    extra = [values_at(61, **{"timer/x": 1.5}), values_at(60, val=0.25), SEGMENT]
    return [*steps(60, values=values), *extra, *steps(30, {"eval": 0.5}, values, first=50)]


@seeded
@given(st.lists(st.one_of(st.none(), st.floats(), st.integers(), st.text()), min_size=1))
def test_any_column_reads_back_exactly(cells):
    write_log("e.log", steps(len(cells), values=lambda step: {"x": cells[step - 1], "y": 1}))
    frame = explog.read("e.log").frame
    found = frame["x"].to_list() if "x" in frame else [None] * len(cells)
    for got, wanted in zip(found, cells, strict=True):
        if isinstance(got, str) and not isinstance(wanted, str):
            got = type(wanted)(got)
        assert got == wanted or (math.isnan(got) and math.isnan(wanted))


def test_integers_stay_integers_however_large():
    def values(step):
        return {"epoch": step, "seed": 2**62 + step, "late": 2**60 + 1 if step == 3 else None}

    run = explog.read(write_log("e.log", steps(3, values=values)))
    assert run.frame["seed"].to_list() == [2**62 + 1, 2**62 + 2, 2**62 + 3]
    assert run.frame["late"].to_list() == [None, None, 2**60 + 1]
    assert run.frame["epoch"].dtype.is_integer()
    assert run.summary.metrics["seed"].max == 2**62 + 3


@pytest.mark.parametrize("name", ["*", "^.*$", "", 'a,"b', "=x", "slot", "\udcff", "step"])
def test_any_name_is_only_a_name(name):
    run = explog.read(write_log("e.log", [*steps(3, values={name: 2.5}), values_at(3, z=1)]))
    assert run.summary.metrics[name].mean == 2.5
    assert run.frame.to_series(-2).to_list() == [2.5] * 3


def test_a_mixed_column_keeps_its_text_and_is_summed_up_by_its_numbers():
    cells = [1.5, "n/a", "7", 2.5]
    run = explog.read(write_log("e.log", steps(4, values=lambda step: {"x": cells[step - 1]})))
    assert run.frame["x"].to_list() == ["1.5", "n/a", "7", "2.5"]
    assert (run.summary.metrics["x"].count, run.summary.metrics["x"].mean) == (2, 2)


def test_a_log_too_large_for_memory_gives_the_same_results(tiny_blocks):
    path = write_log("e.log", eventful())
    plain = explog.read(path)
    tiny_blocks()
    spilled = explog.read(path)
    assert spilled.frame.drop("note").equals(plain.frame.drop("note"))
    assert rounded(spilled.summary) == rounded(plain.summary)


def test_a_full_temporary_folder_costs_only_memory(tiny_blocks, monkeypatch):
    tiny_blocks()
    path = write_log("e.log", steps(50))
    monkeypatch.setattr("tempfile.tempdir", "absent")
    assert summarize(load(path)).inputs == 50 * 32


def rounded(summary):
    return json.loads(json.dumps(as_json(summary)), parse_float=lambda text: round(float(text), 9))


def test_a_growing_log_can_be_loaded_from_what_is_new():
    data = write_log("whole.log", eventful(), name="e").read_bytes()
    path = Path("e.log")
    reader = RunReader(LogTracker(path))
    loader, seen = loading.RankLoader(reader), []
    for start in range(0, len(data), 1500):
        with path.open("ab") as file:
            file.write(data[start : start + 1500])
        seen.append(summarize(combine([(0, loader.add(reader.update()))], alone=True)))
    assert 0 < seen[0].steps < seen[1].steps
    assert rounded(seen[-1]) == rounded(summarize(load(path)))


def test_rows_that_share_a_step_become_one():
    items = [
        values_at(0, val=0.1),
        values_at(1, **{"timer/x": 1.0}),
        values_at(2, acc=0.5),
        *steps(1, values={"timer/x": 2.0}),
        values_at(1, val=0.2),
        *steps(1, first=2),
        values_at(2, acc=0.75),
        values_at(3, val=0.3),
    ]
    run = explog.read(write_log("e.log", items))
    assert run.frame.select(fmt.STEP, fmt.INPUTS, "val", "acc", "timer/x").rows() == [
        (0, None, 0.1, None, None),
        (1, 32, 0.2, None, 3.0),
        (2, 32, None, 0.75, None),
        (3, None, 0.3, None, None),
    ]
    assert (run.summary.steps, run.summary.notes) == (2, ())
    assert run.summary.metrics["acc"].count == run.summary.metrics["timer/x"].count == 2


def test_a_segment_that_goes_back_shows_the_later_values_only():
    items = [*steps(150, values={"loss": 9.0}), SEGMENT, *steps(21, None, {"loss": 1.0}, first=100)]
    run = explog.read(write_log("e.log", items))
    assert run.frame["loss"].to_list() == [9.0] * 99 + [1.0] * 21
    assert (run.summary.steps, run.summary.inputs) == (120, 120 * 32)
    assert "from step 150 to 100" in run.summary.notes[0]


def test_a_segment_that_carries_on_loses_nothing_and_warms_up_again():
    def cold(step):
        return {"forward": 5.0} if step in (1, 21) else {}

    items = [*steps(20, cold), values_at(21, val=1), SEGMENT, *steps(20, cold, first=21)]
    summary = summary_of(items)
    assert (summary.steps, summary.metrics["val"].count) == (40, 1)
    assert summary.steady_inputs_per_sec == pytest.approx(320)


@pytest.mark.parametrize("facts", [{}, {"source": "Caffe2 log"}])
def test_counts_that_start_again_each_epoch_are_carried_on(facts):
    second = steps(10, values={"loss": 1.0})
    second[0] |= {fmt.INPUTS: -288, fmt.RATE: -2880.0}
    summary = summary_of([*steps(10, values={"loss": 2.0}), *second], **facts)
    assert (summary.steps, summary.inputs, summary.metrics["loss"].count) == (20, 640, 20)
    assert summary.inputs_per_sec == pytest.approx(320)


def test_a_foreign_log_needs_no_timings_and_may_restart():
    Path("e.csv").write_text("step,loss\n" + "".join(f"{n},1.0\n" for n in (10, 20, 30, 10, 20)))
    run = explog.read("e.csv")
    assert run.frame[fmt.STEP].to_list() == [10, 20, 30, 40, 50]
    summary = run.summary
    assert (summary.inputs, summary.wall_time, summary.step_time.p50) == (None, None, None)
    assert (summary.ending, summary.findings) == (None, ())
    assert "step" in summary.notes[0]


def test_foreign_metrics_that_count_by_epoch_and_by_batch_are_no_restart():
    items = []
    for epoch in range(3):
        items += [{fmt.STEP: epoch * 10 + batch, "loss": 1.0} for batch in range(1, 11)]
        items.append({fmt.STEP: epoch, "acc": 0.5})
    summary = summary_of(items, end=None, source="TensorBoard events")
    assert (summary.steps, summary.metrics["acc"].count, summary.notes) == (30, 3, ())


@pytest.mark.parametrize(
    "line",
    [
        b"0.1,0.1,32\n",
        b"9," * 40 + b"9\n",
        b"soon" + b",9" * 14 + b"\n",
        b'0.1,"x"\n',
        b"9,9\0\0\0\0,9\n",
        b"\xff\xfe\n",
    ],
)
@pytest.mark.parametrize("place", [0, 10, 20])
def test_a_damaged_row_is_noted_and_never_read(line, place):
    items = steps(20, values={"loss": 1.0})
    items.insert(place, line)
    summary = summary_of(items)
    assert (summary.steps, summary.inputs, summary.metrics["loss"].count) == (20, 640, 20)
    assert summary.step_time.max == pytest.approx(0.1)
    assert [note for note in summary.notes if "1 damaged line" in note] == list(summary.notes) != []


def test_commas_in_text_do_not_hide_a_short_row():
    items = steps(4, values=lambda step: {"tag": "a,b"} if step == 1 else {})
    items.insert(2, b"9" + b",9" * 13 + b"\n")
    summary = summary_of(items)
    assert (summary.steps, len(summary.notes)) == (4, 1)


def test_blank_lines_are_no_damage():
    assert summary_of([*steps(2), b"\n\r\n", *steps(2, first=3)]).notes == ()


def test_lost_rows_do_not_make_the_next_step_look_fast():
    items = steps(30)
    items[10:20] = [{"event": "lost", "rows": 10}]
    summary = summary_of(items)
    assert summary.step_time.min == pytest.approx(0.1)
    assert "10 rows" in summary.notes[0]


def test_a_torn_last_row_is_noted_and_the_run_is_incomplete():
    path = write_log("e.log", steps(5), end=None)
    path.write_bytes(path.read_bytes()[:-20])
    summary = summarize(load(path))
    assert (summary.steps, summary.status) == (4, "incomplete")
    assert "cut off" in summary.notes[0]


def test_half_a_row_of_a_live_run_is_no_damage():
    with explog.ModelTrainerLog("e", {}, filename="e.log") as log:
        log.log(8, 1)
        with open("e.log", "ab") as file:
            file.write(b"0.1,0.")
        summary = explog.read("e.log").summary
    assert (summary.status, summary.steps, summary.notes) == ("running", 1, ())


def test_a_garbled_log_agrees_with_the_row_by_row_reader():
    data = write_log("e.log", steps(25, values=lambda s: {"loss": s, "tag": "a"})).read_bytes()
    data = [data, data.replace(b'"a"', b"")]
    body = data[0].index(b'"a"\n') + 4  # The first row tells how a file is to be read.
    rng = random.Random(0)
    for attempt in range(120):
        garbled = bytearray(data[attempt % 2])
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(body, len(garbled))
            junk = [b"", b",", b"\n", b'"', b"\0", b"-", b"e308", b"nan", b"x", b"\r", b" ", b"_x"]
            garbled[at : at + rng.choice([0, 1, 30])] = rng.choice(junk)
        Path("e.log").write_bytes(garbled)
        run = load(Path("e.log"))
        summary = summarize(run)
        json.dumps(as_json(summary), allow_nan=False)
        summary_lines(summary, 80)
        step_frame(run)
        assert run.values.height == len(rows("e.log")), garbled


def test_steady_throughput_leaves_out_the_first_step_and_evaluation():
    run = load(write_log("e.log", steps(30, lambda step: {"eval": 1.0 if step == 9 else None})))
    steady, seconds = run.steady.rows, run.steady.training_seconds()
    assert steady["cumulative_batch_count"].to_list() == list(range(2, 31))
    assert seconds.to_list() == pytest.approx([0.1] * 29)
    assert steady["input_count"].sum() / seconds.sum() == summarize(run).steady_inputs_per_sec


def test_a_pipe_is_refused_without_waiting_for_a_writer():
    os.mkfifo("pipe.log")
    with pytest.raises(LogError, match="is a pipe"):
        load(Path("pipe.log"))


@pytest.mark.parametrize(("done", "first"), [(30, 31), (10, 11), (30, 21), (30, 1)])
def test_where_steps_start_again_each_epoch_the_samples_tell_what_is_redone(done, first):
    items = [*steps(done, values={"x": 1}), SEGMENT, *steps(61 - first, None, {"x": 2}, first)]
    items = [row | {fmt.STEP: (row[fmt.STEP] - 1) % 10 + 1} if "x" in row else row for row in items]
    run = explog.read(write_log("e.log", items))
    assert run.frame["x"].to_list() == [1] * (first - 1) + [2] * (61 - first)
    assert (run.summary.steps, run.summary.inputs) == (60, 60 * 32)


def test_a_value_ahead_of_a_segment_that_goes_back_belongs_to_its_checkpoint():
    items = [*steps(150), SEGMENT, values_at(150, val=5), *steps(20, first=101)]
    frame = explog.read(write_log("e.log", items)).frame
    assert frame[fmt.STEP].to_list() == list(range(1, 121))
    assert frame["val"][99] == 5


@pytest.mark.parametrize("step", [100, 150])
def test_an_evaluation_at_an_old_step_replaces_nothing(step):
    items = [*steps(150, values={"loss": 1}), SEGMENT, *steps(1, None, {"val": 5}, first=step)]
    summary = summary_of(items)
    assert (summary.metrics["loss"].count, summary.metrics["val"].last) == (150, 5)
    assert (summary.steps, summary.inputs) == (150, 150 * 32)


def test_a_header_for_each_row_is_parsed_in_one_call(monkeypatch):
    log = Log()
    for step in range(1, 301):
        log.steps(step, step, **{f"k{step}": step, "note": "a,b"} if step % 2 else {"even": step})
    log.path.write_bytes(log.path.read_bytes() + b"1,2,3\n")
    calls, read_csv = [], pl.read_csv
    monkeypatch.setattr(pl, "read_csv", lambda *a, **k: calls.append(1) or read_csv(*a, **k))
    run = load(log.path)
    assert len(calls) == 1
    assert run.steps["loss"].to_list() == list(range(1, 301))
    assert run.steps["even"].to_list() == [None if step % 2 else step for step in range(1, 301)]
    assert run.steps["k7"].to_list() == [7 if step == 7 else None for step in range(1, 301)]
    assert run.steps["note"].drop_nulls().to_list() == ["a,b"] * 150
    assert run.ranks[0].damage == {"the wrong number of cells": 1}


def test_a_notebook_may_leave_out_the_ending_too():
    write_log("e.log", steps(3))
    Path("e").mkdir()
    assert explog.read("e").summary.steps == 3
