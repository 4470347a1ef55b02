"""Several ranks as one run."""

import math
import statistics
from pathlib import Path

import pytest
from pytest import approx

import explog
from explog.logging_core.analysis.loading import load
from explog.logging_core.log import format as fmt
from support.synthetic import HEALTHY, kinds, steps, values_at, write_rank


def summary(path="e.log"):
    return explog.read(path).summary


def delayed(phase):
    return {phase: HEALTHY[phase] + 0.1}


@pytest.mark.parametrize("path", ["e.log", "e.rank2.log"])
def test_samples_add_up_steps_do_not_and_loss_is_averaged(path):
    for rank in range(3):
        values = {"loss": float(rank), "lr": 0.1, fmt.TOKENS: 10, "tag": "=a"}
        extra = [values_at(0, val=0.5)] if rank == 1 else []
        write_rank(rank, 3, extra + steps(20, values=values))
    run = explog.read(path)
    found = run.summary
    assert (found.steps, found.inputs, found.tokens, found.world_size) == (20, 1920, 600, 3)
    assert (found.inputs_per_sec, found.steady_inputs_per_sec) == approx((960, 960))
    assert (found.metrics["loss"].last, found.metrics["loss"].count) == (1, 20)
    assert (found.metrics["lr"].last, found.metrics["val"].last) == (0.1, 0.5)
    assert sum(phase.mean for phase in found.phases.values()) == approx(0.1)
    assert [(r.rank, r.host, r.inputs) for r in found.ranks] == [
        (n, f"node{n}", 640) for n in range(3)
    ]
    assert (found.findings, found.notes) == ((), ())
    last = run.frame.select(fmt.STEP, fmt.TOTAL_INPUTS, fmt.RATE, "tag").row(-1)
    assert last == (20, 1920, approx(960), "=a")


def test_one_ranks_nan_is_not_averaged_away():
    write_rank(0, 2, steps(5, values={"loss": 1.0}))
    write_rank(1, 2, steps(5, values=lambda step: {"loss": math.nan if step == 3 else 1.0}))
    assert [(f.kind, f.step) for f in summary().findings] == [("non_finite", 3)]


def test_timers_and_resources_are_pooled():
    durations = [[1.0, 2.0, 4.0], [7.0, 9.0]]
    for rank, own in enumerate(durations):
        write_rank(rank, 2, [values_at(1, **{"timer/x": t, "sys/rss_bytes": t}) for t in own])
    metrics = summary().metrics
    timer = metrics["timer/x"]
    assert (timer.count, timer.min, timer.max, metrics["sys/rss_bytes"].max) == (5, 1, 9, 9)
    assert timer.variance == approx(statistics.variance(durations[0] + durations[1]))


def test_a_missing_rank_is_named_and_the_world_size_is_the_declared_one():
    for rank in (0, 1, 3):
        write_rank(rank, 4, steps(5))
    write_rank(2, 4, steps(5), group={"job": "an earlier one"})
    found = summary()
    assert (found.world_size, found.inputs, len(found.ranks)) == (4, 480, 3)
    assert found.notes == ("Missing the log of rank 2; totals cover 3 of 4 ranks.",)


@pytest.mark.parametrize(
    ("exits", "how"),
    [([], "killed by a signal"), ([{"event": "exit", "error": "OSError: bad"}], "OSError: bad")],
)
def test_the_rank_that_stopped_first_is_named_with_how(exits, how):
    failed = {"event": "end", "status": "failed", "exit_code": 1}
    bystander = {"event": "exit", "error": "RuntimeError: connection closed"}
    write_rank(0, 2, [*steps(9), bystander], end=failed | {"order": 1})
    write_rank(1, 2, [*steps(8), *exits], end=failed | {"order": 0})
    found = summary()
    assert (found.status, found.steps, found.inputs) == ("failed", 9, 17 * 32)
    assert "Rank 1 on node1 stopped first, after step 8" in found.notes[0]
    assert how in found.notes[0]
    assert "rank 1: 8 of 9 steps" in found.notes[1]


