"""`explog show`, `diff`, `tag` and `rm`, on runs of a small project."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from explog.cli.main import cli
from explog.logging_core.errors import LogError, UsageError
from explog.logging_core.log.opening import open_log
from support import damage, events, execute, explog, python, rows, write

TRAIN = """
    import argparse, os, pathlib, sys, explog
    sys.path.append("..")
    from lib import model
    import unkept
    exec(open("extra.py").read())
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--end")
    parser.add_argument("--password", default="DUMMY123")
    args = parser.parse_args()
    if args.end == "kill":
        pathlib.Path(model.__file__).write_text("SCALE = 3\\n")
    for step, acc in enumerate([0.1, 0.9, 0.5]):
        explog.log(val_acc=acc)
    import late
    print("result", args.lr * model.SCALE + EXTRA, args.password, flush=True)
    if args.end == "kill":
        os.kill(os.getpid(), 9)
    assert args.end != "crash", f"{args.password} token={'dummy'.upper()}456"
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Run `a` edits a file that it has imported, and is killed. Run `b` uses the edit."""
    root = tmp_path_factory.mktemp("project")
    execute("git", "init", "-q", root)
    write(root / "lib/__init__.py", "")
    write(root / "lib/model.py", "SCALE = 2\n")
    write(root / "site-packages/unkept.py", "")
    write(root / "site-packages/Some_Thing-1.0.dist-info/METADATA", "")
    for name, source in {
        "train": TRAIN,
        "extra": "EXTRA = 1",
        "late": "# Imported after the log has opened.",
        "unused": "",
    }.items():
        write(root / f"work/{name}.py", source)
    variables = {"PYTHONPATH": str(root / "site-packages"), "PYTHONDONTWRITEBYTECODE": "1"}
    options = {"cwd": root / "work", "env": os.environ | variables, "status": None}
    run = ["run", "--log-dir=logs", "--name"]
    explog(*run, "a", "--tag=x", "train.py", "--lr=1", "--end=kill", **options)
    (root / "site-packages/Some_Thing-1.0.dist-info").rename(
        root / "site-packages/Some_Thing-2.0.dist-info"
    )
    explog(*run, "b", "train.py", "--lr=2", "--end=crash", **options)
    explog(*run, "c", "--no-snapshot", "train.py", "--lr=2", **options)
    return root


@pytest.fixture(autouse=True)
def _with_the_logs(project):
    shutil.copytree(project / "work/logs", ".", dirs_exist_ok=True)


def ask(*words, answer=None, status=0):
    result = CliRunner().invoke(cli, words, input=answer, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def shown(log):
    return json.loads(ask("show", log, "--json"))


def contents():
    return set(os.listdir(".explog/sources"))


def test_show_tells_what_the_run_was_and_how_it_ended(project):
    found = shown("b")
    assert found["args"] == {"lr": 2, "end": "crash", "password": "***"}
    assert found["metrics"] == {"val_acc": {"last": 0.5, "best": 0.9, "best_step": 2}}
    assert (found["folder"], found["status"]) == (str(project / "work"), "failed")
    assert found["packages"]["some-thing"] == "2.0"
    assert list(found["sources"]) == [
        *("../lib/__init__.py", "../lib/model.py", "extra.py", "late.py", "train.py")
    ]
    screen = ask("show", "b")
    assert "Command    explog run train.py --lr=2 --end=crash\n" in screen
    assert "Secrets are masked in train.py" in screen
    assert screen.endswith("AssertionError: *** token=***\n")
    assert ask("show", "a", "--output") == "result 3.0 ***\n"


def test_a_long_command_fits_the_screen_and_can_be_pasted():
    words = ["train.py", *(f"--option-{n}=a value's {n}" for n in range(9))]
    open_log(Path("long.log"), {"command": ["python", *words]}, append=False)[0].close()
    screen = ask("show", "long")
    assert max(map(len, screen.splitlines())) <= 80
    pasted = re.search(r"^Command +((?:.*\\\n)+.*)", screen, re.MULTILINE)[1]
    said = execute("sh", "-c", f"printf '%s\\n' {pasted}").stdout
    assert said.splitlines() == ["explog", "run", "--", "python", *words]


def test_the_record_holds_no_secret_and_is_not_for_git(project):
    assert "DUMMY" not in "".join(path.read_text() for path in Path().rglob("*") if path.is_file())
    assert ".explog" not in execute("git", "status", "-suall", cwd=project).stdout


def test_restored_code_is_what_the_killed_run_imported(project):
    said = explog("show", "a", "--code", "old")
    assert "old/work/train.py has *** for a secret, to be filled in, on line 10" in said.stderr
    command = f"cd old/work && PYTHONPATH={os.getcwd()}/old explog run train.py --lr=1 --end=kill"
    assert command in said.stdout
    variables = os.environ | {"PYTHONPATH": str(project / "site-packages")}
    again = python("train.py", "--lr=1", cwd="old/work", env=variables)
    assert again.stdout == "result 3.0 ***\n"
    with pytest.raises(UsageError, match="not an empty folder"):
        ask("show", "a", "--code", "old")


def test_a_damaged_source_is_not_restored():
    Path(".explog/sources", shown("a")["sources"]["extra.py"]["digest"]).write_text("EXTRA = 9")
    ask("show", "a", "--code", "old", status=1)
    assert sorted(os.listdir("old/work")) == ["late.py", "train.py"]


def test_diff_names_the_argument_the_package_and_the_edit():
    lines = [line.split() for line in ask("diff", "a", "b.log").splitlines()]
    for line in ("lr 1.0 2.0", "some-thing 1.0 2.0", "-SCALE = 2", "+SCALE = 3"):
        assert line.split() in lines
    assert not any(line[:1] == ["password"] or "b/train.py" in line for line in lines)
    same = " ".join(ask("diff", "a", "a").split())
    assert "not compared: password, the secrets in train.py." in same
    assert same.endswith("The same in both: packages, git.")


def test_what_is_not_kept_is_said():
    assert (shown("c")["sources"], shown("c")["packages"]["some-thing"]) == ({}, "2.0")
    with pytest.raises(LogError, match="--no-snapshot"):
        ask("show", "c", "--output")
    shutil.rmtree(".explog")
    assert ".explog/ folder" in ask("show", "a")
    assert "The code of a.log is not kept" in ask("diff", "a", "b")
    with pytest.raises(LogError, match=r"\.explog/ folder"):
        ask("show", "a", "--code", "old")


def test_facts_of_the_wrong_kind_cost_only_themselves():
    facts = {"command": 1, "git": [], "models": [1, {}], "optimizers": [{"settings": 2}]}
    facts |= {"experiment_id": "..", "start_time": 1e99, "note": "\x1b[2J"}
    open_log(Path("odd.log"), facts, append=False)[0].close()
    assert "\x1b" not in ask("show", "odd") + ask("diff", "odd", "a")
    ask("rm", "odd", "--yes")
    assert shown("a")["sources"]


def test_tags_and_notes_change_without_harm_to_a_log_that_was_cut_off():
    before = rows("a.log")
    with open("a.log", "a") as file:
        file.write(",0.5,")
    ask("tag", "a", "b", "--add", "best", "--note", "see this")
    assert ask("tag", "a", "--remove", "x") == "a.log: best (see this)\n"
    assert (shown("a")["tags"], shown("a")["note"]) == (["best"], "see this")
    assert (rows("a.log"), len(damage("a.log"))) == (before, 1)
    assert shown("b")["status"] == "failed"
    writer, progress = open_log(Path("a.log"), {"tags": ["again"]}, append=True)
    writer.close()
    assert progress.info.tags == ["best", "again"]
    with pytest.raises(UsageError, match="a tag needs"):
        ask("tag", "a", "--add", "")


def test_a_live_run_takes_tags_and_cannot_be_removed():
    writer, _ = open_log(Path("live.log"), {}, append=False)
    ask("tag", "live", "--add", "x")
    with pytest.raises(LogError, match="still going"):
        ask("rm", "a", "live", "--yes")
    writer.event("end", status="finished")
    writer.close()
    assert (shown("live")["tags"], shown("live")["status"]) == (["x"], "finished")
    assert Path("a.log").exists()


def test_rm_asks_and_takes_every_rank_and_only_what_no_other_run_needs():
    start, before = events("a.log", "start")[0], contents()
    for rank, facts in ((1, start), (2, {})):  # The second is of another run.
        open_log(Path(f"a.rank{rank}.log"), facts | {"rank": rank}, append=False)[0].close()
    listed = ask("rm", "a", answer="n\n", status=1)
    assert all(name in listed for name in ("a.log", "a.rank1.log", start["experiment_id"]))
    edited = shown("a")["sources"]["../lib/model.py"]["digest"]
    ask("rm", "a.rank1", answer="y\n")
    assert [path.name for path in Path().glob("a.*")] == ["a.rank2.log"]
    assert contents() == before - {edited} != before
    shutil.copy("b.log", "copy.log")
    ask("rm", "copy", "--yes")
    ask("show", "b", "--code", "old")


@pytest.mark.parametrize("command", [("rm", "--yes"), ("tag", "--add=x")])
def test_only_explogs_own_logs_are_changed(command):
    write("other.log", "loss\n1\n")
    before = Path("a.log").read_bytes()
    for name, problem in (("other", "not a log that explog wrote"), ("none", "does not exist")):
        with pytest.raises(LogError, match=problem):
            ask(*command, "a", name)
    assert Path("a.log").read_bytes() == before


def test_show_names_the_checkpoint_nearest_the_best_step_that_still_exists():
    with open("b.log", "a") as file:
        for step in range(2, 12):
            saved = {"path": str(Path(f"{step}.pt").absolute()), "step": step, "bytes": 0}
            print("#", json.dumps({"event": "checkpoint", **saved}), file=file)
            if step > 2:
                Path(saved["path"]).touch()
    assert "Nearest the best val_acc (step 2): 3.pt\n" in ask("show", "b")
