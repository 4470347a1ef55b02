"""A script cannot tell `explog run` from `python`."""

import json
import os
import sys
from pathlib import Path

import pytest

from support import EXPLOG, damage, events, execute, explog, python, rows, summary, write

PROBE = """
    import json, os, signal, sys
    import sibling
    print(json.dumps({
        "argv": sys.argv, "path": sys.path, "file": __file__, "name": __name__, "cwd": os.getcwd(),
        "globals": sorted(globals()), "flags": repr(sys.flags), "sibling": sibling.__file__,
        "stdin": sys.stdin.read(), "stdout": repr(sys.stdout), "hook": repr(sys.excepthook),
        "signals": [repr(signal.getsignal(number)) for number in range(1, 32)],
        "environment": sorted(set(os.environ) - {"EXPLOG_RUN", "PYTHONPATH"}),
        "heavy": [name for name in ("torch", "polars", "rich", "click") if name in sys.modules],
    }))
"""


@pytest.mark.parametrize("script", ["sub/probe.py", "link.py"])
def test_the_script_sees_what_it_would_under_python(script):
    write("sub/probe.py", PROBE)
    write("sub/sibling.py", "")
    os.symlink("sub/probe.py", "link.py")
    arguments = [script, "--n", "3", "-lr", "1", "--resume", "c.pt", "--help"]
    assert explog("run", *arguments, input="in").stdout == python(*arguments, input="in").stdout


def test_after_two_dashes_everything_is_the_scripts():
    write("t.py", "import json, sys; print(json.dumps(sys.argv))")
    result = explog("run", "t.py", "--name", "e", "--", "--name", "x", "--help", "--", "a b")
    assert json.loads(result.stdout) == ["t.py", "--name", "x", "--help", "--", "a b"]
    assert [path.name for path in Path().glob("*.log")] == ["e.log"]


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("pass", 0, "finished"),
        ("raise ValueError('no good')", 1, "failed"),
        ("sys.exit(7)", 7, "failed"),
        ("sys.exit('message')", 1, "failed"),
        ("os.abort()", 134, "killed"),
        ("os._exit(0)", 0, "finished"),
    ],
)
def test_the_scripts_end_is_explogs(ending, code, status):
    write("t.py", f"import explog, os, sys\nexplog.log(a=1)\n{ending}")
    result = explog("run", "t.py", "--name", "e", status=code)
    assert result.stderr.partition("\n")[2].startswith(python("t.py", status=None).stderr)
    assert result.stderr.count("Traceback") == ending.startswith("raise")
    assert [row["a"] for row in rows("e.log")] == [1]
    (end,) = events("e.log", "end")
    assert (end["status"], end["exit_code"]) == (status, code)
    errors = {
        "raise ValueError('no good')": "ValueError: no good",
        "sys.exit('message')": "message",
    }
    assert end.get("error") == errors.get(ending)
    assert status in result.stderr


def test_the_log_stays_where_the_run_began():
    write(
        "t.py", "import explog, os\nos.chdir('..')\nexplog.log(a=1)\nos.chdir('/')\nexplog.log(a=2)"
    )
    explog("run", "--log-dir", "logs", "t.py", "--name", "e")
    assert [(row["cumulative_batch_count"], row["a"]) for row in rows("logs/e.log")] == [
        (1, 1),
        (2, 2),
    ]


def test_another_sitecustomize_still_runs():
    write("site/sitecustomize.py", "MARK = 'theirs'")
    write("t.py", "import sitecustomize, explog; print(sitecustomize.MARK); explog.log(a=1)")
    result = explog("run", "t.py", "--name", "e", env=os.environ | {"PYTHONPATH": "site"})
    assert (result.stdout, len(rows("e.log"))) == ("theirs\n", 1)


def test_a_scripts_own_modules_are_not_hidden_by_explogs_imports():
    names = ["cli", "sinks", "config", "queue", "secrets", "statistics", "random", "logging_core"]
    for name in names:
        write(f"{name}.py", "OWN = True")
    write("t.py", "".join(f"from {name} import OWN\n" for name in names))
    assert "explog: there" not in explog("run", "t.py").stderr


def test_explog_does_not_wait_for_a_child_that_the_script_left():
    write("t.py", "import subprocess; subprocess.Popen(['cat', 'gate'])")
    os.mkfifo("gate")
    try:
        execute("sh", "-c", '"$0" run t.py >out 2>&1', *EXPLOG)
    finally:
        Path("gate").write_text("")


def test_open_files_are_inherited():
    write("t.py", "import os; os.write(7, b'reached')")
    execute("sh", "-c", '"$0" run t.py 7>out', *EXPLOG)
    assert Path("out").read_text() == "reached"


