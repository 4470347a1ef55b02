"""Each rule fires on its fault, and on nothing that only looks like it."""

import math
import random

import pytest
from pytest import approx

from explog.logging_core.log.format import FIXED_COLUMNS
from support.synthetic import FINISHED, kinds, steps, summary_of

TINY = {"data": 4e-4, "forward": 5e-5, "backward": 1e-4, "optimizer": 5e-5, "other": 3e-4}
PLACE = {"file": "/src/train.py", "line": 12, "function": "get_batch"}


def every(period, phase, seconds, base=None):
    return lambda step: (base or {}) | ({phase: seconds} if step % period == 0 else {})


@pytest.mark.parametrize(
    ("kind", "phase", "period", "seconds"),
    [
        ("input_bound", "data", 1, 0.1),
        ("input_bound", "data", 4, 0.4),
        ("eval_heavy", "eval", 10, 1.0),
        ("checkpoint_heavy", "checkpoint", 10, 0.5),
        ("untimed", "other", 1, 0.1),
        ("untimed", "other", 10, 1.0),
    ],
)
def test_the_predicted_gain_is_the_real_one(kind, phase, period, seconds):
    healthy = summary_of(steps(100))
    faulty = summary_of(steps(100, every(period, phase, seconds)))
    assert (kinds(healthy), kinds(faulty)) == ([], [kind])
    real = healthy.inputs_per_sec / faulty.inputs_per_sec
    assert faulty.findings[0].max_speedup == approx(real, rel=0.05)
    assert faulty.verdict == faulty.findings[0].message


@pytest.mark.parametrize(
    ("kind", "phase", "period"),
    [
        ("input_bound", "data", 1),
        ("eval_heavy", "eval", 10),
        ("checkpoint_heavy", "checkpoint", 10),
        ("untimed", "other", 1),
        ("untimed", "other", 10),
    ],
)
def test_20_ms_in_30_steps_of_a_tiny_model_are_found(kind, phase, period):
    assert kinds(summary_of(steps(30, every(period, phase, 0.02, TINY)))) == [kind]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("usual", [TINY, {"forward": 0.03, "backward": 0.06}])
def test_a_healthy_run_on_a_busy_machine_raises_no_alarm(usual, seed):
    rng = random.Random(seed)

    def phases(step):
        times = {name: t * rng.lognormvariate(0, 0.3) for name, t in usual.items()}
        times[rng.choice(list(times))] += 0.008 * (rng.random() < 0.05)
        return times | ({"eval": 0.01, "checkpoint": 0.004} if step % 20 == 0 else {})

    def values(step):
        memory = 3e8 + 2e8 * min(step / 8, 1) + rng.uniform(0, 5e7)
        return {"loss": (0.2 + 1 / step) * rng.expovariate(1), "sys/rss_bytes": memory}

    summary = summary_of(steps(rng.choice([30, 100, 400]), phases, values))
    assert (summary.findings, summary.verdict) == ((), "No bottleneck found.")


@pytest.mark.parametrize("phase", ["data", "other"])
def test_one_hiccup_is_no_bottleneck(phase):
    assert kinds(summary_of(steps(50, every(50, phase, 30.0)))) == []


def test_one_evaluation_is_a_fault_only_if_it_outweighs_the_training():
    assert kinds(summary_of(steps(50, every(50, "eval", 3.0)))) == []
    assert kinds(summary_of(steps(50, every(50, "eval", 30.0)))) == ["eval_heavy"]


def test_a_small_loss_counts_once_it_adds_up_to_a_minute():
    def run(steps_a_row):
        phases = {name: t * steps_a_row for name, t in (TINY | {"data": 0.002}).items()}
        items = steps(20, phases)
        return summary_of(
            [r | {"cumulative_batch_count": i * steps_a_row} for i, r in enumerate(items, 1)]
        )

    assert (kinds(run(100)), kinds(run(10_000))) == ([], ["input_bound"])


