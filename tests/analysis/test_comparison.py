import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from explog.logging_core.analysis.comparison import Change, compare, gate, interval, rate
from explog.logging_core.analysis.loading import load
from explog.logging_core.log import format as fmt
from support.synthetic import HEALTHY, steps, write_log, write_rank

RUNS = 1000


def compared(*logs):
    return compare(load(Path(log)) for log in logs)


def change_of(base, other):
    return compared(write_log("base.log", base), write_log("new.log", other))[1][0]


def without(rows, *columns):
    return [{name: cell for name, cell in row.items() if name not in columns} for row in rows]


def epochs(seconds, length=500, batch=32):
    """Return the rows of a `ModelTrainerLog` that is called once an epoch."""
    return [
        {
            fmt.TIME: spent,
            fmt.ELAPSED: sum(seconds[:n]),
            fmt.INPUTS: length * batch,
            fmt.TOTAL_INPUTS: n * length * batch,
            fmt.STEP: n * length,
        }
        for n, spent in enumerate(seconds, 1)
    ]


def noisy_rates(random, length, correlation, noise, seconds):
    """Return the rates of runs whose step times have AR(1) noise and rare hiccups."""
    shocks = random.normal(size=(length, RUNS))
    for step in range(1, length):
        shocks[step] = correlation * shocks[step - 1] + math.sqrt(1 - correlation**2) * shocks[step]
    times = seconds * (np.exp(noise * shocks) + 2 * (random.random(shocks.shape) < 0.002))
    samples = pl.Series([32.0] * length)
    return [rate(samples, pl.Series(run), length) for run in times.T]


@pytest.mark.parametrize(
    ("length", "correlation", "noise"), [(300, 0.5, 0.05), (1000, 0.9, 0.08), (3000, 0.98, 0.06)]
)
def test_correlated_noise_gives_few_false_alarms_and_hides_no_slowdown(length, correlation, noise):
    random = np.random.default_rng(0)
    base, equal, slower = (
        noisy_rates(random, length, correlation, noise, seconds) for seconds in (0.1, 0.1, 0.11)
    )
    low, high = np.array(list(map(interval, base, equal))).T
    false_alarms = np.mean((low > 1) | (high < 1))
    low, high = np.array(list(map(interval, base, slower))).T
    detected, covered = np.mean(high < 1), np.mean((low <= 1 / 1.1) & (high >= 1 / 1.1))
    assert false_alarms <= 0.05
    assert detected >= 0.95
    assert 0.95 <= covered <= 0.99


def test_interval_is_students_t_over_the_blocks():
    seconds = pl.Series([0.09] * 10 + [0.1] * 10 + [0.11] * 10)
    found = rate(pl.Series([1.0] * 30), seconds, 30)
    assert (found.per_sec, found.error) == pytest.approx((10, 0.1 / math.sqrt(3)))
    margin = 4.303 * math.sqrt(2) * found.error
    assert interval(found, found) == pytest.approx((math.exp(-margin), math.exp(margin)))


