import json
import math

import pytest

from support import explog, summary, write
from support.reading import read


def records(*items, path="run/log.txt"):
    lines = (item if isinstance(item, str) else json.dumps(item) for item in items)
    return read(path, "".join(f"{line}\n" for line in lines))


@pytest.mark.parametrize("more", [{}, {"nested": {"a": 1}}], ids=["by polars", "line by line"])
def test_each_line_is_a_row_whichever_way_it_is_parsed(more):
    log = records(
        {"epoch": 0, "loss": 2, "best": False, "note": "'a", "lr": "0.5"} | more,
        {"epoch": 1, "loss": 1.5, "best": True, "note": None, "lr": 0.25} | more,
    )
    assert (log.steps, log.column("loss"), log.column("best")) == ([1, 2], [2, 1.5], [0, 1])
    assert (log.column("note"), log.column("lr")) == (["'a"], [0.5, 0.25])
    assert (log.start["name"], log.start["source"]) == ("run", "JSON Lines")


def test_the_list_of_coco_gets_names_and_other_lists_a_note():
    stats = [n / 100 for n in range(12)]
    log = records({"epoch": 0, "test_coco_eval_bbox": stats, "per_class": [1, 2]})
    assert log.rows[0]["test_coco_eval_bbox/AP50"] == 0.01
    assert "left out (1, such as per_class)" in log.notes


def test_a_history_of_wandb_is_timed_and_has_neither_bookkeeping_nor_media():
    image = {"_type": "image-file", "width": 28}
    log = records(
        {"_step": 1, "_runtime": 2, "_timestamp": 1.7e9, "loss": math.inf, "sample": image},
        {"_step": 2, "_runtime": 5, "_timestamp": 1.7e9 + 3, "val": {"acc": 0.5}},
    )
    assert [list(row.values()) for row in log.rows] == [[2, 2, 1, math.inf], [3, 5, 2, 0.5]]
    assert "val/acc" in log.rows[1]


def test_the_config_of_ray_is_the_arguments():
    rows = ({"training_iteration": n, "time_total_s": n, "config": {"lr": 0.1}} for n in (1, 2))
    log = records(*(row | {"loss": 1} for row in rows))
    assert (log.start["args"], list(log.rows[0])[3:]) == ({"lr": 0.1}, ["loss"])


def test_mmcv_has_its_settings_on_line_1_and_validation_apart_from_training():
    log = records(
        {"seed": 7, "exp_name": "r50.py"},
        {"mode": "train", "epoch": 1, "iter": 50, "loss": 4},
        {"mode": "train", "epoch": 1, "iter": 100, "loss": 3},
        {"mode": "val", "epoch": 1, "iter": 20, "loss": 5, "mAP": 0.25},
        {"mode": "train", "epoch": 2, "iter": 50, "loss": 2},
    )
    assert (log.steps, log.start["args"]) == (
        [50, 100, 100, 150],
        {"seed": 7, "exp_name": "r50.py"},
    )
    assert (log.column("loss"), log.column("val/loss")) == ([4, 3, 2], [5])
    assert log.column("mAP") == [0.25]


def test_lines_that_are_no_records_are_reported_and_spoil_no_others():
    text = '{"step": 1, "loss": 3}\nKilled\n\n{"step": 2, "loss": 2}\n{"step": 3, "lo'
    log = read("run.jsonl", text)
    assert log.column("loss") == [3, 2]
    assert [damage.reason for damage in log.damage] == [
        "not a JSON object, first on line 2",
        "cut off before its end",
    ]


def test_a_json_list_of_records_reads_as_its_lines_would():
    rows = [{"step": 1, "loss": 3}, {"step": 2, "loss": 2}]
    assert read("run.json", json.dumps(rows, indent=2)).rows == records(*rows).rows


def test_console_output_that_begins_with_json_is_console_output():
    log = records({"lr": 0.1}, "step 1 loss 0.5", "step 2 loss 0.25")
    assert (log.start["source"], log.column("loss")) == ("console output", [0.5, 0.25])


@pytest.mark.parametrize("block_bytes", [2**12, 2**20])
def test_a_new_name_in_every_line_leaves_the_curves_and_the_result_whole(monkeypatch, block_bytes):
    monkeypatch.setattr("explog.logging_core.importers.text.BLOCK_SIZE", block_bytes)
    rows = ({"step": n, "loss": n, f"sample_{n}/score": 0.5} for n in range(1, 2501))
    log = records(*rows, {"step": 2500, "test_acc": 0.75})
    assert (log.column("loss"), log.column("test_acc")) == (list(range(1, 2501)), [0.75])
    assert len({name for row in log.rows for name in row}) == 200
    assert log.notes.count("names are read") == 1


def test_any_number_of_curves_is_read():
    log = records(*({"step": n} | {f"norm_{i}": n for i in range(2100)} for n in (1, 2, 3)))
    assert (len(log.rows[0]), log.column("norm_2099")) == (2101, [1, 2, 3])


def test_the_validation_of_mmengine_stands_at_the_training_step_and_has_its_own_times():
    rows = []
    for epoch in (1, 2, 3):
        rows.append({"loss": 1 / epoch, "data_time": 1, "time": 2, "step": 40 * epoch})
        rows.append({"mIoU": 10 * epoch, "data_time": 3, "time": 4, "step": epoch})
    log = records(*rows)
    assert [row["cumulative_batch_count"] for row in log.rows if "mIoU" in row] == [40, 80, 120]
    assert (log.column("time"), log.column("val/time")) == ([2, 2, 2], [4, 4, 4])


@pytest.mark.parametrize(
    ("row", "result"),
    [
        (
            {"train/box_loss": 1, "metrics/mAP50(B)": 1, "metrics/mAP50-95(B)": 1},
            "metrics/mAP50-95(B)",
        ),
        ({"n_parameters": 9, "test_coco_eval_bbox": [0.5] * 12}, "test_coco_eval_bbox/AP"),
        ({"step": 1, "loss": 1, "data_time": 1, "time": 1, "aAcc": 1, "mIoU": 1}, "mIoU"),
    ],
)
def test_a_tools_own_score_decides(row, result):
    records({"epoch": 1} | row, {"epoch": 2} | row)
    assert summary("run/log.txt")["result"] == result


@pytest.mark.parametrize("indent", [None, 2])
def test_ls_lists_a_json_list_of_steps_and_no_other_list(indent):
    write("run.json", json.dumps([{"loss": 1 / n, "epoch": n} for n in (1, 2)], indent=indent))
    write("data.json", json.dumps([{"text": "a", "label": 1}], indent=indent))
    (run,) = json.loads(explog("ls", "--json").stdout)
    assert (run["path"], run["steps"], run["loss"]) == ("run.json", 2, 0.5)
