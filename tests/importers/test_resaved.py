"""Logs that a spreadsheet or Windows has saved again read as the clean file does."""

import csv
import io
import re
from pathlib import Path

import pytest

import explog
from explog.logging_core.importers import is_as_written, open_reader
from explog.logging_core.log.entries import scan
from support import explog as run_explog
from support import summary
from support.reading import read
from support.sinks import received, spec
from support.synthetic import steps, write_rank

ARGS = {
    "lr": 0.001,
    "layers": ["a", "b c"],
    "sizes": [1, 2],
    "opt": {"name": "x, y: z", "on": True},
}
TABLE = "step,loss,tokens,note\n1000,1234.5,1.5e-05,plain\n2000,-0.25,,café\n3000,0.125,7,\n"
CAFFE2 = (
    "# Namespace(gpus=[0, 1], lr=0.1)\ntime_spent,cumulative_time_spent,input_count,"
    "cumulative_input_count,cumulative_batch_count,inputs_per_sec,loss\n"
    "2.5,2.5,64,64,1,25.6,1.5\n0.5,3.0,64,128,2,128.0,0.75\n"
)


def own_log():
    with explog.ModelTrainerLog("exp", ARGS, filename="clean.log") as log:
        log.log(32, 1, {"loss": 1.234, "note": "=1+1"})
        log.logstr("half way")
        log.log(64, 2, {"loss": float("inf"), "note": 'two\nlines, "quoted"'})
        log.log(96, 3, {"loss": 1e-07, "note": "0.5"})
    return Path("clean.log").read_text()


def spreadsheet(text, cell=lambda cell: cell, **dialect):
    """Open and save as Excel does: comments are split into cells, and every line is padded."""
    lines = list(csv.reader(io.StringIO(text)))
    width = max(map(len, lines))
    saved = io.StringIO()
    padded = ([*map(cell, line), *[""] * (width - len(line))] for line in lines)
    csv.writer(saved, **dialect).writerows(padded)
    return saved.getvalue()


def decimal_comma(cell):
    return cell.replace(".", ",") if re.fullmatch(r"[-\d.e]+", cell) else cell


def on_header(change):
    return lambda text: re.sub(r"(?m)^(time_spent|step),.*", lambda m: change(m[0]), text)


def on_comments(change):
    return lambda text: re.sub(r"(?m)^#.*", lambda m: change(m[0]), text)


CHANGES = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: re.sub(r"(?<!two)\n", "\r\n", text),
    "cr": lambda text: text.replace("\n", "\r"),
    "spreadsheet": spreadsheet,
    "all quoted": lambda text: spreadsheet(text, quoting=csv.QUOTE_ALL),
    "semicolons": lambda text: spreadsheet(text, delimiter=";"),
    "decimal commas": lambda text: spreadsheet(text, decimal_comma, delimiter=";"),
    "quoted decimal commas": lambda text: spreadsheet(text, decimal_comma),
    "unicode text": lambda text: spreadsheet(text, delimiter="\t").encode("utf-16"),
    "separator line": lambda text: "sep=;\n" + spreadsheet(text, delimiter=";"),
    "code fence": lambda text: f"```csv\n{text}```\n",
    "title": lambda text: "My run,,\n,,\n" + text,
    "blank rows": lambda text: re.sub(r"(?<!two)\n", "\n\n,,,\n  \n", text),
    "padded header": on_header(lambda header: header.replace(",", " ,  ")),
    "padded comments": on_comments(lambda comment: comment + ",,,,"),
    "quoted comments": on_comments(lambda comment: '"' + comment.replace('"', '""') + '"'),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "make", [own_log, lambda: TABLE, lambda: CAFFE2], ids=["own", "table", "caffe2"]
)
def test_a_log_saved_again_gives_the_same_result(make, change):
    text = make()
    clean, saved = read("run.log", text), read("run.log", CHANGES[change](text))
    assert len(clean.rows) > 1
    assert saved.rows == clean.rows
    assert saved.start == clean.start
    assert [e for e in saved.events if e.kind != "text"] == [
        e for e in clean.events if e.kind != "text"
    ]
    assert not saved.damage


@pytest.mark.parametrize("case", [str.upper, str.title])
def test_our_header_in_another_case_gives_the_same_rows(case):
    text = own_log()
    assert read("run.log", on_header(case)(text)).rows == read("clean.log").rows


