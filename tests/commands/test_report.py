import itertools
import json
import math
import os
import random
import re
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from explog.cli.report import command
from explog.logging_core.analysis.table import extremes, means
from explog.logging_core.errors import LogError, UsageError
from explog.logging_core.log import format as fmt
from support import explog, python, wait_for
from support.browser import Browser
from support.synthetic import HEALTHY, steps, values_at, write_log, write_rank

MARKUP = "</script><b>&amp;%{x}$a$<!--"
LINK = '<a href="#x">a</a><br>'


def report(*logs):
    CliRunner().invoke(command, [*map(str, logs), "-o", "r.html"], catch_exceptions=False)
    return Path("r.html").read_text(encoding="utf-8")


def plots(page):
    text = re.search('<script id="plots"[^>]*>(.*?)</script>', page)[1]
    return json.loads(text, parse_constant=pytest.fail)


def curves(page, run=0):
    return {curve["name"]: curve for curve in plots(page)[run]["curves"]}


def points(curve):
    return dict(zip(curve["steps"], curve["values"], strict=True))


def section(page, name):
    return re.search(f'<section id="{name}">.*?</section>', page, re.DOTALL)[0]


def words(html):
    return " ".join(unescape(re.sub("<[^>]*>", " ", html)).split())


def table(html):
    return [words(row) for row in re.findall("<tr.*?</tr>", html)]


def write_columns(path, count, columns):
    """Write a long run quickly: healthy steps, and these values."""
    step, seconds = np.arange(1, count + 1), np.random.default_rng(0).uniform(0.1, 0.11, count)
    fixed = (seconds, seconds.cumsum(), 32, 32 * step, step, 32 / seconds)
    phases = {fmt.phase_column(name): 10 * seconds * share for name, share in HEALTHY.items()}
    frame = pl.DataFrame(dict(zip(fmt.FIXED_COLUMNS, fixed, strict=True)) | phases | columns)
    with open(path, "wb") as file:
        file.write(fmt.encode_event({"format": fmt.VERSION, "name": path}))
        frame.write_csv(file)
    return path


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


def test_the_page_gives_the_verdict_with_its_evidence_and_the_key_figures():
    text = words(section(report(write_log("e.log", steps(50, {"data": 0.102}))), "verdict"))
    assert re.search("e finished .*data.* Seen .* Try .* Gain up to 2.0x as fast", text)
    assert "steady samples/s 160 " in text
    assert "median step 200 ms steps 50 samples 1,600 wall time 10.0 s" in text


def test_a_failed_run_says_how_it_ended_and_what_was_damaged():
    end = {"event": "end", "status": "failed", "exit_code": 1, "error": "KeyError: 'x'"}
    text = words(section(report(write_log("e.log", [*steps(3), b"1,2\n"], end)), "verdict"))
    assert "after step 3: KeyError: 'x'" in text
    assert "Left out 1 damaged line" in text


def test_a_profiled_run_has_its_layers_on_the_page():
    layer = {"name": "head", "type": "Linear", "forward": 0.01, "backward": 0.03}
    profile = {"steps": 2, "layers": [layer], "layer_types": {"Linear": 0.04}}
    profile |= {"clock": "host", "flops_per_step": 1e9, "flops_missing": [], "trace": None}
    page = report(write_log("a.log", steps(3)), write_log("b.log", steps(3), profile=profile))
    assert "head Linear 100.0% 10.0 ms 30.0 ms" in table(section(page, "profile"))
    assert re.findall(r'class="(run-\d)"', section(page, "profile")) == ["run-1"]


def test_a_short_curve_is_exact_and_in_the_order_of_its_steps():
    rows = [values_at(2, acc=0.1 + 0.2), values_at(1, acc=-math.inf), *steps(3, values={"s": "a"})]
    found = curves(report(write_log("e.log", rows)))
    assert found.keys() == {"Throughput, samples/s", "Step time", "acc"}
    assert list(points(found["acc"]).items()) == [(1, "-inf"), (2, 0.1 + 0.2)]
    assert found["Throughput, samples/s"]["values"] == pytest.approx([320] * 3)


def test_smoothed_throughput_is_samples_over_time_and_not_a_mean_of_rates():
    rows = steps(200, lambda step: {"other": 0.003 + 0.8 * (step % 2)})
    curve = curves(report(write_log("e.log", rows)))["Throughput, samples/s"]
    assert [curve["mean"], *curve["means"]] == pytest.approx([64] * 21)


def test_phases_over_time_are_per_step_and_count_a_rare_phase_once():
    rows = steps(240, lambda step: {"eval": 1.0 if step == 100 else None})
    phases = plots(report(write_log("e.log", rows)))[0]["phases"]
    seconds = dict(phases["seconds"])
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


