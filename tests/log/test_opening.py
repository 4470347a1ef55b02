import errno
import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest

from explog import ExplogError, ModelTrainerLog, capture
from explog import log as log_values
from explog.logging_core.api import model_trainer_log
from explog.logging_core.log import format as fmt
from explog.logging_core.log.locks import is_live, writer_lock
from explog.logging_core.log.opening import take_over
from support import events, explog, rows, write
from support.disk import Disk
from support.synthetic import values_at, write_log
from support.trainer_logs import LOG, column, frame, new_log, without_git  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(params=["flock", "no_flock"])
def any_locks(request):
    with Disk(lambda _, name: name == "flock" and request.param == "no_flock", code=errno.ENOLCK):
        yield


def test_runs_that_start_in_the_same_second_share_nothing(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda pattern: "20250101_000000")
    logs = [ModelTrainerLog("e", {}), ModelTrainerLog("e", {}), new_log()]
    for i, log in enumerate(logs):
        log.log(1, 1, {"i": i})
        log.close()
    assert [log.experiment_id[17:] for log in logs] == ["", "_2", "_3"]
    assert [column("i", log.filename) for log in logs] == [[0], [1], [2]]


def test_runs_of_one_name_and_second_in_different_folders_share_no_run_in_a_sink(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda pattern: "20250101_000000")
    for folder in "ab":
        with ModelTrainerLog(f"{folder}/e", {}) as log:
            log.log(1, 1)
    for folder in map(Path, "cd"):
        folder.mkdir()
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            with capture("e"):
                log_values(loss=1)
    explog("sync", *Path().glob("?/*.log"), "--sink", "tensorboard")
    assert len(list(Path("runs").glob("e_20250101_000000_*"))) == 4


def test_an_earlier_log_is_moved_aside_under_its_id(capsys):
    with new_log() as first:
        first.log(1, 1, {"i": 1})
    write(f"{first.experiment_id}.log", "mine")
    new_log().close()
    assert column("i", f"{first.experiment_id}-2.log") == [1]
    assert Path(f"{first.experiment_id}.log").read_text() == "mine"
    assert "moved the earlier e.log" in capsys.readouterr().err


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("content", ["", "my notes\n", "a,b\n1,2\n", '# {"format": no\n'])
def test_a_file_that_is_no_log_is_refused_and_kept(content, append):
    write(LOG, content)
    with pytest.raises(ExplogError, match="not an explog log"):
        new_log(append=append)
    assert LOG.read_text() == content
    assert not is_live(LOG)


@pytest.mark.parametrize("path", ["file/e.log", "n" * 300, "folder"])
def test_a_path_that_cannot_hold_a_log_is_refused(path):
    write("file", "")
    os.mkdir("folder")
    with pytest.raises(ExplogError, match="choose another"):
        new_log(path)


@pytest.mark.parametrize("append", [False, True])
def test_a_live_log_is_refused(any_locks, append):
    with new_log() as log:
        with pytest.raises(ExplogError, match="still going"):
            new_log(append=append)
        assert is_live(LOG)
        log.log(1, 1, {"i": 1})
    assert not is_live(LOG)
    assert column("i") == [1]


def test_the_lock_of_a_killed_run_blocks_nothing(any_locks):
    def work():
        new_log().log(8, 1, {"i": 1})
        os.kill(os.getpid(), signal.SIGKILL)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert not is_live(LOG)
    with new_log(append=True) as log:
        log.log(16, 2, {"i": 2})
    assert column("i") == [1, 2]


def test_a_dead_run_that_had_this_process_id_blocks_nothing(any_locks):
    write(writer_lock(LOG).path, json.dumps({"pid": os.getpid(), "host": os.uname().nodename}))
    new_log().close()
    assert events(LOG, "end")


def test_an_appended_segment_carries_on_without_the_downtime(monkeypatch):
    now = [0]
    monkeypatch.setattr(model_trainer_log, "perf_counter_ns", lambda: now[0] * 10**9)
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[0] * 10**9)
    ids = set()
    for totals, known in [([32], None), ([1_000_032, 1_000_064], None), ([2_000_032], 2_000_000)]:
        now[0] += 3600
        with new_log(append=True) as log:
            ids.add(log.experiment_id)
            if known:
                log.last_input_count = known
            for total in totals:
                now[0] += 2
                log.log(total, total // 32)
    assert [row.get(fmt.RATE) for row in rows(LOG)] == [16, None, 16, 16]
    assert [row.get(fmt.INPUTS) for row in rows(LOG)] == [32, None, 32, 32]
    assert column(fmt.ELAPSED) == [2, 4, 6, 8]
    assert len(ids) == 1
    assert [segment["elapsed"] for segment in events(LOG, "segment")] == [2, 6]


def test_steps_that_restart_are_both_kept_under_one_header():
    for steps, key in [((100, 150), "a"), ((100, 101), "b")]:
        with new_log(append=True) as log:
            for step in steps:
                log.log(step, step, {key: step})
    assert list(frame()[fmt.STEP]) == [100, 150, 100, 101]
    assert list(frame()["b"].dropna()) == [100, 101]


def test_a_log_without_rows_opens_in_pandas_and_can_be_continued():
    new_log().close()
    assert list(frame().columns) == list(fmt.FIXED_COLUMNS)
    with new_log(append=True) as log:
        log.log(8, 1, {"i": 1})
    assert (frame()["i"][0], frame()[fmt.INPUTS][0]) == (1, 8)


def test_the_rewrite_keeps_comments_in_order_and_the_files_mode():
    with new_log() as log:
        LOG.chmod(0o600)
        log.log(1, 1, {"b": 1})
        log.logstr("between")
        log.log(2, 2, {"a": 2})
    assert [line[:3] for line in LOG.read_text().splitlines()][1::2] == ["tim", "# b", "# {"]
    assert LOG.stat().st_mode & 0o777 == 0o600


def test_a_log_with_one_header_is_not_rewritten():
    with new_log() as log:
        log.log(1, 1, {"a": 1})
        inode = LOG.stat().st_ino
    assert LOG.stat().st_ino == inode


def test_taking_over_tells_how_far_the_run_came():
    with new_log() as log:
        log.log(64, 2)
    writer, progress = take_over(LOG)
    writer.close()
    assert (progress.step, progress.inputs, progress.info.status(LOG)) == (2, 64, "finished")


def test_a_log_without_timed_rows_is_continued_from_its_highest_step():
    write_log("e.log", [*(values_at(step, loss=1) for step in (1, 2, 3)), values_at(1, score=2)])
    explog("run", "--name", "e", "--append", write("a.py", "import explog; explog.log(loss=1)"))
    assert [row[fmt.STEP] for row in rows("e.log") if "loss" in row] == [1, 2, 3, 4]


def test_a_log_without_an_id_gets_one_when_it_is_continued():
    write_log("e.log", [values_at(1, loss=1)])
    with ModelTrainerLog("e", {}, filename="e.log", append=True) as log:
        log.log(2, 2, {"loss": 0.5})
    assert events("e.log", "segment")[0]["experiment_id"] == log.experiment_id
    assert [row["loss"] for row in rows("e.log")] == [1, 0.5]
