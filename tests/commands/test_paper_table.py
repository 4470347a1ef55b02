"""From a sweep to the table of a paper: what is pooled, and how it is printed."""

import csv
import io
import itertools
import json
import statistics
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

import explog
from explog.cli.main import cli
from explog.logging_core.log.locks import writer_lock
from support import EXPLOG, execute, write
from support.synthetic import steps, write_log

PAPER = ("--group-by", "model,lr", "--sort", "val_acc", "--show", "test_acc")
NAMES = [
    *(r"\input{nowhere}", "50% & #1_a^2 $x$ ~{", "[0.5]", "*a* `b` <i>c</i> |", "a--b ''c'' !`"),
    *('say "hi", twice', "=HYPERLINK(1)", "^^M\\end{tabular}", "two\nlines", "[x](y) _z_ &amp;"),
    "résnet-β 中 🙂",
]
_clock = itertools.count(1000)


def ls(*arguments):
    return CliRunner().invoke(cli, ["ls", *arguments], catch_exceptions=False)


def lines(*arguments):
    return [" ".join(line.split()) for line in ls(*arguments).stdout.splitlines()]


def table(*arguments):
    return list(csv.DictReader(io.StringIO(ls(*arguments, "--format=csv").stdout)))


def run(name, val, test=0.5, status="finished", facts=None, **args):
    """Write a run that is best at step 2 of 3, and whose test score is highest at step 3."""
    curve = {1: (0.1, 0.1), 2: (val, test), 3: (0.2, 0.99)}

    def values(step):
        return {"loss": 1 + val / step, "val_acc": curve[step][0], "test_acc": curve[step][1]}

    end = status and {"event": "end", "status": status}
    facts = {"args": args, "start_time": next(_clock), **(facts or {})}
    write_log(f"{name}.log", steps(3, values=values), end=end, **facts)


@pytest.fixture
def sweep():
    """The model that is better on the validation set is the worse one on the test set."""
    for seed, noise in enumerate((0, 0.01, 0.05)):
        run(f"wide{seed}", 0.8 + noise, 0.7 + noise, model="wide", lr=0.1, seed=seed)
        run(f"deep{seed}", 0.6 + noise, 0.75 + 2 * noise, model="deep", lr=0.1, seed=seed)


def test_the_table_has_the_test_scores_of_the_best_validation_steps(sweep):
    wide, deep = table(*PAPER)
    assert (wide["model"], wide["lr"], wide["n"], wide["test_acc_count"]) == ("wide", "0.1", *"33")
    for row, scores in (wide, [0.7, 0.71, 0.75]), (deep, [0.75, 0.77, 0.85]):
        assert float(row["test_acc_mean"]) == pytest.approx(statistics.mean(scores))
        assert float(row["test_acc_stdev"]) == pytest.approx(statistics.stdev(scores))
    assert lines(*PAPER)[:3] == [
        "model lr best val_acc test_acc n",
        "wide 0.1 0.820 ± 0.026 0.720 ± 0.026 3",
        "deep 0.1 0.620 ± 0.026 0.790 ± 0.053 3",
    ]
    assert r"wide & 0.1 & 0.820 $\pm$ 0.026 & 0.720 $\pm$ 0.026 & 3 \\" in lines(
        *PAPER, "--format=latex"
    )


def test_groups_are_ordered_by_a_test_score_only_if_that_is_asked(sweep):
    assert [row["model"] for row in table("--group-by=model", "--show=test_acc")] == [
        "wide",
        "deep",
    ]
    assert [row["model"] for row in table("--group-by=model", "--sort=test_acc")] == [
        "deep",
        "wide",
    ]


def test_runs_that_did_not_finish_or_were_replaced_are_in_no_mean_and_no_ranking(sweep):
    args = {"model": "deep", "lr": 0.1}
    run("crashed", 0.97, status="failed", seed=3, **args)
    run("cut", 0.96, status=None, seed=4, **args)
    (lock := writer_lock(Path("live.log"))).acquire()
    run("live", 0.95, status=None, seed=5, **args)
    run("deep0_1", 0.98, facts={"name": "deep0", "experiment_id": "deep0_1"}, seed=6, **args)
    result = ls(*PAPER, "--format=markdown")
    assert "0.620 ± 0.026" in result.stdout
    assert "Left out 4 runs: 1 failed, 1 incomplete, 1 replaced, 1 running (" in result.stderr
    *ranking, last = lines("--sort=val_acc")[1:]
    assert [line.split()[1] for line in ranking] == [
        *["finished"] * 6,
        *("replaced", "failed", "incomplete", "running"),
    ]
    assert last.startswith("Not ranked, and listed last: 1 failed, ")
    assert table(*PAPER, "--all")[1]["n"] == "7"
    assert table("--sort=val_acc", "--all")[0]["log"] == "deep0_1.log"
    Path("deep0.log").unlink()
    assert table("--sort=val_acc")[0]["log"] == "deep0_1.log"
    lock.release()


def test_a_run_that_is_named_by_its_script_is_not_replaced_by_one_of_that_name():
    facts = {"name": "train", "experiment_id": "train_1", "command": ["python", "src/train.py"]}
    run("train_1", 0.9, facts=facts)
    run("train", 0.8)
    assert [row["status"] for row in table()] == ["finished"] * 2


