import errno
import os
import shutil
from pathlib import Path

import pytest

from explog import ExplogError
from explog.logging_core.log import disk as log_disk
from explog.logging_core.log.locks import is_live
from explog.logging_core.log.paths import LogTracker
from explog.logging_core.log.reader import RunReader
from support import damage, events, python, rows, wait_for, write
from support.disk import Disk
from support.trainer_logs import LOG, column, frame, new_log, values, without_git  # noqa: F401

EARLIER = [{"old": 1}, {"old": 2}]
ROWS = [{"b": 1.5}, {"b": 2.5}, {"a": "x,\ny", "b": 3.5}, {"b": 4.5}]


def writes(number, name):
    return name == "write"


def leave_torn_log(path):
    with new_log(path) as log:
        for step, row in enumerate(EARLIER):
            log.log(step, step, row)
    with path.open("ab") as file:
        file.write(b"0.25,1.")


def run(path, append, disk):
    """Return whether the run was let start, which only opening the log may prevent."""
    with disk:
        try:
            log = new_log(path, append=append)
        except ExplogError:
            return False
        for step, row in enumerate(ROWS):
            log.log(step, step, row)
        log.logstr("note")
        log.close()
    return True


@pytest.mark.parametrize("short", [False, True], ids=["error", "short_write"])
@pytest.mark.parametrize("for_good", [False, True], ids=["once", "for_good"])
@pytest.mark.parametrize("start", ["new", "moves_aside", "appends"])
def test_each_operation_fails_in_turn(start, for_good, short, capsys):
    def attempt(folder, disk):
        path = Path(folder, "e.log").absolute()
        if start != "new":
            leave_torn_log(path)
        capsys.readouterr()
        return path, run(path, start == "appends", disk)

    attempt("clean", clean := Disk())
    assert {"write", "fsync", "flock", "read"} <= set(clean.operations)
    for nth, name in enumerate(clean.operations):
        if short and name != "write":
            continue
        disk = Disk(lambda number, _, nth=nth: number == nth or (for_good and number > nth), short)
        path, started = attempt(str(nth), disk)
        said = capsys.readouterr().err
        found = [row for log in sorted(path.parent.glob("*.log")) for row in values(log)]
        new = [row for row in found if "old" not in row]

        assert [row for row in found if "old" in row] == (EARLIER if start != "new" else [])
        assert new == ROWS[: len(new)]
        assert not is_live(path)
        if started and len(new) < len(ROWS):
            assert for_good, (nth, name)
            assert int(said.split("up to ")[1].split()[0]) >= len(ROWS) - len(new)
        if started and not for_good and "more than one header" not in said:
            assert list(frame(path)["b"].dropna()) == [1.5, 2.5, 3.5, 4.5], (nth, name)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.ESTALE])
def test_held_rows_are_written_on_recovery_after_one_warning(code, capsys):
    with new_log() as log:
        log.log(0, 0, {"i": 0})
        with Disk(writes, short=True, code=code):
            for i in range(1, 50):
                log.log(i, i, {"i": i, f"k{i // 20}": 1})
        log.log(50, 50, {"i": 50})
        assert column("i") == list(range(51))
    assert capsys.readouterr().err.count("\n") == 1
    assert not damage(LOG)


def test_rows_beyond_the_bound_are_counted_in_the_log(monkeypatch):
    monkeypatch.setattr(log_disk, "MAX_HELD_BYTES", 1000)
    with new_log() as log:
        with Disk(writes):
            for i in range(100):
                log.log(i, i, {"i": i} | ({"late": i} if i > 90 else {}))
        log.log(100, 100, {"i": 100, "late": 100})
    kept = column("i")
    assert 1 < len(kept) < 40
    assert len(kept) + events(LOG, "lost")[0]["rows"] == 101
    assert values()[-1] == {"i": 100, "late": 100}


def test_held_rows_are_written_and_synced_with_no_further_call(monkeypatch):
    monkeypatch.setattr(log_disk, "SYNC_INTERVAL", 0.01)
    synced_sizes, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (synced_sizes.append(os.fstat(fd).st_size), fsync(fd))
    )
    with new_log() as log:
        with Disk(writes) as disk:
            log.log(1, 1)
        assert "fsync" not in disk.operations
        wait_for(lambda: rows(LOG) and LOG.stat().st_size in synced_sizes)
    assert LOG.stat().st_size in synced_sizes


def test_a_real_limit_on_file_size_loses_nothing():
    script = """
        import resource, explog
        log = explog.ModelTrainerLog("e", {}, filename="e.log")
        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5001, hard))
        for i in range(500):
            log.log(i, i, {"i": i})
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
    """
    assert python(write("t.py", script)).stderr.count("File too large") == 1
    assert list(frame()["i"]) == list(range(500))


