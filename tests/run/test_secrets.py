"""A value that is masked anywhere is in no file, sink, page or message of the run."""

import os
import signal
import sys
from pathlib import Path

import pytest

from support import damage, events, explog, rows, write

ARGPARSE = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("api_key")
    parser.add_argument("-p", "--password")
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
"""
CLICK = """
    import click
    @click.command()
    @click.option("--pin", hide_input=True)
    @click.option("-p", "--password")
    @click.option("--note")
    def main(**options): raise ValueError(options["pin"])
    main()
"""


def run(*words, status=0):
    """Return line 1 of the log."""
    stderr = explog("run", "--name", "e", *words, status=status).stderr
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert "DUMMY" not in stderr + "".join(path.read_text() for path in files)
    return events("e.log", "start")[0]


@pytest.mark.parametrize(
    ("given", "masked"),
    [
        ("DUMMY123 -p DUMMY456 --epochs 3", "*** -p *** --epochs 3"),
        ("DUMMY -pDUMMY --epochs 3", "*** -p*** --epochs 3"),
        ("1 --pass=DUMMY --epochs 3", "*** --pass=*** --epochs 3"),
    ],
)
def test_what_argparse_takes_as_a_secret_is_masked_in_the_command(given, masked):
    start = run(write("t.py", ARGPARSE), *given.split())
    assert start["command"][2:] == masked.split()
    assert start["args"] == {"api_key": "***", "password": "***", "epochs": 3}


def test_what_click_hides_is_masked_wherever_it_turns_up():
    write("t.py", CLICK.replace("main()", "try: main()\n    except ValueError: pass"))
    start = run("t.py", "--pin", "DUMMY123", "-p", "DUMMY", "--note", "pin DUMMY123")
    assert start["command"][2:] == ["--pin", "***", "-p", "***", "--note", "pin ***"]
    assert start["args"] == {"pin": "***", "password": "***", "note": "pin ***"}


def test_the_supervisor_learns_of_secrets_from_a_script_that_opens_no_log():
    write("t.py", ARGPARSE)
    words = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "t.py", "-p", "DUMMY123"]
    start = run("--", *words, "--epochs", "many", status=2)
    assert start["args"] == {"p": "***", "epochs": "many"}


def test_a_worker_learns_of_secrets_from_the_launcher_that_parsed_them():
    launch = """
    import subprocess, sys
    subprocess.run([sys.executable, "-c", "import explog; explog.log(a=1)"])
    """
    start = run(write("t.py", ARGPARSE + launch), "DUMMY123", "-p", "DUMMY")
    assert (start["command"][2:], start["args"]) == (["***", "-p", "***"], {"p": "***"})


def files_with(text):
    """Return what explog has written that holds this text. The project lies in `project/`."""
    paths = (path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "project")
    return [path for path in paths if text.encode() in path.read_bytes()]


def run_project(*words, **options):
    return explog("run", "--log-dir=..", "--name=e", *words, cwd="project", **options)


def test_a_secret_from_any_place_is_masked_in_every_other():
    write("project/config.yaml", "db:\n  password: DUMMY1config\nspare: DUMMY2source\n")
    write("project/credentials.json", '{"service": "DUMMY3a7f3c9e1b5d2"}')
    write("project/keys.py", 'WANDB = "DUMMY4a7f3c9e1b5d2"')
    script = """
        import json, os, explog, keys, yaml
        API_KEY = "DUMMY2source"
        os.environ["SERVICE_TOKEN"] = "dummy5set".upper()
        values = [yaml.safe_load(open("config.yaml"))["db"]["password"], API_KEY, keys.WANDB]
        values += [json.load(open("credentials.json"))["service"], "DUMMY6shell", "DUMMY7option"]
        values += [os.environ["SERVICE_TOKEN"]]
        print(*values)
        explog.config(seen=" ".join(values))
        explog.log(loss=1, seen=" ".join(values))
        raise ValueError(" ".join(values))
    """
    write("project/t.py", script)
    words = ["--config=config.yaml", "--api-key=DUMMY7option", "--a=DUMMY1config", "DUMMY6shell"]
    variables = os.environ | {"MY_PASSWORD": "DUMMY6shell"}
    run_project("--sink=tensorboard:log_dir=../tb", "t.py", *words, env=variables, status=1)
    explog("report", "e.log", "-o", "page.html")
    assert files_with("DUMMY") == []
    masks = " ".join(["***"] * 7)
    assert {path.parts[0] for path in files_with(masks)} >= {"e.log", "tb", ".explog"}
    assert explog("show", "e", "--output").stdout.startswith(f"{masks}\n")
    assert events("e.log", "start")[0]["command"][3:] == ["--api-key=***", "--a=***", "***"]


@pytest.mark.parametrize("end", ["pass", "os.kill(os.getpid(), 9)"])
def test_what_was_written_before_a_secret_was_known_is_masked_afterwards(end):
    script = f"""
        import argparse, os, sys, explog
        EXAMPLE = "DUMMY123"
        explog.log(loss=1, words=sys.argv[2])
        print(sys.argv[1:], "\\nline" * 100)
        parser = argparse.ArgumentParser()
        parser.add_argument("-p", "--password")
        parser.parse_args()
        explog.log(loss=2)
        {end}
    """
    write("project/t.py", script)
    run_project("t.py", "-p", "DUMMY123", status=None)
    assert files_with("DUMMY") == []
    assert ([row["loss"] for row in rows("e.log")], damage("e.log")) == ([1, 2], [])
    assert events("e.log", "start")[0]["command"][2:] == ["-p", "***"]
    assert explog("show", "e", "--output").stdout == "['-p', '***'] " + "\nline" * 100 + "\n"
    assert "the command has *** for a secret" in explog("show", "e", "--code", "old").stderr
    assert Path("old/t.py").read_text() == Path("project/t.py").read_text().replace(
        "DUMMY123", "***"
    )


def test_a_variable_that_is_set_printed_and_deleted_before_the_log_opens_is_masked():
    script = """
        import os, explog
        os.environ["HF_TOKEN"] = "321YMMUD"[::-1]
        print("using", os.environ["HF_TOKEN"])
        del os.environ["HF_TOKEN"]
        explog.log(loss=1)
    """
    write("project/t.py", script)
    run_project("t.py")
    assert explog("show", "e", "--output").stdout == "using ***\n"


def test_a_secret_is_masked_though_the_script_has_deleted_the_state_folder():
    script = """
        import argparse, shutil, explog
        explog.log(loss=1)
        shutil.rmtree("../.explog")
        parser = argparse.ArgumentParser()
        parser.add_argument("-p", "--password")
        parser.parse_args()
    """
    write("project/t.py", script)
    run_project("t.py", "-p", "DUMMY123")
    assert files_with("DUMMY") == []


def test_a_log_that_the_script_has_renamed_is_masked_too():
    script = """
        import os, sys, explog
        explog.log(loss=1)
        os.rename("../e.log", "../f.log")
        explog.config(password=sys.argv[1])
    """
    run_project(Path(write("project/t.py", script)).name, "DUMMY123")
    assert files_with("DUMMY") == []
    assert events("f.log", "end")[0]["status"] == "finished"


def test_a_sink_goes_on_when_a_secret_is_masked_in_line_1():
    sink = """
        import explog
        class Sink(explog.ExternalLogger):
            def set_runtime_args(self, args): pass
            def log(self, row):
                with open("sent", "a") as file:
                    print(row["loss"], file=file)
    """
    script = """
        import os, pathlib, time, explog
        explog.log(loss=1)
        while not os.path.exists("sent"): time.sleep(0.05)
        explog.config(password="dummy123".upper())
        while "dummy123".upper() in pathlib.Path("e.log").read_text(): time.sleep(0.05)
        explog.log(loss=2)
    """
    write("own.py", sink)
    explog("run", "--name=e", "--sink=own.py:Sink", write("t.py", script), "DUMMY123")
    assert Path("sent").read_text() == "1\n2\n"


def test_a_secret_that_only_a_child_knows_is_masked_in_what_its_parent_printed():
    script = """
        import subprocess, sys, explog
        explog.log(loss=1)
        print(value := "dummy123".upper())
        child = "import explog, sys; explog.config(password=sys.argv[1])"
        subprocess.run([sys.executable, "-c", child, value], check=True)
    """
    run_project(Path(write("project/t.py", script)).name)
    assert files_with("DUMMY") == []
    assert explog("show", "e", "--output").stdout == "***\n"


def test_a_kill_of_the_whole_job_leaves_no_secret_in_explogs_own_notes():
    write("project/t.py", "import explog, os; explog.log(loss=1); os.killpg(0, 9)")
    run_project("t.py", "--api-key=DUMMY123", start_new_session=True, status=-signal.SIGKILL)
    assert files_with("DUMMY") == []