def test_other_is_not_blamed_where_forward_could_not_be_timed():
    assert kinds(summary_of(steps(50, {"forward": None, "other": 0.1}))) == []


@pytest.mark.parametrize(
    ("facts", "said", "unsaid"),
    [
        ({"loader": {"num_workers": 0}}, "num_workers=0", "persistent"),
        ({"loader": {"num_workers": 2}, "clock": "cuda"}, "pin_memory", "num_workers=0"),
        ({"loader": {"num_workers": 2, "persistent_workers": True}}, "from 2", "persistent"),
    ],
)
def test_the_advice_fits_the_loader(facts, said, unsaid):
    advice = summary_of(steps(30, {"data": 0.1}), **facts).findings[0].advice
    assert said in advice
    assert unsaid not in advice


@pytest.mark.parametrize(("seen", "named"), [(80, True), (5, False)])
def test_untimed_names_a_line_that_stands_out(seen, named):
    hotspots = {"event": "hotspots", "samples": 100, "places": [PLACE | {"samples": seen}]}
    (finding,) = summary_of([*steps(30, {"other": 0.1}), hotspots]).findings
    assert ("train.py:12 in get_batch" in finding.message) == named
    assert (finding.location is not None) == named


@pytest.mark.parametrize(("count", "onset"), [(30, 16), (100, 41), (1000, 851)])
def test_a_slowdown_has_its_step_phase_and_gain(count, onset):
    summary = summary_of(steps(count, lambda step: {"forward": 0.03 + 0.05 * (step >= onset)}))
    (finding,) = summary.findings
    assert (finding.kind, finding.step, finding.phase) == ("slowdown", onset, "forward")
    assert finding.max_speedup == approx(320 / summary.inputs_per_sec, rel=0.02)


def test_a_creeping_slowdown_is_found():
    assert kinds(summary_of(steps(200, lambda s: {"backward": 0.06 + s / 2000}))) == ["slowdown"]


def test_a_slow_patch_that_passes_is_no_slowdown():
    assert kinds(summary_of(steps(200, lambda s: {"forward": 0.03 + (90 < s < 140)}))) == []


def test_longer_sequences_are_no_slowdown():
    items = steps(100, lambda s: {"forward": s / 100}, lambda s: {"token_count": s})
    assert kinds(summary_of(items)) == []


@pytest.mark.parametrize("column", ["sys/rss_bytes", "sys/gpu_memory_bytes"])
@pytest.mark.parametrize(
    ("memory", "found"),
    [
        (lambda step: 1e9 + step * 4e6, ["memory_growth"]),
        (lambda step: 1e9 + step * 1e5, []),
        (lambda step: 1e9 + 1e9 * (step > 60), []),
        (lambda step: 1e9 + step % 30 * 4e7, []),
    ],
    ids=["leak", "slight", "one rise", "sawtooth"],
)
def test_memory_must_keep_growing(column, memory, found):
    items = steps(100, values=lambda step: {column: memory(step)} if step % 5 == 0 else {})
    assert kinds(summary_of(items)) == found


def test_the_memory_of_the_first_steps_is_no_leak():
    items = steps(3, values=lambda step: {"sys/rss_bytes": step * 1e9})
    assert kinds(summary_of(items)) == []