def test_a_command_line_may_be_as_long_as_the_system_allows():
    shards = [f"/data/shards/train-{n:06}.tar" for n in range(os.sysconf("SC_ARG_MAX") // 80)]
    shards = shards[:25_000]
    write("t.py", "import explog, sys; explog.log(count=len(sys.argv) - 2)")
    result = explog("run", "--name", "e", "t.py", "--files", *shards)
    assert rows("e.log")[0]["count"] == len(shards)
    (start,) = events("e.log", "start")
    assert (start["command"][3:], start["args"]) == (shards, {"files": shards})
    assert len(result.stderr) < 2000


def test_the_running_line_sends_no_escape_code_to_the_terminal():
    write("\x1b[2Jt.py", "")
    stderr = explog("run", "--name", "e", "\x1b[2Jt.py", "\x1b]0;title\a").stderr
    assert "\x1b" not in stderr
    assert stderr.partition("\n")[0].endswith(r"'\x1b[2Jt.py' with 1 argument")


def test_a_summary_that_crashes_leaves_the_exit_status_alone():
    write("site/polars.py", "import os; os.abort()")
    write("t.py", "import explog; explog.log(a=1)")
    result = explog("run", "t.py", "--name", "e", env=os.environ | {"PYTHONPATH": "site"})
    assert "try: explog summarize e.log" in result.stderr
    assert events("e.log", "end")[0]["status"] == "finished"


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", ">&- 2>&- <&-"])
def test_a_broken_stderr_leaves_the_exit_status_alone(redirection):
    write("t.py", "import explog; explog.log(a=1); raise SystemExit(7)")
    execute("sh", "-c", f'"$0" run t.py --name e {redirection}', *EXPLOG, status=7)
    assert (len(rows("e.log")), damage("e.log")) == (1, [])


def test_a_module_runs_as_under_python_and_again_from_its_kept_sources():
    write("pkg/__init__.py", "")
    write("pkg/model.py", "DEPTH = 3")
    write(
        "pkg/fit.py", "import sys\nfrom . import model\nprint(model.DEPTH, sys.argv, sys.path[0])"
    )
    result = explog("run", "-m", "pkg.fit", "--size", "2", "-m", "--name", "e")
    assert result.stdout == python("-m", "pkg.fit", "--size", "2", "-m").stdout
    assert "goes to the script" not in result.stderr
    shown = explog("show", "e", "--code", "kept").stdout
    assert shown.endswith(" explog run -m pkg.fit --size 2 -m\n")
    kept = sorted(str(path) for path in Path("kept").rglob("*.py"))
    assert kept == ["kept/pkg/__init__.py", "kept/pkg/fit.py", "kept/pkg/model.py"]
    assert "leave it out" in explog("run", "-m", "pkg/fit.py", status=2).stderr


def test_a_module_can_be_run_as_a_command():
    write("pkg/train.py", "import explog; explog.log(a=1)")
    explog("run", "--", sys.executable, "-m", "pkg.train", "--depth", "3")
    (log,) = Path().glob("train_*.log")
    (start,) = events(log, "start")
    assert (start["name"], start["args"], start["experiment_id"]) == (
        "train",
        {"depth": 3},
        log.stem,
    )


def test_a_python_that_never_trains_imports_next_to_nothing():
    python("-m", "venv", "--without-pip", "bare")
    write("helper.py", "import sys; print('found 3 files'); print(*sys.modules, file=sys.stderr)")
    write("t.py", "import subprocess; subprocess.run(['bare/bin/python', 'helper.py'])")
    plain = python("t.py").stderr.split()
    captured = explog("run", "t.py").stderr.splitlines()[1].split()
    added = {name.partition(".")[0] for name in {*captured} - {*plain}}
    added -= {"_py_warnings", "_contextvars"}  # They are parts of `warnings` from Python 3.14 on.
    assert added <= {"explog", "sitecustomize", "importlib", "warnings", "atexit", "__future__"}
    assert len([name for name in captured if name.startswith("explog")]) < 10


def test_a_python_below_a_wrapper_loses_nothing_by_starting_capture_late():
    write(
        "t.py",
        """
        print("Validation:", "loss", 0.5)
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", default=0.1)
        parser.parse_args()
        print("Validation:", "loss", 0.25)
        """,
    )
    explog("run", "--name", "e", "--", "sh", "-c", '"$0" t.py; true', sys.executable)
    assert [row["printed/val_loss"] for row in rows("e.log")] == [0.5, 0.25]
    assert summary("e.log")["args"] == {"lr": 0.1}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Older Pythons do not warn.")
def test_only_the_scripts_own_threads_make_a_fork_warn():
    script = """
        import explog, os, sys, threading
        explog.step()
        os.fork() or os._exit(0)
        print("with a thread", file=sys.stderr)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        os.fork() or os._exit(0)
        """
    before, after = explog("run", write("t.py", script)).stderr.split("with a thread")
    assert ("multi-threaded" in before, "multi-threaded" in after) == (False, True)
