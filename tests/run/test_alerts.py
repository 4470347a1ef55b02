"""Alerts while a run is live, and `--stop-on`."""

import math
import random
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from explog.cli.supervisor import alerts
from explog.cli.supervisor.watching import ThinnedLog, Watch, WatchedRun
from explog.logging_core.log.opening import open_log
from support import EXPLOG, events, explog, python, summary, wait_for, write
from support.synthetic import steps, write_log

NAN = math.nan


class LiveRun:
    """Writes the logs of some ranks, and polls them on a clock of its own."""

    def __init__(self, ranks=1):
        self.paths = [Path(f"a.rank{n}.log" if n else "a.log") for n in range(ranks)]
        self.open(append=False)
        self.step = self.now = 0
        self.watched = WatchedRun(stall_after=15)
        self.watched.logs = {n: ThinnedLog(path) for n, path in enumerate(self.paths)}

    def open(self, append):
        facts = {"name": "a", "world_size": len(self.paths), "start_time": 1.0, "supervisor": "s"}
        opened = (open_log(p, facts | {"rank": n}, append) for n, p in enumerate(self.paths))
        self.writers = [writer for writer, _ in opened]

    def train(self, steps, values=lambda step, rank: {}, seconds=100):
        """Return the alerts after some more steps."""
        numbers = range(self.step + 1, self.step + steps + 1)
        for rank, writer in enumerate(self.writers):
            fixed = ((0.01, n / 100, 8, 8 * n, n, 800.0) for n in numbers)
            writer.write_rows([(f, {"loss": 1.0} | values(f[4], rank), None) for f in fixed])
        self.step, self.now = self.step + steps, self.now + seconds
        return self.watched.poll(self.now)


def loss(function):
    return lambda step, rank: {"loss": function(step)}


def test_a_nan_is_told_at_once_and_once_with_its_exact_step_however_long_the_run():
    run = LiveRun()
    assert run.train(30_000, loss(lambda step: 1 + 1 / step)) == []
    (found,) = run.train(5000, loss(lambda step: NAN if step == 31_007 else 1.0), seconds=0)
    assert (found.kind, found.step) == ("non_finite", 31_007)
    assert run.watched.logs[0].log().rows.height < 1200
    assert run.train(100, loss(lambda step: NAN)) == []


def test_thinning_keeps_the_columns_that_few_rows_have():
    run = LiveRun()
    for _ in range(4):
        run.train(5000, lambda step, _: {"val": step} if step % 1000 == 333 else {})
    assert run.watched.logs[0].log().rows["val"].drop_nulls().to_list() == [
        *range(333, 20_000, 1000)
    ]


def test_a_nan_on_the_last_rank_alone_is_told():
    run = LiveRun(ranks=3)
    (found,) = run.train(3000, lambda step, rank: {"loss": NAN} if (step, rank) == (77, 2) else {})
    assert (found.kind, found.step) == ("non_finite", 77)


@pytest.mark.parametrize("is_announced", [True, False])
def test_a_rank_of_a_sweep_is_followed_also_after_the_first_has_ended(is_announced):
    run, watch = LiveRun(ranks=2), Watch(stall_after=15)
    run.train(30)
    for rank in range(1 + is_announced):
        watch.add(run.paths[rank], rank)
    run.writers[0].event("exit", status="finished")
    watch.add(write_log("next.log", steps(30)), 0)
    assert [*watch.poll(), *watch.poll()] == []  # The first reads the end, the second acts on it.
    run.writers[1].write_rows([((0.01, 0.31, 8, 248, 31, 800.0), {"loss": NAN}, None)])
    watch.add(run.paths[1], 1)
    (alert,) = watch.poll()
    assert (Path(alert["log"]).name, alert["finding"]["kind"]) == ("a.log", "non_finite")