@pytest.mark.parametrize(
    ("name", "values", "found"),
    [
        ("printed/val_loss", [1.0, math.nan, 1.0], ["non_finite"]),
        ("minibatch_loss", [math.inf, 1.0, 1.0], ["non_finite"]),
        ("grad_norm", [1.0, math.nan, math.nan], ["non_finite"]),
        ("grad_norm", [1.0, math.inf, 1.0], []),
        ("val_loss", [math.nan, 1.0, math.nan], []),
        ("val_loss", [math.nan] * 3, ["non_finite"]),
        ("loss", [math.nan, 1.0, math.nan], ["non_finite"]),
        ("val_loss", [math.inf, 1.0, 0.9], []),
        ("val_loss", [2.3, math.nan, math.nan, 1.0, math.nan], []),
        ("val_loss", [math.nan, 1.0, 0.9, math.nan], ["non_finite"]),
        ("best_loss", [math.inf, math.inf, 1.0], []),
    ],
)
def test_placeholders_and_skipped_updates_are_not_reported(name, values, found):
    def cells(step):
        return {name: values[step - 1]}

    assert kinds(summary_of(steps(len(values), values=cells))) == found


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (lambda s: {"loss": 1.1 ** max(s - 50, 0)}, 58),
        (lambda s: {"loss": 2.3 if s > 70 else 0.1 + 2.2 * 0.9**s}, 71),
        (lambda s: {"loss": 0.5 if s > 70 else 0.1 + 2.2 * 0.9**s}, None),
        (lambda s: {"loss": s / 10 - 2}, None),
        (lambda s: {"loss": s / 10, "loss_2": 1 / s}, None),
    ],
    ids=["explodes", "back to chance", "bump", "signed", "gan"],
)
def test_divergence(values, step):
    findings = summary_of(steps(100, values=values)).findings
    assert [(f.kind, f.step) for f in findings] == ([("diverged", step)] if step else [])


@pytest.mark.parametrize(
    ("rate", "found"),
    [(lambda step: 1e-7 * 1.2**step, []), (lambda step: step / 100, ["diverged"])],
)
def test_a_range_test_is_meant_to_diverge_and_a_warm_up_is_not(rate, found):
    items = steps(100, values=lambda step: {"loss": 2.0 ** max(step - 80, 0), "lr": rate(step)})
    assert [each.kind for each in summary_of(items).findings] == found


def learns(step):
    return 0.1 + 2.2 * 0.9**step


def wobble(step):
    return 0.01 * (step * 7 % 5)


EXPLOSION = {2: 40.0, 3: 3e12, 4: 900.0}
AT_CHANCE = {"val_acc": lambda s: 0.1 + 0.002 * (s == 180)}
COURSES = {
    "explodes and ends at chance": (lambda s: EXPLOSION.get(s, 2.3 + wobble(s)), AT_CHANCE, 2),
    "explodes after a plateau": (lambda s: EXPLOSION.get(s - 99, 2.3 + wobble(s)), {}, 101),
    "jumps and ends at chance": (lambda s: {7: 9.0, 8: 30.0}.get(s, 2.3 + wobble(s)), {}, 7),
    "doubles and is stuck": (lambda s: {3: 5.0, 4: 6.0}.get(s, 2.3 + wobble(s)), AT_CHANCE, 3),
    "is stuck after a late spike": (lambda s: {90: 88, 91: 4.5}.get(s, 2.3 + wobble(s)), {}, 90),
    "doubles on a plateau": (lambda s: {90: 5.0, 91: 6.0}.get(s, 2.3 + wobble(s)), {}, None),
    "ends at a constant guess": (lambda s: {1: 0.3, 2: 40, 3: 80}.get(s, 0.12), AT_CHANCE, 2),
    "ends at word frequencies": (lambda s: 7.5 if s > 120 else 3 + 7.8 * 0.9**s, {}, 121),
    "climbs with a score at chance": (lambda s: 1 + s / 5, AT_CHANCE, 17),
    "loses its score": (
        lambda s: 2.3 - 0.02 * s * (s <= 40) + wobble(s),
        {"val_acc": lambda s: s / 70 if s <= 40 else 0.1},
        41,
    ),
    "is signed and explodes": (lambda s: 1 - s / 50 if s < 150 else 1e9, {}, 150),
    "sinks back to chance all run long": (
        lambda s: 1.6 if s == 1 or s > 180 else 2 + (180 - s) * (0.3 + 20 * wobble(s)),
        {},
        2,
    ),
    "explodes and learns": (lambda s: EXPLOSION.get(s, learns(s)), {}, None),
    "spikes and recovers": (lambda s: EXPLOSION.get(s - 99, learns(s)), {}, None),
    "has one bad batch": (lambda s: 500 if s == 9 else 0.4 + wobble(s), {}, None),
    "ends in a warm restart": (lambda s: 0.02 + learns(s * 9) + 0.4 * (s > 185), {}, None),
    "begins task after task": (lambda s: 2.3 * 0.95 ** ((s - 1) % 47), {}, None),
    "rises with the game's score": (lambda s: s / 5, {"printed/avg_score": lambda s: s % 7}, None),
}


