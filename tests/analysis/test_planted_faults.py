"""Faults planted in a real script are found in what `explog run` logs of it."""

import os
import shutil
import sys

import pytest
from pytest import approx

import explog as library
from support import ROOT, explog, with_import_path
from support.synthetic import kinds

SCRIPT = ROOT / "tests/support/planted.py"
STEPS = {
    "loader@1": 30,  # Each rank numbers its own logs, so the runs of two ranks come first.
    "body@0": 30,
    "none": 40,
    "tiny": 300,
    "loader": 40,
    "get_batch": 40,
    "eval": 30,
    "checkpoint": 30,
    "slowdown": 60,
    "leak": 240,
    "nan": 20,
    "diverge": 100,
}


@pytest.fixture(scope="module")
def summaries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    shutil.copy(SCRIPT, folder / "train.py")
    words = [f"{fault}:{steps}" for fault, steps in STEPS.items()]
    explog("run", "--name=e", "train.py", *words, cwd=folder, env=with_import_path(ROOT / "tests"))
    logs = ["e.log", *(f"e-{number}.log" for number in range(2, len(STEPS) + 1))]
    return dict(zip(STEPS, (library.read(folder / log).summary for log in logs), strict=True))


def test_a_slow_loader_is_found_and_mending_it_gains_what_was_predicted(summaries):
    healthy, faulty = summaries["none"], summaries["loader"]
    assert (kinds(healthy), kinds(faulty)) == ([], ["input_bound"])
    has_spare_cpu = sys.platform != "linux" or len(os.sched_getaffinity(0)) > 1
    advice = "num_workers=0" if has_spare_cpu else "on 1 CPU"
    assert advice in faulty.findings[0].advice
    real = healthy.inputs_per_sec / faulty.inputs_per_sec
    assert faulty.findings[0].max_speedup == approx(real, rel=0.02)


def test_a_tiny_healthy_model_raises_no_alarm(summaries):
    assert kinds(summaries["tiny"]) == []


def test_a_slow_get_batch_is_named_by_its_line(summaries):
    (finding,) = summaries["get_batch"].findings
    assert (finding.kind, finding.location.function) == ("untimed", "get_batch")
    assert "the slow line" in SCRIPT.read_text().splitlines()[finding.location.line - 1]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("eval", "eval_heavy"),
        ("checkpoint", "checkpoint_heavy"),
        ("slowdown", "slowdown"),
        ("leak", "memory_growth"),
        ("nan", "non_finite"),
        ("diverge", "diverged"),
    ],
)
def test_the_fault_is_the_verdict(summaries, fault, kind):
    assert kinds(summaries[fault])[0] == kind


@pytest.mark.parametrize(("fault", "rank", "phase"), [("loader", 1, "data"), ("body", 0, "other")])
def test_a_straggler_is_named(summaries, fault, rank, phase):
    finding = summaries[f"{fault}@{rank}"].findings[0]
    assert (finding.kind, finding.rank, finding.phase) == ("straggler", rank, phase)
