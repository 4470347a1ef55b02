"""The page in a real browser, as a report has it. test_ui.py has what only the server adds."""

import itertools
import json
import math
import re
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
from click.testing import CliRunner

import explog as api
from explog.cli import ls
from explog.logging_core.analysis.units import figure
from explog.logging_core.log.paths import record_folder
from explog.logging_core.log.record import Source, add_sources, masked
from support import explog, write
from support.page import LINK, MARKUP, report, write_columns
from support.synthetic import FINISHED, steps, values_at, write_log, write_rank

FAILED = {"event": "end", "status": "failed", "exit_code": 1, "error": "KeyError: 'x'"}
TEXT = "node.innerText.replace(/\\s+/g, ' ').trim()"
NAMES = "#runs tbody a.run"
MEANS = "[...document.querySelectorAll('.group .mean')].map(node => node.textContent)"
# The text of a name that no part of the page cuts off or covers with an ellipsis.
WHOLE_PARTS = """[...node.children].map(part => part.scrollWidth <= part.clientWidth
    && part.getBoundingClientRect().right <= node.getBoundingClientRect().right + 1
    ? part.textContent : '…').join('')"""


@pytest.fixture
def browser(chromium):
    """A browser whose page must raise no error, and ask for nothing but itself."""
    yield chromium
    assert chromium.events("Runtime.exceptionThrown", "Log.entryAdded") == []
    asked = {event["request"]["url"] for event in chromium.events("Network.requestWillBeSent")}
    assert {url.partition("#")[0] for url in asked if not url.startswith("data:")} == {
        Path("r.html").resolve().as_uri()
    }


def show(browser, **choices):
    browser.evaluate(f"location.hash = {json.dumps(urlencode(choices, doseq=True))}")
    browser.settle()


def chart(title):
    return f"[aria-label={json.dumps(title)}]"


def plot(browser, title, expression="node.plot"):
    return browser.each(f"{chart(title)} chart-plot", expression)[0]


def marks(browser, title, kind="line"):
    """Return a chart's marks of one kind, without the faint lines."""
    return [m for m in plot(browser, title)["marks"] if m["kind"] == kind and m.get("width") != 1]


def write_sweep(**endings):
    """24 runs. The accuracy goes with the learning rate, and a little with the run's number."""
    grid = itertools.product((0.1, 0.01, 0.001), (8, 16), range(4))
    for run, (lr, size, seed) in enumerate(grid):
        peak = {0.1: 0.5, 0.01: 0.9, 0.001: 0.7}[lr] + run / 1000

        def values(step, peak=peak, run=run):
            return {
                "val_acc": peak * step / 3,
                "val_loss": 1 + (step + run) % 3 + run * 7 % 24 / 99,
            }

        args = {"batch_size": size, "optimizer": {"lr": lr}, "seed": seed, "epochs": 3}
        args |= {"amp": run % 2 == 0, "model": f"res net{run % 3}", "sizes": [run % 2, 5]}
        facts = {"args": args, "start_time": 1000 + run, "tags": ["best", "x"][: run % 3]}
        end = endings.get(f"r{run:02}", FINISHED)
        write_log(f"r{run:02}.log", steps(3, batch=size, values=values), end, **facts)


def test_one_run_opens_with_its_verdict_the_evidence_and_the_key_figures(browser):
    report(write_log("e.log", steps(50, {"data": 0.102})))
    browser.open("r.html")
    (text,) = browser.each(".verdict", TEXT)
    assert browser.each(".title > *", TEXT) == ["e", "finished"]
    assert text.index("data") < text.index(" Seen ") < text.index(" Try ")
    assert "Gain up to 2.0x as fast" in text
    assert "steps 50 samples 1,600 wall time 10.0 s steady samples/s 160 " in text
    assert "median step 200 ms" in text
    browser.click(".sections button:nth-child(3)")
    assert browser.evaluate("document.activeElement.id") == "phases"
    assert len(browser.each(".phases chart-plot", "node.plot.marks")[0]) == 5


def test_a_failed_run_says_how_it_ended_and_what_was_damaged(browser):
    report(write_log("e.log", [*steps(3), b"1,2\n"], FAILED | {"traceback": "Trace\n  back"}))
    browser.open("r.html")
    assert browser.each(".ending p")[0].endswith("after step 3: KeyError: 'x'")
    assert browser.each(".ending pre") == ["Trace\n  back"]
    assert "Left out 1 damaged line" in browser.each(".verdict", TEXT)[0]


