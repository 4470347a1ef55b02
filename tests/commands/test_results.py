"""`explog ls` and `explog.runs` as the results table of a sweep."""

import itertools
import json
import math
import statistics
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

import explog
from explog.cli.ls import command
from explog.logging_core.errors import UsageError
from support.synthetic import steps, write_log

PEAKS = {0.1: 0.5, 0.01: 0.9, 0.001: 0.7}


def ls(*arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


def lines(*arguments):
    return [" ".join(line.split()) for line in ls(*arguments).stdout.splitlines()]


def records(*arguments):
    return json.loads(ls("--json", *arguments).stdout, parse_constant=pytest.fail)


def names(*arguments):
    return "".join(run["name"] for run in records(*arguments))


@pytest.fixture
def sweep():
    """Runs a to f. Each is best at step 2, and the better it was there, the worse it ends."""
    for index, (lr, seed) in enumerate(itertools.product(PEAKS, (0, 1))):
        name, peak = "abcdef"[index], PEAKS[lr] + seed / 50
        accuracy = {1: 0.1, 2: peak, 3: 1 - peak - 0.01}

        def values(step, accuracy=accuracy, index=index):
            return {"loss": index, "lr": 0, "printed/val_acc": accuracy[step], "train/acc": 1}

        args = {"optimizer": {"lr": lr}, "seed": seed, "steps": 3, "amp": seed == 1}
        args |= {"out": f"outputs/of/the/sweep/{name}", "sizes": [8, 4]}
        tags = ["final"] * (name in "bc")
        write_log(f"{name}.log", steps(3, values=values), args=args, tags=tags, start_time=index)


def test_the_table_shows_what_differs_and_the_best_result_within_80_columns(sweep):
    shown = ls("--sort", "val_acc").stdout.splitlines()
    assert max(map(len, shown)) <= 80
    assert shown[0].split()[:7] == ["Log", "status", "lr", "seed", "amp", "best", "val_acc"]
    assert shown[1].split()[:6] == ["d.log", "finished", "0.01", "1", "true", "0.92"]


def test_what_does_not_fit_is_named_and_can_be_asked_for():
    for run in range(2):
        write_log(f"{run}.log", steps(1), args={f"argument_{n}": run for n in range(8)})
    shown = ls().stdout
    assert max(map(len, shown.splitlines())) <= 80
    assert "Also differing: argument_4, argument_5, argument_6, argument_7 " in shown
    assert "argument_7" in lines("--show", "argument_7")[0]


def test_runs_are_sorted_by_their_best_values_or_by_any_argument(sweep):
    assert names("--sort", "val_acc") == "dcfeba"
    assert names("--sort", "printed/val_acc", "-r") == "abefcd"
    assert names("--sort", "lr") == "efcdab"
    best = records("--sort", "val_acc")[0]
    assert best["metrics"]["printed/val_acc"] == pytest.approx(
        {"last": 0.07, "best": 0.92, "best_step": 2}
    )
    assert (best["args"]["optimizer"], best["tags"]) == ({"lr": 0.01}, [])


def test_numbers_given_as_text_sort_as_numbers_ahead_of_other_values():
    for name, value in zip("abcde", ["10", None, "auto", 9.5, "2"], strict=True):
        write_log(f"{name}.log", [], args={"size": value})
    assert names("--sort", "size") == "edacb"
    assert names("--where", "size = 10.0") == "a"
    assert names("--where", "size = none") == "b"


@pytest.mark.parametrize(
    ("conditions", "kept"),
    [
        (["lr=1e-2"], "cd"),
        (["lr != 0.01", "seed == 1"], "bf"),
        (["val_acc >= 0.72"], "cdf"),
        (["metrics.lr > 0"], ""),
        (["args.steps<4", "loss<2"], "ab"),
        (["tag=final"], "bc"),
        (["tag != final"], "adef"),
        (["amp=True"], "bdf"),
        (["out = '*/e'"], "e"),
        (["sizes=[8,4]", "status=finished", "age > 2d", "name=a"], "a"),
    ],
)
def test_runs_are_filtered(sweep, conditions, kept):
    assert names("--sort", "name", *(f"--where={text}" for text in conditions)) == kept


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--sort", "acc"], "could be any of printed/val_acc, train/acc"),
        (["--show", "val_accuracy"], "no run has .* there are printed/val_acc, "),
        (["--group-by", "val_acc"], "no run has an argument 'val_acc'; there are .*seed"),
        (["--group-by", "lr", "--show", "out"], "holds no numbers"),
        (["--where", "lr"], "KEY OP VALUE"),
        (["--where", "lr => 1"], "KEY OP VALUE"),
        (["--where", "lr=0.1 and seed=1"], "a --where of its own"),
        (["--where", "lr < open('made', 'w')"], "needs a number"),
    ],
)
def test_a_mistake_is_explained(sweep, arguments, said):
    with pytest.raises(UsageError, match=said):
        ls(*arguments)
    assert not Path("made").exists()


def test_groups_pool_seeds_and_say_which_argument_mattered(sweep):
    write_log("g.log", steps(1, values={"printed/val_acc": math.nan}), args={"optimizer.lr": 0.1})
    assert lines("--group-by", "lr") == [
        "best val_acc",
        "optimizer.lr runs mean stdev min max best run",
        "0.01 2 0.91 0.01414 0.9 0.92 d.log",
        "0.001 2 0.71 0.01414 0.7 0.72 f.log",
        "0.1 2 of 3 0.51 0.01414 0.5 0.52 b.log",
        "Besides the seed, pooled runs differ in amp, steps, sizes",
        "Variance explained by optimizer.lr 99% · seed 0% · amp 0%",
    ]
    first, *_ = records("--group-by", "seed", "--sort", "loss", "--where", "seed < 2")
    assert (first["key"], first["args"], first["mean"]) == ("loss", {"seed": 0}, 2)
    assert first["stdev"] == pytest.approx(statistics.stdev([0, 2, 4]))
    by_value = records("--group-by", "lr", "--sort", "lr")
    assert [group["args"]["optimizer.lr"] for group in by_value] == [0.001, 0.01, 0.1]


def test_a_small_effect_is_seen_beside_a_large_one():
    for index, (a, b, seed) in enumerate(itertools.product((0, 1), repeat=3)):
        rows = steps(1, values={"val_loss": 3 * a + b})
        write_log(f"{index}.log", rows, args={"seed": seed, "b": b, "a": a})
    # Of 20 in squares, `a` has 18 and `b` has 2. `a` loses what `b` adds to it by chance, 2 / 6.
    assert lines("--group-by", "a")[-1] == "Variance explained by a 88% · b 10% · seed 0%"


def test_a_notebook_gets_the_whole_table(sweep):
    write_log("g.log", [], args={"seed": 0.5, "amp": "auto", "big": 2**70, "\ud800": 1})
    frame = explog.runs()
    best = frame.sort("printed/val_acc", descending=True, nulls_last=True).row(0, named=True)
    assert (best["name"], best["optimizer.lr"], best["printed/val_acc.best_step"]) == ("d", 0.01, 2)
    assert (best["steps"], best["args.steps"], best["amp"], best["tags"]) == (3, 3, "true", [])
    assert frame.schema["seed"] == pl.Float64
    Path("empty").mkdir()
    assert explog.runs("empty").is_empty()
