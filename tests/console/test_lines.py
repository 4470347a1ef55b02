import math
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explog.logging_core.console import lines
from explog.logging_core.console.lines import parse

REPORTS = [
    ("steps: 80\ttrain: 0.709bpc\tval: 0.670bpc", {"train_bpc": 0.709, "val_bpc": 0.67}),
    ("w00 Ep: 3 | Ep_r: 27", {"ep_r": 27}),
    ("valid_evaluation: loss=1.125, acc=0.625", {"valid_loss": 1.125, "valid_acc": 0.625}),
    ("Test set: loss: 2.25, Accuracy: (13%)", {"test_loss": 2.25, "test_accuracy": 13}),
    ("Stage.VALID error: 0.50", {"valid_error": 0.5}),
    ("epoch is: 3, eval success rate is: 0.625", {"eval_success_rate": 0.625}),
    ("epoch 9: hit=[0.125, 0.5], ndcg=[0.375, 0.75]", {"hit": 0.125, "ndcg": 0.375}),
    ("epoch 9: loss 0.5, recall=[0.125, 0.5]", {"loss": 0.5, "recall[0]": 0.125, "recall[1]": 0.5}),
    (
        "train/val/test loss: 0.5/0.75/0.25",
        {"train_loss": 0.5, "val_loss": 0.75, "test_loss": 0.25},
    ),
    ("EP2_test, avg_loss= 0.5", {"test_avg_loss": 0.5}),
    ("Test accuracy of the net on all test images: 91.5 %", {"test_accuracy": 91.5}),
    ("evaluation/target_90_return_mean: 71.25", {"evaluation/target_90_return_mean": 71.25}),
    ("loss 3.5, target_val_loss 3.28", {"loss": 3.5}),
    ("Epoch 4: PER 21.35, 0.52 s per 64 frames", {"per": 21.35}),
    ("iter 9: loss 3.5, time 12.00ms, mfu 2.50%", {"loss": 3.5, "mfu": 2.5}),
    ("step 20: train loss 1.6, val loss 1.8", {"train_loss": 1.6, "val_loss": 1.8}),
    ("Train Epoch: 1 [640/900 (71%)]\tLoss: 0.25", {"loss": 0.25}),
    (
        "Test set: Average loss: 0.5, Accuracy: 45/50 (90%)",
        {"test_average_loss": 0.5, "test_accuracy": 0.9},
    ),
    ("loss => 0.31 ; acc => 0.92", {"loss": 0.31, "acc": 0.92}),
    ("====> Test set loss: 105.2", {"test_loss": 105.2}),
    ("Test set results: loss 0.7 accuracy 0.8", {"test_loss": 0.7, "test_accuracy": 0.8}),
    ("Valid: 2 [ 3/40]  Loss: 1.5 (1.7)  LR: 1e-3", {"valid_loss": 1.7, "lr": 0.001}),
    ("Train: loss 0.3 | Validation: loss 0.4", {"loss": 0.3, "val_loss": 0.4}),
    (
        "train_loss=0.3 acc=0.9 | val_loss=0.4 acc=0.8",
        {"train_loss": 0.3, "acc": 0.9, "val_loss": 0.4, "val_acc": 0.8},
    ),
    ("Best model: val_loss 0.42 val_acc 0.79", {"best_val_loss": 0.42, "best_val_acc": 0.79}),
    ("Best acc: 0.91, val_loss: 0.42", {"best_acc": 0.91, "val_loss": 0.42}),
    ("With the best model: test acc 0.91", {"test_acc": 0.91}),
    ("step 3 train/val loss: 0.5/0.75", {"train_loss": 0.5, "val_loss": 0.75}),
    ("lr 0.1, acc (train/test): 90% / 80%", {"lr": 0.1, "train_acc": 90, "test_acc": 80}),
    ("The model reached an accuracy of 92.5% in the end", {"accuracy": 92.5}),
    ("val_loss: 2", {"val_loss": 2}),
    ("  class 1: val_acc 0.888", {"class_1_val_acc": 0.888}),
    ("epoch 3 [shifted] val_acc 0.690", {"shifted_val_acc": 0.69}),
    ("[trainer] loss 0.690", {"loss": 0.69}),
    ("loss: 0.63 (val)", {"val_loss": 0.63}),
    ("val_loss=0.4, loss=0.3", {"val_loss": 0.4, "loss": 0.3}),
    ("Epoch 2 loss 1.5 | eval 0.4s | Acc 50.00%", {"loss": 1.5, "acc": 50}),
    (
        "Epoch: [1][ 2/9]\tTime  0.3 ( 0.4)\tLoss 2.5e+00 (2.6e+00)\tAcc@1  12.50 ( 11.00)",
        {"loss": 2.5, "acc@1": 12.5},
    ),
    (
        "| end of epoch   1 | time:  9.10s | valid loss  5.20 | valid ppl   181.27",
        {"valid_loss": 5.2, "valid_ppl": 181.27},
    ),
    ("| lr 5.00 | ms/batch  2.10 | loss  6.00 |", {"lr": 5, "loss": 6}),
    (
        "{'loss': '0.75', 'learning_rate': '1e-05', 'epoch': '2'}",
        {"loss": 0.75, "learning_rate": 1e-5},
    ),
    ('{"step": 4, "train/loss": 0.5, "loss/val": 1}', {"train/loss": 0.5, "loss/val": 1}),
    ("Epoch 1:  50%|██  | 5/10 [00:01<00:01, 4.00it/s, v_num=0, loss=0.5]", {"loss": 0.5}),
    ("loss 0.25:  50%|██  | 5/10 [00:01<00:01]", {"loss": 0.25}),
    ("2031-01-02 03:04:05,678 - INFO - loss:  2.5  tps: 1,200", {"loss": 2.5, "tps": 1200}),
    ("03:04:05 root INFO loss 2.5", {"loss": 2.5}),
    ("iteration 3/ 9 | lm loss: 7.5E+00 | loss scale: 4096.0 |", {"lm_loss": 7.5}),
    ("9/9 ━━━ 1s 2ms/step - accuracy: 0.5 - val_loss: 0.25", {"accuracy": 0.5, "val_loss": 0.25}),
    ("loss tensor(0.5, grad_fn=<MeanBackward0>)", {"loss": 0.5}),
    ("{'loss': np.float32(0.5), 'acc': tensor([0.25])}", {"loss": 0.5, "acc": 0.25}),
    ("[1/5][2/9] Loss_D: 1.25 Loss_G: 3.5 D(x): 0.5", {"loss_d": 1.25, "loss_g": 3.5}),
    ("[D loss: 0.5] [G loss: 1.5]", {"d_loss": 0.5, "g_loss": 1.5}),
    ("Loss D: 0.5, loss G: 1.5", {"loss_d": 0.5, "loss_g": 1.5}),
    ("generator loss 0.5 critic loss -1.5", {"generator_loss": 0.5, "critic_loss": -1.5}),
    ("===> Epoch 3 Complete: Avg. Loss: 0.125", {"avg_loss": 0.125}),
    ("Rank 0 training batch 7 loss 0.5", {"loss": 0.5}),
    ("Accuracy of the model on 500 test images: 54 %", {"test_accuracy": 54}),
    ("Loss after epoch 3: 0.5", {"loss": 0.5}),
    ("The final loss is 0.5.", {"final_loss": 0.5}),
    ("Loss (val): 0.5 / Accuracy (%): 75", {"loss_val": 0.5, "val_accuracy": 75}),
    ("loss:.5,acc:1", {"loss": 0.5, "acc": 1}),
    ("  Loss = 0.5", {"loss": 0.5}),
    ("Episode 10\tAverage reward: -20.50", {"average_reward": -20.5}),
    ("Top-1 accuracy 76.5, F1 score: 0.5", {"top_1_accuracy": 76.5, "f1_score": 0.5}),
    ("clip_loss 0.5 loss_clip 2.0", {"clip_loss": 0.5}),
    ("│   test_loss   │   0.125   │", {"test_loss": 0.125}),
    ("Test: [9/10]\tLoss 0.2 (0.9)\tAcc@1 50.0 ( 20.0)", {"test_loss": 0.9, "test_acc@1": 20}),
    ("Test (EMA): [ 4/48]  Loss: 0.5 (0.75)", {"test_ema_loss": 0.75}),
    ("Averaged stats: loss: 1.5 (2.5)", {"loss": 2.5}),
    ("Epoch 3/10 val acc 0.5 (0.75)", {"val_acc": 0.5}),
    ("[G loss: 1.5] [info loss: 2.5]", {"g_loss": 1.5, "info_loss": 2.5}),
    ("Train Loss: 0.5 Vali Loss: 0.25", {"train_loss": 0.5, "val_loss": 0.25}),
    (
        "epoch:2, valid (NDCG@10: 0.25, HR@10: 0.5), test (NDCG@10: 0.75)",
        {"valid_ndcg@10": 0.25, "valid_hr@10": 0.5, "test_ndcg@10": 0.75},
    ),
    (" * Prec@1 61.500 Prec@5 88.250", {"prec@1": 61.5, "prec@5": 88.25}),
    ("Validation Dice score: 0.7", {"validation_dice_score": 0.7}),
    ("Top 1 err: 24.5, Top 5 err: 7.25", {"top_1_err": 24.5, "top_5_err": 7.25}),
    ("error rate = 12.5%", {"error_rate": 12.5}),
    ("mAP@0.5: 0.625 mAP@0.5:0.95: 0.375", {"map@0.5": 0.625, "map@0.5:0.95": 0.375}),
    ("global_step=29, episodic_return=[10.]", {"episodic_return": 10}),
    ("Episode 10 reward 200", {"reward": 200}),
    ("Epoch: 008, Train: 0.9889, Test: 0.9000", {"train": 0.9889, "test": 0.9}),
    ("loss in epoch 20 iteration 1: 1.25", {"loss": 1.25}),
    ("Accuracy of plane : 50 %", {"accuracy_plane": 50}),
    ("test final score: 19/20 = 95.00% correct", {"test_accuracy": 95}),
    ("PSNR: 28.5dB", {"psnr": 28.5}),
    ("Iter [50/900] decode.loss_ce: 0.5", {"decode.loss_ce": 0.5}),
    ("a_loss,b_loss,c_loss 1.5 2.5 3.5", {"a_loss": 1.5, "b_loss": 2.5, "c_loss": 3.5}),
    ("loss: 0.5, grad_norm: 2.5, data cost: 0.125 s", {"loss": 0.5, "grad_norm": 2.5}),
    ("loss 0.5/lib/torch/f.py:19: UserWarning: acc 0.5", {"loss": 0.5}),
    ("auc train: 0.875 test: 0.625", {"auc_train": 0.875, "auc_test": 0.625}),
    ("epoch 1 train loss: 0.875 test: 0.625", {"train_loss": 0.875, "test": 0.625}),
    ("mean/max return 2.5/-7.0, step 9", {"mean_return": 2.5, "max_return": -7}),
    ("Evaluation across 5 episodes: -12.50", {"evaluation_reward": -12.5}),
    ("9  t_eval 0.125  eval_r_mean 20.25", {"eval_r_mean": 20.25}),
    ("new low; mae,rmse: 0.25 0.375 on fold one", {"mae": 0.25, "rmse": 0.375}),
    ("Mean reciprocal rank: 0.375", {"mean_reciprocal_rank": 0.375}),
    ("| MeanEpRet | 96 |", {"meanepret": 96}),
    ("MSE train 0.25 dev 0.375", {"mse_train": 0.25, "mse_dev": 0.375}),
    ("Val: IoU/Acc 0.25/0.375.", {"val_iou": 0.25, "val_acc": 0.375}),
    ("Validation: correct 9 / 16 (56.25%)", {"val_accuracy": 56.25}),
    ("Loss: train 0.5, dev 0.75", {"loss_train": 0.5, "loss_dev": 0.75}),
    ("auc - train: 0.875 - test: 0.625", {"auc_train": 0.875, "auc_test": 0.625}),
    ("f1(dev/test): 0.875/0.625", {"dev_f1": 0.875, "test_f1": 0.625}),
    (
        "Train MSE/MAE: 0.5/0.25, Dev MSE/MAE: 1.5/1.25",
        {"train_mse": 0.5, "train_mae": 0.25, "dev_mse": 1.5, "dev_mae": 1.25},
    ),
    ("tags - P: 0.875, R: 0.625, F1: 0.75", {"precision": 0.875, "recall": 0.625, "f1": 0.75}),
    ("Val IoU: [0.125 0.75 ]", {"val_iou[0]": 0.125, "val_iou[1]": 0.75}),
    ("loss 0.5; acc: 9.0/16.0=0.5625", {"loss": 0.5, "acc": 0.5625}),
    ("Top  5 acc: 0.5, Top 20 acc: 0.75", {"top_5_acc": 0.5, "top_20_acc": 0.75}),
    ("Dev R^2: 0.125, dev R²: 0.25", {"dev_r2": 0.125, "dev_r²": 0.25}),
    ("Kendall tau = 0.375", {"kendall_tau": 0.375}),
    ("coverage@20: 0.375", {"coverage@20": 0.375}),
    ("Lowest dev error so far: 0.125", {"best_dev_error": 0.125}),
    ("Dev loss before training: 2.5", {"dev_loss": 2.5}),
    ("Test score: 0.875", {"test_score": 0.875}),
    ("Best dev 0.625", {"best_dev": 0.625}),
    ("soft dice [0.125, 0.75]", {"soft_dice[0]": 0.125, "soft_dice[1]": 0.75}),
    ("Dev recall=[0.125, 0.5], ndcg=[0.25, 0.75]", {"dev_recall": 0.125, "dev_ndcg": 0.25}),
    ("Best Dev: 71.25", {"best_dev": 71.25}),
    ("Epoch 2: Train 0.875, Dev 0.625", {"train": 0.875, "dev": 0.625}),
    ("dev: auc=0.625, best=0.875", {"dev_auc": 0.625}),
    ("Mean episode return 12.5 ± 1.25", {"return": 12.5}),
    ("Mean of reward: 7.5. Std of reward: 1.5.", {"mean_reward": 7.5, "std_reward": 1.5}),
    ("Class_3 scores: dice/acc 0.25/0.375", {"class_3_dice": 0.25, "class_3_acc": 0.375}),
    ("horizon 6, test mae: 2.5", {"horizon_6_test_mae": 2.5}),
    ("50%|█| 1/2 [00:01<00:01, 2.00it/s, val_loss=0.5]val_loss 0.25", {"val_loss": 0.25}),
    (
        "第3轮，训练损失：0.5，验证集上的准确率为91.25%，耗时：12.125秒",  # noqa: RUF001
        {"train_loss": 0.5, "val_accuracy": 91.25},
    ),
    ("生成器损失: 0.5 判别器损失: 1.5", {"生成器_loss": 0.5, "判别器_loss": 1.5}),
    ("test-데이터 기준 loss: 0.5, acc: 0.75", {"test_loss": 0.5, "test_acc": 0.75}),
    ("테스트 정확도: 0.875", {"test_accuracy": 0.875}),
    ("loss inf, ppl -Infinity", {"loss": math.inf, "ppl": -math.inf}),
]