def test_a_finding_shows_its_line_of_code_and_a_finished_run_with_one_is_not_green(browser):
    place = {"file": "train.py", "line": 2, "function": "main"}
    stall = {"event": "stall", "step": 21, "seconds": 900, "elapsed": 902, "phase": "data"}
    log = write_log("e.log", [*steps(20), stall | {"location": place}], experiment_id="e_1")
    (store := record_folder(log, "e_1")).mkdir(parents=True)
    add_sources(store, [masked(Source("train.py"), b"def main():\n    wait('<b>')\n")])
    report(log)
    browser.open("r.html")
    assert browser.each(".finding .code") == ["train.py:2 in main\nwait('<b>')"]
    assert browser.each(".title .badge.bad") == ["stalled"]


def test_a_profiled_run_has_its_layers_on_the_page(browser):
    layer = {"name": "head", "type": "Linear", "forward": 0.01, "backward": 0.03}
    profile = {"steps": 2, "layers": [layer], "layer_types": {"Linear": 0.04}}
    profile |= {"clock": "host", "flops_per_step": 1e9, "flops_missing": [], "trace": None}
    report(write_log("a.log", steps(3)), write_log("b.log", steps(3), profile=profile))
    browser.open("r.html", fragment="#tab=compare")
    assert "head Linear 100.0% 10.0 ms 30.0 ms" in browser.each(".profile tr", TEXT)
    assert browser.each(".profile h3") == ["b"]


def test_many_ranks_are_one_run_with_a_short_table_that_leads_with_the_odd_ones(browser):
    for rank in range(20):
        times = {"forward": 0.08} if rank == 13 else {"backward": 0.11}
        write_rank(rank, 20, steps(10 if rank == 7 else 30, times))
    report(*sorted(Path().glob("*.log")))
    browser.open("r.html")
    rows = browser.each("#ranks tr", TEXT)
    assert (len(rows), browser.each("#runs")) == (9, [])
    assert rows[1] == "median 2.00 ms 98.0 ms 50.0 ms 30 960 20 ranks"
    assert rows[2].endswith(" 10 320 finished node7")
    assert rows[3] == "13 2.00 ms 148 ms 0 s 30 960 finished node13"


def test_the_settings_that_differ_among_the_drawn_runs_come_first_and_are_marked(browser):
    same = {"epochs": 3, "limit": math.nan}
    given = {"adam": {"lr": 0.1, "eps": 1}, "seed": 1, "amp": 1}
    changed = {"adam": {"lr": 0.2, "eps": 1.0}, "seed": "1", "amp": True, "x": 0}
    first = write_log("a.log", steps(1), args=same | given)
    third = write_log("c.log", [], args={"epochs": 4})
    report(first, write_log("b.log", [], args=same | changed), third)
    browser.open("r.html", fragment="#tab=compare&sort=name&same=1&hide=c.log")
    differing = ["adam.lr 0.1 0.2", 'seed 1 "1"', "amp 1 true", "x - 0"]
    rest = ["epochs 3 3", "limit NaN NaN", "adam.eps 1 1.0"]
    assert browser.each("#config tbody tr", TEXT) == [*differing, *rest]
    assert browser.each("#config .differs", TEXT) == differing
    browser.click("[aria-label='Draw c']")
    assert browser.each("#config .differs", TEXT)[0] == "epochs 3 3 4"


def test_two_runs_have_the_diff_of_their_code_and_each_its_output_and_command(browser):
    for name, factor in (("a", 1), ("b", 2)):
        write("train.py", f"import explog\nexplog.log(loss={factor})\nprint('<b>done')\n")
        explog("run", "train.py", "--name", name)
    for path in (*Path().glob("*.log"), *Path(".explog").glob("runs/*/output.txt")):
        path.chmod(0o644)
    report(".")
    browser.open("r.html", fragment="#tab=compare")
    assert browser.each(".diff .removed, .diff .added", TEXT) == [
        "-explog.log(loss=1)",
        "+explog.log(loss=2)",
    ]
    browser.click("#config ~ section a.run")
    assert browser.each(".output pre") == ["<b>done"]
    assert browser.each(".command pre")[0].endswith("&& explog run train.py")