def test_a_spike_is_no_alert_but_a_divergence_is():
    run = LiveRun()
    assert run.train(5000, loss(lambda step: 1 + 100 / (step + 100))) == []
    assert run.train(10, loss(lambda step: 1000.0)) + run.train(200) + run.train(200) == []
    assert run.train(10, loss(lambda step: 1000.0)) == []
    (found,) = run.train(30, loss(lambda step: 2000.0))
    assert found.kind == "diverged"


@pytest.mark.parametrize(("steps", "kinds"), [(10, []), (200, ["diverged"])])
def test_a_divergence_that_is_first_seen_at_the_end_counts_if_it_has_lasted(steps, kinds):
    run = LiveRun()
    run.train(300, loss(lambda step: 1 + 100 / (step + 100)))
    assert run.train(steps, loss(lambda step: 1000.0), seconds=0) == []
    assert [found.kind for found in run.watched.poll(run.now, is_last=True)] == kinds


def test_a_metric_that_overflows_for_a_step_is_no_alert():
    run = LiveRun()
    assert run.train(50, lambda step, _: {"norm": math.inf if step == 50 else 1.0}) == []
    assert run.train(50, lambda step, _: {"norm": 1.0}) == []


@pytest.mark.parametrize(
    "val_loss",
    [
        lambda step: NAN if step < 4500 else 0.5,
        lambda step: NAN if step % 512 else 0.5,
        lambda step: 0.5 if step % 700 == 1 else NAN,
    ],
    ids=["until the first", "between", "after one at the start"],
)
def test_nan_for_no_evaluation_is_no_alert(val_loss):
    run = LiveRun()
    for _ in range(12):
        assert run.train(450, lambda step, _: {"val_loss": val_loss(step)}) == []


def test_a_validation_loss_that_turns_nan_after_its_placeholder_is_told():
    def values(step, rank):
        return {"val_loss": 0.5 if 100 <= step < 3001 else NAN}

    run = LiveRun()
    assert run.train(3000, values) == []
    assert [(found.kind, found.step) for found in run.train(1, values)] == [("non_finite", 3001)]


def test_a_score_that_is_nan_in_one_evaluation_is_no_alert():
    def values(step, rank):
        return {"precision": NAN if step == 300 else 0.5} if step % 100 == 0 else {}

    run = LiveRun()
    assert [found for _ in range(12) for found in run.train(40, values)] == []


@pytest.mark.parametrize(("rate", "kinds"), [(0.01, []), (0, ["diverged"])])
def test_a_loss_that_explodes_and_falls_back_is_given_time_to_learn(rate, kinds):
    values = loss(lambda step: {2: 1e4, 3: 3e12}.get(step, 2.3 / (1 + rate * max(step - 100, 0))))
    run = LiveRun()
    assert [found for _ in range(5) for found in run.train(30, values)] == []
    assert [found.kind for _ in range(3) for found in run.train(3000, values)] == kinds


@pytest.mark.parametrize(("until", "kinds"), [(120, []), (math.inf, ["memory_growth"])])
def test_memory_must_keep_growing(until, kinds):
    def memory(step, rank):
        return {"sys/rss_bytes": 1e9 + 5e6 * min(step, until)} if step % 10 == 0 else {}

    run = LiveRun()
    assert run.train(120, memory) == []
    assert [f.kind for _ in range(6) for f in run.train(200, memory, seconds=20)] == kinds


def test_what_went_wrong_before_a_restart_is_no_news():
    run = LiveRun()
    run.writers[0].write_rows([((0.01, 0.01, 8, 8, 1, 800.0), {"loss": NAN}, None)])
    run.writers[0].event("stall", step=1, seconds=20, phase="data")
    run.writers[0].close()
    run.open(append=True)
    run.step = 1
    assert run.train(50) == []