LOOK_ALIKES = [
    "Finished at: 2031-01-02 03:04:05.678",
    "torch: 2.3.0  cuda: 12.1  accelerate: 1.2",
    "focal-loss 0.0.7",
    "wrote out/epoch=1-val_loss=0.25.ckpt",
    "wrote epoch=1-val_loss=0.25",
    "val_loss=0.25-epoch=1.pt",
    "Saving to out/val_loss=0.25",
    "model_acc_0.91_loss_0.25.pt",
    "train.py:3: UserWarning: loss 0.5 looks odd",
    "ValueError: loss is nan",
    "No improvement since epoch 2 (val_loss 0.4650)",
    "Validation metric decreased from 0.6123 to 0.5312",
    "Validation metric rose by 0.0123",
    "Removing old checkpoint (epoch 1, val_loss 0.95)",
    "1 | criterion | CrossEntropyLoss | 0 | train",
    "│ 17 │ loss │ PerceptualLoss │ 14.7 M │ eval │",
    "Namespace(aux_loss=0.5, lr=0.1)",
    "Settings(lr=0.1, aux_loss=0.5)",
    "{'seed': 1, 'batch_size': 8, 'aux_loss': 0.5}",
    "python train.py --aux-loss 0.5 --loss=2.0",
    "  (criterion): Focal(gamma=2.0, loss=0.5)",
    "    loss = 0.0",
    "    return {'loss': 0.0}",
    "  loss = 0.25 * first + second",
    "loss = 1.0 + penalty",
    "lr: 0.001",
    "precision: 16",
    "loss_weight: 0.5, lambda_mse: 2.0, grad_acc: 4, acc_steps=2",
    "Target accuracy: 0.95",
    "Overflow, reducing loss scale to 1024.0",
    "Using loss 2 of 3",
    "Accuracy:  45%|████      | 45/100 [00:01<00:01]",
    "Computing accuracy: 3/100",
    "train/val split: 0.8/0.2",
    "train/val/test loss: 0.5/0.75",
    "The company reported a net loss of 3.5 million in the third quarter",
    "Sample: he shot with an accuracy of 92.5% and won",
    "val loss: 0.75 -> 0.5",
    "Validation score fell (inf --> 0.125)",
    "loss: tensor([0.5, 0.75])",
    "loss: 0,53",
    "Accuracy: 3 out of 10",
    "val_loss: 0.1…",
    "loss: info follows",
    "loss took 0.5s, accuracy: 12ms",
    "0% packet loss, time 3.0",
    "  k_mse: 1.0",
    "aux_loss: 1",
    "    PARK: precision:  88.25%; recall:  75.50%",
    "iou: 0.45",
    "l_rate: 0.001",
    "Train: 0.8, Test: 0.2",
    "ERROR: 3.10 is too old",
    "return code: 1",
    "Epoch 3 time cost: 12.345",
    "cache hit rate: 0.975",
    "train_acc 0.5 0.75",
    "Test, acc 0.5 0.125",
    "Train: 80.00%, Test: 20.00%",
    "accuracy drop: 0.125",
    "error occurred: 0.125",
    "waiting for validation might take 0.125 seconds:",
    "损失权重: 0.125",
    "access: 1.0, account 2.5, lower 0.5, apple: 3",
]
WHERE_DIGITS_MATTER = [
    *("f1 0.55 top1 9.5 top 5: 0.95", "layer1 loss 0.5", "class 1: acc 0.5", "dice 0.150 cost 1.5"),
    *("mAP@0.5:0.95 0.51", "mAP@0.5:0.95", "loss:0.95 11", "[set1] val loss 0.5", "acc: 15/50"),
    *("accuracy of class 5: 0.5", "loss (fold 1): 0.5", "acc top-1: 0.5", "rank_1: 0.515"),
]