def test_the_losses_of_different_tools_share_their_charts_and_a_repeat_gets_none(browser):
    ours = {"loss": 1, "printed/loss": 1, "printed/val_loss": 2, "value_loss": 3}
    Path("history.csv").write_text("step,train_loss,eval_loss\n1,0.5,0.7\n")
    report(write_log("e.log", [values_at(1, **ours)]), "history.csv")
    browser.open("r.html")
    assert browser.each(".chart h3") == ["Validation loss", "Training loss", "value_loss"]
    assert sorted(mark["y"] for mark in marks(browser, "Training loss")) == [[0.5], [1]]
    browser.type("#charts", "train loss")
    assert browser.each(".chart h3") == ["Training loss"]
    browser.type("#charts", "accuracy")
    assert browser.each("main .empty h2") == ["No chart matches"]


def test_curves_are_overlaid_zoom_together_and_answer_to_their_buttons(browser):
    losses = {100: math.nan, 101: 9.0, 102: math.inf}
    first = write_log("a.log", steps(200, values=lambda s: {"loss": losses.get(s, 1 / s)}))
    short = write_log("b.log", steps(50, values={"loss": 0.5, "acc": 0.25}))
    report(first, short)
    browser.open("r.html", height=1400, fragment="#sort=name")
    assert browser.each(".chart h3") == ["loss", "acc", "Throughput, samples/s", "Step time"]
    assert browser.each(".chart tbody td")[:6] == ["0.005", "0.005", "9", "0.5", "0.5", "0.5"]
    # Two crosses, and a dot for the spike between them, which no line reaches.
    assert [m["x"] for m in marks(browser, "loss", "signs") if m["sign"] == "✕"] == [[100, 102]]
    assert [m["y"] for m in marks(browser, "loss", "dots")] == [[9]]

    browser.mouse(".u-over", ("Moved", 0.6), ("Pressed", 0.6), ("Moved", 0.9), ("Released", 0.9))
    ranges = browser.each(".chart chart-plot", "node.plot.x.range")
    assert ranges[0] == ranges[2] == ranges[3] == pytest.approx([120, 180], abs=2)
    assert plot(browser, "loss")["y"]["range"][1] < 0.01
    assert ranges[1] == [1, 50] and "whole curve" in browser.each(f"{chart('acc')} .notes")[0]
    browser.click("#reset")
    assert plot(browser, "loss")["x"]["range"] == [1, 200]
    browser.evaluate("history.back()")
    browser.settle()
    assert plot(browser, "loss")["x"]["range"] == ranges[0]

    show(browser, sort="name")
    browser.click("[aria-label='Draw b']")
    browser.select("#smooth", "0")
    browser.click(".chart [title^='A log']")
    assert browser.each(".chart chart-plot", "node.plot.y.isLog") == [True, False, False]
    assert [m["y"][:2] for m in plot(browser, "loss")["marks"] if m["kind"] == "line"] == [[1, 0.5]]
    assert {"0.01", "0.1"} <= set(plot(browser, "loss", "node.labels.y"))


def test_smoothed_throughput_is_samples_over_time_and_not_a_mean_of_rates(browser):
    report(write_log("e.log", steps(200, lambda step: {"other": 0.003 + 0.8 * (step % 2)})))
    browser.open("r.html", height=1400)
    (line,) = marks(browser, "Throughput, samples/s")
    assert line["y"][10:190] == pytest.approx([64] * 180)