@pytest.mark.parametrize(
    ("first", "second", "pooled"),
    [
        ({"seed": 1}, {"seed": 1}, 1),
        ({"seed": 1, "output_dir": "a", "device": 0}, {"seed": 1, "output_dir": "b"}, 1),
        ({"train": {"random_seed": "1"}}, {"train": {"random_seed": 1}}, 1),
        ({"seed": 1}, {"seed": 2}, 2),
        ({"seed": 1, "fold": 0}, {"seed": 1, "fold": 1}, 2),
        ({"seed": -1}, {"seed": -1}, 2),
        ({"seed": None}, {"seed": None}, 2),
        ({}, {}, 2),
    ],
)
def test_a_seed_counts_once_and_by_its_latest_run(first, second, pooled):
    run("b", 0.5, lr=1, **first)
    run("a", 0.75, lr=1, **second)
    (group,) = json.loads(ls("--group-by=lr", "--json").stdout)
    assert (group["runs"], group["max"]) == (pooled, 0.75)
    assert group["left_out"] == ({"b.log": "repeated"} if pooled == 1 else {})


def test_runs_with_the_very_same_figures_had_one_seed_though_none_is_named():
    for name, size in {"a": 8, "b": 8, "c": 16}.items():
        run(name, 0.5, lr=1, size=size, checkpoint=f"{name}.pt")
    assert "1 with the same settings and seed as a later one (a.log)" in ls("--group-by=lr").stdout


def test_a_missing_or_misplaced_test_score_is_said(sweep):
    for seed, tested in (3, None), (4, 3):

        def values(step, tested=tested):
            return {"val_acc": 0.82 / step} | ({"test_acc": 0.72} if step == tested else {})

        args = {"model": "wide", "lr": 0.1, "seed": seed}
        write_log(f"{seed}.log", steps(3, values=values), args=args)
    shown = lines(*PAPER)
    assert shown[1].endswith("0.720 ± 0.022 (n=4) 5")
    assert shown[3].startswith(
        "In 1 run, test_acc was not measured at the step of the best val_acc"
    )


def test_a_metric_is_one_column_whether_it_was_logged_printed_or_imported():
    write_log("a.log", steps(1, values={"printed/val_acc": 0.5}))
    write_log("b.log", steps(1, values={"logged/val_acc": 0.625, "printed/val_acc": 0.62}))
    write("c/history.csv", "epoch,val_acc\n1,0.75\n")
    for arguments in (["--sort=val_acc"], []):
        assert sorted(row["val_acc"] for row in table(*arguments)) == ["0.5", "0.625", "0.75"]


@pytest.fixture
def hostile():
    for number, name in enumerate(NAMES):
        values = {"val_%_acc": 1 - number / 100, "odd}": -1.5}
        write_log(f"{number}.log", steps(1, values=values), args={"the_$model": name}, note=name)
    write_log("^^M{\\.log", [], end=None, args={"the_$model": NAMES[0]})
    return "--group-by=the_$model", "--sort=val_%_acc", "--show=odd}"


def test_names_stay_text_in_csv(hostile):
    names = [row["the_$model"] for row in table(*hostile)]
    assert names == [name.replace("\n", r"\n").replace("=HYP", "'=HYP") for name in NAMES]


def test_names_stay_text_in_markdown(hostile):
    tokens = MarkdownIt().enable("table").parse(ls(*hostile, "--format=markdown").stdout)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    names = ["".join(part.content for part in cell) for cell in cells[::4]]
    assert names == ["the_$model", *(name.replace("\n", r"\n") for name in NAMES)]


def test_the_latex_compiles_without_a_package_and_names_stay_text(hostile):
    grouped, runs = (ls(*given, "--format=latex").stdout for given in (hostile, ["--show=note"]))
    body = (
        rf"\documentclass{{article}}\begin{{document}}\tiny {grouped} \par {runs}\end{{document}}"
    )
    Path("paper.tex").write_text(body)
    execute("pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex")
    assert "Missing character" not in Path("paper.log").read_text(errors="replace")
    page = execute("pdftotext", "-layout", "paper.pdf", "-").stdout
    for text in (
        r"\input{nowhere}",
        "50% & #1",
        "[0.5]",
        "<i>c</i> |",
        "a--b",
        '"hi"',
        "β",
        "\u22121.5",
    ):
        assert text in page


def test_long_metric_names_cut_away_no_name_and_a_pipe_gets_whole_cells(monkeypatch):
    metrics = {f"val_{word}_matthews_correlation": 0.5 for word in ("macro", "micro")}
    names = [f"2026-12-01_resnet50_seed{seed}_with_a_warm_up_and_mixup.log" for seed in (1, 2)]
    for name in names:
        write_log(name, steps(1, values=metrics))
    asked = ("--sort=name", "--show", ",".join(metrics))
    heads, *rows = lines(*asked)
    assert [row.split()[0] for row in rows] == names
    assert all(name in heads for name in metrics)
    for name in ("FORCE_COLOR", "NO_COLOR"):
        monkeypatch.setenv(name, "1")
    first, second = (row.split()[0] for row in lines(*asked)[1:])
    assert "seed1" in first and "seed2" in second
    assert max(map(len, ls(*asked).stdout.splitlines())) <= 80


def test_a_pipe_has_room_for_many_settings(monkeypatch):
    monkeypatch.delenv("COLUMNS")
    keys = [f"{letter}_dropout_rate" for letter in "abcdefgh"]
    for value, name in enumerate("ab"):
        run(name, 0.5, **dict.fromkeys(keys, value))
    heads, *rows = execute(*EXPLOG, "ls").stdout.splitlines()
    assert len(rows) == 2 and {*keys, "loss"} <= {*heads.split()}


def test_a_note_is_shown_and_filtered_by():
    run("a", 0.5)
    run("b", 0.5)
    CliRunner().invoke(cli, ["tag", "a", "--note", "the sharpest digits\nof all, by far"])
    assert lines("--where=note=*sharp*")[1].endswith("the sharpest digits of all, by far")
    assert explog.runs()["note"].to_list() == ["the sharpest digits\nof all, by far", None]
