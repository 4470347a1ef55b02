import io
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from explog import ExplogError
from explog.logging_core.log import entries
from explog.logging_core.log import format as fmt
from explog.logging_core.log.entries import Event
from explog.logging_core.log.reader import RunInfo
from support import ROOT, damage, events, python, rows, write
from support.trainer_logs import LOG, column, frame, new_log, values, without_git  # noqa: F401

ROWS = [{"b": 12.5}, {"b": 1e-7}, {"a\n,": 'é"\n1,2,3,4,5,6,7,8\n# {'}, {"b": float("inf")}]


def live_bytes():
    """Return a log as it is before its end, and its size after each row."""
    with new_log("whole.log") as log:
        ends = []
        for step, row in enumerate(ROWS, 1):
            log.log(step * 10, step, row)
            ends.append(Path("whole.log").stat().st_size)
        log.logstr("note")
        return Path("whole.log").read_bytes(), ends


def status(path):
    info = RunInfo()
    for entry in entries.scan(path):
        if isinstance(entry, Event):
            info.add(entry)
    return info.status(path)


def test_a_log_cut_at_any_byte_gives_its_whole_rows_and_can_be_continued(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # There are hundreds of cuts.
    data, ends = live_bytes()
    for size in range(1, len(data)):
        path = Path(f"{size}.log")
        path.write_bytes(data[:size])
        whole = ROWS[: sum(end <= size for end in ends)]
        assert values(path) == whole
        assert damage(path) or data[:size].endswith(b"\n")
        assert status(path) == "incomplete"

        with new_log(path, append=True) as log:
            log.log(99, 9, {"b": 7})
        assert values(path) == [*whole, {"b": 7}]
        assert list(frame(path)[fmt.STEP]) == [*range(1, len(whole) + 1), 9]


def test_the_size_of_chunks_does_not_change_what_is_read(monkeypatch):
    data, _ = live_bytes()
    LOG.write_bytes(data)
    expected = rows(LOG), events(LOG, "text")
    for size in range(1, len(data) + 2):
        monkeypatch.setattr(entries, "CHUNK_BYTES", size)
        monkeypatch.setattr(fmt, "MAX_RECORD_BYTES", len(data))
        assert (rows(LOG), events(LOG, "text")) == expected


def numbered_log(count):
    with new_log() as log:
        for i in range(1, count + 1):
            log.log(8 * i, i, {"i": i + 0.125})
    return LOG.read_bytes()


def test_a_hole_anywhere_costs_only_the_rows_it_touches_and_makes_up_none():
    data = numbered_log(8)
    good = rows(LOG)
    first_row = data.index(b"\n", data.index(fmt.HEADER_START)) + 1
    for start in range(first_row, len(data) - 20):
        LOG.write_bytes(data[:start] + b"\0" * 20 + data[start + 20 :])
        found = rows(LOG)
        assert all(row in good for row in found)
        assert len(found) >= len(good) - 2
        assert damage(LOG)


def test_nul_bytes_between_rows_cost_no_row():
    lines = numbered_log(8).splitlines(keepends=True)
    good = rows(LOG)
    LOG.write_bytes(b"".join([*lines[:5], b"\0" * 4096, *lines[5:]]))
    assert rows(LOG) == good
    assert [note.reason for note in damage(LOG)] == ["NUL bytes"]


def test_a_log_that_ends_in_nul_bytes_can_be_continued():
    LOG.write_bytes(numbered_log(2) + b"0.5,1\0\0\0\0" * 2)
    with new_log(append=True) as log:
        log.log(1, 3, {"i": 3})
    assert list(frame()["i"]) == [1.125, 2.125, 3]


def test_any_flipped_byte_is_read_without_a_traceback():
    data, _ = live_bytes()
    chance = random.Random(0)
    for place in range(data.index(b"\n") + 1, len(data)):
        LOG.write_bytes(
            data[:place] + chance.choice([b'"', b",", b"\n", b"#", b"\xff"]) + data[place + 1 :]
        )
        assert len(rows(LOG)) <= len(ROWS) + 1


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(entries, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(fmt, "MAX_RECORD_BYTES", 5000)
    file = io.BytesIO(numbered_log(1) + b"1" * 100_000)
    with pytest.raises(ExplogError, match="is longer than"):
        list(entries.Scanner(LOG).read(file))
    assert file.tell() < 10_000


def test_a_later_format_is_refused_with_the_remedy():
    LOG.write_text('# {"format":2}\n')
    with pytest.raises(ExplogError, match="upgrade explog"):
        new_log(append=True)
    assert LOG.read_text() == '# {"format":2}\n'


def test_a_kill_at_each_operation_leaves_every_returned_row(monkeypatch):
    script = """
        import itertools, os, signal, explog
        from explog.logging_core.active import run
        from support.disk import Disk

        run.git_state = lambda folder: None
        for nth in itertools.count():
            if not os.fork():
                os.mkdir(str(nth)), os.chdir(str(nth))
                kill = lambda number, _: number == nth and os.kill(os.getpid(), signal.SIGKILL)
                with Disk(kill), explog.ModelTrainerLog("e", {}, filename="e.log") as log:
                    for i in range(3):
                        log.log(i, i, {"i": i, f"k{i}": i})
                        open(f"returned{i}", "w").close()
                os._exit(0)
            if not os.wait()[1]:
                break
    """
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    python(write("t.py", script))
    folders = list(Path().glob("[0-9]*"))
    assert any(list(folder.glob(".*.draft")) for folder in folders)
    for folder in folders:
        with new_log(folder / LOG, append=True) as log:
            log.log(9, 9, {"i": 9})
        returned = len(list(folder.glob("returned*")))
        assert list(frame(folder / LOG)["i"]) == [*range(returned), 9]


def test_a_kill_at_a_random_moment_leaves_every_returned_row():
    script = """
        import os, explog
        log = explog.ModelTrainerLog("e", {}, filename="e.log", append=True)
        for i in range(3000):
            log.log(i, i, {"i": i, f"k{i // 500}": i})
            os.write(1, b".")
        log.close()
    """
    chance, before = random.Random(0), 0
    for _ in range(6):
        child = subprocess.Popen([sys.executable, write("t.py", script)], stdout=subprocess.PIPE)
        with child:
            returned = len(child.stdout.read(chance.choice([1, 1000, 3000])))
            time.sleep(chance.random() / 100)
            child.send_signal(signal.SIGKILL)
            returned += len(child.stdout.read())
        found = column("i")[before:]
        assert found in (list(range(returned)), list(range(returned + 1)))
        before += len(found)
