import time
from pathlib import Path

import pytest

from support.reading import read

HEADER = (
    "time_spent,cumulative_time_spent,input_count,cumulative_input_count,"
    "cumulative_batch_count,inputs_per_sec,accuracy,loss\n"
)
FIRST = "2.0,2.0,64,64,1,32.0,0.25,1.5\n"
SECOND = "0.5,2.5,64,128,2,128.0,0.5,0.75\n"


def caffe2(body, line_1="Namespace(lr=0.1)"):
    return read("resnet_50_20180304_050607.log", f"# {line_1}\n{body}")


def test_a_log_gives_its_rows_and_the_identity_in_its_file_name():
    log = caffe2(HEADER + FIRST + SECOND)
    assert log.column("loss") == [1.5, 0.75]
    assert log.column("time_spent") == [2.0, 0.5]
    assert (log.start["name"], log.start["source"]) == ("resnet_50", "Caffe2 log")
    assert log.start["experiment_id"] == "resnet_50_20180304_050607"
    assert time.localtime(log.start["start_time"])[:6] == (2018, 3, 4, 5, 6, 7)


@pytest.mark.parametrize(
    ("line_1", "args"),
    [
        ("{}", {}),
        ("{'lr': 0.1, u'gpus': [0, 1], 'a:b': None}", {"lr": 0.1, "gpus": [0, 1], "a:b": None}),
        ("Namespace(data='a, b=(', fp16=True)", {"data": "a, b=(", "fp16": True}),
        ("Namespace(net=<Net a, b at 0x7f>, n=3)", {"net": "<Net a, b at 0x7f>", "n": 3}),
        ("Namespace(api_key='DUMMY123')", {"api_key": "***"}),
    ],
)
def test_line_1_gives_the_arguments(line_1, args):
    assert caffe2(HEADER + FIRST, line_1).start["args"] == args


def test_line_1_is_never_evaluated():
    log = caffe2(HEADER + FIRST, "Namespace(x=open('made', 'w'))")
    assert log.start["args"] == {"x": "open('made', 'w')"}
    assert not Path("made").exists()


def test_free_lines_are_text_even_with_commas_and_stray_quotes():
    lines = ["Starting", '"epoch 1, of 2', "3, then a checkpoint, then more"]
    log = caffe2(f"{lines[0]}\n{HEADER}{lines[1]}\n{FIRST}{lines[2]}\n{SECOND}")
    assert log.steps == [1, 2]
    assert [event.fields["text"] for event in log.events[1:]] == lines
    assert not log.damage


@pytest.mark.parametrize("values", ["0.5,7,0.75", "0.75"])
def test_values_that_do_not_match_the_header_never_land_under_a_wrong_name(values):
    log = caffe2(f"{HEADER}{FIRST}0.5,2.5,64,128,2,128.0,{values}\n")
    assert log.column("cumulative_input_count") == [64, 128]
    assert (log.column("accuracy"), log.column("loss")) == ([0.25], [1.5])
    assert "1 row (line 4)" in log.notes


def test_an_unquoted_list_stays_one_value():
    log = caffe2(HEADER + "2.0,2.0,64,64,1,32.0,[0.1, 0.2],1.5\n")
    assert (log.column("accuracy"), log.column("loss")) == (["[0.1, 0.2]"], [1.5])


@pytest.mark.parametrize("kept", [5, 20, 23])
def test_a_torn_last_row_is_reported_and_not_counted(kept):
    log = caffe2(HEADER + FIRST + SECOND[:kept])
    assert log.steps == [1]
    assert "cut off" in log.damage[0].reason


def test_a_whole_last_row_without_its_line_end_is_kept():
    log = caffe2(HEADER + FIRST + SECOND.rstrip())
    assert (log.column("loss"), log.damage) == ([1.5, 0.75], [])
    assert "no line end" in log.notes


def test_a_run_that_never_logged_has_arguments_and_no_rows():
    log = caffe2("")
    assert (log.start["args"], log.rows) == ({"lr": 0.1}, [])
