"""What a report's file holds. test_page.py looks at the page in a browser."""

import base64
import io
import math
import os
import random
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from PIL import Image

import explog as api
from explog.cli.report import command
from explog.logging_core.analysis.table import extremes, means
from explog.logging_core.errors import LogError, UsageError
from support import explog, python, write
from support.page import embedded, points, report, write_columns
from support.synthetic import steps, values_at, write_log, write_rank


def labels(page):
    return [run["label"] for run in embedded(page, "table")["runs"]]


def details(page, run=0):
    return embedded(page, f"run-{run}")["details"]


def curves(page, run=0):
    """Return the curves that get a chart, by its title."""
    answers = embedded(page, f"run-{run}")
    charted = (own for own in answers["outline"]["curves"] if own["section"] is not None)
    found = dict(answers["curve"])
    return {own["title"]: found[own["name"]] for own in charted}


def test_thinning_keeps_both_ends_and_the_extremes_of_every_stretch():
    draw = random.Random(0)
    values = [draw.gauss(0, 1) for _ in range(1000)]
    values[250:400] = [math.nan] * 150
    values[777] = -math.inf
    expected = {0, 999, 250, 300, 777}
    for start in range(0, 1000, 100):
        if sound := [row for row in range(start, start + 100) if math.isfinite(values[row])]:
            expected |= {min(sound, key=values.__getitem__), max(sound, key=values.__getitem__)}
    assert extremes(pl.Series(values), 10) == sorted(expected)


def test_means_leave_out_what_is_not_finite_together_with_its_weight():
    values = pl.Series([1.0, 4.0, math.inf, 2.0, math.nan, None])
    assert means(values, pl.Series([2.0, 1, 5, 1, 1, 1]), 3) == [2, 2, None]


def test_a_short_curve_is_exact_and_in_the_order_of_its_steps():
    rows = [values_at(2, acc=0.1 + 0.2), values_at(1, acc=-math.inf), *steps(3, values={"s": "a"})]
    found = curves(report(write_log("e.log", rows)))
    assert found.keys() == {"Throughput, samples/s", "Step time", "acc"}
    assert list(points(found["acc"]).items()) == [(1, "-inf"), (2, 0.1 + 0.2)]
    assert found["Throughput, samples/s"]["values"] == pytest.approx([320] * 3)


def test_smoothed_throughput_is_samples_over_time_and_not_a_mean_of_rates():
    rows = steps(6000, lambda step: {"other": 0.003 + 0.8 * (step % 2)})
    curve = curves(report(write_log("e.log", rows)))["Throughput, samples/s"]
    assert [curve["mean"], *curve["means"]["values"]] == pytest.approx([64] * 301)


def test_phases_over_time_are_per_step_and_count_a_rare_phase_once():
    rows = steps(240, lambda step: {"eval": 1.0 if step == 100 else None})
    phases = details(report(write_log("e.log", rows)))["phases"]
    seconds = {row["name"]: row["seconds"] for row in phases["rows"]}
    assert (phases["ends"], phases["spans"]) == (list(range(2, 241, 2)), [2] * 120)
    assert seconds["forward"] == pytest.approx([0.03] * 120)
    assert seconds["eval"] == [0.5 if end == 100 else 0 for end in phases["ends"]]


def test_a_million_steps_stay_under_10_mb_with_their_spikes_and_non_finite_values():
    noise = np.random.default_rng(0).normal(size=(5, 10**6))
    noise[0, [123_456, 123_457, 500_000, 900_000]] = 50, -50, math.nan, math.inf
    values = dict(zip(["loss", *"abcd"], noise, strict=True))
    page = report(write_columns("e.log", 10**6, values))
    os.remove("e.log")
    loss = points(curves(page)["loss"])
    assert [loss[step] for step in (123_457, 123_458, 500_001, 900_001)] == [50, -50, "NaN", "inf"]
    assert Path("r.html").stat().st_size < 10**7


def test_several_runs_of_hundreds_of_metrics_stay_under_10_mb_with_their_spikes():
    noise = np.random.default_rng(0).normal(size=(300, 1000)) * 1e-100
    noise[:, ::7], noise[:, 500] = math.nan, 9
    values = {f"gradients/layer{index}": row for index, row in enumerate(noise)}
    page = report(*(write_columns(f"e{run}.log", 1000, values) for run in range(3)))
    last = curves(page, 2)
    assert all(points(last[name])[501] == 9 for name in values)
    assert Path("r.html").stat().st_size < 10**7


def test_two_runs_of_one_name_are_told_apart():
    page = report(write_log("e.log", steps(2)), write_log("old.log", steps(3), name="e"), "./e.log")
    assert labels(page) == ["e", "old"]


def test_runs_in_several_folders_are_labelled_by_where_their_paths_differ():
    paths = [Path(f"out/{lr}/logs/{version}/metrics.csv") for lr, version in ("a0", "b0", "b1")]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_text("step,loss\n1,0.5\n")
    assert labels(report(*paths)) == ["a/0", "b/0", "b/1"]


