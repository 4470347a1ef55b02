"""Which files `explog run` writes, what it records, and what it refuses."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import EXPLOG, events, execute, explog, rows, wait_for, write

LOGS = "import explog, sys; explog.log(value=int(sys.argv[1]))"


def values(log):
    return [row["value"] for row in rows(log)]


@contextmanager
def live_run(name):
    write("waits.py", "import pathlib, sys; pathlib.Path('ready').touch(); sys.stdin.read()")
    with subprocess.Popen([*EXPLOG, "run", "waits.py", "--name", name], stdin=subprocess.PIPE):
        wait_for(Path("ready").exists)
        yield


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ([], "name a script"),
        (["missing.py"], "check the path"),
        (["sh", "t.py"], "put -- before it"),
        (["."], "name the script in it"),
        (["--", "no-such-command"], "PATH"),
        (["t.py", "--name", "a/b"], "--log-dir"),
        (["t.py", "--name", ""], "printable"),
        (["t.py", "--name"], "needs a value"),
        (["t.py", "--sink", "tensorbord"], "tensorboard"),
        (["t.py", "--sink", "missing.py:Sink"], "missing.py"),
        (["t.py", "--sink", "tensorboard:logdir=x"], "log_dir"),
        (["--log-dir", "t.py/logs", "t.py"], "another folder"),
        (["--python", "missing", "t.py"], "name a Python"),
        (["--python", "python", "--", "sh", "t.py"], "is for a script"),
        (["--append", "t.py"], "needs --name"),
        (["--pattern", "(", "t.py"], "pattern"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_training(arguments, remedy):
    write("t.py", "print('started')")
    result = explog("run", *arguments, status=2)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert remedy in result.stderr
    assert not list(Path().glob("*.log"))


def test_an_option_of_explogs_after_the_script_gets_a_hint():
    result = explog("run", write("t.py", "import sys; print(sys.argv[1:])"), "--log-dir", "x")
    assert result.stdout == "['--log-dir', 'x']\n"
    assert "put it before t.py" in result.stderr


def test_the_run_is_recorded_without_its_secrets():
    write("t.py", "import sys; print(sys.argv[2]); raise ValueError(sys.argv[2][:0])")
    execute("sh", "-c", "git init -qb trunk && git add t.py")
    execute("git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-qm.")
    arguments = ["--api-key", "DUMMY123", "--max-tokens", "512"]
    result = explog("run", "t.py", *arguments, "--name", "e", status=1)
    assert result.stdout == "DUMMY123\n"
    assert "DUMMY123" not in result.stderr + Path("e.log").read_text()
    (start,) = events("e.log", "start")
    assert start["args"] == {"api_key": "***", "max_tokens": 512}
    assert start["command"][1:] == ["t.py", "--api-key", "***", "--max-tokens", "512"]
    commit = execute("git", "rev-parse", "HEAD").stdout.strip()
    assert start["git"] == {"commit": commit, "branch": "trunk", "dirty": False}
    assert start["versions"].keys() >= {"python", "explog"}
    assert start["hardware"]["cpus"] >= 1


def test_a_secret_in_an_error_stays_out_of_the_log():
    write("t.py", "import sys; raise ValueError(f'bad key {sys.argv[2]}')")
    explog("run", "t.py", "--api-key", "DUMMY123", "--name", "e", status=1)
    assert events("e.log", "end")[0]["error"] == "ValueError: bad key ***"
    assert "DUMMY123" not in Path("e.log").read_text()


def test_an_earlier_run_of_the_name_is_moved_aside():
    write("t.py", LOGS)
    explog("run", "t.py", 1, "--name", "e")
    earlier = events("e.log", "start")[0]["experiment_id"]
    assert f"{earlier}.log" in explog("run", "t.py", 2, "--name", "e").stderr
    assert (values(f"{earlier}.log"), values("e.log")) == ([1], [2])


def test_output_redirected_to_the_logs_name_and_the_log_are_both_whole():
    write("t.py", LOGS + "; print('mine')")
    result = execute("sh", "-c", '"$0" run t.py 1 --name e > e.log', *EXPLOG)
    assert "e.explog.log" in result.stderr
    assert (Path("e.log").read_text(), values("e.explog.log")) == ("mine\n", [1])


def test_a_live_run_keeps_its_name_and_others_run_beside_it():
    write("t.py", LOGS)
    with live_run("e"):
        assert "still going" in explog("run", "t.py", 1, "--name", "e", status=2).stderr
        explog("run", "t.py", 2, "--name", "f")
    assert (values("e.log"), values("f.log")) == ([], [2])


def test_append_carries_the_counts_on_after_a_kill():
    write(
        "t.py",
        """
        import explog, os, sys
        for _ in range(3):
            explog.step(samples=10)
        if sys.argv[1] == "dies":
            os.kill(os.getppid(), 9)
            os.kill(os.getpid(), 9)
        """,
    )
    explog("run", "--append", "t.py", "dies", "--name", "e", status=-9)
    explog("run", "--append", "t.py", "ends", "--name", "e")
    found = rows("e.log")
    assert [row["cumulative_batch_count"] for row in found] == [1, 2, 3, 4, 5]
    assert [row["cumulative_input_count"] for row in found] == [10, 20, 30, 40, 50]
    elapsed = [row["cumulative_time_spent"] for row in found]
    assert elapsed == sorted(elapsed)
    assert (len(events("e.log", "segment")), len(list(Path().glob("*.log")))) == (1, 1)


def test_each_trial_of_a_sweep_has_its_own_log_and_status():
    write("t.py", LOGS + "; assert sys.argv[1] != '2'")
    write(
        "sweep.py",
        """
        import subprocess, sys
        for value in "123":
            subprocess.run([sys.executable, "t.py", value])
        """,
    )
    explog("run", "sweep.py", "--name", "e")
    logs = ["e.log", "e-2.log", "e-3.log"]
    assert [values(log) for log in logs] == [[1], [2], [3]]
    assert [events(log, "end")[0]["status"] for log in logs] == ["finished", "failed", "finished"]
    assert len({events(log, "start")[0]["experiment_id"] for log in logs}) == 3


def test_what_a_script_without_torch_prints_makes_steps():
    write("t.py", "for epoch in (1, 2, 3): print(f'loss: {1 / 2**epoch}')")
    explog("run", "t.py", "--name", "e")
    found = [(row["cumulative_batch_count"], row["printed/loss"]) for row in rows("e.log")]
    assert found == [(1, 0.5), (2, 0.25), (3, 0.125)]


def test_timers_are_logged_where_calls_make_the_steps():
    write(
        "t.py",
        """
        import explog, time
        for value in (1, 2):
            with explog.timer("simulate"):
                time.sleep(0.02)
            explog.log(value=value)
        """,
    )
    explog("run", "t.py", "--name", "e")
    assert [row["time_spent"] >= row["phase/simulate"] >= 0.02 for row in rows("e.log")] == [
        True
    ] * 2


def test_a_stall_is_recorded_and_said_once():
    write(
        "t.py",
        """
        import explog, pathlib, time
        def hang(count):
            while pathlib.Path("e.log").read_text().count('"stall"') < count: time.sleep(0.05)
        for step in range(1, 2001):
            explog.step()
            if step in (1000, 1900):
                hang(step // 900)
        """,
    )
    result = explog("run", "--stall-after", "0.3", "t.py", "--name", "e")
    assert result.stderr.count("stood still") == 1
    stall = events("e.log", "stall")[0]
    assert (stall["step"], stall["location"]["function"]) == (1000, "hang")
    assert (os.path.basename(stall["location"]["file"]), stall["location"]["line"]) == ("t.py", 4)


def test_a_script_may_clear_the_folder_of_its_log_before_it_trains():
    write("t.py", "import explog, shutil; shutil.rmtree('out'); explog.log(value=1)")
    explog("run", "--log-dir", "out", "t.py", "--name", "e")
    assert (values("out/e.log"), events("out/e.log", "end")[-1]["exit_code"]) == ([1], 0)


def test_a_log_of_the_parent_of_ranks_is_not_taken_for_rank_zero():
    write(
        "t.py",
        """
        import explog, multiprocessing, os
        def train(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            explog.step(samples=4)
        explog.log(value=1)
        for rank in (1, 0):
            child = multiprocessing.get_context("fork").Process(target=train, args=[rank])
            child.start()
            child.join()
        """,
    )
    explog("run", "t.py", "--name", "e")
    assert sorted(p.name for p in Path().glob("*.log")) == ["e-2.log", "e-2.rank1.log", "e.log"]


def test_ranks_that_follow_a_training_of_another_size_take_the_next_name_together():
    script = f"{Path(EXPLOG[0]).with_name('python')} {write('t.py', LOGS)}"
    ranks = f"{script} 1; export WORLD_SIZE=2; RANK=1 {script} 2; RANK=0 {script} 3"
    explog("run", "--name=e", "--", "sh", "-c", ranks)
    found = {log.name: values(log) for log in Path().glob("*.log")}
    assert found == {"e.log": [1], "e-2.rank1.log": [2], "e-2.log": [3]}


def test_a_stall_is_seen_where_a_model_trainer_log_makes_the_steps():
    write(
        "t.py",
        """
        import explog, pathlib, time
        log = explog.ModelTrainerLog("e", {}, filename="own.log", append=True)
        for step in range(1, 1001):
            log.log(step, step)
        while '"stall","step":1000,' not in pathlib.Path("e.log").read_text():
            time.sleep(0.05)
        """,
    )
    stderr = explog("run", "--stall-after", "0.3", "t.py", "--name", "e").stderr
    assert events("e.log", "stall")[-1]["step"] == 1000  # A busy machine may add earlier ones.
    assert "its file is set by --name and --append" in stderr
