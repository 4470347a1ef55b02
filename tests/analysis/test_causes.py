"""Findings name the cause, and their advice fits the run."""

import math
import random
from collections import Counter

import pytest
from pytest import approx

from explog.logging_core.sampling.stacks import Sample, hotspots
from support.synthetic import kinds, steps, summary_of

WARP, DECODE = ("data.py", 7, "warp"), ("data.py", 3, "decode")
NO_LOADER = {"samples_by": "the model's input"}
KILLED = {"event": "end", "status": "killed", "exit_code": 137, "signal": "SIGKILL"}


def sampled(*counts):
    """Return the event for some (phase, sample, count)."""
    return {"event": "hotspots"} | hotspots(Counter({(p, s): n for p, s, n in counts}))


def saved(path, step):
    return {"event": "checkpoint", "path": path, "step": step, "bytes": 1}


def test_input_bound_names_the_function_whose_lines_add_up_and_the_library_inside():
    resize = ("PIL/Image.py", 1, "resize")
    lines = [("data", Sample(("data.py", n, "warp"), resize), 20 - n) for n in range(7, 12)]
    event = sampled(*lines, ("data", Sample(DECODE), 15))
    [found] = summary_of([*steps(30, {"data": 0.1}), event]).findings
    assert found.message.endswith("above all at data.py:7 in warp.")
    assert found.evidence.endswith(
        "79% of the samples taken there, mostly in resize of PIL/Image.py."
    )


@pytest.mark.parametrize(
    ("span", "found"), [("data", ["input_bound"]), ("", ["timer_heavy"]), ("forward", [])]
)
def test_a_timer_counts_for_the_phase_that_it_is_in(span, found):
    event = sampled(("warp", Sample(WARP, span=span), 50))
    findings = summary_of([*steps(30, {"warp": 0.1}), event]).findings
    assert [(f.kind, f.location.function) for f in findings] == [(k, "warp") for k in found]


def test_a_model_that_is_called_by_its_forward_is_not_untimed_code():
    event = sampled(("other", Sample(WARP, span="forward"), 80), ("other", Sample(DECODE), 20))
    assert kinds(summary_of([*steps(30, {"other": 0.1}), event])) == []


@pytest.mark.parametrize(
    ("layers", "facts", "named"),
    [
        ({"Net.a.1.norm": 90, "Net.a.2.norm": 10}, {}, "Net.a.1.norm"),
        ({f"Net.a.{n}.norm": 25 for n in range(4)}, {}, "Net.a.*.norm"),
        ({f"Net.{n}": 25 for n in range(4)}, {}, None),
        ({"Net.norm": 1}, {}, None),
        ({"Net.norm": 100}, {"clock": "cuda"}, None),
    ],
    ids=["one", "in every block", "even", "too few samples", "the GPU is busy"],
)
def test_a_layer_that_dominates_is_named(layers, facts, named):
    event = sampled(*(("forward", Sample(layer=(name, "Norm")), n) for name, n in layers.items()))
    rows = steps(30, {"forward": 0.2}, {"sys/gpu_percent": 95})
    found = summary_of([*rows, event], **facts).findings
    assert [f.message.split()[2:4] for f in found] == ([[named, "(Norm)"]] if named else [])


@pytest.mark.parametrize("junk", [7, [7], {"data": 7}, {"data": {"places": [7, {"file": 1}]}}])
def test_a_damaged_event_costs_only_the_place(junk):
    event = {"event": "hotspots", "phases": junk, "timers": junk, "samples": "many"}
    assert kinds(summary_of([*steps(30, {"data": 0.1}), event])) == ["input_bound"]


def test_one_long_evaluation_is_not_the_cost_of_each():
    rows = steps(100, lambda s: {} if s % 20 else {"eval": 30 if s == 100 else 0.1})
    [found] = summary_of(rows).findings
    assert found.evidence.endswith("for 30.0 s at step 100, and otherwise for about 100 ms.")
    assert "less often" not in found.advice


