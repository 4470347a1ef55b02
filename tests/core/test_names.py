"""What the names that Lightning, Transformers, timm, YOLO and RL libraries log say."""

import subprocess
import sys

import pytest

from explog.logging_core.names import direction, is_held_out, parse
from explog.logging_core.ranking import result_column

DIRECTIONS = {
    -1: """loss valLoss Loss/train value_loss retrieval_loss val/box_loss top1_err eval_wer ppl
        test_RMSE val_mean_absolute_error fid_score val/bpb val_cross_entropy losses/policy_loss
        val_brier_score valMSELoss dice_loss loss_iou val_hd95 valmae val_ece neg_log_likelihood
        val_count_mae val_loss/dataloader_idx_0 val_binary_crossentropy valid-logloss
        dev_tdcf val_nme FPR@95 meanr val_medr 验证损失""",
    1: """val/acc valAcc metrics/mAP_0.5 metrics/mAP50-95(B) eval_top1 Acc@1 NDCG@10 nDCG HR@10
        rollout/ep_rew_mean charts/episodic_return eval_f1 val_weighted_f1 mIoU eval_rougeL AUROC
        eval_matthews_correlation eval_exact_match val_sparse_categorical_accuracy bbox/AP50
        val_dsc valDice val_dice_coef val/acc_norm test_neg_mean_squared_error val_MulticlassF1Score
        val_BinaryAUROC Rank-1 R@10 pass@1 valPSNR val_si_sdr meandice dev_f rocauc
        averagetestepret eval_R_avg mauc pixacc h@10 val_c_index val_R² 测试集准确率
        valid_ic RankIC test_icir mean_r""",
    0: """eval_runtime eval_samples_per_second lr grad_norm epoch loss_scale top_k top_p
        grad_acc_steps reward_std rollout/ep_len_mean losses/explained_variance losses/entropy
        losses/approx_kl losses/qf1_values rewards/rejected timer/loss time_loss sys/cpu_percent
        terror apex val_foo elbo lambda_loss loss_weight num_errors std_reward phase/loss
        stdtestepret acc_drop latency@99""",
}


@pytest.mark.parametrize("way", DIRECTIONS)
def test_a_name_tells_which_way_is_better(way):
    assert [name for name in DIRECTIONS[way].split() if direction(name) != way] == []


def test_held_out_data_is_told_by_whole_words():
    held_out = "valLoss val/acc Loss/val eval_top1 bestValAcc valloss TEST_ACC dev_f1 valid_ppl"
    held_out += " va_loss cv_loss te_acc vl_acc acc_te vaild_acc 验证损失"
    others = "value_loss retrieval_loss interval latest_loss device std_dev ValueLoss invalid_rate"
    others += " tr_loss te_lr reward_cv"
    assert [name for name in held_out.split() if not is_held_out(name)] == []
    assert list(filter(is_held_out, others.split())) == []


def test_a_name_is_parsed_into_split_and_quantity_however_it_is_spelled():
    names = [
        "valDSC",
        "dev/Dice",
        "train/val_dice",
        "test/eval_dsc",
        "traindice",
        "dice",
        "latest_dice",
    ]
    assert {parse(name).quantity for name in names} == {"dice"}
    assert [parse(name).split for name in names] == ["val", "val", "val", "test", "train", "", ""]


def test_names_are_known_without_any_other_import():
    code = "import sys, explog.logging_core; before = {*sys.modules}\n"
    code += "import explog.logging_core.names; print(*{*sys.modules} - before - {'__future__'})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert loaded.split() == ["explog.logging_core.names"]


@pytest.mark.parametrize(
    "names",
    [
        "val_accuracy accuracy loss val_loss",
        "val_loss accuracy loss test_acc",
        "eval_top1 eval_top5 eval_loss train_loss lr",
        "eval_loss eval_runtime loss grad_norm",
        "val_acc_epoch val_acc_step train_loss",
        "metrics/mAP_0.5 metrics/precision metrics/recall val/box_loss train/box_loss",
        "rollout/ep_rew_mean train/value_loss train/loss rollout/ep_len_mean",
        "eval/mean_reward rollout/ep_rew_mean",
        "NDCG@10 loss retrieval_loss",
        "printed/test_accuracy printed/test_loss loss",
        "loss value_loss train_acc",
        "moving_average_score loss",
        "val_loss score",
        "val_mean_iou val_acc",
        "val_mean_dice val_dice_lv val_dice_0",
        "test_instance_acc test_class_acc",
        "test_loss test_bce test_kld",
        "ndcg after_eval_acc",
        "val_loss val_iou[0]",
    ],
)
def test_the_result_is_the_most_telling_metric(names):
    result, *others = names.split()
    assert result_column([*others, result]) == result


def test_a_run_may_have_no_result():
    assert result_column(["lr", "eval_runtime"]) is None
