"""Kept copies run again as they did, tell runs apart, and are as private as their originals."""

import os
import stat
import subprocess
from pathlib import Path

import pytest

from support import EXPLOG, execute, explog, write

LOGS = "import explog, sys; explog.log(loss=1)\n"


def run_again(log):
    """Restore a run, and return what the command that `show` gives for it prints."""
    command = explog("show", log, "--code", "old").stdout.splitlines()[-1]
    path = f"{Path(EXPLOG[0]).parent}:{os.environ['PATH']}"
    return execute("bash", "-c", command, env=os.environ | {"PATH": path}).stdout


def test_every_argument_comes_back():
    words = ["Question:\n", "\t", "it's \\n\n", "é\x1b", "$HOME *", "", os.fsdecode(b"\xff")]
    explog("run", "--name=e", write("t.py", LOGS + "print(ascii(sys.argv[1:]))"), *words)
    assert run_again("e") == f"{words!a}\n"


def test_links_and_files_read_by_name_come_back_as_they_were():
    script = """
        import json, pathlib, single
        from common import util
        with open("settings.json") as file:
            print(util.X, single.X, json.load(file), pathlib.Path("more.toml").read_text())
        json.dump(1, open("written.json", "w"))
    """
    write("ml-packages/real/t.py", LOGS + Path(write("body", script)).read_text())
    used = ["shared/util.py", "shared/one.py", "ml-packages/real/more.toml"]
    for name in used:
        write(name, "X = 1")
    for name in ("settings", "written"):
        write(f"ml-packages/real/{name}.json", "1")
    Path("ml-packages/real/common").symlink_to("../../shared")
    Path("ml-packages/real/single.py").symlink_to("../../shared/one.py")
    (home := Path("home").absolute()).symlink_to("ml-packages/real")
    explog("run", "--name=e", f"--log-dir={Path.cwd()}", home / "t.py", cwd=home)
    for name in (*used, home / "t.py", home / "settings.json"):
        write(name, "X = 22")
    assert run_again("e") == "1 1 1 X = 1\n"
    assert "written.json" not in explog("show", "e", "--json").stdout


def test_diff_calls_nothing_the_same_that_may_differ():
    write("t.py", LOGS)
    runs = {
        "a": ["one", "--dataset_key=cifar100", "--password=DUMMY123"],
        "b": ["one", "--dataset_key=imagenet1k", "--password=DUMMY456"],
        "c": ["two", "--dataset_key=cifar100", "--password=DUMMY123"],
    }
    for name, words in runs.items():
        explog("run", "--name", name, "t.py", *words)
    screen = " ".join(explog("diff", "a", "b").stdout.split())
    assert "dataset_key cifar100 imagenet1k" in screen
    assert "not compared: password." in screen
    screen = " ".join(explog("diff", "a", "c").stdout.split())
    assert "t.py one" in screen
    assert "t.py two" in screen
    assert "config" not in screen.partition("The same in both:")[2]


@pytest.fixture
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes_of(text, folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {stat.S_IMODE(path.stat().st_mode) for path in paths if text in path.read_text()}


@pytest.mark.usefixtures("_usual_umask")
def test_no_copy_has_more_readers_than_its_original():
    for name, mode in (("mine", 0o600), ("ours", 0o640), ("closed/inner", 0o644)):
        Path(write(f"{name}.py", f"# text of {name}")).chmod(mode)
    Path("closed").chmod(0o700)
    Path(write("c.yaml", "account: text of config")).chmod(0o600)
    write("t.py", LOGS + "import mine, ours, closed.inner; print('PRINTED'.lower())  # text of t")
    explog("run", "--log-dir=logs", "--name=e", "t.py", "--config=c.yaml")
    explog("ls", "logs")
    explog("show", "logs/e", "--code", "old")
    expected = {"mine": 0o600, "ours": 0o640, "closed": 0o600, "config": 0o600, "t": 0o644}
    for folder in ("logs", "old"):
        found = {name: modes_of(f"text of {name}", folder) for name in expected}
        assert found == {name: {mode} for name, mode in expected.items()}
    assert modes_of("printed\n", "logs") == {0o600}


@pytest.mark.usefixtures("_usual_umask")
def test_output_that_went_to_a_shared_file_is_kept_for_the_same_readers():
    command = [*EXPLOG, "run", "--name=e", write("t.py", LOGS + "print('PRINTED'.lower())")]
    with open("slurm.out", "w") as file:
        subprocess.run(command, stdout=file, stderr=file, check=True)
    assert modes_of("printed\n", ".") == modes_of("printed\n", ".explog") == {0o644}
    assert Path("e.log").stat().st_mode & 0o777 == 0o644