def test_a_log_as_written_goes_straight_through_the_scanner():
    own_log()
    assert is_as_written(Path("clean.log"))
    assert list(open_reader(Path("clean.log")).update()) == list(scan(Path("clean.log")))


def test_the_ending_survives_the_loss_of_the_last_line_end():
    log = read("run.log", own_log().rstrip("\n"))
    assert (log.events[-1].kind, log.damage) == ("end", [])


def test_comments_survive_libreoffice():
    line_1 = (
        '"# {""format"":1";"name"":""exp";"args"":{""nets"":[""a";'
        '"b""],""note"":""x, y""},""host"":""box";"""rank"":0}"\n'
    )
    start = read("run.log", line_1 + CAFFE2.partition("\n")[2].replace(",", ";")).start
    assert (start["name"], start["host"]) == ("exp", "box")
    assert start["args"] == {"nets": ["a", "b"], "note": "x, y"}


def test_a_torn_row_stays_torn():
    text = own_log()
    log = read("run.log", text[: text.index("1e-7") + 1].encode("utf-8-sig"))
    assert log.steps == [1, 2]
    assert "cut off" in log.damage[0].reason


def test_rows_outlive_a_ruined_first_line():
    log = read("run.log", own_log().replace('"name":', "name", 1))
    assert log.steps == [1, 2, 3]
    assert "Line 1 is damaged" in log.notes


def test_cells_that_kept_their_point_among_decimal_commas_are_read():
    log = read("run.log", "step;lr;loss\n1;2.125e-06;0,5\n2;0,001;0,25\n")
    assert (log.column("lr"), log.column("loss")) == ([2.125e-06, 0.001], [0.5, 0.25])


def test_a_value_that_a_spreadsheet_took_for_a_date_is_named():
    assert "'01. Mai' under loss" in read("run.log", CAFFE2.replace("1.5", "01. Mai")).notes


def test_a_count_that_a_spreadsheet_took_for_a_date_is_reported_with_its_line():
    log = read("run.log", CAFFE2.replace("2.5,2.5", "02. Mai,2.5"))
    assert log.steps == [2]
    assert "line 3" in log.damage[0].reason


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("€", "utf-8"),
        ("损失", "utf-8"),
        ("训练损失", "gbk"),
        ("Größe", "cp1252"),
        ("temp_°C", "cp1252"),
        ("µs", "cp1252"),
        ("élément", "cp1252"),
        ("±", "utf-8"),
        ("шаг", "utf-16"),
        ("x", "utf-16-le"),
        ("损失", "utf-16-be"),
    ],
)
def test_a_name_survives_its_encoding(name, encoding):
    text = f"step,{name}\n0,0.05\n1,0.15\n2,0.25\n"
    assert read("run.csv", text.encode(encoding)).column(name) == [0.05, 0.15, 0.25]


@pytest.mark.parametrize("change", ["bom", "spreadsheet", "decimal commas"])
@pytest.mark.parametrize("saved", ["e.log", "e.rank1.log"])
def test_a_rank_that_was_saved_again_stays_with_the_others(saved, change):
    for rank in range(2):
        write_rank(rank, 2, steps(3, values={"loss": rank}))
    changed = CHANGES[change](Path(saved).read_text())
    Path(saved).write_bytes(changed if isinstance(changed, bytes) else changed.encode())
    for log in ("e.log", "e.rank1.log"):
        found = explog.read(log).summary
        assert (found.inputs, found.metrics["loss"].last) == (2 * 3 * 32, 0.5)
    assert explog.runs(".")["loss"].to_list() == [0.5]
    run_explog("sync", "e.rank1.log", "--sink", spec())
    assert received("loss") == [0.5] * 3


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_an_export_reads_back_as_the_same_run(ending):
    with explog.ModelTrainerLog("a", {}, filename="a.log") as log:
        for step in (50, 100, 150):
            log.log(8 * step, step, {"loss": 50 / step} | ({"val_acc": 0.5} if step == 100 else {}))
    run_explog("export", "a.log", "-o", f"copy.{ending}")
    run, copy = summary("a.log"), summary(f"copy.{ending}")
    assert (copy["steps"], copy["inputs"]) == (150, 1200)
    assert (copy["metrics"], copy["inputs_per_sec"]) == (run["metrics"], run["inputs_per_sec"])


def test_a_file_that_is_cut_inside_a_character_keeps_its_names():
    text = "step,précision,note\n1,0.25,é\n2,0.5,é"
    assert read("cut.csv", text.encode()[:-1]).column("précision") == [0.25, 0.5]