def later(phases, step=50):
    return lambda n: phases if n > step else {}


TWICE = {"forward": 0.06, "backward": 0.12, "optimizer": 0.01}


@pytest.mark.parametrize(
    ("phases", "early", "late", "found"),
    [
        (TWICE, {"sys/cpu_wait_percent": 0}, {"sys/cpu_wait_percent": 45}, []),
        (TWICE, {"sys/cpu_wait_percent": 0}, {"sys/cpu_wait_percent": 0}, ["slowdown"]),
        (TWICE, {"sys/cpu_percent": 100}, {"sys/cpu_percent": 50}, []),
        (TWICE, {"sys/cpu_percent": 100}, {"sys/cpu_percent": 100}, ["slowdown"]),
        (TWICE, {}, {"loss_2": 1}, []),
        ({"backward": 0.15, "optimizer": 0.03}, {}, {}, []),
    ],
    ids=["neighbour", "alone", "less CPU", "same CPU", "second model", "unfrozen"],
)
def test_a_slowdown_is_the_scripts_own_and_no_extra_work(phases, early, late, found):
    assert (
        kinds(summary_of(steps(100, later(phases), lambda n: late if n > 50 else early))) == found
    )


@pytest.mark.parametrize(
    ("workers", "count", "found"), [(8, 80, False), (0, 80, True), (8, 800, True)]
)
def test_a_prefetch_queue_that_drains_is_no_slowdown(workers, count, found):
    rows = steps(count, later({"data": 0.1}, count // 2))
    assert ("slowdown" in kinds(summary_of(rows, loader={"num_workers": workers}))) == found


def test_profiled_steps_are_in_no_steady_figure():
    rows = steps(30, lambda n: {"other": 3.0} if 10 <= n <= 13 else {})
    summary = summary_of(rows, profiled_steps=[10, 13])
    assert (kinds(summary), summary.steady_inputs_per_sec) == ([], approx(320))


@pytest.mark.parametrize(
    ("values", "facts", "step"),
    [
        (lambda s: {"loss": s}, NO_LOADER, None),
        (lambda s: {"loss": s}, NO_LOADER | {"rl_signs": ["single samples"]}, None),
        (lambda s: {"loss": 1 if s < 50 else 200}, NO_LOADER | {"rl_signs": []}, 50),
        (lambda s: {"loss": 1 if s < 50 else 200, "val_acc": 0.1}, NO_LOADER, 50),
        (lambda s: {"loss": s, "reward": s % 7}, {}, None),
        (lambda s: {"loss": s, "val_acc": s / 100}, {}, None),
        (lambda s: {"loss": 1 if s < 50 else 1e9}, NO_LOADER, 50),
        (lambda s: {"loss": {1: 0.01, 2: 4e11}.get(s, 1e5 / s)}, NO_LOADER, 2),
        (lambda s: {"loss": 1e9 if s == 2 else 1}, {}, None),
    ],
    ids=[
        *("older log", "moving targets", "plain tensors", "validated", "reward", "improving"),
        *("RL explodes", "at once", "recovers"),
    ],
)
def test_a_rising_loss_has_not_always_diverged(values, facts, step):
    findings = summary_of(steps(100, values=values), **facts).findings
    assert [(f.kind, f.step) for f in findings] == ([("diverged", step)] if step else [])


@pytest.mark.parametrize(
    ("last_norm", "checkpoint", "advice"),
    [(1.0, "20.pt", "Nothing led up"), (900.0, "20.pt", "Lower"), (math.nan, "10.pt", "Lower")],
)
def test_a_nan_comes_with_what_was_before_it(last_norm, checkpoint, advice):
    def values(step):
        norm = {5: math.inf, 20: last_norm}.get(step, 1.0)
        spoiled = {"loss": math.nan, "grad_norm": math.nan} if step > 20 else {}
        return {"loss": 1.0, "grad_norm": norm, "lr": step / 100} | spoiled

    checkpoints = [saved(f"{step}.pt", step) for step in (10, 20, 30)]
    [found] = summary_of([*steps(30, values=values), *checkpoints]).findings
    assert (found.metric, found.step) == ("loss", 21)
    assert "(usually 1) and the learning rate was 0.2." in found.evidence
    assert f"The last checkpoint before it is {checkpoint}" in found.evidence
    assert found.advice.startswith(advice)
    assert "clip" not in found.advice


def test_an_overflow_that_a_scaler_skips_is_no_fault():
    rows = steps(9, values=lambda s: {"loss": 1.0, "grad_norm": 1.0 if s < 9 else math.inf})
    assert kinds(summary_of(rows)) == []


def validated(training=lambda step: 10 / step, **curves):
    def values(step):
        epoch = {name: curve[step // 10 - 1] for name, curve in curves.items()}
        return {"loss": training(step)} | ({} if step % 10 else epoch)

    return steps(10 * len(next(iter(curves.values()))), values=values)


TURNS = [1.0, 0.7, 0.6, 0.66, 0.75, 0.85, 0.95, 1.1]


def test_overfitting_gives_the_best_step_and_its_checkpoint():
    [found] = summary_of([*validated(val_loss=TURNS), saved("best.pt", 30)]).findings
    assert (found.kind, found.metric, found.step) == ("overfitting", "val_loss", 30)
    assert found.advice.startswith("Keep best.pt")
    [found] = summary_of([*validated(test_loss=TURNS), saved("best.pt", 30)]).findings
    assert found.advice.startswith("Validate, and stop earlier")
    assert kinds(summary_of(validated(val_acc=[1 - x / 2 for x in TURNS]))) == ["overfitting"]


def test_what_only_looks_like_overfitting():
    assert kinds(summary_of(validated(val_loss=TURNS[:5]))) == []
    assert kinds(summary_of(validated(valid_loss=range(8, 0, -1), test_loss=TURNS))) == []
    assert kinds(summary_of(validated(eval_return=[1 - x / 2 for x in TURNS]))) == []
    assert kinds(summary_of(validated(lambda step: 1.0, val_loss=TURNS))) == []
    assert kinds(summary_of(validated(val_loss=TURNS, val_acc=range(8)))) == []


def test_a_noisy_plateau_is_seldom_taken_for_overfitting():
    rng = random.Random(0)
    curves = ([rng.gauss(1, 0.15) for _ in range(rng.choice([6, 12]))] for _ in range(40))
    assert sum(bool(summary_of(validated(val_loss=curve)).findings) for curve in curves) <= 1


@pytest.mark.parametrize(
    ("limit", "found"), [(5e9, ["out_of_memory", "memory_growth"]), (5e10, ["memory_growth"])]
)
def test_a_leak_that_ended_in_a_kill_comes_before_speed(limit, found):
    rows = steps(300, {"data": 0.1}, lambda step: {"sys/rss_bytes": 1.5e7 * step})
    assert kinds(summary_of(rows, end=KILLED, memory_limit=limit)) == [*found, "input_bound"]


@pytest.mark.parametrize(
    ("error", "found"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", ["out_of_memory"]),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", ["out_of_memory"]),
        ("MemoryError", ["out_of_memory"]),
        ("KeyError: 'memory'", []),
    ],
)
def test_a_run_whose_error_says_why_it_failed_is_not_called_a_riddle(error, found):
    summary = summary_of(steps(30), end={"event": "end", "status": "failed", "error": error})
    assert kinds(summary) == found and "do not show why" not in summary.verdict
    assert ("ran out of memory in step 31" in summary.verdict) == bool(found)


def test_a_run_that_failed_before_its_first_step_is_not_said_to_have_had_no_problem():
    summary = summary_of([], end={"event": "end", "status": "failed", "error": "KeyError: 'lr'"})
    assert summary.verdict == "The run failed on an error before step 1."


def test_a_leak_in_the_workers_is_said_to_be_there():
    def values(step):
        workers = {"sys/worker_bytes": 1e7 * step} if step < 100 else {}
        return {"sys/rss_bytes": 1e9 + sum(workers.values())} | workers

    rows = list(steps(100, values=values))
    assert "in the loader's workers" in summary_of(rows, loader={"num_workers": 2}).verdict
    assert "in the script's child processes" in summary_of(rows).verdict


@pytest.mark.parametrize("count", [3, 50])
@pytest.mark.parametrize("status", ["failed", "killed"])
def test_a_run_that_did_not_finish_gets_no_all_clear(status, count):
    verdict = summary_of(steps(count), end={"event": "end", "status": status}).verdict
    assert verdict.startswith("The run failed" if status == "failed" else "The run was stopped")


def test_one_process_is_not_told_about_collectives():
    stall = {"event": "stall", "step": 2, "seconds": 20, "phase": "backward"}
    assert "collective" not in summary_of([*steps(5), stall]).findings[0].advice


@pytest.mark.parametrize(("count", "found"), [(0, ["stall"]), (5, [])])
def test_a_first_batch_is_a_stall_only_if_it_never_comes(count, found):
    stall = {"event": "stall", "step": 1, "seconds": 20, "phase": "data"}
    assert kinds(summary_of([stall, *steps(count)], end=KILLED)) == found


def test_reading_a_profile_is_no_stall():
    stall = {"event": "stall", "step": 14, "seconds": 20, "phase": ""}
    assert kinds(summary_of([*steps(30), stall], profiled_steps=[10, 13])) == []
    assert kinds(summary_of([*steps(30), stall], profiled_steps=[5, 8])) == ["stall"]


@pytest.mark.parametrize(("waiting", "found"), [(0, ["untimed"]), (80, [])])
def test_a_busy_machine_makes_no_fault_of_a_tiny_models_overhead(waiting, found):
    tiny = {"forward": 0.005, "backward": 0.005, "other": 0.016}
    summary = summary_of(steps(50, tiny, {"sys/cpu_wait_percent": waiting}))
    assert kinds(summary) == found
    assert any("waited for a free CPU 80%" in note for note in summary.notes) == bool(waiting)


def test_a_log_that_is_mostly_damaged_gets_no_all_clear():
    assert "damaged" in summary_of([*steps(30), *[b"x,y\n"] * 40]).verdict


@pytest.mark.parametrize(
    ("first", "said"), [(20, "Begin with t.py:1 in f (20%)."), (5, "many lines")]
)
def test_untimed_code_without_one_cause_says_so(first, said):
    lines = [("other", Sample(("t.py", n, "f")), 1) for n in range(2, 102 - first)]
    event = sampled(("other", Sample(("t.py", 1, "f")), first), *lines)
    [found] = summary_of([*steps(30, {"other": 0.1}), event]).findings
    assert (found.location, said in found.advice) == (None, True)


def test_two_like_evaluations_are_no_hiccup():
    assert kinds(summary_of(steps(30, lambda s: {} if s % 15 else {"eval": 1.0}))) == ["eval_heavy"]


COMPILER = ("torch/_dynamo/convert_frame.py", 9, "__call__")


@pytest.mark.parametrize("sample", [Sample(WARP, COMPILER), Sample(COMPILER)])
def test_compiling_after_the_training_is_no_slow_evaluation(sample):
    def summary(seconds, compiling):
        event = sampled(("eval", sample, compiling), ("eval", Sample(DECODE), 20))
        return summary_of([*steps(100, lambda s: {"eval": seconds.get(s)}), event])

    compiled = summary({100: 30}, compiling=80)
    assert kinds(compiled) == []
    assert "torch.compile" in compiled.notes[0]
    assert kinds(summary({100: 30}, compiling=5)) == ["eval_heavy"]
    assert kinds(summary({20: 30, 40: 3, 60: 3, 80: 3, 100: 3}, compiling=80)) == ["eval_heavy"]
