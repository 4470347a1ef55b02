"""Nothing is lost where several jobs, nodes and people share a folder, or its disk is full."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from explog import ExplogError, ModelTrainerLog
from explog.logging_core.log import locks
from support import EXPLOG, events, execute, explog, rows, summary, wait_for, write

LOGS = "import explog, sys; explog.log(value=int(sys.argv[1]))"


def values(log):
    return [row["value"] for row in rows(log) if "value" in row]


def listed():
    return {run["path"]: run for run in json.loads(explog("ls", "--json").stdout)}


def finished_log(**options):
    with ModelTrainerLog("e", {}, filename="e.log", **options) as log:
        log.log(1, 1, {"value": 1})


def limited(kilobytes, *arguments, **options):
    """Run explog where no file can grow beyond this size."""
    script = f'ulimit -f {kilobytes}; exec "$@"'
    return execute("bash", "-c", script, "bash", *EXPLOG, *arguments, **options)


def hold_from_another_node(seconds_ago):
    """Leave what one sees of a lock whose `flock` does not reach this node."""
    path = locks.writer_lock(Path("e.log")).path
    write(path, json.dumps({"pid": 1, "host": "node17"}))
    os.utime(path, (time.time() - seconds_ago,) * 2)


def without_its_end():
    finished_log()
    lines = Path("e.log").read_text().splitlines(keepends=True)
    Path("e.log").write_text("".join(lines[:-1]))


def test_a_requeued_job_is_running_while_it_loads_and_cannot_be_removed():
    explog("run", "--name=e", "--append", write("t.py", LOGS), 1)
    assert listed()["e.log"]["status"] == "finished"
    write("t.py", f"import sys; open('ready', 'w').close(); sys.stdin.read(); {LOGS}")
    command = [*EXPLOG, "run", "--name=e", "--append", "t.py", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        wait_for(Path("ready").exists)
        assert listed()["e.log"]["status"] == "running"
        assert "still going" in explog("rm", "--yes", "e", status=1).stderr
    assert (values("e.log"), listed()["e.log"]["status"]) == ([1, 2], "finished")


def test_rm_leaves_nothing_of_a_run_and_all_of_another():
    def files():
        return {path for path in Path().rglob("*") if path.is_file()}

    write("t.py", LOGS)
    explog("run", "--name=other", "t.py", 1)
    before = files()
    write("u.py", LOGS + "  # A source that no other run has.")
    sinks = ["--sink=stdout", "--sink=tensorboard", "--sink=wandb"]
    explog("run", "--name=e é", "--tag=y", "--stop-on=stall", *sinks, "u.py", 1)
    explog("tag", "e é", "--add=x")
    assert list(Path(".explog").rglob("*.wandb"))
    explog("rm", "--yes", "e é")
    assert {path for path in files() if path.parts[0] not in ("runs", "wandb", "u.py")} == before


def test_rm_keeps_the_sources_that_an_unreadable_list_may_name():
    explog("run", "--name=e", write("t.py", LOGS), 1)
    stored = list(Path(".explog/sources").iterdir())
    Path(".explog/runs/theirs").mkdir()
    Path(".explog/runs/theirs/sources.jsonl").symlink_to("sources.jsonl")  # Not even root reads it.
    explog("rm", "--yes", "e")
    assert list(Path(".explog/sources").iterdir()) == stored != []


def test_a_run_on_another_node_is_live_until_its_lease_is_over():
    without_its_end()
    hold_from_another_node(seconds_ago=-10)  # Its clock is a little ahead.
    assert listed()["e.log"]["status"] == "running"
    assert "still going" in explog("rm", "--yes", "e", status=1).stderr
    hold_from_another_node(seconds_ago=31)
    assert listed()["e.log"]["status"] == "incomplete"
    finished_log(append=True)
    assert values("e.log") == [1, 1]


def test_a_log_is_refused_once_its_writer_on_another_node_shows_a_sign_of_life(monkeypatch):
    without_its_end()
    hold_from_another_node(seconds_ago=5)
    monkeypatch.setattr(time, "sleep", lambda _: hold_from_another_node(seconds_ago=0))
    with pytest.raises(ExplogError, match="still going"):
        finished_log(append=True)


def test_a_job_waits_for_the_lease_of_its_last_life_on_another_node(monkeypatch):
    without_its_end()
    hold_from_another_node(seconds_ago=5)
    monkeypatch.setattr(time, "sleep", lambda _: hold_from_another_node(seconds_ago=31))
    finished_log(append=True)
    assert values("e.log") == [1, 1]


def test_a_writer_renews_its_lease_while_it_logs_nothing(monkeypatch):
    monkeypatch.setattr(locks, "BEAT", 0.01)
    with ModelTrainerLog("e", {}, filename="e.log"):
        lock = locks.writer_lock(Path("e.log")).path
        os.utime(lock, (0, 0))
        wait_for(lambda: lock.stat().st_mtime > 0)


def test_tags_from_several_jobs_at_once_are_all_kept():
    explog("run", "--name=e", "--tag=old", "--tag=stays", write("t.py", LOGS), 1)
    changes = ["--remove=old", "--note=hello", *(f"--add=t{n}" for n in range(4))]
    jobs = [subprocess.Popen([*EXPLOG, "tag", "e", change]) for change in changes]
    assert [job.wait() for job in jobs] == [0] * 6
    assert sorted(listed()["e.log"]["tags"]) == ["stays", "t0", "t1", "t2", "t3"]
    assert explog("tag", "e").stdout.endswith("(hello)\n")


@pytest.mark.parametrize("torn_row", [b"", b"0.5,1"])
def test_a_note_that_the_disk_refuses_is_an_error_and_changes_nothing(torn_row):
    finished_log()
    Path("e.log").write_bytes(before := Path("e.log").read_bytes() + torn_row)
    result = limited(len(before) // 1024 + 1, "tag", "e", "--note", "word " * 600, status=1)
    assert "e.log" in result.stderr and "unchanged" in result.stderr
    assert Path("e.log").read_bytes() == before


def test_a_first_start_on_a_full_disk_trains_and_does_not_block_the_next():
    run = ["run", "--name=e", "--append", write("t.py", LOGS + "; print('trained')")]
    result = limited(0, *run, 1)
    assert result.stdout == "trained\n" and "rows are lost" in result.stderr
    explog(*run, 2)
    assert {log.name: values(log) for log in Path().glob("*.log")} == {"e.log": [2]}


def test_an_export_that_the_disk_cuts_short_leaves_the_earlier_one():
    with ModelTrainerLog("e", {}, filename="e.log") as log:
        for step in range(1, 100):
            log.log(step, step)
    explog("export", "e", "-o", "e.csv")
    before = sorted(os.listdir()), Path("e.csv").read_bytes()
    assert limited(1, "export", "e", "-o", "e.csv", status=1).stderr.startswith("explog: e.csv: ")
    assert (sorted(os.listdir()), Path("e.csv").read_bytes()) == before


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a second file system")
def test_the_state_folder_may_be_a_link_to_another_disk():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.symlink(folder, ".explog")
        with ModelTrainerLog("e", {}, filename="e.log") as log:
            log.log(1, 1, {"value": 1})
            log.log(2, 2, {"value": 2, "late": 1})
    assert (values("e.log"), Path("e.log").read_text().count("time_spent,c")) == ([1, 2], 1)


def test_a_names_limit_is_in_bytes():
    write("t.py", LOGS)
    said = explog("run", "--name", "験" * 61, "t.py", 1, status=2).stderr
    assert "180 bytes" in said and "183" in said
    explog("run", "--name", "験" * 60, "t.py", 1)
    assert values("験" * 60 + ".log") == [1]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rerun_of_one_rank_takes_in_no_file_of_the_earlier_run(rank):
    def run(rank, value):
        variables = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": "29500"}
        explog("run", "--name=e", "t.py", value, env=os.environ | variables)

    write("t.py", LOGS)
    run(0, 10)
    run(1, 20)
    earlier = events("e.log", "start")[0]["experiment_id"]
    run(rank, 1)
    assert summary("e.rank1.log" if rank else "e.log")["metrics"]["value"]["last"] == 1
    assert summary(f"{earlier}.log")["metrics"]["value"]["last"] == 15
    run(1 - rank, 3)
    assert summary("e.log")["metrics"]["value"]["last"] == 2
