"""A script writes its own `train.log` beside a run named `train`. Both files stay whole."""

import json
import sys
from pathlib import Path

import pytest

from support import damage, events, explog, python, rows, summary, write
from support.sinks import received, spec

SCRIPT = """
    import explog, logging, os, pathlib, subprocess
    explog.log(loss=1)
    {writes}
    explog.log(loss=2, late=1)
"""
WAYS = {
    "open": "print('mine', file=open('train.log', 'w'))",
    "append": "print('mine', file=open(os.path.abspath('train.log'), mode='a'))",
    "pathlib": "pathlib.Path('train.log').write_text('mine\\n')",
    "logging": "logging.basicConfig(filename='train.log', format='%(msg)s'); logging.error('mine')",
    "rename": "pathlib.Path('new').write_text('mine\\n'); os.replace('new', 'train.log')",
    "descriptor": "os.write(os.open('train.log', os.O_RDWR | os.O_CREAT | os.O_TRUNC), b'mine\\n')",
    "system": "os.system('echo mine > train.log')",
    "tee": "subprocess.run('echo mine | tee -a train.log', shell=True)",
}


def losses(log):
    return [row["loss"] for row in rows(log) if "loss" in row]


@pytest.mark.parametrize("way", WAYS)
def test_the_log_makes_way(way):
    script = write("t.py", SCRIPT.format(writes=WAYS[way]))
    said = explog("run", "--name=train", "--sink", spec(), script).stderr
    assert Path("train.log").read_text() == "mine\n"
    assert (losses("train.explog.log"), damage("train.explog.log")) == ([1, 2], [])
    assert [loss for loss in received("loss") if loss] == [1, 2]
    assert "train · finished" in said and "train.explog.log" in said


def test_commands_and_later_runs_find_the_log_by_its_name():
    run = ["run", "--name=train", write("t.py", SCRIPT.format(writes=WAYS["append"]))]
    explog(*run)
    earlier = events("train.explog.log", "start")[0]["experiment_id"]
    explog(*run)
    explog("run", "--append", *run[1:])
    explog("tag", "train", "--add=x")
    listed = {r["path"]: (r["steps"], r["tags"]) for r in json.loads(explog("ls", "--json").stdout)}
    assert listed == {"train.explog.log": (4, ["x"]), f"{earlier}.log": (2, [])}
    assert summary("train")["steps"] == 4
    assert "train · finished" in explog("watch", "train").stdout
    explog("rm", "--yes", "train")
    assert [path.name for path in Path().glob("train.*")] == ["train.log"]
    assert Path("train.log").read_text() == "mine\n" * 3


def test_a_shell_script_may_write_it_after_the_training():
    write("t.py", SCRIPT.format(writes=""))
    write("job.sh", f"{sys.executable} t.py\necho mine > train.log")
    explog("run", "--name=train", "--", "sh", "job.sh")
    assert (Path("train.log").read_text(), losses("train.explog.log")) == ("mine\n", [1, 2])


def test_alerts_and_late_secrets_follow_the_log():
    write(
        "t.py",
        """
        import explog, os, time
        explog.log(loss=1.0, text="DUMMY123456")
        open("train.log", "w").close()
        os.environ["HF_TOKEN"] = "DUMMY123456"
        for _ in range(1200):
            explog.log(loss=float("nan"))
            time.sleep(0.05)
        """,
    )
    explog("run", "--name=train", "--stop-on=non_finite", "t.py", status=None)
    assert events("train.explog.log", "end")[-1]["stopped_on"] == "non_finite"
    assert "DUMMY123456" not in Path("train.explog.log").read_text()
    assert Path("train.log").read_text() == ""


def test_the_script_does_not_notice_that_open_is_watched():
    write(
        "t.py",
        """
        import explog, inspect, io, os, pickle, sys, traceback
        class Reader:
            opener = open
            def __del__(self, open=open):  # At exit, when modules are already emptied.
                with open("last.log", "w") as file:
                    print(file.write("last"))
        os.reader = reader = Reader()
        print(open, open is io.open, inspect.signature(open), reader.opener(__file__).mode)
        print([pickle.loads(pickle.dumps(f)) is f for f in (open, os.system)])
        for call in (lambda: open("none/train.log", "w"), open, lambda: os.system(3)):
            try:
                call()
            except (OSError, TypeError):
                traceback.print_exc(file=sys.stdout)
        """,
    )
    assert explog("run", "--name=train", "t.py").stdout == python("t.py").stdout
