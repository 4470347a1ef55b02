"""Metrics that only the lines above them explain."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explog.logging_core.console.reader import LineReader


def read(text):
    reader = LineReader()
    return list(filter(None, map(reader.read, textwrap.dedent(text).split("\n"))))


def test_a_table_of_epochs_goes_on_after_other_lines():
    assert read("""
        epoch     train_loss  valid_loss  error_rate  time
        -----     ----------  ----------  ----------  ----
        0         0.900000    0.800000    0.250000    00:07
        Better model found.
        a
        b
        c
        1         0.600000    0.500000    0.125000    00:07
        0.5       0.5         0.5         0.5         0.5
    """) == [
        {"train_loss": 0.9, "valid_loss": 0.8, "error_rate": 0.25},
        {"train_loss": 0.6, "valid_loss": 0.5, "error_rate": 0.125},
    ]


def test_yolos_two_tables_give_no_single_class():
    assert read("""
          Epoch    GPU_mem   box_loss   cls_loss  Instances       Size
           1/80      3.62G      1.125       0.75         47        640:  50%|██  | 4/8 [00:01<00:01]
                     Class     Images  Instances      Box(P          R      mAP50  mAP50-95): 100%|██|
                       all        128        929        0.5       0.25      0.625      0.375
                    person        128        254        0.9        0.9        0.9        0.9
    """) == [  # noqa: E501
        {"box_loss": 1.125, "cls_loss": 0.75},
        {"precision": 0.5, "recall": 0.25, "map50": 0.625, "map50_95": 0.375},
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Step\tTraining Loss\tValidation Loss\n50\t1.5\t2.5",
            {"training_loss": 1.5, "validation_loss": 2.5},
        ),
        (
            "|   AP   |  AP50  |\n|:------:|:------:|\n| 37.125 | 58.500 |",
            {"ap": 37.125, "ap50": 58.5},
        ),
        ("  mae |  rmse |\n& 0.125 & 0.375 \\\\", {"mae": 0.125, "rmse": 0.375}),
        ("Dev: loss, f1\n0.125 0.375", {"dev_loss": 0.125, "dev_f1": 0.375}),
        ("The test error is:\n0.125", {"test_error": 0.125}),
        ("12:00:01 INFO epoch  loss\n12:00:09 INFO 3  0.5", {"loss": 0.5}),
        (
            "           precision  recall  support\n  0  0.9  0.9  10\nmacro avg  0.5  0.25  20",
            {"macro_avg_precision": 0.5, "macro_avg_recall": 0.25},
        ),
    ],
)
def test_other_tables(text, expected):
    assert read(text) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "Computing the loss\n1.5 2.5 3.5",
        "name  loss\na\nb\nc\n1.5  2.5",
        "epoch,loss\n1,0.5",
        "loss:\n" + "1" * 1900 + "x",
        "Layer   Params   Size\n1   2.5   3.5",
        "| Class | IoU | Acc |\n| 0 | 95.5 | 97.5 |\n| train | 85.5 | 87.5 |",
    ],
)
def test_numbers_under_other_words_give_nothing(text):
    assert read(text) == []


def test_a_box_names_its_values_by_section():
    assert read("""
        -----------------------------
        | rollout/       |          |
        |    ep_rew_mean | 22       |
        | time/          |          |
        |    fps         | 1743     |
        | eval/          |          |
        |    mean_reward | -1.2e+03 |
        -----------------------------
        | loss | 0.5 |
    """) == [{"rollout/ep_rew_mean": 22}, {"eval/mean_reward": -1200}, {"loss": 0.5}]


def test_cocos_summary_keeps_boxes_and_masks_apart():
    assert read("""
        IoU metric: bbox
         Average Precision  (AP) @[ IoU=0.50:0.95 | area=   all | maxDets=100 ] = 0.375
         Average Precision  (AP) @[ IoU=0.50      | area=   all | maxDets=100 ] = 0.500
         Average Precision  (AP) @[ IoU=0.50:0.95 | area= small | maxDets=100 ] = -1.000
         Average Recall     (AR) @[ IoU=0.50:0.95 | area=   all | maxDets= 10 ] = 0.750
        IoU metric: segm
         Average Precision  (AP) @[ IoU=0.50:0.95 | area= large | maxDets=100 ] = 0.250
    """) == [{"ap": 0.375}, {"ap50": 0.5}, {"ar@10": 0.75}, {"segm_ap_large": 0.25}]


def test_an_item_of_a_list_heads_the_lines_below_it():
    text = "Epoch 1\n - Train metrics:\n \tAccuracy: 0.25\n - Test metrics:\n \tAccuracy: 0.125"
    assert read(text) == [{"accuracy": 0.25}, {"test_accuracy": 0.125}]


def test_an_indented_line_is_about_the_data_of_its_heading():
    assert read("""
        Test: [9/10] Loss 0.5
         * Acc@1 70.000
        Validating
          batch 100 loss: 0.25
        Validating
        loss: 0.125
    """) == [{"test_loss": 0.5}, {"test_acc@1": 70}, {"loss": 0.25}, {"val_loss": 0.125}]


WORDS = [
    "loss",
    "acc",
    "val",
    "nan",
    "epoch",
    "avg",
    "tensor(",
    "INFO ",
    "  ",
    "0.5",
    "\x1b[",
    "\ud800",
]


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.lists(st.sampled_from([*WORDS, *" :=/,.-_%|()[]\n\te019²٣"]), min_size=5))
def test_no_jumble_raises(pieces):
    found = read("epoch  loss\n" + "".join(pieces))
    assert all(isinstance(value, float) for line in found for value in line.values())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "[TEST] MRR:0.1401 H@10:0.4500 \t[TIME] train:0.8159 inference:0.4684",
            [{"test_mrr": 0.1401, "test_h@10": 0.45}],
        ),
        ("epoch1, loss8.28, Sample Auroc0.472", [{"loss": 8.28, "sample_auroc": 0.472}]),
        ("saved net_acc0.93.pth and loss0.25_final\nauc0.75: 0.125", [{"auc0.75": 0.125}]),
        (
            "Hits (raw) @ 1: 0.250000\nHits (filtered) @ 10: 0.575000",
            [{"hits@1_raw": 0.25}, {"hits@10_filtered": 0.575}],
        ),
        (
            "Validation:\nHits@10: 0.3000\nMRR: 0.125\n== Results on the test set ==\nHits@10: 0.9",
            [{"val_hits@10": 0.3}, {"val_mrr": 0.125}, {"test_hits@10": 0.9}],
        ),
        ("Testing...\n 50%|█| 1/2\n-----\nacc: 0.125", [{"test_acc": 0.125}]),
        ("loss 2.5\nTesting...\nloss 1.5", [{"loss": 2.5}, {"loss": 1.5}]),
        ("Testing...\nstep 1 loss 1.5", [{"loss": 1.5}]),
        ("Testing...\nacc 0.5\nacc 0.25", [{"test_acc": 0.5}, {"acc": 0.25}]),
        ("Testing...\ntest acc 0.5\nloss 1.5", [{"test_acc": 0.5}, {"loss": 1.5}]),
        (
            "Validation:\nItems: 7\nHits @10: 0.5\nHits @1: 0.25\ntest_evaluation\nHits @1: 0.75",
            [{"val_hits@10": 0.5}, {"val_hits@1": 0.25}, {"test_hits@1": 0.75}],
        ),
        (
            "Eval results\n  acc = 0.5\nOn the test set\n  Size = 9\nEval results\n  acc = 0.25",
            [{"eval_acc": 0.5}, {"test_acc": 0.25}],
        ),
        ("Testing...\nTraining examples: 9\nloss 1.5", [{"loss": 1.5}]),
        ("Mon 4 May 12:00:01 INFO  dev result:\nmrr@5 : 0.25", [{"dev_mrr@5": 0.25}]),
        ("INFO:a.b:Eval results\nINFO:a.b: fn = 3\nINFO:a.b: mcc = 0.125", [{"eval_mcc": 0.125}]),
        ("Testing the averaged network...\nacc 0.25", [{"test_acc": 0.25}]),
        ("测试集结果:\n准确率: 0.25", [{"test_accuracy": 0.25}]),
        ("Training and validation results:\nacc 0.25", [{"acc": 0.25}]),
        ("1150 pairs for testing\nloss 1.5", [{"loss": 1.5}]),
        ("Loading the test data\nloss 1.5", [{"loss": 1.5}]),
    ],
)
def test_a_heading_names_the_split_until_a_line_may_be_the_trainings(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("epoch 3 | train zorp 0.5000 | val zorp 0.6250", {"val_zorp": 0.625}),
        ("val rse 0.625, val mean rank 12.125", {"val_rse": 0.625, "val_mean_rank": 12.125}),
        ("validation edge overlap: 0.375", {"validation_edge_overlap": 0.375}),
        ("Test set: zorp=0.125, time=1.234", {"test_zorp": 0.125}),
        (
            "test: [('ndcg@5', np.float64(0.375)), ('f1', 0.5)]",
            {"test_ndcg@5": 0.375, "test_f1": 0.5},
        ),
        ("Test accuarcy:0.7", {"test_accuarcy": 0.7}),
        (
            "[Valid]: Recall: 0.125-0.25-0.5 NDCG: 0.375-0.5-0.75",
            {"valid_recall": 0.125, "valid_ndcg": 0.375},
        ),
        ("test-set: loss 0.25", {"test_loss": 0.25}),
        ("val_split 0.125, test_size=0.333, eval_runtime: 1.234, val_zorp: 0.5", None),
        ("Evaluation took 12.345, eval_samples_per_second = 812.125", None),
        ("Test: [3/9] Time 0.123 Data 0.001", None),
    ],
)
def test_a_measured_number_about_held_out_data_is_a_metric_whatever_its_name(line, expected):
    assert read(line) == ([expected] if expected else [])


@pytest.mark.parametrize("name", ["zorp", "slot_recall", "mean rank"])
@pytest.mark.parametrize("form", ["Validation:\n{}: {}", "val {}: {}"])
def test_a_statement_that_has_given_a_metric_gives_its_round_values_too(form, name):
    numbers = [0.8125, 1.0, 0.0, 24.5, -0.25]
    found = read("\n".join(form.format(name, number) for number in numbers))
    assert found == [{f"val_{name.replace(' ', '_')}": number} for number in numbers]


def test_a_comma_may_stand_before_a_measured_number_that_ends_the_line():
    reader = LineReader()
    assert reader.read("INFO:root:validate roc_auc, 0.4964") == {"validate_roc_auc": 0.4964}
    assert reader.read("before the loss, 0.125 of the inputs are masked") == {}


def test_a_bars_test_score_that_stands_still_counts_beside_a_new_validation_score():
    reader, bar = LineReader(), "5%|#| 1/20 [00:01<00:09, loss={}, val acc={}, test acc=0.875]"
    reader.read(bar.format(0.625, 0.125), redrawn=True)
    assert reader.read(bar.format(0.375, 0.125), redrawn=True) == {"loss": 0.375}
    assert reader.read(bar.format(0.375, 0.25), redrawn=True) == {
        "val_acc": 0.25,
        "test_acc": 0.875,
    }