def test_runs_that_blew_up_are_seen_at_once_and_leave_the_others_readable(browser):
    def values(step, run):
        loss = (1 + 2 / step**0.5) * (1 + math.sin(step) / 50)
        if run >= 8 and step > 50:
            loss = loss * 2 ** (step - 50) if step < 150 else math.nan
        return {"loss": loss, "lr": 3 if run >= 8 else 0.1, "epoch": step // 10}

    for run in range(12):
        rows = steps(200, values=lambda step, run=run: values(step, run))
        write_log(f"r{run:02}.log", rows, FAILED if run == 11 else FINISHED)
    report(".")
    browser.open("r.html", height=720)
    assert browser.each(".trouble a") == ["r08", "r09", "r10", "r11"]
    assert browser.each(".trouble", "node.getBoundingClientRect().bottom")[0] < 300
    assert browser.each("#runs .badge.bad") == ["NaN", "NaN", "NaN", "failed"]
    assert plot(browser, "loss")["y"]["range"] == pytest.approx([1, 3.2], abs=0.2)
    assert browser.each(f"{chart('loss')} .notes p") == [
        "▲ Off the axis: r08 and 3 more",
        "✕ NaN or infinite: r08 and 3 more",
    ]
    assert plot(browser, "lr")["y"]["range"][1] > 3
    browser.click(".chart [title^='Fit']")
    assert plot(browser, "loss")["y"]["range"][1] > 1e29
    show(browser, tab="run", run="r08.log")
    assert plot(browser, "loss")["y"]["range"][1] < 10
    browser.mouse(chart("epoch"), ("Moved", 0))
    assert plot(browser, "epoch")["y"]["range"][1] > 20


def test_a_constant_and_a_single_reading_can_be_read_off_their_axes(browser):
    rows = steps(5000, values=lambda s: {"lr": 0.03} | {"sys/rss_bytes": 4.1e8 if s == 9 else None})
    report(write_log("a.log", rows))
    browser.open("r.html", height=2000)
    assert "0.03" in (labels := plot(browser, "lr", "node.labels.y"))
    assert max(map(len, labels)) <= 5
    assert {y for mark in marks(browser, "lr") for y in mark["y"]} == {0.03}
    labels = plot(browser, "sys/rss_bytes", "node.labels.y")
    assert "400 MB" in labels and len(set(labels)) == len(labels)


def test_a_thinned_curve_keeps_its_spike_and_says_so_when_zoomed(browser):
    loss = np.random.default_rng(0).uniform(1, 2, 50_000)
    loss[[12_344, 30_000]] = 7, math.nan
    report(write_columns("e.log", 50_000, {"loss": loss}))
    browser.open("r.html", fragment="#zoom=10000~40000")
    faint = plot(browser, "loss")["marks"][0]
    assert faint["y"][faint["x"].index(12_345)] == 7 and len(faint["x"]) < 3000
    assert [m["x"] for m in marks(browser, "loss", "signs") if m["sign"] == "✕"] == [[30_001]]
    assert "Thinned" in browser.each(f"{chart('loss')} .notes")[0]


def test_any_logged_value_can_be_on_x(browser):
    def values(step):
        return {"loss": 1 / step} | (
            {"epoch": step // 4, "val_acc": step / 12} if step % 4 == 0 else {}
        )

    report(
        write_log("a.log", steps(12, values=values)),
        write_log("b.log", steps(3, values={"loss": 1})),
    )
    browser.open("r.html")
    browser.select("[aria-label='The x axis']", "epoch")
    assert [mark["x"] for mark in marks(browser, "val_acc")] == [[1, 2, 3]]
    assert [mark["x"][:3] for mark in marks(browser, "loss")] == [[1, 1.25, 1.5]]
    assert browser.each(f"{chart('loss')} .notes") == ["Not drawn: 1 without epoch."]
    browser.select("[aria-label='The x axis']", "time")
    assert marks(browser, "val_acc")[0]["x"] == pytest.approx([0.4, 0.8, 1.2])


def test_text_from_a_log_stays_text_on_the_page_and_in_the_tips_of_charts(browser):
    first = steps(3, {LINK: 0.01}, lambda step: {"loss": step, MARKUP: math.nan, "a\0\ud800": 1})
    facts = {"name": MARKUP, "args": {MARKUP: MARKUP, "__proto__": 10**30}, "tags": [LINK]}
    facts |= {"hardware": {LINK: "\ud800"}, "note": MARKUP}
    second = steps(3, {"data": None}, lambda step: {"loss": step, "constructor": step}, first=2)
    end = FAILED | {"error": MARKUP, "traceback": f"{LINK}\x1b[2J\ud800"}
    report(write_log("a.log", first, end, **facts), write_log("b.log", second, name=LINK))
    browser.open("r.html", height=1400, fragment="#sort=name")
    assert browser.evaluate("document.title") == f"{MARKUP}, {LINK} · explog report"
    assert browser.each(NAMES) == [MARKUP, LINK]
    assert {MARKUP, r"a\x00\ud800", "constructor"} < set(browser.each(".chart h3"))
    browser.mouse(".u-over", ("Moved", 0.5))
    assert sorted(browser.each("#tip tbody th")) == [MARKUP, LINK]
    for tab in ("curves", "table", "results", "media", "compare", "run"):
        show(browser, tab=tab, run="a.log", sort="name")
        assert browser.evaluate("document.querySelector('[onclick], br, main b, #tip b')") is None
    assert browser.each("#config dl > div > *")[:2] == [MARKUP, f'"{MARKUP}"']
    assert browser.each(".ending > *")[0].endswith(MARKUP)
    assert browser.each(".title .annotations > *") == [LINK, MARKUP]
    browser.mouse(".phases .u-over", ("Moved", 0.5))
    assert LINK in browser.each("#tip tbody th")


def test_the_table_of_a_sweep_sorts_filters_colours_and_highlights_and_the_address_keeps_it(
    browser,
):
    def drawn(field="id"):
        return [mark[field] for mark in marks(browser, "val_acc")][::-1]

    write_sweep()
    report(".")
    browser.open("r.html", width=1800)
    assert browser.each("#runs thead button")[:4] == ["run", "status", "best val_acc", "batch_size"]
    assert browser.each(NAMES)[:4] == ["r15", "r14", "r13", "r12"]
    assert browser.each(".legend > span") == ["0.001", "0.01", "0.1"]
    assert (len(drawn()), len(set(drawn("ink")))) == (24, 3)

    browser.select("[aria-label='Filter by lr']", "optimizer.lr=0.1")
    assert (len(set(drawn("ink"))), browser.each(".legend")) == (8, [])
    inks = dict(zip(drawn(), drawn("ink"), strict=True))
    browser.click("#runs th:nth-child(3) button")
    browser.click("#runs tbody input")
    browser.select("[aria-label='The x axis']", "samples")
    assert browser.each(NAMES) == [f"r0{run}" for run in range(8)]
    assert drawn("ink") == [inks[f"r0{run}.log"] for run in range(1, 8)]
    assert drawn("x")[::6] == [[8, 16, 24], [16, 32, 48]]
    browser.open("r.html", width=1800, fragment=browser.evaluate("location.hash"))
    assert (drawn(), drawn("x")[0]) == ([f"r0{run}.log" for run in range(1, 8)], [8, 16, 24])

    picture = "node.querySelector('canvas').toDataURL()"
    before = plot(browser, "val_acc", picture)
    browser.mouse("#runs tbody tr:nth-child(2) td", ("Moved", 0.3))
    assert plot(browser, "val_acc", picture) != before
    browser.evaluate("document.querySelector('#runs tbody input').focus()")
    browser.press("ArrowDown")
    browser.press("ArrowDown")
    assert browser.each("#runs .lit a") == ["r02"]
    browser.press(" ")
    assert "r02.log" not in drawn()

    browser.click(".tabs a:nth-child(3)")
    assert "lr" not in browser.each(".result h3")
    dots = marks(browser, "best val_acc by seed", "dots")[::-1]
    assert [dot["y"][0] for dot in dots] == pytest.approx([0.5 + run / 1000 for run in range(8)])
    show(browser, tab="results")
    assert browser.each(".result h3")[0] == "lr"
    browser.press("/")
    browser.call("Input.insertText", text="nothing like it")
    browser.settle()
    assert browser.each(".nothing")[0].startswith("No run matches.")


def test_search_sort_and_groups_agree_with_ls(browser):
    def listed(*options):
        result = CliRunner().invoke(ls.command, ["--json", *options], catch_exceptions=False)
        return json.loads(result.stdout)

    write_sweep(r15=FAILED)
    args = {"batch_size": 8, "optimizer": {"lr": "0.1"}, "seed": 0, "epochs": 3}
    args |= {"amp": True, "model": "res net0", "sizes": [0, 5]}  # It repeats r00.
    write_log("again.log", steps(2, values={"val_acc": 0.1}), args=args, start_time=2000)
    write_log("other.log", steps(1), args={"limit": math.nan}, start_time=3000)
    # The same run twice, of which the fuller log counts.
    for name, count in (("backup", 1), ("full", 2)):
        rows = steps(count, values={"val_acc": count / 5})
        write_log(f"{name}.log", rows, args=args | {"seed": 9}, start_time=2500)
    report(".")
    browser.open("r.html", height=1400)
    conditions = ["lr<0.1", "lr = 1e-1", "optimizer.lr!=0.01", "batch-size>=16", "amp=true"]
    conditions += ["model='res net1'", "model=*t[12]", "model=none", "sizes=1", "sizes=[0,5]"]
    conditions += ["tag=best", "tags!=x", "status=failed", "name=r?1*", "val_acc>0.7", "acc<=0.5"]
    conditions += ["epochs=3", "limit=nan", "age>1d", "steps=2", "args.seed=0", "amp!=False"]
    conditions += ["seed<=inf", "seed>-1", "lr=.1", "sizes!=0", "limit=none", "loss!=1", "age<1e9d"]
    for condition in conditions:
        show(browser, q=condition, sort="age")
        names = [run["name"] for run in listed("--where", condition)]
        assert names and browser.each(NAMES) == names, condition
    keys = ["name", "steps", "throughput", "args.optimizer.lr", "args.model", "status"]
    for key, reverse in itertools.product([*keys, "metrics.val_acc", "metrics.val_loss"], ("", 1)):
        show(browser, sort=key, reverse=reverse)
        names = [run["name"] for run in listed("--sort", key, *["-r"] * bool(reverse))]
        assert browser.each(NAMES) == names, key

    for query in ("colour=red", "lr>high", "seed=high", "name=*[z-a]"):
        show(browser, q=query, group="args.epochs", color="args.epochs")
        assert browser.each(NAMES) == [] and "No run matches" not in browser.each(".nothing")[0]

    for key, condition in itertools.product(
        ("seed", "model", "sizes", "amp", "optimizer.lr"), ("name!=again", "tag=best", "epochs=3")
    ):
        show(browser, group=f"args.{key}", q=condition)
        groups = listed("--group-by", key, "--where", condition)
        figures = ((figure(g["mean"]), figure(g["stdev"])) for g in groups)
        means = [f"{mean} ± {stdev}".removesuffix(" ± -") for mean, stdev in figures]
        assert browser.evaluate(MEANS) == means, (key, condition)
    assert browser.each(".group .note") == ["7 of 8 runs", "8 runs", "9 of 11 runs"]
    best, band = marks(browser, "val_acc")[-1], marks(browser, "val_acc", "band")[-1]
    assert best["y"][-1] == pytest.approx(groups[0]["mean"])
    assert band["high"][-1] == pytest.approx(groups[0]["mean"] + groups[0]["stdev"])


def test_a_group_pools_a_value_that_each_run_logged_once_whatever_its_step(browser):
    for seed, (step, score) in enumerate([(2, 0.9), (5, 0.8), (9, 0.4)]):
        rows = [*steps(10), values_at(step, test_acc=score)]
        write_log(f"r{seed}.log", rows, args={"lr": 0.1, "seed": seed})
    write_log("other.log", steps(10), args={"lr": 0.2, "seed": 0})
    report(".")
    for zoom in ("", "1~6", "3~4"):
        browser.open("r.html", fragment=f"#group=args.lr&zoom={zoom}")
        [mean] = marks(browser, "test_acc")
        low, high = plot(browser, "test_acc")["x"]["range"]
        assert (mean["x"], mean["y"]) == ([9], [pytest.approx(0.7)]) and low <= 9 <= high


def test_a_groups_mean_has_the_digits_that_ls_prints(browser):
    scores = [(0.875, 0.9375), (0.9, 0.9125), (1e-5, 2e-5), (1000, 1001), (0.12, 0.1269)]
    for size, pair in enumerate(scores):
        for seed, score in enumerate(pair):
            rows = steps(1, values={"val_score": score})
            write_log(f"r{size}{seed}.log", rows, args={"size": size, "seed": seed})
    report(".")
    browser.open("r.html", fragment="#group=args.size")
    printed = CliRunner().invoke(ls.command, ["--group-by", "size"]).stdout.splitlines()[2:7]
    assert browser.evaluate(MEANS) == [" ± ".join(line.split()[2:4]) for line in printed]


@pytest.mark.parametrize("width", [1280, 360])
def test_what_tells_long_names_apart_stays_visible_wherever_it_stands(browser, width):
    title = "gradients/encoder.layers.{}.self_attention.output_projection.weight"
    for lr, seed in itertools.product((0.1, 0.01), (1, 12)):
        name = f"resnet50_imagenet_lr{lr}_cosine_warmup_seed{seed}_mixup_cutmix_final"
        rows = steps(2, values={title.format(layer): 1 for layer in (3, 11)})
        write_log(f"{lr}-{seed}.log", rows, name=name)
    report(".", write_log("unrelated.log", []))
    browser.open("r.html", width=width, height=1600, phone=width < 400, fragment="#sort=name")
    for place in (NAMES, ".charts:first-of-type .chart:first-child .figures"):
        names = browser.each(f"{place} .name", WHOLE_PARTS)[:4]
        assert all("…" in name for name in names)
        assert [re.findall(r"lr[\d.]+|seed\d+", name) for name in names] == [
            [f"lr{lr}", f"seed{seed}"] for lr in (0.01, 0.1) for seed in (1, 12)
        ]
    titles = browser.each(".chart h3 .name", WHOLE_PARTS)[:2]
    assert sorted(re.search(r"\d+", title)[0] for title in titles) == ["11", "3"]


def test_an_address_has_the_same_colours_however_it_was_reached(browser):
    def inks():
        return browser.each(NAMES, "node.firstChild.style.cssText")

    for run in range(30):
        write_log(f"r{run:02}.log", steps(2), args={"lr": run % 3}, start_time=run + 1)
    report(".")
    browser.open("r.html", height=1400, fragment="#color=name")
    views = [{"q": "name=r*5"}, {"q": "lr=0"}, {"q": "lr>0", "color": "args.lr"}]
    for view, count in zip(views, (3, 10, 2), strict=True):
        show(browser, **{"color": "name"} | view)
        before = inks()
        browser.open("r.html", height=1400, fragment=browser.evaluate("location.hash"))
        assert inks() == before and len(set(before)) == count


def test_paths_get_no_chart_and_another_scripts_settings_no_columns(browser):
    for name, lr in (("a", 0.1), ("b", 0.2), ("c", 0.3)):
        args = {"lr": lr, "out_dir": f"run{lr}", "weights": f"/ckpt/{name}.pt"}
        args |= {"model": f"org/net{lr}", "epochs": 3, "wd": 0, "amp": True}
        args |= {"ema": True} if name == "c" else {}
        write_log(f"{name}.log", steps(2, values={"val_acc": lr}), args=args)
    write_log("gan.log", steps(2, values={"val_fid": 9}), args={"z": 1, "beta": 2, "gp": 3})
    report(".")
    browser.open("r.html", fragment="#tab=results&q=lr>0")
    assert sorted(browser.each(".result h3")) == ["ema", "lr", "model"]
    show(browser, tab="table")
    heads = set(browser.each("#runs thead button"))
    assert {"lr", "ema", "best val_fid"} < heads and heads.isdisjoint(["z", "gp", "epochs", "amp"])
    show(browser, tab="table", q="lr>0")
    assert set(browser.each("#runs thead button")) == heads - {"best val_fid"}


def test_of_hundreds_of_runs_only_the_rows_in_view_are_on_the_page(browser):
    for run in range(150):
        write_log(f"r{run:03}.log", [values_at(1, loss=run)])
    report(".")
    browser.open("r.html", height=600)
    assert len(browser.each(NAMES)) < 50 and len(marks(browser, "loss")) == 24
    browser.evaluate("document.querySelector('.rows').scrollTop = 1e6")
    browser.settle()
    assert browser.each(NAMES)[-1] == "r149"
    browser.evaluate("document.querySelector('[aria-label=\"Draw r149\"]').focus()")
    for _ in range(20):
        browser.press("ArrowUp")
    edge = browser.each("#runs thead th", "node.getBoundingClientRect().bottom")[0]
    ((label, top),) = browser.each(":focus", "[node.ariaLabel, node.getBoundingClientRect().top]")
    assert label == "Draw r129" and top > edge


def test_media_stand_side_by_side_and_a_slider_picks_the_step(browser):
    for name, last in (("a", 30), ("b", 20)):
        with api.ModelTrainerLog(name, {}, filename=f"{name}.log") as log:
            for step in range(10, last + 1, 10):
                media = {"samples": api.Image(np.zeros((8, step)), caption=f"{LINK} {step}")}
                media |= {"story": api.Text(f"{MARKUP}\n{step}"), "w": api.Histogram([0, step])}
                log.log(step, step, media | {"answers": api.Table(["q", LINK], [[step, MARKUP]])})
    report(".")
    browser.open("r.html", height=2600, fragment="#tab=media&sort=name")
    assert browser.each(".image img", "node.naturalWidth") == [30, 20]
    assert browser.each(".image figure .note") == ["step 20"]
    assert browser.each(".text pre") == [f"{MARKUP}\n30", f"{MARKUP}\n20"]
    assert browser.each(".table tr", TEXT)[:2] == [f"q {LINK}", f"30 {MARKUP}"]
    bars = browser.each(".histogram chart-plot", "node.plot.marks[0]")
    assert [(sum(own["high"]), own["to"][-1]) for own in bars] == [(2, 30), (2, 20)]
    browser.select(".image input[type=range]", "0")
    browser.open("r.html", height=2600, fragment=browser.evaluate("location.hash"))
    assert browser.each(".image figcaption") == [f"{LINK} 10"] * 2
    assert browser.each(".image output") == ["step 10"]


def test_a_phone_fits_long_names_and_finds_any_of_many_metrics(browser):
    values = {f"{'long' * 40}{index}": 1e308 for index in range(30)}
    rows = [values_at(1, **values, **{"sys/rss_bytes": 2.5e9})]
    for rank in range(2):
        write_rank(rank, 2, rows, name=f"{'n' * 200}-end", args={"path": "p" * 900})
    report("e.log", write_log("empty.log", []))
    browser.open("r.html", width=360, height=700, phone=True)
    for tab in ("table", "results", "media", "compare", "run", "curves"):
        show(browser, tab=tab, run="e.log", sort="name")
        assert browser.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [360, 360]
    end = "[node.textContent, node.getBoundingClientRect().right]"
    text, right = browser.each(f"{NAMES} .name > :last-child", end)[0]
    assert text.endswith("-end") and right <= browser.each(NAMES, end)[0][1] < 200
    assert len(browser.each(".charts:first-of-type .chart")) == 12
    browser.click(".more")
    assert len(browser.each(".charts:first-of-type .chart")) == 30
    assert len(browser.each("chart-plot")) < 10
    browser.type("#charts", "LONG29")
    assert browser.each(".chart h3") == [f"{'long' * 40}29"]
    browser.type("#charts", "rss")
    assert browser.each(".chart td") == ["2.5 GB"] * 3


def test_a_phone_zooms_by_buttons_and_turns_and_the_page_prints_whole(browser):
    losses = {1: 0, 350: 1e4}
    rows = steps(600, values=lambda step: {"loss": losses.get(step, 10 ** (-step / 300))})
    report(*(write_log(f"{name}.log", rows, args={"x" * 40: name}) for name in "ab"))
    browser.open("r.html", width=800, height=360, phone=True, fragment="#theme=dark")
    browser.resize(360, 800, phone=True)
    browser.settle()
    assert plot(browser, "loss", "node.querySelector('canvas').clientWidth <= node.clientWidth")
    assert browser.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [360, 360]
    browser.evaluate("document.querySelector('.rows').scrollLeft = 300")
    assert browser.each("#runs tbody th", "node.getBoundingClientRect().left")[0] == 0

    for button in (".chart [title^=A]", "#nearer", "#nearer", "#earlier"):
        browser.evaluate(f"document.querySelector('{button}').click()")
        browser.settle()
        assert button[0] == "#" or "at or below 0" in browser.each(".chart .notes")[0]
    assert plot(browser, "loss")["x"]["range"] == pytest.approx([150, 300], abs=1)

    browser.resize(1600, 300)
    state = "[...document.querySelectorAll('.chart')].map(card => card.querySelector('canvas')"
    record = f"sizes = {state}.getBoundingClientRect().right)"
    browser.evaluate(f"addEventListener('beforeprint', () => {record})")
    assert browser.pdf().startswith(b"%PDF")
    assert 600 < max(browser.evaluate("sizes")) <= 700
    assert browser.evaluate("document.body.offsetWidth") == 1600
