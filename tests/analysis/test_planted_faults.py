"""Faults planted in a real script are found in what `explog run` logs of it."""

import socket
import sys
from pathlib import Path

import pytest
from pytest import approx

import explog as library
from explog.logging_core.analysis.loading.load import load
from support import explog
from support.faults import write_script
from support.synthetic import kinds


def run(*arguments, launcher=(sys.executable,)):
    explog("run", "--name", "e", "--", *launcher, write_script(), *arguments)
    return library.read("e.log").summary


def test_a_slow_loader_is_found_and_mending_it_gains_what_was_predicted():
    healthy, faulty = run("none", 40), run("loader", 40)
    assert (kinds(healthy), kinds(faulty)) == ([], ["input_bound"])
    advice = "num_workers=0" if load(Path("e.log")).fact("hardware")["cpus"] > 1 else "on 1 CPU"
    assert advice in faulty.findings[0].advice
    real = healthy.steady_inputs_per_sec / faulty.steady_inputs_per_sec
    assert faulty.findings[0].max_speedup == approx(real, rel=0.5)


def test_a_tiny_healthy_model_raises_no_alarm():
    assert kinds(run("none", 300, 0)) == []


def test_a_slow_get_batch_is_named_by_its_line():
    (finding,) = run("get_batch", 40).findings
    assert (finding.kind, finding.location.function) == ("untimed", "get_batch")
    assert "the slow line" in Path("train.py").read_text().splitlines()[finding.location.line - 1]


@pytest.mark.parametrize(
    ("fault", "steps", "kind"),
    [
        ("eval", 30, "eval_heavy"),
        ("checkpoint", 30, "checkpoint_heavy"),
        ("slowdown", 60, "slowdown"),
        ("leak", 240, "memory_growth"),
        ("nan", 20, "non_finite"),
        ("diverge", 100, "diverged"),
    ],
)
def test_the_fault_is_the_verdict(fault, steps, kind):
    assert kinds(run(fault, steps))[0] == kind


@pytest.mark.parametrize(("fault", "rank", "phase"), [("loader", 1, "data"), ("body", 0, "other")])
def test_a_straggler_is_named_under_torchrun(fault, rank, phase):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    finding = run(f"{fault}@{rank}", 30, launcher=torchrun).findings[0]
    assert (finding.kind, finding.rank, finding.phase) == ("straggler", rank, phase)