def test_a_long_checkpoint_is_given_more_time_than_a_stall():
    run = LiveRun()
    run.train(50)
    run.writers[0].event("stall", step=51, seconds=15, phase="checkpoint")
    assert run.train(0) + run.train(0, seconds=100) == []
    assert [found.kind for found in run.train(0, seconds=100)] == ["stall"]
    run.train(50)
    run.writers[0].event("stall", step=101, seconds=60, phase="data")
    assert [found.step for found in run.train(0, seconds=0)] == [101]


def test_a_run_in_which_the_rules_find_a_fault_never_looks_healthy():
    rng, faults, quiet = random.Random(0), 0, 0
    for _ in range(200):
        count, noise = rng.choice([6, 30, 300]), rng.choice([0, 0.02, 0.2])
        turn, length = rng.randrange(count), rng.choice([1, 4, count])
        factor, fall = rng.choice([1, 1.3, 1.6, 2.2, 6, 1e4]), rng.choice([0, 1, 20])
        leak, shift = rng.choice([0, 0, 7e7, 4e8]), rng.choice([0, 0, 0, -3])
        rows = steps(count)
        for n, row in enumerate(rows):
            level = 2 / (1 + fall * n / count) * rng.lognormvariate(0, noise)
            row["loss"] = shift + level * (factor if turn <= n < turn + length else 1)
            row["sys/rss_bytes"] = 3e8 + leak * n / count
        log = ThinnedLog(write_log("e.log", rows))
        log.poll()
        is_faulty = any(finding["kind"] in alerts.KINDS for finding in summary("e.log")["findings"])
        assert not (is_faulty and log.looks_healthy()), rows
        faults, quiet = faults + is_faulty, quiet + log.looks_healthy()
    assert min(faults, quiet) > 20


def test_a_healthy_run_is_watched_without_polars():
    script = """
        import explog, psutil, time
        for step in range(1, 61):
            explog.step(samples=1)
            explog.log(loss=1 / step)
            time.sleep(0.05)
        others = psutil.Process().parent().children()
        print(len(others) > 1, any("polars" in m.path for p in others for m in p.memory_maps()))
    """
    assert explog("run", write("a.py", script)).stdout == "True False\n"


def test_the_rules_wait_in_proportion_to_their_cost():
    run = LiveRun()
    run.train(50)
    run.train(50, seconds=0)
    assert run.watched.logs[0].has_news


LOOP = """
    import os, signal, sys, time, explog
    signal.signal(signal.SIGTERM, lambda *_: (open("saved", "w"), sys.exit(0)))
    for step in range(1, int(sys.argv[1])):
        explog.step()
        explog.log(loss=float("nan") if step >= 5 else 1.0)
        time.sleep(0.01)
        if os.path.exists("enough"):
            break
"""


def said(result):
    return [line for line in result.stderr.splitlines() if line.startswith("explog: ")][1:]