def test_arguments_that_differ_come_first_and_are_marked():
    same = {"epochs": 3, "limit": math.nan}
    first = write_log("a.log", steps(1), args=same | {"adam": {"lr": 0.1, "eps": 1}, "seed": 1})
    second = write_log(
        "b.log", [], args=same | {"adam": {"lr": 0.2, "eps": 1}, "seed": "1", "x": 0}
    )
    html = section(report(first, second), "arguments")
    differing = ["adam.lr 0.1 0.2", 'seed 1 "1"', "x - 0"]
    assert table(html) == ["a b", *differing, "epochs 3 3", "limit NaN NaN", "adam.eps 1 1"]
    assert [words(row) for row in re.findall('<tr class="differs">.*?</tr>', html)] == differing


def test_many_ranks_are_one_run_with_a_short_table_that_leads_with_the_odd_ones():
    for rank in range(20):
        rows = steps(
            10 if rank == 7 else 30, {"forward": 0.08} if rank == 13 else {"backward": 0.11}
        )
        write_rank(rank, 20, rows)
    page = report(*sorted(Path().glob("*.log")))
    rows = table(section(page, "ranks"))
    assert len(plots(page)) == 1
    assert len(rows) == 9
    assert rows[1] == "median 2.00 ms 98.0 ms 50.0 ms 30 960 20 ranks"
    assert rows[2].endswith(" 10 320 finished node7")
    assert rows[3] == "13 2.00 ms 148 ms 0 s 30 960 finished node13"


def test_two_runs_of_one_name_are_told_apart():
    page = report(write_log("e.log", steps(2)), write_log("old.log", steps(3), name="e"), "./e.log")
    assert [run["label"] for run in plots(page)] == ["e", "old"]


def test_runs_in_several_folders_are_labelled_by_where_their_paths_differ():
    paths = [Path(f"out/{lr}/logs/{version}/metrics.csv") for lr, version in ("a0", "b0", "b1")]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_text("step,loss\n1,0.5\n")
    assert [run["label"] for run in plots(report(*paths))] == ["a/0", "b/0", "b/1"]


def test_the_losses_of_different_tools_share_their_charts_and_a_repeat_gets_none():
    ours = {"loss": 1, "printed/loss": 1, "printed/val_loss": 2, "value_loss": 3}
    Path("history.csv").write_text("step,train_loss,eval_loss\n1,0.5,0.7\n")
    page = report(write_log("e.log", [values_at(1, **ours)]), "history.csv")
    charts = [{name: c.get("chart") for name, c in curves(page, run).items()} for run in (0, 1)]
    assert charts == [
        {"loss": "Training loss", "printed/val_loss": "Validation loss", "value_loss": None},
        {"train_loss": "Training loss", "eval_loss": "Validation loss"},
    ]


def test_ranks_that_sample_resources_at_different_steps_make_no_sawtooth():
    for rank, used in enumerate((1e9, 3e9)):
        readings = {step: {"sys/rss_bytes": used} for step in range(1 + rank, 21, 2)}
        write_rank(rank, 2, steps(20, values=lambda step, own=readings: own.get(step, {})))
    assert curves(report("e.log"))["sys/rss_bytes"]["values"] == [2e9] * 20


def test_another_tools_log_gets_curves_and_no_timings():
    Path("history.csv").write_text("step,loss\n1,0.5\n2,0.25\n")
    page = report("history.csv")
    assert {name: points(c) for name, c in curves(page).items()} == {"loss": {1: 0.5, 2: 0.25}}
    assert not re.search("samples|incomplete", words(section(page, "verdict")))
    assert "card phases" not in section(page, "phases")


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
    assert plots(report(write_log("b.log", steps(2))))[0]["label"] == "b"


def test_a_missing_folder_gets_one_line():
    result = explog("report", write_log("e.log", steps(2)), "-o", "no/r.html", status=1)
    assert result.stderr == "explog: no/r.html: No such file or directory\n"


def test_the_command_needs_neither_numpy_nor_pandas_nor_torch():
    code = "import sys; sys.modules.update(numpy=None, pandas=None, torch=None)\n"
    code += "from explog.cli.main import main; main()"
    result = python("-c", code, "report", write_log("e.log", steps(300)))
    assert result.stderr.startswith("explog: wrote report.html with 1 run")


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium):
    """A browser whose page must raise no error, and ask for nothing but itself."""
    yield chromium
    assert chromium.events("Runtime.exceptionThrown", "Log.entryAdded") == []
    asked = {event["request"]["url"] for event in chromium.events("Network.requestWillBeSent")}
    assert {url.partition("#")[0] for url in asked if not url.startswith("data:")} == {
        Path("r.html").resolve().as_uri()
    }


