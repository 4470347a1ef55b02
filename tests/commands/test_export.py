import csv
import io
import json
import math
import os
import subprocess
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner

import explog
from explog.cli.export import command
from explog.logging_core.errors import LogError, UsageError
from support import EXPLOG
from support.reading import read

TEXTS = ["=1+1", "-x", "@a", "007", 'a,"b"\nc', "'quoted"]


def export(*arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


@pytest.fixture
def log():
    with explog.ModelTrainerLog("exp", {}, filename="exp.log") as writer:
        writer.log(8, 1, {"loss": 0.1 + 0.2})
        explog.log(val_acc=0.75)
        writer.log(16, 2, {"loss": -1e-300})
        writer.log(24, 3, {"loss": math.inf})
    return "exp.log"


@pytest.fixture
def texts():
    with explog.ModelTrainerLog("exp", {}, filename="texts.log") as writer:
        for step, text in enumerate(TEXTS, 1):
            writer.log(step, step, {"=note": text})
    return "texts.log"


def test_csv_on_stdout_has_one_row_per_step_and_exact_numbers(log):
    frame = pd.read_csv(io.StringIO(export(log).stdout), converters={"loss": float})
    assert frame["cumulative_batch_count"].tolist() == [1, 2, 3]
    assert frame["loss"].tolist() == [0.1 + 0.2, -1e-300, math.inf]
    assert frame["val_acc"].dropna().tolist() == [0.75]


def test_json_lines_are_strict(log):
    export(log, "-o", "out.JSONL")
    lines = Path("out.JSONL").read_text().splitlines()
    losses = [json.loads(line, parse_constant=pytest.fail)["loss"] for line in lines]
    assert losses == [0.1 + 0.2, -1e-300, None]


def test_parquet_holds_the_frame_that_a_notebook_gets(log):
    export(log, "-o", "out.parquet")
    assert pl.read_parquet("out.parquet").equals(explog.read(log).frame)


def test_the_format_option_beats_the_ending(log):
    export(log, "-o", "out.csv", "--format", "jsonl")
    assert Path("out.csv").read_text().startswith("{")
    with pytest.raises(UsageError, match=r"must end in \.csv"):
        export(log, "-o", "out.xlsx")


def test_text_stays_text_in_a_spreadsheet_and_reads_back(texts):
    export(texts, "-o", "out.csv")
    with open("out.csv", newline="") as file:
        cells = [line[-1] for line in csv.reader(file)]
    assert cells == ["'=note", "'=1+1", "'-x", "'@a", "'007", 'a,"b"\nc', "''quoted"]
    assert read("out.csv").column("=note") == TEXTS


def test_other_formats_hold_the_text_itself(texts):
    lines = export(texts, "--format", "jsonl").stdout.splitlines()
    assert [json.loads(line)["=note"] for line in lines] == TEXTS


def test_another_tools_log_is_exported_with_its_notes_on_stderr():
    Path("metrics.csv").write_text("step,loss,val\n9,0.5,\n9,,0.75\n19,0.25,\n")
    result = export("metrics.csv")
    assert result.stdout.splitlines()[1:] == [",,,,9,,0.5,0.75", ",,,,19,,0.25,"]
    assert "The step is the column step" in result.stderr


def test_a_run_without_rows_gives_a_header():
    explog.ModelTrainerLog("exp", {}, filename="none.log").close()
    assert export("none.log").stdout.count("\n") == 1


@pytest.mark.parametrize("target", ["exp.log", "link.csv", "metrics.csv", "copy.csv"])
def test_no_log_is_ever_overwritten(log, target):
    Path("link.csv").symlink_to(log)
    Path("copy.csv").write_bytes(Path(log).read_bytes())
    Path("metrics.csv").write_text("step,loss\n1,0.5\n")
    before = Path(target).read_bytes()
    with pytest.raises(UsageError, match="may be a log"):
        export(log, "-o", target, "--format", "csv")
    assert Path(target).read_bytes() == before


@pytest.mark.parametrize(
    ("target", "method"),
    [("d.parquet", "write_parquet"), ("d.csv", "write_csv"), ("d.jsonl", "write_ndjson")],
)
def test_no_data_set_is_overwritten(log, target, method):
    getattr(pl.DataFrame({"time_spent": [1], "text": ["my only copy"]}), method)(target)
    before = Path(target).read_bytes()
    with pytest.raises(UsageError, match="may be a log or data"):
        export(log, "-o", target)
    assert Path(target).read_bytes() == before


@pytest.mark.parametrize("target", ["out.csv", "out.jsonl", "out.parquet"])
def test_an_earlier_export_is_replaced_but_not_by_a_failure(log, texts, target):
    export(texts, "-o", target)
    before = Path(target).read_bytes()
    with pytest.raises(LogError):
        export("gone.log", "-o", target)
    assert Path(target).read_bytes() == before
    export(log, "-o", target)
    assert Path(target).read_bytes() != before


def test_a_reader_that_stops_early_gets_no_traceback():
    with explog.ModelTrainerLog("exp", {}, filename="long.log") as writer:
        for step in range(1, 5000):
            writer.log(step, step)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*EXPLOG, "export", "long.log"], **pipes) as process:
        assert process.stdout.readline().startswith(b"time_spent,")
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_reader_that_is_gone_before_a_short_output_gets_no_traceback():
    with explog.ModelTrainerLog("exp", {}, filename="short.log") as writer:
        writer.log(1, 1)
    reading, writing = os.pipe()
    os.close(reading)
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    pipes = {"stdout": writing, "stderr": subprocess.PIPE}
    result = subprocess.run([*EXPLOG, "export", "short.log"], env=buffered, check=False, **pipes)
    os.close(writing)
    assert result.stderr == b""


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_escape_codes_reach_a_terminal_as_text(kind):
    with explog.ModelTrainerLog("exp", {}, filename="exp.log") as writer:
        writer.log(1, 1, {"key\x1b[31m": "\x1b]0;title\x07\x9b2J"})
    screen, terminal = os.openpty()
    subprocess.run([*EXPLOG, "export", "exp.log", "--format", kind], stdout=terminal, check=True)
    shown = os.read(screen, 4096).decode()
    os.close(screen), os.close(terminal)
    assert "]0;title" in shown and shown.replace("\r\n", "").isprintable()
    assert "\x1b" not in export("exp.log", "-o", f"\x1b[1m.{kind}").stderr
