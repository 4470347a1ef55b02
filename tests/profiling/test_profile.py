"""`explog run --profile`, on real trainings."""

import gzip
import json
from pathlib import Path

import pytest

from explog.logging_core.analysis.loading import load
from explog.logging_core.analysis.summary import summarize
from support import ROOT, explog, with_import_path

# Of `mlp` in models.py with 3 samples. Its first layer needs no gradient for its input.
MLP_FLOPS = 2 * 3 * (2 * 4 * 8 + 3 * 8 * 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiles")
    environment = with_import_path(ROOT / "tests") | {"EXPLOG_PEAK_TFLOPS": "0.001"}
    script = Path(__file__).with_name("models.py")
    result = explog("run", "--profile", "--name=c", script, cwd=folder, env=environment)
    said = [line.split()[1] for line in result.stderr.splitlines() if line.startswith("explog: ")]
    assert said == ["running", "wrote"], result.stderr
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    """The first training of each case."""
    loaded = sorted(map(load, folder.glob("*.log")), key=lambda r: -r.info.facts["start_time"])
    return {run.info.args["case"]: run for run in loaded}


@pytest.fixture(scope="module")
def profiles(runs):
    return {case: summarize(run).profile for case, run in runs.items()}


@pytest.mark.parametrize("case", ["convolutions", "transformer"])
def test_flops_are_those_of_torchs_own_counter(folder, profiles, case):
    assert profiles[case].flops_per_step == json.loads((folder / f"{case}.flops").read_text())
    assert profiles[case].flops_missing == ()


@pytest.mark.parametrize("case", ["slow_backward", "recomputed", "ends_while_profiled"])
def test_evaluation_and_repeated_passes_add_no_flops(profiles, case):
    assert profiles[case].flops_per_step == MLP_FLOPS


def test_a_compiled_model_that_recomputes_has_no_more_flops_than_its_passes_need(profiles):
    assert profiles["recomputed_and_compiled"].flops_per_step == 3 * (2 * 3 * 4 * 4)


def test_what_has_no_formula_is_named_and_not_guessed(profiles):
    assert profiles["uncounted"].flops_per_step == MLP_FLOPS
    assert {"aten::mm", "aten::fft_rfft"} <= set(profiles["uncounted"].flops_missing)


def test_backward_time_goes_to_the_layer_that_made_the_node(profiles):
    slowest = profiles["slow_backward"].layers[0]
    assert (slowest.name, slowest.type) == ("1.1", "Slow")
    assert slowest.backward >= max(0.03, slowest.forward)


def test_the_rate_is_that_of_the_steps_that_were_not_profiled(runs, profiles):
    run, profile = runs["slow_backward"], profiles["slow_backward"]
    first, last = run.info.facts["profiled_steps"]
    assert not any(first <= step <= last for step in run.steady.rows["cumulative_batch_count"])
    assert profile.flops_per_sec == pytest.approx(
        MLP_FLOPS / 3 * summarize(run).steady_inputs_per_sec
    )
    assert profile.mfu == pytest.approx(profile.flops_per_sec / 1e9)


def test_the_trace_names_the_layers(profiles):
    with gzip.open(profiles["transformer"].trace) as file:
        names = {event.get("name") for event in json.load(file)["traceEvents"]}
    assert "TransformerEncoder.layers.1.self_attn (MultiheadAttention) [layer]" in names


def test_a_compiled_module_is_one_layer(profiles):
    assert [layer.name for layer in profiles["compiled"].layers] == ["1"]
    assert "torch.compile" in profiles["compiled"].flops_missing[0]


def test_a_scripted_module_does_not_get_in_the_way(profiles):
    assert profiles["scripted_bystander"].layers


def test_a_model_that_the_garbage_collector_ignores_has_its_layers_named(profiles):
    assert {layer.name for layer in profiles["frozen"].layers} >= {"0", "1.1"}


def test_several_models_are_told_apart(profiles):
    profile = profiles["two_models_and_workers"]
    assert {"Sequential.0", "Sequential#2.0"} <= {layer.name for layer in profile.layers}
    assert profile.flops_per_step == 2 * MLP_FLOPS


@pytest.mark.parametrize(
    ("case", "why"), [("own_profiler_before", "a profiler of its own"), ("too_short", "11 steps")]
)
def test_a_note_says_why_there_is_no_profile(runs, case, why):
    summary = summarize(runs[case])
    assert summary.profile is None
    assert any(why in note for note in summary.notes)


def test_it_stops_early_for_the_scripts_own_profiler(profiles):
    assert (profiles["own_profiler_during"].steps, profiles["transformer"].steps) == (1, 5)


def test_the_summary_and_the_report_show_it(runs):
    log = runs["transformer"].ranks[0].path
    text = explog("summarize", log).stdout
    assert "476 kFLOP a step" in text
    assert max(len(line) for line in text.splitlines() if "trace.json" not in line) <= 80
    explog("report", log, "-o", "report.html")
    assert "476 kFLOP a step" in Path("report.html").read_text()
