import re
import sys

from explog.logging_core.delivery.external_logger import LogDict
from explog.sinks import StdoutSink
from explog.testing import check_sink
from support import explog
from support.sinks import Log


def show(capsys, rows, **options):
    """Return the lines for `rows`, which are a quarter of a second apart."""
    sink = StdoutSink(**options)
    for step, cells in enumerate(rows, 1):
        sink.log(LogDict.of({"cumulative_batch_count": step, **cells}, step / 4))
    sink.close()
    return capsys.readouterr().out.splitlines()


def test_lines_are_rate_limited_and_aligned_and_keep_rare_values_and_the_last_row(capsys):
    rows = [{"inputs_per_sec": 12345.6, "time_data": 1, "loss": 1 / n} for n in range(1, 8)]
    rows[1]["acc"] = 0.75
    assert show(capsys, rows) == [
        "step 1       inputs_per_sec=12346   loss=1",
        "step 5       inputs_per_sec=12346   loss=0.2     acc=0.75",
        "step 7       inputs_per_sec=12346   loss=0.1429",
    ]


def test_keys_choose_the_columns(capsys):
    [line] = show(capsys, [{"time_data": 0.5, "loss": 1}], keys=["time_*"])
    assert line.split() == ["step", "1", "time_data=0.5"]


def test_long_keys_stay_distinct_and_fit_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    keys = [f"{'validation/' * 4}top{n}" for n in (1, 5)]
    lines = show(capsys, [dict.fromkeys(keys, 1)])
    plain = [re.sub(r"\x1b\[\dm", "", line) for line in lines]
    assert plain != lines
    assert [line.split()[-1] for line in plain] == [f"{key}=1" for key in keys]
    assert max(map(len, plain)) <= 80


def test_names_and_text_cannot_steer_the_terminal(capsys):
    [line] = show(capsys, [{"a\x1b[2J": "b\r\nc"}])
    assert line.endswith(r"a\x1b[2J=b\r\nc")


def test_it_passes_the_check_for_sinks(capsys):
    check_sink("stdout:every=0")
    assert re.findall(r"loss=(\S+)", capsys.readouterr().out) == ["2", "1.5", "1", "0.5"]


def test_a_value_for_an_earlier_step_has_a_line_of_its_own():
    log = Log().steps(1, 4).values(2, after=4, acc=0.5).end()
    lines = explog("sync", log.path, "--sink", "stdout:keys=loss,keys=acc").stdout.splitlines()
    assert [line.split() for line in lines[-2:]] == [
        ["step", "4", "loss=4"],
        ["step", "2", "acc=0.5"],
    ]