def test_an_alert_comes_while_the_script_runs_and_leaves_it_alone():
    command = [*EXPLOG, "run", "--name=a", "--stop-on=stall", write("t.py", LOOP), "12000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        (alert,) = wait_for(lambda: Path("a.log").exists() and events("a.log", "alert"))
        Path("enough").touch()
        result = SimpleNamespace(stderr=process.communicate()[1])
    assert (process.returncode, Path("saved").exists()) == (0, False)
    assert (alert["kind"], alert["step"]) == ("non_finite", 5)
    assert said(result) == [f"explog: {alert['message']}"]


def test_stop_on_reaches_a_script_below_a_shell_and_the_summary_says_why():
    shell = f"{Path(EXPLOG[0]).with_name('python')} {write('t.py', LOOP)} 12000; true"
    options = ["--name=a", "--stop-on", "diverged,non-finite"]
    result = explog("run", *options, "--", "sh", "-c", shell, status=128 + signal.SIGTERM)
    assert Path("saved").exists()
    assert said(result)[1:] == ["explog: --stop-on non_finite sends SIGTERM to the script"]
    assert "--stop-on non_finite" in summary("a.log")["ending"]


def test_a_script_that_ends_before_it_can_be_stopped_does_not_pass():
    result = explog(
        "run", "--name=a", "--stop-on=non_finite", write("t.py", LOOP), "6", status=None
    )
    assert result.returncode != 0
    assert len(events("a.log", "alert")) == 1


def test_a_run_that_ends_at_chance_after_an_explosion_does_not_pass():
    script = """
        import explog
        for step in range(1, 200):
            explog.step()
            explog.log(loss={2: 1e4, 3: 3e12}.get(step, 2.3), val_loss=float("nan"))
        """
    explog("run", "--name=a", "--stop-on=diverged", write("t.py", script), status=1)
    assert [(each["kind"], each["step"]) for each in events("a.log", "alert")] == [("diverged", 2)]


def test_a_loss_that_climbs_on_plain_tensors_does_not_pass():
    script = """
        import torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(120):
            (0 * model(torch.ones(4, 2)).sum() + 200 ** (step / 120)).backward()
            optimizer.step()
        """
    result = explog("run", "--name=a", "--stop-on=diverged", write("t.py", script), status=None)
    assert result.returncode != 0
    assert summary("a.log")["findings"][0]["kind"] == "diverged"


def test_a_stall_is_said_once_and_a_script_that_exits_in_order_still_fails():
    script = write("t.py", LOOP.replace("0.01", "600 if step == 4 else 0.001"))
    options = ["--name=a", "--stall-after=1", "--stop-on=stall"]
    result = explog("run", *options, script, "9", status=128 + signal.SIGTERM)
    assert sum("t.py:7" in line for line in said(result)) == 1
    assert "--stop-on" in said(result)[-1]
    assert [alert["kind"] for alert in events("a.log", "alert")] == ["stall"]


def test_a_script_that_ignores_sigterm_is_killed(monkeypatch):
    monkeypatch.setattr(alerts, "GRACE", 0.1)
    with subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 100"]) as process:
        wait_for(lambda: psutil.Process(process.pid).name() == "sleep")
        LiveRun()
        stall = {"kind": "stall", "message": ""}
        alerts.Alerts(Path("a.log"), {"stall"}, process.pid).take("a.log", stall)
        assert process.wait() == -signal.SIGKILL


NAN_AFTER = """
    import explog, os, shutil, time
    explog.log(loss=1.0)
    {}
    for step in range(12000):
        explog.log(loss=float("nan") if step > 5 else 0.5)
        time.sleep(0.01)
"""


def test_stop_on_works_after_the_script_has_cleared_the_logs_folder():
    script = write("t.py", NAN_AFTER.format('shutil.rmtree("out"); os.mkdir("out")'))
    explog("run", "--name=a", "--log-dir=out", "--stop-on=non_finite", script, status=143)
    assert "--stop-on non_finite" in summary("out/a.log")["ending"]


def test_stop_on_works_where_the_state_folder_cannot_be_written(monkeypatch):
    Path(".explog").touch()  # Unlike a teammate's folder, this also keeps root out.
    Path("tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("tmp").absolute()))
    script = write("t.py", NAN_AFTER.format(""))
    explog("run", "--name=a", "--stop-on=non_finite", script, status=143)
    assert "--stop-on non_finite" in summary("a.log")["ending"]
    assert not list(Path("tmp").iterdir())


def test_an_unknown_kind_is_refused_before_anything_runs():
    result = explog("run", "--stop-on=nan", write("t.py", LOOP), status=2)
    assert "no kind 'nan'; choose from non_finite, diverged" in result.stderr


def test_explog_capture_alerts_too():
    source = """
        import time, explog
        with explog.capture("a") as log:
            for step in range(12000):
                explog.log(loss=float("inf") if step == 3 else 1.0)
                time.sleep(0.01)
                if '"alert"' in log.read_text():
                    print("while live")
                    break
    """
    result = python(write("t.py", source))
    assert "while live" in result.stdout
    assert [line for line in result.stderr.splitlines() if line.startswith("explog: loss became")]
