"""Named sinks in their own processes, under ModelTrainerLog and under `explog run`."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from explog import ModelTrainerLog
from explog.logging_core.delivery.children import MAX_RESTARTS, Deadline
from explog.logging_core.delivery.processes import Delivery
from explog.logging_core.delivery.spec import parse_spec
from support import EXPLOG, TIMEOUT, explog, python, rows, wait_for, write
from support.sinks import SINKS, Log, calls, received, spec, tensorboard_scalars

# Long enough for a worker to start on a busy machine.
PATIENCE = "6"
STEPS = "import explog, os, sys, time\nfor step in range(1, 6): explog.log(loss=step)\n"
WAITS = f"{STEPS}while not os.path.exists('go'): time.sleep(0.05)\nexplog.log(loss=6)\n"
ALL = [1, 2, 3, 4, 5]


def run(source, *sinks, options=(), **keywords):
    named = [word for sink in sinks for word in ("--sink", sink)]
    return explog("run", "--name", "e", *options, *named, write("t.py", source), **keywords)


def start(*command):
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_failing_sinks_warn_once_each_and_the_working_one_has_every_row():
    broken = spec("FailsAtSetUp", api_key="DUMMY123"), spec("FailsOnRows", out="b")
    said = run(STEPS, *broken, spec()).stderr.splitlines()
    assert sum("FailsAtSetUp failed" in line for line in said) == 1
    assert sum("FailsOnRows failed" in line for line in said) == 1
    assert received("loss") == ALL
    assert not calls("set_runtime_args")[0]["captured"]
    assert "DUMMY123" not in str(said)
    assert not [p for p in Path().rglob("*") if p.is_file() and b"DUMMY123" in p.read_bytes()]


def test_failing_sink_objects_warn_once_each_and_the_working_one_has_every_row(capsys):
    sinks = [parse_spec(spec(name)).create() for name in ("FailsAtSetUp", "FailsOnRows", "Record")]
    with ModelTrainerLog("e", {}, sinks) as log:
        for step in ALL:
            log.log(step, step)
    assert len(capsys.readouterr().err.splitlines()) == 2
    assert received() == ALL


def test_stuck_and_crashing_sinks_are_given_up_with_a_command_that_delivers_the_rest(monkeypatch):
    monkeypatch.setenv("EXPLOG_SINK_TIMEOUT", PATIENCE)
    names = ("Hangs", "Crashes", "HangsInClose")
    said = run(
        f"{STEPS}sys.exit(7)", *(spec(n, at=3 * (n != names[2]), out=n) for n in names), status=7
    )
    assert [received(out=name) for name in names] == [[1, 2], [1, 2], ALL]
    assert len(calls("set_runtime_args", "Crashes")) == 1 + MAX_RESTARTS
    assert all(is_gone(calls("log", name)[0]["pid"]) for name in names)

    Path("mended").touch()
    remedies = [
        line.split("the rest: ")[1] for line in said.stderr.splitlines() if "rest: " in line
    ]
    assert len(remedies) == 3
    for remedy in remedies:
        if "InClose" not in remedy:
            explog(*shlex.split(remedy)[1:])
    assert [received(out=name) for name in names] == [ALL] * 3


def test_a_dead_sink_is_restarted_from_its_position_while_the_run_goes_on():
    with ModelTrainerLog("e", {}, [spec("ExitsOnce", at=3)]) as log:
        for step in ALL:
            log.log(step, step)
        wait_for(lambda: len(received()) == 5)
    assert received() == ALL
    assert len(calls("close")) == 1


def test_a_restarted_sink_stays_with_its_run_when_another_has_taken_the_name():
    delivery = Delivery(Log().steps(1, 2).path, [parse_spec(spec())])
    worker = wait_for(lambda: calls("log")[1:])[0]["pid"]
    os.kill(worker, signal.SIGSTOP)
    Log().steps(1, 3).end().path.rename("e_1.log")
    Log(experiment_id="e_2").steps(7, 8)
    os.kill(worker, signal.SIGKILL)
    delivery.finish()
    assert set(received()) == {1, 2, 3}


def test_a_slow_sink_that_makes_progress_is_waited_for(monkeypatch):
    monkeypatch.setenv("EXPLOG_SINK_TIMEOUT", PATIENCE)
    Delivery(Log().steps(1, 40).end().path, [parse_spec(spec("Slow"))]).finish()
    assert len(received()) == 40


def test_the_deadline_bounds_a_stuck_sink_and_an_endless_one():
    now = 0
    stuck, endless = Deadline(30, lambda: now), Deadline(30, lambda: now)
    now = 30
    assert stuck.overrun() is None
    now = 300
    endless.note_progress()
    assert (stuck.overrun(), endless.overrun()) == ("made no progress for 30 s", None)
    now = 301
    assert endless.overrun() == "was still behind after 300 s"


def test_a_sink_that_waits_for_a_core_is_not_stuck():
    now, waited = 0, 100
    deadline = Deadline(30, lambda: now, lambda: waited)
    now, waited = 200, 280
    assert deadline.overrun() is None
    now = 211
    assert deadline.overrun() == "made no progress for 30 s"


def test_a_sinks_process_gives_way_to_the_training():
    own = os.nice(0)
    with ModelTrainerLog("e", {}, [spec()]):
        pid = wait_for(lambda: calls("set_runtime_args"))[0]["pid"]
        assert os.getpriority(os.PRIO_PROCESS, pid) == max(own, 10)
        if (group := Path(f"/proc/{pid}/autogroup")).exists():
            assert group.read_text().endswith("nice 10\n")
    assert os.nice(0) == own


@pytest.mark.parametrize(
    ("last_line", "code", "status"),
    [("", 0, "finished"), ("1 / 0", 1, "failed"), ("os.kill(os.getpid(), 9)", 137, "killed")],
)
def test_however_the_script_ends_the_sink_gets_every_row_and_the_status(last_line, code, status):
    run(STEPS + last_line, spec(), status=code)
    assert received("loss") == ALL
    assert [(c["status"], c["exit_code"]) for c in calls("set_status")] == [(status, code)]


@pytest.mark.parametrize(
    ("last_line", "status"),
    [
        (
            "os.fork() or (os.close(1), os.close(2), os.read(pipe[0], os.close(pipe[1]) or 1))",
            "finished",
        ),
        ("1 / 0", "failed"),
        ("os.kill(os.getpid(), 9)", "incomplete"),
    ],
)
def test_a_model_trainer_log_that_is_never_closed_delivers_every_row(last_line, status):
    script = f"""
        import explog, os
        log, pipe = explog.ModelTrainerLog("e", {{}}, [{spec()!r}]), os.pipe()
        os.mkdir("elsewhere"); os.chdir("elsewhere")
        for step in range(1, 6): log.log(step, step)
        {last_line}
    """
    assert "explog:" not in python(write("t.py", script), status=None).stderr.replace(
        "explog: waiting", ""
    )
    assert received() == ALL
    assert [call["status"] for call in calls("set_status")] == [status]


def test_a_joined_log_and_the_supervisor_share_one_delivery_to_a_destination():
    script = f"""
        import explog
        with explog.ModelTrainerLog("e", {{}}, [{spec()!r}, {spec(out="own")!r}]) as log:
            for step in range(1, 6): log.log(step, step)
    """
    run(script, spec())
    assert received() == received(out="own") == ALL
    assert calls("close", "own")


def test_append_continues_the_same_run_and_sync_finds_nothing_left():
    for _ in range(2):
        run(STEPS, "tensorboard", spec(), options=["--append"])
    assert (
        explog("sync", "e.log", "--sink", "tensorboard", "--sink", spec()).stderr.count("already")
        == 2
    )
    [folder] = Path("runs").iterdir()
    assert tensorboard_scalars(folder, "loss") == list(enumerate(ALL * 2, 1))
    assert received("loss") == ALL * 2


def test_a_live_resume_is_sent_anew_to_the_sink_that_asks_and_to_no_other():
    log = Log().steps(1, 4)
    delivery = Delivery(log.path, [parse_spec("tensorboard"), parse_spec(spec())])
    wait_for(lambda: sum(b'"row":4' in p.read_bytes() for p in Path().rglob("*.json")) == 2)
    log.event("resume", step=2).steps(3, 3, loss=30).end()
    delivery.finish()
    assert tensorboard_scalars("runs/e_1", "loss") == [(1, 1), (2, 2), (3, 30)]
    assert received("loss") == [1, 2, 3, 4, 30]


def test_a_named_sink_and_an_object_hear_of_the_scripts_checkpoint():
    script = """
        import explog, probes, torch
        log = explog.ModelTrainerLog("e", {}, [probes.Record("object")])
        log.log(8, 1)
        torch.save({"weight": torch.ones(4)}, "last.pt")
    """
    run(script, spec())
    saved = [str(Path("last.pt").absolute()), 1, Path("last.pt").stat().st_size]
    for out in ("calls.jsonl", "object"):
        [call] = calls("log_checkpoint", out)
        assert (call["saved"], call["of"]) == (saved, str(Path("e.log").absolute()))


def test_the_users_modules_supply_a_sink_and_hide_none_of_ours():
    write("sinks/__init__.py", "")
    write("sinks/mine.py", SINKS)
    for name in ("cli", "random", "socket", "tensorboard", "wandb/__init__"):
        write(f"{name}.py", "raise RuntimeError('the wrong module')")
    script = write("src/t.py", STEPS)
    sinks = ["--sink", "sinks.mine:Record", "--sink", "tensorboard", "--sink", "wandb"]
    assert "the sink" not in explog("run", "--name", "e", *sinks, script).stderr
    assert received("loss") == ALL


def test_a_sink_outlasts_the_signals_of_a_whole_job():
    with ModelTrainerLog("e", {}, [spec()]) as log:
        [worker] = [c for c in psutil.Process().children() if wait_for(c.cmdline)[1:2] == ["-u"]]
        for step in (1, 2):  # First while it starts, then while it runs.
            for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
                worker.send_signal(getattr(signal, name))
            log.log(step, step)
            wait_for(lambda step=step: step in received())
    assert {call["pid"] for call in calls("log") + calls("close")} == {worker.pid}


def test_sinks_of_a_killed_supervisor_follow_the_script_to_its_end_and_then_go(monkeypatch):
    monkeypatch.setenv("EXPLOG_SINK_TIMEOUT", PATIENCE)
    sinks = ["--sink", spec(), "--sink", spec("Hangs", at=3, out="stuck")]
    supervisor = start(*EXPLOG, "run", "--name", "e", *sinks, write("t.py", WAITS))
    wait_for(lambda: received() == ALL and received(out="stuck"))
    supervisor.kill()
    Path("go").touch()
    assert "explog sync e.log" in supervisor.communicate(timeout=TIMEOUT)[1]
    assert received("loss") == [row["loss"] for row in rows("e.log")]
    assert calls("close")
    wait_for(lambda: is_gone(calls("log", "stuck")[0]["pid"]))


def test_ctrl_c_stops_the_wait_and_ends_the_sink():
    script = f"import explog\nexplog.ModelTrainerLog('e', {{}}, [{spec('HangsInClose')!r}])"
    process = start(sys.executable, write("t.py", script))
    wait_for(lambda: calls("set_status"))
    os.killpg(process.pid, signal.SIGINT)
    said = process.communicate(timeout=TIMEOUT)[1]
    assert process.returncode == 0
    assert "was not waited for; to send the rest" in said and "Traceback" not in said
    wait_for(lambda: is_gone(calls("set_status")[0]["pid"]))


def test_the_scripts_own_tensorboard_writer_goes_on_working():
    script = """
        import explog
        from tensorboard.summary import Writer
        writer = Writer("runs/own")
        for step in (1, 2):
            explog.log(loss=step)
            writer.add_scalar("theirs", step, step)
        writer.close()
    """
    run(script, "tensorboard")
    assert tensorboard_scalars(next(Path("runs").glob("e_*")), "loss") == [(1, 1), (2, 2)]
    assert [step for step, _ in tensorboard_scalars("runs/own", "theirs")] == [1, 2]


def test_a_secret_argument_reaches_the_script_and_no_sink():
    script = write("t.py", f"{STEPS}assert sys.argv[2] == 'DUMMY123'")
    sinks = [
        word for sink in ("tensorboard", "wandb", "stdout", spec()) for word in ("--sink", sink)
    ]
    result = explog("run", *sinks, script, "--api-key", "DUMMY123", "--max-tokens", "512")
    assert calls("set_runtime_args")[0]["args"]["max_tokens"] == 512
    assert "DUMMY123" not in result.stdout + result.stderr
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert [path.name for path in files if b"DUMMY123" in path.read_bytes()] == ["t.py"]


def test_four_launched_ranks_make_one_run_in_each_sink():
    script = """
        import explog, os
        with explog.ModelTrainerLog("e", {}) as log:
            for step in (1, 2): log.log(8 * step, step, {"loss": int(os.environ["RANK"])})
    """
    launcher = f"for r in 0 1 2 3; do RANK=$r WORLD_SIZE=4 {sys.executable} t.py & done; wait"
    write("t.py", script)
    explog(
        "run", "--name", "e", "--sink", "tensorboard", "--sink", spec(), "--", "sh", "-c", launcher
    )
    [folder] = Path("runs").iterdir()
    assert tensorboard_scalars(folder, "loss") == [(1, 1.5), (2, 1.5)]
    assert received("cumulative_input_count") == [32, 64]


def test_other_ranks_start_no_sink():
    Delivery(Log("e.rank1.log", rank=1).steps(1, 2).end().path, [parse_spec(spec())]).finish()
    assert not calls("set_runtime_args")


@pytest.mark.parametrize("sink", ["tensorbord", "absent:Sink", "stdout:evry=1"])
def test_a_bad_sink_is_refused_before_the_script_starts(sink):
    assert len(run("open('ran', 'w')", sink, status=2).stderr.splitlines()) == 1
    assert not Path("ran").exists()


@pytest.mark.skipif(not Path("/proc/self/autogroup").exists(), reason="needs Linux's autogroups")
def test_a_sink_gets_its_share_of_the_cores_back_when_the_run_has_ended():
    source = """
        import time
        class Waits:
            def set_runtime_args(self, args): pass
            def log(self, row): pass
            def close(self):
                while not open("/proc/self/autogroup").read().endswith("nice 0\\n"):
                    time.sleep(0.01)
                open("closed", "w")
    """
    Delivery(Log().end().path, [parse_spec(f"{write('waits.py', source)}:Waits")]).finish()
    assert Path("closed").exists()