@pytest.mark.parametrize("course", COURSES)
def test_a_loss_that_went_up_must_have_something_to_show(course):
    loss, scores, step = COURSES[course]

    def values(s):
        return {"loss": loss(s)} | {name: of(s) for name, of in scores.items() if s % 20 == 0}

    summary = summary_of(steps(200, values=values))
    assert [(f.kind, f.step) for f in summary.findings] == ([("diverged", step)] if step else [])


def test_a_loss_that_jumps_once_and_learns_nothing_has_too_high_a_rate():
    def values(s):
        scores = {"val_acc": AT_CHANCE["val_acc"](s)} if s % 20 == 0 else {}
        return {"loss": 9.5 if s == 18 else 2.3 + wobble(s) * (s > 5)} | scores

    [found] = summary_of(steps(200, values=values)).findings
    assert (found.kind, found.is_error) == ("at_chance", True)
    assert found.advice.startswith("Lower the learning rate")


def test_a_few_epochs_can_show_an_explosion():
    assert kinds(summary_of(steps(6, values=lambda step: {"loss": 30.0**step}))) == ["diverged"]


def test_an_explosion_at_the_end_of_a_long_run_is_divergence():
    items = steps(1000, values=lambda step: {"loss": 5.0 ** max(step - 990, 0)})
    assert [(f.kind, f.step) for f in summary_of(items).findings] == [("diverged", 991)]


@pytest.mark.parametrize(
    ("phase", "end", "found"),
    [
        ("data", FINISHED, True),
        ("eval", None, True),
        ("eval", FINISHED, False),
        ("other", FINISHED, False),
    ],
)
def test_a_stall_is_reported_unless_it_was_evaluation_or_came_after_training(phase, end, found):
    stall = {"event": "stall", "step": 6, "seconds": 90, "phase": phase, "location": PLACE}
    findings = summary_of([*steps(5), stall], end=end).findings
    assert [(f.kind, f.step, f.location.line) for f in findings] == [("stall", 6, 12)] * found


@pytest.mark.parametrize(
    ("main", "part"),
    [("train_loss", "kl_loss"), ("train/total_loss", "train/kl_loss"), ("train_ce_loss", "z_loss")],
)
def test_an_auxiliary_loss_does_not_hide_the_training_loss(main, part):
    items = steps(100, values=lambda step: {part: 0.1, main: 1 / step if step < 50 else 1e6})
    assert [(f.kind, f.metric) for f in summary_of(items).findings] == [("diverged", main)]


def test_a_stall_gives_its_length_as_a_lower_bound():
    stall = {"event": "stall", "step": 2, "seconds": 2, "phase": "other"}
    [found] = summary_of([*steps(5), stall]).findings
    assert "made no step for at least 2.00 s, outside the timed phases." in found.evidence


@pytest.mark.parametrize("facts", [{}, {"supervisor": "s"}])
def test_explog_run_is_recommended_only_where_it_was_not_used(facts):
    items = [{name: row[name] for name in FIXED_COLUMNS} for row in steps(30)]
    verdict = summary_of(items, **facts).verdict
    assert "not timed" in verdict
    assert ("explog run" in verdict) == (not facts)
