"""The figures of a single rank."""

import math
import statistics

import pytest
from pytest import approx

import explog
from explog.logging_core.analysis.summary import as_json
from explog.logging_core.log import format as fmt
from support.synthetic import kinds, steps, summary_of, values_at


def test_throughput_is_total_samples_over_total_time():
    summary = summary_of(steps(20, lambda step: {"forward": 0.03 + step % 2 * 0.2}))
    assert summary.inputs_per_sec == approx(640 / 4)
    assert (summary.steps, summary.inputs, summary.wall_time) == (20, 640, approx(4))


def test_steady_throughput_leaves_out_warm_up_evaluation_and_checkpoints():
    def phases(step):
        cold = {1: 9.0, 2: 0.03, 3: 4.0, 4: 0.2, 5: 0.2}.get(step, 0.03)
        return {"forward": cold} | ({"eval": 2.0, "checkpoint": 1.0} if step % 25 == 0 else {})

    summary = summary_of(steps(100, phases, {fmt.TOKENS: 50}))
    assert summary.steady_inputs_per_sec == approx(320)
    assert (summary.tokens, summary.steady_tokens_per_sec) == (5000, approx(500))
    assert summary.inputs_per_sec == approx(3200 / 35.28)


def test_step_time_has_median_and_tail():
    times = summary_of(steps(101, lambda step: {"forward": step - 0.07})).step_time
    assert (times.min, times.p50, times.p95, times.p99, times.max) == approx((1, 51, 96, 100, 101))
    assert (times.mean, times.stdev) == approx((51, statistics.stdev(range(1, 102))))


def test_phases_add_up_and_unmeasured_ones_are_absent():
    summary = summary_of(steps(10, lambda s: {"data": None, "mix": 0.02 if s == 4 else None}))
    assert list(summary.phases) == ["forward", "backward", "optimizer", "mix", "other"]
    assert sum(phase.share for phase in summary.phases.values()) == approx(1)
    mix = summary.phases["mix"]
    assert (mix.total, mix.share, mix.mean, mix.p50) == approx((0.02, 0.02, 0.002, 0.02))


def test_a_row_in_which_no_timer_ran_is_all_other():
    items = [{name: row[name] for name in fmt.FIXED_COLUMNS} for row in steps(20)]
    items[5] |= {"time_eval": 0.08, "time_other": 0.02}
    summary = summary_of(items)
    assert summary.phases["eval"].share == approx(0.04)
    assert summary.findings == ()


def test_a_row_may_cover_many_steps():
    items = [row | {fmt.STEP: row[fmt.STEP] * 100} for row in steps(5, batch=3200)]
    summary = summary_of(items)
    assert (summary.steps, summary.step_time.max) == (500, approx(0.001))
    assert summary.phases["forward"].mean == approx(0.0003)


def test_a_first_row_with_a_huge_count_is_in_no_rate():
    items = steps(20, first=31251)
    items[0] |= {fmt.INPUTS: 1_000_032}
    summary = summary_of(items)
    assert summary.steady_inputs_per_sec == summary.inputs_per_sec == approx(320)
    assert summary.step_time.min == approx(0.1)
    assert "first row" in summary.notes[0]


def test_downtime_and_an_appended_count_are_in_no_rate():
    for first in (0, 31250):
        with explog.ModelTrainerLog("e", {}, filename="e.log", append=True) as log:
            for step in range(first + 1, first + 6):
                log.log(32 * step, step)
    run = explog.read("e.log")
    counted = run.frame.drop_nulls(fmt.INPUTS)
    assert run.summary.inputs_per_sec == approx(9 * 32 / counted[fmt.TIME].sum())
    assert run.summary.step_time.min == counted[fmt.TIME].min()


def test_values_that_are_not_finite_are_counted_but_in_no_statistic():
    losses = [1.0, math.nan, math.inf, 0.5]
    summary = summary_of(steps(4, values=lambda step: {"loss": losses[step - 1]}))
    loss = summary.metrics["loss"]
    assert (loss.count, loss.non_finite, loss.min, loss.max, loss.mean) == (4, 2, 0.5, 1, 0.75)
    assert (kinds(summary), summary.findings[0].step) == (["non_finite"], 2)


def test_every_duration_of_a_timer_counts():
    durations = [0.1, 0.4, 0.2, 0.9]
    timer = summary_of([values_at(0, **{"timer/io": d}) for d in durations]).metrics["timer/io"]
    assert (timer.count, timer.min, timer.max, timer.mean) == approx((4, 0.1, 0.9, 0.4))
    assert timer.variance == approx(statistics.variance(durations))
    assert timer.stdev == approx(statistics.stdev(durations))


@pytest.mark.parametrize("count", [0, 1, 5, 10])
def test_a_few_steps_are_too_short_to_tell(count):
    summary = summary_of(steps(count, {"data": 1.0}))
    assert (summary.steps, summary.findings) == (count, ())
    assert "too short to tell" in summary.verdict


@pytest.mark.parametrize(
    ("end", "ending"),
    [
        ({"status": "finished", "exit_code": 0}, None),
        (
            {"status": "failed", "exit_code": 1, "error": "KeyError: 'x'"},
            "The run failed with exit code 1 after step 3: KeyError: 'x'",
        ),
        (
            {"status": "killed", "exit_code": 137, "signal": "SIGKILL"},
            "The run was stopped by SIGKILL after step 3.",
        ),
    ],
)
def test_the_ending_gives_the_last_step_and_the_cause(end, ending):
    summary = summary_of(steps(3), end={"event": "end", "elapsed": 7.0, **end})
    assert (summary.status, summary.exit_code) == (end["status"], end["exit_code"])
    assert (summary.ending, summary.wall_time) == (ending, 7)


def test_checkpoints_tags_and_the_traceback_are_told():
    def saved(path, step, **more):
        return {"event": "checkpoint", "path": path, "step": step, "bytes": 7, **more}

    events = [saved("last.pt", 1), saved("tmp", 2), saved("2.pt", 2, renamed_from="tmp")]
    events += [saved("last.pt", 3), {"event": "exit", "status": "failed", "traceback": "in f"}]
    end = {"event": "end", "status": "failed"}
    found = as_json(summary_of([*steps(3), *events], end=end, tags=["best"]))
    assert found["checkpoints"] == [
        {"path": "2.pt", "step": 2, "bytes": 7},
        {"path": "last.pt", "step": 3, "bytes": 7},
    ]
    assert (found["tags"], found["traceback"]) == (["best"], "in f")