def test_a_rank_without_any_row_is_reported():
    write_rank(0, 2, [])
    write_rank(1, 2, steps(20))
    assert summary().inputs_per_sec == approx(320)
    assert "rank 0: 0 of 20 steps" in summary().notes[0]


def test_ranks_may_differ_by_a_step_after_a_restart():
    for rank, before in enumerate((10, 9)):
        write_rank(rank, 2, [*steps(before), {"event": "segment"}, *steps(30, first=before + 1)])
    found = summary()
    assert (found.status, found.steps, found.inputs) == ("finished", 40, 79 * 32)
    assert not any("shorter" in note for note in found.notes)
    assert found.step_time.min == found.step_time.max == approx(0.1)


def test_totals_come_from_the_ranks_that_joined():
    write_rank(0, 2, [{"event": "facts", "joined": True}, *steps(5, batch=640)])
    write_rank(1, 2, steps(50))
    found = summary()
    assert (found.steps, found.inputs, found.world_size, len(found.ranks)) == (5, 3200, 2, 2)
    assert found.notes == (
        "Only rank 0 joined with a ModelTrainerLog; totals come from there alone.",
    )


@pytest.mark.parametrize(("world_size", "slow"), [(2, 0), (2, 1), (5, 3)])
@pytest.mark.parametrize(
    ("phase", "wait"),
    [
        ("data", "backward"),
        ("forward", "backward"),
        ("other", "backward"),
        ("data", "forward"),
        ("other", "forward"),
        ("data", "other"),
    ],
)
def test_the_straggler_is_named_wherever_the_others_wait(world_size, slow, phase, wait):
    for rank in range(world_size):
        write_rank(rank, world_size, steps(30, delayed(phase if rank == slow else wait)))
    found = summary()
    (finding,) = found.findings
    assert (finding.kind, finding.rank, finding.phase) == ("straggler", slow, phase)
    assert (finding.host, finding.max_speedup) == (f"node{slow}", approx(2))
    waits = [0 if rank == slow else 0.1 for rank in range(world_size)]
    assert [rank.wait for rank in found.ranks] == approx(waits)
    assert found.ranks[slow - 1].compute == approx(0.098)


def test_one_slow_step_makes_no_straggler():
    for rank, phase in enumerate(("data", "backward")):
        write_rank(rank, 2, steps(50, lambda step, phase=phase: {phase: 9.0} if step == 20 else {}))
    assert kinds(summary()) == []


def test_slow_loaders_on_every_rank_are_no_straggler():
    for rank in range(2):
        write_rank(rank, 2, steps(30, delayed("data")))
    assert kinds(summary()) == ["input_bound"]


def test_a_checkpoint_on_one_rank_costs_all_of_them():
    for rank in range(4):
        phase = "other" if rank else "checkpoint"
        seconds = 1.0 + HEALTHY.get(phase, 0)
        pauses = {step: {phase: seconds} for step in range(10, 51, 10)}
        write_rank(rank, 4, steps(50, lambda step, pauses=pauses: pauses.get(step, {})))
    found = summary()
    assert kinds(found) == ["checkpoint_heavy"]
    assert found.findings[0].max_speedup == approx(2, rel=0.02)
    assert found.steady_inputs_per_sec == approx(4 * 320)


def test_a_stall_is_laid_at_the_rank_that_stands_apart():
    for rank in range(3):
        place = {"file": "t.py", "line": 7 if rank == 2 else 9, "function": "main"}
        stall = {"event": "stall", "step": 6, "seconds": 60, "phase": "other", "location": place}
        write_rank(rank, 3, [*steps(5), stall], end=None)
    assert [(f.kind, f.rank, f.location.line) for f in summary().findings] == [("stall", 2, 7)]


def test_a_progress_bar_is_given_every_rank():
    for rank in range(3):
        write_rank(rank, 3, steps(2))
    given = []
    run = load(Path("e.log"), lambda ranks: given.extend(ranks) or ranks)
    assert given == [rank.number for rank in run.ranks] == [0, 1, 2]