@pytest.mark.parametrize(("code", "warnings"), [(errno.EIO, 1), (errno.EINVAL, 0)])
def test_a_failed_sync_is_reported_unless_it_is_unsupported(code, warnings, capsys):
    with Disk(lambda _, name: name == "fsync", code=code), new_log() as log:
        log.log(1, 1, {"i": 1})
    assert capsys.readouterr().err.count("cannot sync") == warnings
    assert column("i") == [1]


def test_a_deleted_log_comes_back_while_the_run_is_live(monkeypatch, capsys):
    monkeypatch.setattr(log_disk, "SYNC_INTERVAL", 0.01)
    with new_log() as log:
        log.log(1, 1, {"i": 1})
        LOG.unlink()
        log.log(2, 2, {"i": 2})
        wait_for(lambda: LOG.exists() and column("i") == [1, 2])
        log.log(3, 3, {"i": 3, "late": 1})
    assert list(frame()["i"]) == [1, 2, 3]
    assert "was deleted" in capsys.readouterr().err


def test_a_log_survives_its_folder_being_made_anew():
    with new_log("out/e.log") as log:
        shutil.rmtree("out")
        os.mkdir("out")
        log.log(1, 1, {"i": 1})
    assert column("i", "out/e.log") == [1]


def test_a_deleted_folder_is_made_again_and_the_run_stays_live(monkeypatch):
    monkeypatch.setattr(log_disk, "SYNC_INTERVAL", 0.2)
    path = Path("out/deep/e.log")
    with new_log(path) as log:
        log.log(1, 1, {"i": 1})
        shutil.rmtree("out")
        log.log(2, 2, {"i": 2})
        wait_for(lambda: is_live(path))
        log.log(3, 3, {"i": 3, "late": 1})
    assert list(frame(path)["i"]) == [1, 2, 3]
    assert not is_live(path)


def test_a_log_whose_folder_cannot_be_made_again_says_so(capsys):
    with new_log("out/e.log") as log:
        shutil.rmtree("out")
        write("out", "a file")
        log.log(1, 1)
    assert "cannot be brought back" in capsys.readouterr().err


def test_a_log_that_nfs_keeps_under_a_hidden_name_counts_as_deleted():
    with new_log() as log:
        log.log(1, 1, {"i": 1})
        LOG.rename(".nfs0001")
    assert column("i") == [1]


def test_a_file_that_took_the_logs_place_is_left_alone():
    with new_log() as log:
        log.log(1, 1, {"i": 1})
        os.replace(write("notes", "mine"), LOG)
        log.log(2, 2, {"i": 2, "late": 1})
    assert LOG.read_text() == "mine"
    assert list(frame(f"e.{os.getpid()}.log")["i"]) == [1, 2]


def test_a_renamed_log_keeps_getting_its_rows():
    with new_log() as log:
        log.log(1, 1, {"i": 1})
        LOG.rename("moved.log")
        write(LOG, "mine")
        log.log(2, 2, {"i": 2, "late": 1})
    assert column("i", "moved.log") == [1, 2]
    assert LOG.read_text() == "mine"


def test_a_renamed_log_is_live_and_followed_and_ends_under_one_header(monkeypatch):
    monkeypatch.setattr(log_disk, "SYNC_INTERVAL", 0.01)
    moved = Path("kept/moved.log")
    with new_log() as log:
        follower = RunReader(LogTracker(LOG, hold=False))
        log.log(1, 1, {"i": 1})
        os.renames(LOG, moved)
        if not (child := os.fork()):
            log.log(2, 2, {"i": 2})
            os._exit(0)
        os.waitpid(child, 0)
        wait_for(lambda: is_live(moved))
        log.log(3, 3, {"i": 3, "late": 1})
    assert list(frame(moved)["i"]) == [1, 2, 3]
    assert [row["i"] for row in follower.items() if isinstance(row, dict)] == [1, 2, 3]
    assert not is_live(moved) and not is_live(LOG) and not LOG.exists()


def test_a_log_deleted_behind_a_stale_handle_starts_again(capsys):
    with new_log() as log:
        log.log(1, 1, {"i": 1})
        LOG.unlink()
        with Disk(writes, code=errno.ESTALE):
            log.log(2, 2, {"i": 2})
    assert column("i") == [2]
    assert events(LOG, "start")[0]["experiment_id"] == log.experiment_id
    assert "deleted with its rows" in capsys.readouterr().err


def test_a_log_emptied_by_another_program_is_reported(capsys):
    with new_log() as log:
        log.log(1, 1)
        LOG.write_text("")
    assert "rows are lost" in capsys.readouterr().err


def test_a_secondary_writers_short_write_does_not_swallow_the_next_row():
    with new_log() as log:
        log.log(1, 1, {"i": 1})
    before = LOG.read_bytes()
    disk = Disk(lambda _, name: name == "write" and disk.operations.count("write") == 2, short=True)
    with disk:
        log.log(3, 3, {"i": 3})
    assert not disk.short
    assert LOG.read_bytes() == before