def test_curves_are_overlaid_zoom_together_and_answer_to_their_buttons(browser):
    losses = {100: math.nan, 101: 9.0, 102: math.inf}
    first = write_log("a.log", steps(200, values=lambda s: {"loss": losses.get(s, 1 / s)}))
    report(first, write_log("b.log", steps(200, values={"loss": 0.5})))
    browser.open("r.html", height=1400)
    lines = "node.querySelectorAll('.scatterlayer .trace').length"
    assert browser.each(".chart h3") == ["loss", "Throughput, samples/s", "Step time"]
    assert browser.each(".chart tbody td")[:6] == ["0.005", "0.005", "9", "0.5", "0.5", "0.5"]
    assert browser.each(".phases", "node.querySelectorAll('.barlayer .trace').length") == [5, 5]
    assert browser.each(".chart", lines) == [5, 4, 4]
    # Two crosses, and a dot for the spike between them, which no line reaches.
    assert sum(w > 0 for w in browser.each(".chart .point", "node.getBBox().width")) == 3

    low, high = browser.each(".chart .drawing", "node.layout.xaxis.range")[0]
    browser.mouse(".chart .nsewdrag", ("Pressed", 0.6), ("Moved", 0.9), ("Released", 0.9))
    (zoomed,) = {tuple(r) for r in browser.each(".chart .drawing", "node.layout.xaxis.range")}
    assert zoomed == pytest.approx((0.4 * low + 0.6 * high, 0.1 * low + 0.9 * high), abs=2)
    assert browser.each(".chart .drawing", "node.layout.yaxis.range[1]")[0] < 1
    browser.click("#reset")
    assert all(end >= 200 for end in browser.each(".chart .drawing", "node.layout.xaxis.range[1]"))

    for button in ("#runs tbody input", "#smooth", ".chart button"):
        browser.click(button)
    assert browser.each(".chart", lines) == [1, 1, 1]
    assert browser.each(".chart .drawing", "node.layout.yaxis.type") == ["log", "linear", "linear"]


def test_a_constant_can_be_read_off_its_axis(browser):
    report(write_log("a.log", steps(200, values={"lr": 0.001})))
    browser.open("r.html", height=2000)
    assert "0.001" in browser.each(".chart .ytick")


def test_text_from_a_log_stays_text_on_the_page_and_in_the_labels_of_charts(browser):
    first = steps(3, {LINK: 0.01}, lambda step: {"loss": step, MARKUP: math.nan, "a\0\ud800": 1})
    end = {"event": "end", "status": "failed", "error": MARKUP}
    facts = {"name": MARKUP, "args": {MARKUP: MARKUP}, "hardware": {LINK: LINK}}
    second = steps(3, {"data": None}, lambda step: {"loss": step, "acc": step}, first=2)
    report(write_log("a.log", first, end, **facts), write_log("b.log", second, name=LINK))
    browser.open("r.html", height=1400)
    assert browser.evaluate("document.title") == f"{MARKUP}, {LINK} · explog report"
    assert browser.each(".verdict h3") == browser.each("#runs .key") == [MARKUP, LINK]
    assert {MARKUP, r"a\x00\ud800"} < set(browser.each(".chart h3"))
    assert browser.each("#arguments tbody tr > *") == [MARKUP, f'"{MARKUP}"', "-"]
    assert browser.each(".ending")[0].endswith(MARKUP)
    hovered = {".chart": MARKUP, ".chart:nth-child(3)": LINK, ".phases": LINK}
    for card, text in hovered.items():
        browser.mouse(f"{card} .point", ("Moved", 0.5))
        wait_for(lambda card=card, text=text: text in "".join(browser.each(f"{card} .hoverlayer")))
        assert browser.each("main a, main b, main br") == []


def test_a_phone_fits_long_names_and_finds_any_of_many_metrics(browser):
    values = {f"{'long' * 40}{index}": 1e308 for index in range(30)}
    for rank in range(2):
        write_rank(
            rank,
            2,
            [values_at(1, **values, **{"sys/rss_bytes": 2.5e9})],
            name="n" * 200,
            args={"path": "p" * 900},
        )
    report("e.log", write_log("empty.log", []))
    browser.open("r.html", width=360, height=700)
    assert browser.evaluate("document.documentElement.scrollWidth") == 360
    assert browser.each("nav a") == [
        "Runs",
        "Curves",
        "Verdict",
        "Ranks",
        "Resources",
        "Arguments",
        "Setup",
    ]
    assert browser.each("#resources td") == ["2.5 GB"] * 3
    assert len(browser.each("#curves .chart")) == 12
    browser.click("#more")
    assert len(browser.each("#curves .chart")) == 30
    browser.click("#filter")
    browser.call("Input.insertText", text="LONG29")
    assert browser.each("#curves h3") == [f"{'long' * 40}29"]
    wait_for(lambda: len(browser.each("#curves .point")) == 1)