def test_ranks_that_sample_resources_at_different_steps_make_no_sawtooth():
    for rank, used in enumerate((1e9, 3e9)):
        readings = {step: {"sys/rss_bytes": used} for step in range(1 + rank, 21, 2)}
        write_rank(rank, 2, steps(20, values=lambda step, own=readings: own.get(step, {})))
    assert curves(report("e.log"))["sys/rss_bytes"]["values"] == [2e9] * 20


def test_a_long_curve_that_seldom_changes_keeps_every_change():
    page = report(write_columns("e.log", 10_000, {"epoch": np.arange(10_000) // 3333}))
    changes = {1: 0, 3333: 0, 3334: 1, 6666: 1, 6667: 2, 9999: 2, 10_000: 3}
    assert points(curves(page)["epoch"]) == changes


def test_pictures_are_made_smaller_and_then_fewer_to_stay_under_10_mb():
    noise = np.random.default_rng(0).integers(0, 256, (512, 512, 3), np.uint8)
    with api.ModelTrainerLog("e", {}, filename="e.log") as log:
        for step in range(1, 31):
            log.log(step, step, {"samples": api.Image(np.roll(noise, step))})
    ((_, series),) = embedded(report("e.log"), "run-0")["media"]
    kept = [item["step"] for item in series["items"]]
    assert (kept[0], kept[-1]) == (1, 30) and 6 < len(kept) < 30  # As they are, four would fit.
    assert f"room for {len(kept)} of 30" in series["note"]
    picture = base64.b64decode(series["items"][0]["data"].partition(",")[2])
    assert Image.open(io.BytesIO(picture)).size == (512, 512)
    assert Path("r.html").stat().st_size < 10**7


def test_output_that_is_more_private_than_the_log_stays_out():
    write("train.py", "import explog; explog.log(loss=1); print('for my eyes')")
    explog("run", "train.py", "--name", "e")
    (output,) = Path(".explog").glob("runs/*/output.txt")
    Path("e.log").chmod(0o644)
    output.chmod(0o644)
    assert "for my eyes" in report("e.log")
    output.chmod(0o600)
    assert "for my eyes" not in report("e.log")


def test_a_run_that_two_tools_have_recorded_is_left_out_of_means_once():
    write("one/hparams.yaml", "lr: 0.1\nseed: 0\n")
    write("one/metrics.csv", "step,val_acc\n1,0.25\n2,0.7\n")
    write("again/metrics.jsonl", '{"step": 1, "val_acc": 0.25}\n{"step": 2, "val_acc": 0.7}\n')
    runs = embedded(report("."), "table")["runs"]
    assert {run["id"].split("/")[0]: run["leftOut"] for run in runs} == {
        "one": None,
        "again": "repeated",
    }


def test_another_tools_log_gets_curves_and_no_timings():
    Path("history.csv").write_text("step,loss\n1,0.5\n2,0.25\n")
    page = report("history.csv")
    assert {name: points(c) for name, c in curves(page).items()} == {"loss": {1: 0.5, 2: 0.25}}
    assert dict(details(page)["figures"]).keys() == {"steps"}
    assert embedded(page, "table")["runs"][0]["badge"] == "imported"
    assert details(page)["phases"] is None


@pytest.mark.parametrize("output", ["e.log", "new.log", "history.csv", "link.html", "mine.html"])
def test_a_log_or_any_other_file_is_never_overwritten(output):
    write_log("e.log", steps(2))
    Path("history.csv").write_text("step,loss\n1,0.5\n")
    Path("link.html").symlink_to("e.log")
    Path("mine.html").write_text("<!doctype html>\n<p>Notes")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(UsageError, match=output):
        CliRunner().invoke(command, ["e.log", "-o", output], catch_exceptions=False)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_earlier_report_is_replaced_only_once_every_log_is_read():
    earlier = report(write_log("a.log", steps(2)))
    Path("noise.log").write_bytes(bytes(range(256)))
    with pytest.raises(LogError):
        report("a.log", "noise.log")
    assert Path("r.html").read_text(encoding="utf-8") == earlier
    assert labels(report(write_log("b.log", steps(2)))) == ["b"]


def test_a_missing_folder_gets_one_line():
    result = explog("report", write_log("e.log", steps(2)), "-o", "no/r.html", status=1)
    assert result.stderr == "explog: no/r.html: No such file or directory\n"


def test_the_command_needs_neither_numpy_nor_pandas_nor_torch():
    code = "import sys; sys.modules.update(numpy=None, pandas=None, torch=None)\n"
    code += "from explog.cli.main import main; main()"
    result = python("-c", code, "report", write_log("e.log", steps(300)))
    assert result.stderr.startswith("explog: wrote report.html with 1 run")