@pytest.mark.parametrize(("line", "expected"), REPORTS)
def test_metrics_are_read_under_their_printed_names(line, expected):
    assert parse(line) == expected


@pytest.mark.parametrize("line", LOOK_ALIKES)
def test_look_alikes_give_nothing(line):
    assert parse(line) == {}


@pytest.mark.parametrize("line", ["loss nan", "Loss: NaN, lr 0.1", "loss=tensor(nan)"])
def test_nan_counts(line):
    assert math.isnan(parse(line)["loss"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(allow_nan=False), st.sampled_from([": ", "=", " ", " = "]))
def test_any_float_reads_back_exactly(number, sign):
    assert parse(f"step 3, val loss{sign}{number!r}, done") == {"val_loss": number}


def test_a_line_reads_the_same_after_others_of_its_shape_as_by_the_rules_alone():
    chance = random.Random(0)

    def other_digits(line):
        share, digits = chance.choice([0.1, 0.5, 1]), chance.choice(["0159", "0123456789"])
        return re.sub(
            "[0-9]", lambda old: chance.choice(digits) if chance.random() < share else old[0], line
        )

    def read(line):
        metrics = parse(line)
        return repr(metrics), repr(metrics.means), metrics.shape, metrics.names_split

    def by_the_rules_alone(line):
        lines._templates.clear()
        return read(line)

    for line in [line for line, _ in REPORTS] + LOOK_ALIKES + WHERE_DIGITS_MATTER:
        alike = [other_digits(line) for _ in range(30)]
        assert list(map(read, alike)) == list(map(by_the_rules_alone, alike)), line