def test_a_gain_is_put_down_to_its_phase():
    change = change_of(steps(200, lambda n: {"data": 0.082 + n // 20 % 2 / 100}), steps(200))
    assert change.speedup == pytest.approx(1.85, abs=0.01)
    assert change.sentence.startswith("new is 1.85x faster than base (95%: 1.8")
    assert change.sentence.endswith("), mostly data wait.")
    assert change.phases["data"] == pytest.approx(0.002 / 0.087 - 1, abs=0.001)
    assert change.phases["backward"] == pytest.approx(0, abs=1e-9)


def test_a_loss_that_no_phase_dominates_has_no_cause():
    more = {phase: HEALTHY[phase] + 0.01 for phase in ("data", "forward", "backward")}
    sentence = change_of(steps(100), steps(100, more)).sentence
    assert sentence == "new is 1.30x slower than base (95%: 1.30 to 1.30)."


def test_other_is_not_blamed_for_a_phase_that_one_run_did_not_time():
    change = change_of(steps(100, {"data": 0.05}), steps(100, {"data": None, "other": 0.08}))
    assert (change.verdict, change.cause) == ("slower", None)
    assert "other" not in change.phases


def saving(every, data=lambda step: 0.002):
    return lambda step: {"data": data(step)} | ({} if step % every else {"checkpoint": 1.0})


def test_the_gate_agrees_with_the_clock_when_workers_fetch_ahead_during_pauses():
    often = steps(201, saving(5))
    seldom = steps(201, saving(50, lambda step: 0.002 if step % 50 in range(1, 6) else 0.08))
    change = change_of(often, seldom)
    clock = (often[-1][fmt.ELAPSED] - 0.1) / (seldom[-1][fmt.ELAPSED] - 0.1)
    assert change.speedup == pytest.approx(clock)
    assert (change.verdict, change.cause, gate(change, 5)) == ("faster", "checkpoint", "passed")
    assert gate(change_of(seldom, often), 5) == "failed"


def test_a_few_regular_pauses_do_not_widen_the_interval():
    change = change_of(steps(201), steps(201, saving(100)))
    assert change.interval == pytest.approx((1 / 1.1, 1 / 1.1))


def test_warm_up_and_length_make_no_difference():
    change = change_of(steps(100), steps(333, lambda step: {"forward": 9.0} if step == 1 else {}))
    assert (change.verdict, gate(change, 0)) == ("same", "unclear")
    assert change.sentence.endswith("(95%: 1.000 to 1.000): no clear difference.")


def test_batch_sizes_are_compared_by_samples():
    doubled = {phase: 2 * seconds for phase, seconds in HEALTHY.items()}
    change = change_of(steps(100), steps(100, doubled | {"backward": 0.06}, batch=64))
    assert (change.unit, change.verdict, change.cause) == ("samples", "faster", "backward")
    assert change.speedup == pytest.approx(0.1 / 0.07)
    assert (change.phases["backward"], change.phases["forward"]) == pytest.approx((-0.5, 0))


@pytest.mark.parametrize(("tokens", "unit", "speedup"), [(100, "tokens", 3), (None, "steps", 1)])
def test_without_samples_the_next_best_unit_is_named(tokens, unit, speedup):
    other = without(steps(100, values={fmt.TOKENS: 300}), fmt.INPUTS, fmt.TOTAL_INPUTS, fmt.RATE)
    change = change_of(steps(100, values={fmt.TOKENS: tokens}), other)
    assert (change.unit, change.speedup) == (unit, pytest.approx(speedup))
    assert f"base in {unit}/s" in change.sentence


def test_rows_of_many_steps_compare_with_rows_of_one():
    change = change_of(steps(100), epochs([60, 25.1, 24.9, 25.2, 24.8]))
    assert (change.verdict, change.speedup) == ("faster", pytest.approx(2))
    assert change.interval[0] < 2 < change.interval[1] < 2.1


@pytest.mark.parametrize("short", [[], steps(1), steps(30), epochs([50, 50, 50])])
def test_a_short_run_gets_no_verdict(short):
    for name, change in (
        ("new", change_of(steps(99), short)),
        ("base", change_of(short, steps(99))),
    ):
        assert (change.verdict, change.speedup, gate(change, 5)) == ("unknown", None, "unjudged")
        assert f"{name} is too short to tell" in change.sentence


def test_ranks_add_up_and_a_missing_one_is_no_slowdown():
    base = write_log("base.log", steps(100))
    logs = [write_rank(rank, 4, steps(100, {"backward": 0.085})) for rank in range(4)]
    [change] = compared(base, logs[2])[1]
    assert change.speedup == pytest.approx(4 * 0.1 / 0.125)
    logs[3].unlink()
    [change] = compared(base, logs[0])[1]
    assert gate(change, 5) == "unjudged"
    assert "e lacks the logs of some ranks" in change.sentence


def test_only_arguments_that_differ_are_kept():
    same = {"seed": 1, "clip": math.nan, "sizes": [1, 2]}
    one = write_log("a.log", [], args=same | {"opt": {"lr": 0.1, "beta": 0.9}, "resume": None})
    two = write_log("b.log", [], args=same | {"opt": {"lr": 0.2, "beta": 0.9}, "seed": 1.0})
    Path("keras.csv").write_text("epoch,loss\n0,1.5\n1,0.5\n")
    runs, _ = compared(one, two, "keras.csv")
    assert [run.args for run in runs] == [{"opt.lr": 0.1, "resume": None}, {"opt.lr": 0.2}, {}]


def test_namesakes_go_by_their_paths():
    logs = [write_log(f"e.{day}.log", steps(40)) for day in ("mon", "tue")]
    assert compared(*logs)[1][0].sentence.startswith("e.tue.log is 1.000x as fast as e.mon.log")


@pytest.mark.parametrize(
    ("bounds", "result"),
    [((0.9, 0.949), "failed"), ((0.9, 0.951), "unclear"), ((0.951, 0.99), "passed")],
)
def test_the_gate_goes_by_the_whole_interval(bounds, result):
    assert gate(Change("new", "slower", "", interval=bounds), 5) == result


@pytest.mark.parametrize(("slower", "result"), [(0.0, "unclear"), (0.01, "failed")])
def test_a_hiccup_neither_fails_an_equal_run_nor_saves_a_slower_one(slower, result):
    rows = steps(400, lambda n: {"forward": 0.03 + slower + 8 * (n == 180)})
    change = change_of(steps(400), rows)
    assert gate(change, 5) == result
    assert change.interval[1] == pytest.approx(0.1 / (0.1 + slower))
    assert change_of(rows, steps(400)).interval[0] == pytest.approx(1 + 10 * slower)


def test_unevenness_does_not_excuse_half_the_throughput():
    change = change_of(steps(400), steps(400, lambda n: {"data": 0.002 + (n > 360)}))
    assert gate(change, 5) == "failed"
    assert change.sentence.endswith("too uneven to be sure.")