def write_sweep():
    """24 runs. The accuracy goes with the learning rate, and a little with the run's number."""
    for run, (lr, size, _) in enumerate(itertools.product((0.1, 0.01, 0.001), (8, 16), range(4))):
        peak = {0.1: 0.5, 0.01: 0.9, 0.001: 0.7}[lr] + run / 1000
        rows = steps(3, batch=size, values=lambda s, peak=peak: {"val_acc": peak * s / 3})
        write_log(f"r{run:02}.log", rows, args={"batch_size": size, "lr": lr, "epochs": 3})
    report(*sorted(Path().glob("*.log")))


def test_the_table_of_a_sweep_sorts_filters_colours_and_highlights_and_the_address_keeps_it(
    browser,
):
    def drawn(field="t.name"):
        return browser.each(".chart .drawing", f"node.data.map(t => {field})")[0][::-1]

    def listed():
        return browser.each("#runs tbody th")

    write_sweep()
    browser.open("r.html", height=800)
    heads = ["run", "best val_acc", "batch_size", "lr", "status"]
    assert browser.each("#runs thead button")[:5] == heads
    assert listed()[:4] == sorted(browser.each(".verdict h3"))[::-1] == ["r15", "r14", "r13", "r12"]
    assert len(drawn()) == 24
    assert browser.each("#legend .key") == ["0.001", "0.01", "0.1"]
    assert len(set(drawn("t.line.color"))) == 3
    assert browser.each("#results h3") == ["lr", "batch_size"]
    browser.select("#color", "run")
    assert len(set(drawn("t.line.color"))) == 24

    browser.select("#runs th:nth-child(4) select", "0.1")
    browser.click("#runs th:nth-child(2) button")
    browser.click("#runs tbody input")
    browser.select("#axis", "samples")
    assert listed() == [f"r0{run}" for run in range(8)]
    assert drawn() == listed()[1:]
    assert drawn("t.x")[::6] == [[8, 16, 24], [16, 32, 48]]
    browser.open("r.html", height=800, fragment=browser.evaluate("location.hash"))
    assert (drawn(), drawn("t.x")[0]) == ([f"r0{run}" for run in range(1, 8)], [8, 16, 24])

    browser.mouse("#runs tbody tr:nth-child(2)", ("Moved", 0.3))
    opacity = "getComputedStyle(node).opacity"
    assert browser.each(".chart:first-child .trace", opacity) == ["0.08"] * 6 + ["1"]
    browser.mouse("#results", ("Moved", 0))
    wait_for(lambda: browser.each("#results .point"))
    browser.mouse("#results .point", ("Moved", 0.5))
    assert wait_for(lambda: browser.each("#runs .lit th")) == ["r01"]
    dots = browser.each("#results .drawing", "node.data.map(t => t.y[0])")[0]
    assert dots == pytest.approx([0.5 + run / 1000 for run in range(1, 8)])


def test_a_phone_zooms_by_buttons_and_turns_and_the_page_prints_whole(browser):
    losses = {1: 0, 350: 1e4}
    rows = steps(600, values=lambda step: {"loss": losses.get(step, 10 ** (-step / 300))})
    report(*(write_log(f"{name}.log", rows, args={"x" * 40: name}) for name in "ab"))
    browser.open("r.html", width=800, height=360, phone=True)
    browser.resize(360, 800, phone=True)
    fits = "node.querySelector('svg').getBoundingClientRect().width <= node.clientWidth + 1"
    wait_for(lambda: browser.each(".chart .drawing", fits)[0])
    assert browser.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [360, 360]
    browser.evaluate("document.querySelector('#runs .scroll').scrollLeft = 300")
    assert 0 < browser.each("#runs tbody th", "node.getBoundingClientRect().left")[0] < 40

    browser.evaluate("document.querySelector('.chart button').click()")
    assert "at or below 0" in browser.each(".chart .note")[0]
    ticks = browser.each(".chart:first-child .ytick", "node.getBoundingClientRect().toJSON()")
    assert all(upper["bottom"] <= lower["top"] for lower, upper in itertools.pairwise(ticks))
    for button in ("nearer", "nearer", "earlier"):
        browser.evaluate(f"byId('{button}').click()")
    layout, data = browser.each(".chart .drawing", "[node.layout, node.data]")[0]
    assert layout["xaxis"]["range"] == pytest.approx([150, 300], abs=1)
    assert [len(trace["x"]) for trace in data] == [600, 600]  # Too few means are left to draw.

    browser.resize(1600, 900)
    record = "sizes = all('.drawing svg').map(svg => svg.getBoundingClientRect().right)"
    browser.evaluate(f"addEventListener('beforeprint', () => {record})")
    assert browser.pdf().startswith(b"%PDF")
    assert 600 < max(browser.evaluate("sizes")) <= 700
    assert browser.evaluate("document.querySelector('main').offsetWidth") == 1600
