"""Runs the scripts of the selected tests, on whatever GPU torch finds: simulated or real."""

import inspect
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

import pytest
import torch

from explog.logging_core.log.entries import read_start
from support import execute, rows

RUN_SCRIPT = Path(__file__).with_name("run_script.py")
# The `explog` command need not be installed beside this Python.
EXPLOG = [sys.executable, "-m", "explog"]
# The first steps on a real GPU also load kernels and make library handles.
WARM_UP = 5

if "PYTHONPATH" in os.environ:  # The scripts run in other folders.
    _paths = os.environ["PYTHONPATH"].split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, _paths))
# Or an import that asks whether CUDA is available would make it unusable in forked children.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


@dataclass
class Run:
    """What a script has left behind."""

    folder: Path
    status: int
    stderr: str
    logs: list[Path]

    @property
    def result(self):
        """What the script's function returned."""
        return json.loads((self.folder / "result.json").read_text())

    @property
    def log(self):
        assert len(self.logs) == 1, self.logs
        return self.logs[0]

    @cached_property
    def summary(self):
        return json.loads(execute(*EXPLOG, "summarize", self.log, "--json").stdout)

    @property
    def counts(self):
        return self.summary["steps"], self.summary["inputs"]

    @property
    def findings(self):
        return {finding["kind"]: finding for finding in self.summary["findings"]}

    def column(self, name):
        return [row[name] for row in rows(self.log) if name in row]

    def usual(self, name):
        """Return a column's median over the steps after warm-up, with 0 for an empty cell."""
        steps = [row for row in rows(self.log) if "time_spent" in row]
        return median(row.get(name, 0) for row in steps[WARM_UP:])


def pytest_configure(config):
    config.addinivalue_line("markers", "runs: the script of a test; see support.gpu.runs")


@pytest.fixture(scope="session", autouse=True)
def _calibrated_gpu():
    """Measure how fast `torch.cuda._sleep` counts, and tell the scripts."""
    if not torch.cuda.is_available():
        pytest.exit("torch finds no GPU; `make test-cuda` simulates one", returncode=1)
    cycles, speeds = 100_000_000, []
    for _ in range(4):  # A real GPU raises its clock once it has work.
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(cycles // 2)  # The host queues the rest while this one runs.
        start.record()
        torch.cuda._sleep(cycles)
        end.record()
        end.synchronize()
        speeds.append(cycles / start.elapsed_time(end) * 1e3)
    os.environ["GPU_CYCLES_PER_SECOND"] = str(max(speeds))


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def run(request, tmp_path):
    """The outcome of the test's script, once it is clear that nothing has complained."""
    job = _job(request.node)
    if job["alone"]:
        run = _run_alone(job, tmp_path)
    else:
        run = request.getfixturevalue("_forked_runs")[request.node.nodeid]
    assert run.status == job["status"], run.stderr
    if not job["breaks_rules"]:
        for complaint in ("simulated CUDA:", "CUDA warning", "terminate called"):
            assert complaint not in run.stderr, run.stderr
        assert run.stderr.count("Traceback (most recent") == (job["status"] == 1), run.stderr
    said = [line.split()[1] for line in run.stderr.splitlines() if line.startswith("explog: ")]
    assert said in ([], ["running"]), run.stderr
    return run


@pytest.fixture(scope="session")
def _forked_runs(request, tmp_path_factory):
    jobs = {
        item.nodeid: job | {"folder": str(tmp_path_factory.mktemp(job["script"].split("::")[1]))}
        for item in request.session.items
        if (job := _job(item)) and not job["alone"] and not _will_skip(item)
    }
    logs = []
    for explog in {job["explog"] for job in jobs.values()}:
        folder = tmp_path_factory.mktemp("logs")
        plan = [job for job in jobs.values() if job["explog"] == explog]
        (folder / "plan.json").write_text(json.dumps(plan))
        done = _start(explog, folder, "plan.json")
        assert done.returncode == 0, done.stderr
        logs += [
            (read_start(log).fields["args"].get("folder"), log) for log in folder.glob("*.log")
        ]

    def outcome(folder):
        status, stderr = ((folder / name).read_text() for name in ("status", "stderr"))
        return Run(folder, int(status), stderr, [log for name, log in logs if name == folder.name])

    return {test: outcome(Path(job["folder"])) for test, job in jobs.items()}


def _run_alone(job, folder):
    words = [f"{name}={json.dumps(value)}" for name, value in job["arguments"].items()]
    done = _start(job["explog"], folder, job["script"], *words)
    return Run(folder, done.returncode, done.stderr, list(folder.glob("*.log")))


def _start(explog, folder, *words):
    command = [*EXPLOG, "run", "--name=c"] if explog else [sys.executable]
    return subprocess.run(
        [*command, RUN_SCRIPT, *words], cwd=folder, capture_output=True, text=True, timeout=900
    )


def _job(item):
    if (mark := item.get_closest_marker("runs")) is None:
        return None
    script = mark.kwargs["script"]
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return mark.kwargs | {
        "script": f"{item.path.name}::{script.__name__}",
        "arguments": {name: given[name] for name in inspect.signature(script).parameters},
    }


def _will_skip(item):
    lacks_gpu = "second_gpu" in item.fixturenames and torch.cuda.device_count() < 2
    return lacks_gpu or any(mark.args[0] for mark in item.iter_markers("skipif"))
