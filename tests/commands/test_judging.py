"""Which metric judges a run, which way is better, and what the other scores were at its best."""

import json
import math
from pathlib import Path

import pytest
from click.testing import CliRunner

from explog.cli.ls import command
from support import explog, summary, write
from support.synthetic import steps, write_log


def lines(*arguments):
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def records(*arguments):
    return json.loads("".join(lines("--json", *arguments)))


def log(name, **curves):
    rows = steps(3, values=lambda step: {key: each[step - 1] for key, each in curves.items()})
    write_log(f"{name}.log", rows)


def test_an_unknown_name_is_ranked_only_in_the_way_that_the_user_gives():
    log("a", test_zorp=[1, 2, 3], val_zorp=[0.9, 0.4, 0.8])
    log("b", val_zorp=[0.7, 0.2, 0.5])
    refusal = explog("ls", "--sort", "val_zorp", status=2)
    assert "--sort val_zorp:min or --sort val_zorp:max" in refusal.stderr
    assert "last val_zorp" in lines()[0]
    for goal, expected in ("min", [("b", 0.2), ("a", 0.4)]), ("max", [("a", 0.9), ("b", 0.7)]):
        found = records("--sort", f"val_zorp:{goal}")
        assert [(run["name"], run["metrics"]["val_zorp"]["best"]) for run in found] == expected


def test_other_scores_are_those_of_the_best_step_and_a_test_score_never_picks_its_own():
    log("a", val_acc=[0.5, 0.8, 0.6], val_loss=[1, 2, 3], test_acc=[0.41, 0.42, 0.99])
    log("b", val_acc=[0.7, 0.6, 0.5], val_loss=[6, 5, 4], test_acc=[0.51, 0.52, 0.53])
    head, first, _ = lines("--sort", "val_acc", "--show", "val_loss")
    assert head.startswith("Log status best val_acc val_loss test_acc")
    assert first.startswith("a.log finished 0.8 2 0.42")
    assert lines("--sort", "test_acc")[1].startswith("b.log finished 0.7 0.51")
    assert lines("--sort", "val_loss")[2].startswith("b.log finished 4 0.53")
    score = summary("a.log")["metrics"]["test_acc"]
    assert (score["best"], score["best_step"], score["max"]) == (0.42, 2, 0.99)


def test_without_validation_the_last_test_score_counts_and_no_lucky_episode():
    log("a", reward=[1, 500, 2], test_reward=[10, 30, 20])
    assert lines()[0].startswith("Log status last test_reward")
    assert lines()[1].startswith("a.log finished 20")


def test_a_test_score_that_the_script_saves_by_shows_its_best_and_ranks_by_its_last():
    for name, scores in {"a": [0.5, 0.9, 0.6], "b": [0.5, 0.6, 0.7]}.items():
        rows = steps(3, values=lambda step, scores=scores: {"test_acc": scores[step - 1]})
        write_log(f"{name}.log", rows, scores={"test_acc": "saves"})
    head, first, second = lines("--sort", "test_acc")
    assert head.startswith("Log status last test_acc best test_acc")
    assert first.startswith("b.log finished 0.7 0.7")
    assert second.startswith("a.log finished 0.6 0.9")


@pytest.mark.parametrize("other", [{"best_acc": "saves"}, {"svhn_val_acc": "final"}])
def test_a_test_score_that_the_script_saves_by_comes_before_a_record_or_a_last_score(other):
    scores = other | {"test_acc": "saves"}
    rows = steps(3, values=lambda step: dict.fromkeys(scores, step / 4))
    write_log("a.log", rows, scores=scores, after_eval=list(other))
    assert records()[0]["result"] == "test_acc"


def test_what_is_printed_as_an_evaluation_and_logged_as_a_test_is_a_test():
    log("a", **{"printed/eval_return": [5.0, 9.3, 7.7], "logged/return/test": [5, 28 / 3, 23 / 3]})
    assert records()[0]["result"] == "logged/return/test"


@pytest.mark.parametrize("name", ["reward", "train/episodic_return"])
def test_episodes_count_by_their_best_mean(name):
    returns = {"lucky": [10] * 14 + [100] + [10] * 15, "steady": [10] * 20 + [60, 70, 80] + [0] * 7}
    for run, each in returns.items():
        write_log(f"{run}.log", steps(30, values=lambda step, each=each: {name: each[step - 1]}))
    head, first, second = lines("--sort", name)
    assert head.startswith(f"Log status best mean {name}") and lines()[0] == head
    assert first.startswith("steady.log finished 70") and second.startswith("lucky.log finished 40")
    found = summary("steady.log")
    assert [found["metrics"][name][key] for key in ("best", "best_step", "max")] == [70, 23, 80]
    assert records("--sort", name)[0]["metrics"][name]["best_step"] == 23
    assert "mean of 3 in a row" in found["notes"][-1]


@pytest.mark.parametrize(
    "names", ["test_acc after_eval_loss", "val_loss after_eval_acc", "average_reward reward"]
)
def test_what_may_be_a_training_value_gives_way(names):
    log("a", **dict.fromkeys(reversed(names.split()), (1, 2, 3)))
    assert records()[0]["result"] == summary("a.log")["result"] == names.split()[0]


def test_a_setting_that_a_parser_and_the_model_both_give_has_one_column():
    for name, lr in ("a", 0.1), ("b", 0.2):
        args = {"model": {"lr": lr}, "lr": lr, "head": {"lr": 2 * lr}}
        write_log(f"{name}.log", steps(3), args=args)
    head, *rows = lines()
    assert head.startswith("Log status lr head.lr age") and len(rows) == 2
    assert "model.lr" in lines("--where", "model.lr > 0")[0]


def test_names_and_times_come_after_the_settings_that_were_chosen():
    for name, lr, depth in ("a", 0.1, 18), ("b", 0.15, 50):
        args = {"title_of": f"lr_{lr}", "first_timestamp": name, "net": f"r{depth}", "depth": depth}
        write_log(f"{name}.log", steps(3), args=args | {"lr": lr})
    assert lines()[0].startswith("Log status net depth lr ")


def test_one_setting_under_two_sections_has_one_column():
    for name, lr in ("a", 0.1), ("b", 0.2):
        write_log(f"{name}.log", steps(3), args={"optim": {"lr": lr}, "optim_cfg": {"lr": lr}})
    assert lines()[0].startswith("Log status optim.lr age")


def test_the_test_score_beside_the_result_has_its_cut_off_in_any_spelling():
    names = "Validation/NDCG@10", "test_ndcg@1", "test_ndcg@10"
    log("a", **dict.fromkeys(names, (1, 2, 3)))
    assert [word for word in lines()[0].split() if word.startswith("test")] == ["test_ndcg@10"]


@pytest.mark.parametrize(
    "names",
    [
        "val_mrr val_hits@10",
        "val_mean_reciprocal_rank val_mean_rank",
        "val_loss val_ppl",
        "validation_loss val_loss_d",
        "val_avg_class_iou val_accuracy",
        "val_accuracy val_iou_class_car",
        "logged/scalars/eval_return printed/eval_return",
    ],
)
def test_the_finer_of_two_scores_decides(names):
    log("a", **dict.fromkeys(reversed(names.split()), (1, 2, 3)))
    assert records()[0]["result"] == names.split()[0]


def test_the_test_score_beside_the_result_is_of_the_same_task():
    names = ["val_semantic_acc", "test_intent_acc", "test_semantic_accuracy_score"]
    log("a", **dict.fromkeys(names, (1, 2, 3)))
    assert "best val_semantic_acc test_semantic_accuracy_score" in lines()[0]


def test_a_setting_that_holds_the_time_of_the_run_stands_last():
    for name, minute in ("a", 10), ("b", 11):
        args = {"base": f"outputs/2027-01-01/10-{minute}-35", "lr": minute}
        write_log(f"{name}.log", steps(3), args=args)
    head = lines()[0].split()
    assert (head[2], head[-1]) == ("lr", "base")


def test_a_long_name_of_the_result_leaves_the_first_setting_its_column():
    for name, lr in ("a", 0.1), ("b", 0.2):
        rows = steps(3, values=lambda _: {"eval_average_episode_rewards/" * 4 + "reward": 1.0})
        write_log(f"{name}.log", rows, args={"lr": lr})
    assert lines()[0].startswith("Log status lr best eval")


def test_settings_that_differ_in_a_late_digit_are_shown_whole():
    for name, seed in ("a", 1798710001.5), ("b", 1798710002.5):
        write_log(f"{name}.log", steps(3), args={"seed": seed})
    assert sorted(line.split()[2] for line in lines()[1:]) == ["1798710001.5", "1798710002.5"]


def test_the_scripts_record_of_the_result_is_no_test_score_beside_it():
    log("a", val_mae=(5, 1, 3), test_best_mae=(5, 1, 1))
    assert lines()[0].startswith("Log status best val_mae age")


def test_the_test_score_follows_the_result_and_is_not_its_own_record():
    log("a", test_best_acc=(5, 6, 6), test_acc=(5, 6, 4), val_best_acc=(1, 2, 3))
    assert lines()[0].startswith("Log status best val_best_acc test_acc age")


def test_a_run_that_shows_what_its_script_saves_by_speaks_for_those_that_do_not():
    curves = {"val_acc": (1, 2, 3), "val_loss": (3, 1, 2), "test_acc": (4, 5, 6)}
    rows = steps(3, values=lambda step: {key: each[step - 1] for key, each in curves.items()})
    for name, kind in ("a", "saves"), ("b", "curve"), ("c", "curve"):
        write_log(f"{name}.log", rows, scores={"val_acc": "curve", "val_loss": kind})
    head, *runs = lines()
    assert head.startswith("Log status best val_loss test_acc ")
    assert [run.split()[2:4] for run in runs] == [["1", "5"]] * 3
    for name in "defg":  # Another script's.
        log(name, val_acc=(1, 2, 3), val_loss=(3, 1, 2))
    assert lines()[0].startswith("Log status best val_acc ")


def test_a_test_score_and_not_the_test_loss_stands_beside_a_validation_loss():
    log("a", val_loss=(3, 1, 2), test_loss=(3, 1, 2), test_acc=(5, 6, 4))
    assert lines()[0].startswith("Log status best val_loss test_acc age")


@pytest.mark.parametrize(
    "name", ["nmi", "val_roc", "ValF1", "val_microf1", "val_reconppl", "val_mf1", "dev_rec_at_8"]
)
def test_a_score_in_a_fields_own_spelling_is_the_result(name):
    log("a", **{name: (1, 2, 3)})
    assert records()[0]["result"] == name


def test_the_test_score_beside_the_result_is_not_one_horizons():
    script = """
        import torch
        model = torch.nn.Linear(1, 1)
        model(torch.ones(2, 1)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        with torch.no_grad():
            model.eval()(torch.ones(2, 1))
        print("val loss 0.125")
        for horizon in range(3):
            print(f"test MAE: 0.{horizon}25")
        print("test whole MAE: 0.375")
    """
    explog("run", "--name=e", write("t.py", script))
    assert lines()[0].startswith("Log status best val_loss test_whole_mae age")


def test_a_second_test_set_stands_beside_the_first():
    log("a", test_mnist_acc=(1, 2, 3), test_svhn_acc=(1, 2, 2))
    assert lines()[0].startswith("Log status last test_svhn_acc test_mnist_acc age")


def test_a_name_without_a_quantity_or_a_split_gives_way_to_a_test_score():
    rows = steps(3, values={"logged/Average10": 1.5, "logged/Test Reward": 2.5})
    write_log("a.log", rows, goals={"Average10": "max"})
    assert records()[0]["result"] == "logged/Test Reward"


def test_nothing_is_said_of_a_table_that_a_listed_script_wrote():
    write("results.csv", "1,0.5\n2,0.25\n")
    assert "left out" in explog("ls").stderr
    write_log("a.log", steps(3), tables=[str(Path("results.csv").absolute())])
    assert explog("ls").stderr == ""


def test_a_run_that_lacks_the_tables_result_shows_its_own():
    log("a", val_acc=(5, 7, 6))
    log("b", val_acc=(5, 8, 6))
    log("speech", val_wer=(4, 2, 3))
    head, *rows = lines()
    assert head.startswith("Log status best val_acc best val_wer age")
    assert any(row.startswith("speech.log finished - 2 ") for row in rows)


def test_a_table_without_settings_differs_in_none():
    for name, lr in ("a", 0.1), ("b", 0.2):
        write_log(f"{name}.log", steps(3), args={"width": 8, "lr": lr})
    write("other.csv", "step,loss\n1,0.5\n")
    assert len(lines()) == 4 and lines()[0].startswith("Log status lr age")


@pytest.mark.parametrize(
    ("args", "result"),
    [
        ({"trainer": {"monitor": "min val_loss"}}, "val_loss"),
        ({"eval_metric": "mcc"}, "val_mcc"),
        ({"metric_name": "MCC"}, "val_mcc"),
        ({"plot_metric": "mcc"}, "val_acc"),
        ({"metric_best": "auto"}, "val_acc"),
        ({"monitor": "train_loss"}, "val_acc"),
        ({"criterion": "loss"}, "val_acc"),
    ],
)
def test_a_setting_may_name_the_deciding_metric(args, result):
    values = dict.fromkeys(("val_acc", "val_mcc", "test_mcc", "val_loss", "train_loss"), 0.5)
    write_log("a.log", steps(3, values=lambda _: values), args=args)
    assert records()[0]["result"] == summary("a.log")["result"] == result


def test_a_score_comes_before_a_loss_under_another_name():
    log("a", **dict.fromkeys(("val/nll", "val/accuracy"), (1, 2, 3)))
    assert records()[0]["result"] == "val/accuracy"


def test_a_group_names_the_runs_that_did_not_finish():
    for name, status in ("a", "finished"), ("b", "failed"):
        rows = steps(3, values=lambda _: {"val_acc": 0.5})
        write_log(f"{name}.log", rows, args={"lr": 1}, end={"event": "end", "status": status})
    assert "Left out 1 run: 1 failed (b.log); --all pools them" in lines("--group-by=lr")


def test_a_sweep_of_the_trainer_names_its_winner_and_its_checkpoint():
    script = """
        import json, torch, transformers as hf

        config = hf.BertConfig(
            vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1,
            intermediate_size=4,
        )
        data = [{"input_ids": torch.arange(4) + i % 2, "labels": i % 2} for i in range(8)]
        states = {}
        for lr, curve in {0.1: (1, 5, 2), 0.2: (3, 2, 1), 0.3: (1, 7, 4), 0.4: (2, 3, 6)}.items():
            scores = iter({"zorp": n / 8, "f1": 1 - n / 8} for n in (*curve, 0.5))
            args = hf.TrainingArguments(
                f"out{lr}", learning_rate=lr, per_device_train_batch_size=4, eval_strategy="epoch",
                save_strategy="epoch", load_best_model_at_end=True, metric_for_best_model="zorp",
                report_to="none", use_cpu=True,
            )
            trainer = hf.Trainer(
                hf.BertForSequenceClassification(config), args, train_dataset=data,
                eval_dataset=data, compute_metrics=lambda _: next(scores),
            )
            trainer.train()
            trainer.predict(data)
            states[trainer.state.best_metric] = trainer.state.best_model_checkpoint
        json.dump(sorted(states.items(), reverse=True), open("truth.json", "w"))
    """
    explog("run", "--name", "e", write("script.py", script))
    truth, runs = json.loads(Path("truth.json").read_text()), records("--sort", "eval_zorp")
    assert [run["result"] for run in runs] == ["logged/eval_zorp"] * 4
    assert [run["metrics"][run["result"]]["best"] for run in runs] == [best for best, _ in truth]
    assert [run["at_best"]["logged/test_zorp"] for run in runs] == [0.0625] * 4
    assert runs[0]["at_best"]["logged/eval_f1"] == 0.125
    assert "best eval_zorp" in lines()[0]
    shown = explog("show", runs[0]["path"]).stdout
    assert f"best logged/eval_zorp (step 4): {truth[0][1]}/" in " ".join(shown.split())
    assert max(map(len, shown[shown.index("Nearest") :].splitlines())) <= 80


def test_lightnings_monitor_decides_and_a_mode_against_the_name_is_noted():
    script = """
        import torch, lightning.pytorch as pl

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch, index):
                return self.layer(batch).sum()

            def validation_step(self, batch, index):
                self.layer(batch)
                score = [0.25, 0.75, 0.5][self.current_epoch]
                self.log_dict({"zorp": score, "val_acc": 1 - score})

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        data = torch.utils.data.DataLoader(torch.ones(4, 1), batch_size=2)
        callbacks = [
            pl.callbacks.EarlyStopping("val_acc"),
            pl.callbacks.ModelCheckpoint(monitor="step", mode="max"),
            pl.callbacks.ModelCheckpoint(monitor="zorp", mode="max"),
        ]
        trainer = pl.Trainer(max_epochs=3, logger=False, accelerator="cpu", callbacks=callbacks)
        trainer.fit(Model(), data, data)
    """
    explog("run", "--name", "e", write("script.py", script))
    found = summary("e.log")
    best = found["metrics"]["logged/zorp"]
    assert (found["result"], best["best"], best["best_step"]) == ("logged/zorp", 0.75, 4)
    assert any("takes a lower val_acc for better" in note for note in found["notes"])


def test_a_plain_loop_declares_by_wandb_by_a_scheduler_and_by_evaluating():
    script = """
        import torch, wandb

        run = wandb.init()
        run.define_metric("gaps/*", summary="min")
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")
        train, val = (torch.utils.data.DataLoader(torch.ones(4, 1), 2) for _ in range(2))
        for score in 0.51234, 0.76543, 0.64322:
            for batch in train:
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                print("acc 0.990")
            with torch.no_grad():
                for batch in val:
                    model(batch)
            plateau.step(score)
            print(f"mIoU: {score / 2:.3f}")
            print(f"val zorp: {score:.3f}")
            run.log({"gaps/a": (1 - score) / 7})
        run.summary["test_acc"] = 0.875
        run.summary.update({"gaps/a": 9})
    """
    explog("run", "--name", "e", write("script.py", script))
    [run] = records()
    bests = {name: metric["best"] for name, metric in run["metrics"].items()}
    assert (run["result"], bests["printed/val_zorp"]) == ("printed/val_zorp", 0.765)
    assert bests["logged/gaps/a"] == pytest.approx(0.23457 / 7)
    assert run["metrics"]["logged/summary/gaps/a"]["last"] == 9
    assert run["at_best"] == {"logged/test_acc": 0.875}


def test_a_score_that_only_follows_evaluations_is_the_result():
    script = """
        import torch

        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train, val = (torch.utils.data.DataLoader(torch.ones(4, 1), 2) for _ in range(2))
        for score in 0.1, 0.512, 0.768, 0.64:
            with torch.no_grad():
                for batch in val:
                    model(batch)
            print(f"mean IoU: {score:.3f}")
            for batch in train:
                model(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                print("acc 0.990")
    """
    explog("run", "--name", "e", write("script.py", script))
    assert lines()[0].startswith("Log status best mean_iou")
    assert lines()[1].startswith("e.log finished 0.768")


def test_a_plain_loop_is_judged_by_what_it_saves_by_and_how_it_reports():
    script = """
        import torch

        def train(epoch, end=lambda: None):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            train, val = (torch.utils.data.DataLoader(torch.ones(4, 1), 2) for _ in range(2))
            for number in range(4):
                for batch in train:
                    model(batch).sum().backward()
                    optimizer.step()
                with torch.no_grad():
                    for batch in val:
                        model(batch)
                if epoch(number):
                    torch.save(model.state_dict(), "best.pt")
            end()
            torch.save(model.state_dict(), "last.pt")

        LOW, HIGH = (0.875, 0.125, 0.375, 0.625), (0.125, 0.375, 0.875, 0.625)

        def saves_by_loss(n):
            print(f"val acc {HIGH[n]} val loss {LOW[n]}")
            return n < 2

        def saves_now_and_then(n):
            print(f"val acc {HIGH[n]} val loss {LOW[n]}")
            return n % 2 == 0

        def prints_batches(n):
            print("val acc 0.999", "val acc 0.998", f"Summary: val loss {LOW[n]}", sep="\\n")

        def prints_classes(n):
            print(f"Summary: val f1 {HIGH[n]}", "val f1 0.999", "val f1 0.998", sep="\\n")

        def sums_up_as_test(n):
            print("eval acc 0.999", "eval acc 0.998", f"test acc {HIGH[n]}", sep="\\n")

        def names_no_quantity(n):
            val_acc = HIGH[n]
            print(f"Epoch: {n}, Loss: 0.5, Val: {100 * val_acc:.2f}%, Test: {LOW[n]:.4f}")

        train(saves_by_loss)
        train(saves_now_and_then)
        train(prints_batches)
        train(lambda n: print(f"val rse {LOW[n]} val rae {HIGH[n]}"))
        train(lambda n: print(f"valid loss {LOW[n]}"), lambda: print("eval loss 0.01\\nmae 0.02"))
        train(lambda n: None, lambda: print("Accuracy: 0.75"))
        train(prints_classes)
        train(sums_up_as_test)
        train(names_no_quantity)
    """
    explog("run", "--name", "e", write("script.py", script))
    runs = sorted(records(), key=lambda run: run["start_time"])
    assert [(run["result"], run["metrics"][run["result"]]["best"]) for run in runs] == [
        ("printed/val_loss", 0.125),
        ("printed/val_acc", 0.875),
        ("printed/val_loss", 0.125),
        ("printed/val_rse", 0.125),
        ("printed/valid_loss", 0.125),
        ("printed/accuracy", 0.75),
        ("printed/val_f1", 0.875),
        ("printed/test_acc", 0.625),
        ("printed/val", 87.5),
    ]
    assert runs[-1]["directions"]["printed/test"] == runs[-1]["directions"]["printed/val"] == 1


def test_keras_monitor_decides_in_the_way_that_its_callback_has_worked_out(monkeypatch):
    script = """
        import json, keras, numpy as np

        def zorp(truth, guess):
            return keras.ops.mean(guess)

        layer = keras.layers.Dense(1, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(keras.optimizers.SGD(0.05), "mse", metrics=["mae", zorp])
        x = np.ones((4, 1), "float32")
        callbacks = [
            keras.callbacks.ModelCheckpoint("all.weights.h5", save_weights_only=True),
            keras.callbacks.EarlyStopping("val_loss", patience=9),
            keras.callbacks.ModelCheckpoint(
                "best.weights.h5", "val_zorp", mode="max", save_best_only=True,
                save_weights_only=True,
            ),
        ]
        model.fit(x, x, 2, epochs=3, verbose=0, callbacks=callbacks, validation_data=(x, x))
        json.dump(float(callbacks[-1].best), open("truth.json", "w"))
    """
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", "keras_home")
    explog("run", "--name", "e", write("script.py", script))
    [run] = records()
    assert run["result"] == "logged/val_zorp"
    truth = json.loads(Path("truth.json").read_text())
    assert run["metrics"][run["result"]]["best"] == pytest.approx(truth, abs=1e-4)


def test_the_episodes_of_a_last_evaluation_are_one_result_of_one_run():
    script = """
        import torch
        from torch.utils.tensorboard import SummaryWriter

        model, writer = torch.nn.Linear(1, 1), SummaryWriter("runs/board")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(1, 7):
            optimizer.zero_grad()
            model(torch.ones(2, 1)).sum().backward()
            optimizer.step()
            writer.add_scalar("td_loss", 1 / (step + 7), step)
        for index, earned in enumerate((10, 90, 20)):
            writer.add_scalar("eval/episodic_return", earned, index)
        writer.close()
    """
    explog("run", "--name", "e", write("script.py", script))
    (run,) = records()
    assert run["result"] == "logged/eval/episodic_return"
    assert run["metrics"][run["result"]] == {"last": 40, "best": 40, "best_step": 6}


@pytest.mark.parametrize(
    ("header", "line", "result"),
    [
        ("epoch  train_loss  valid_loss  accuracy", "1  0.584  0.669  0.545", "accuracy"),
        ("", "Epoch 1: 100%|#| 2/2 [valid_loss=0.669, accuracy=0.545]", "valid_loss"),
    ],
)
def test_a_tables_score_after_a_validation_loss_decides_but_not_a_bars(header, line, result):
    script = f"""
        import torch

        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        print({header!r})
        for _ in range(2):
            for _ in range(2):
                optimizer.zero_grad()
                model.train()(torch.ones(2, 1)).sum().backward()
                optimizer.step()
            with torch.no_grad():
                model.eval()(torch.ones(2, 1))
            print("\\r" + {line!r})
    """
    explog("run", "--name", "e", write("script.py", script))
    assert records()[0]["result"] == f"printed/{result}"


def test_a_file_with_the_scores_of_a_runs_last_test_is_no_run_of_its_own():
    script = """
        import json, os, torch

        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        val_data, test_data = 7, 11

        def evaluate(data):
            with torch.no_grad():
                model.eval()(torch.ones(2, 1))
            loss, accuracy = 1 / data, 5 / data
            print(f"eval_loss {loss} eval_accuracy {accuracy}")
            return {"eval_loss": loss, "eval_accuracy": accuracy, "epoch": 2.0}

        for _ in range(2):
            optimizer.zero_grad()
            model.train()(torch.ones(2, 1)).sum().backward()
            optimizer.step()
            evaluate(val_data)
        scores = evaluate(test_data)
        for folder, more in ("own", {}), ("other", {"eval_loss": 1 / 13, "eval_accuracy": 5 / 13}):
            os.mkdir(folder)
            with open("unfinished", "w") as file:  # Or explog would see whose file it is.
                json.dump(scores | more, file)
            os.rename("unfinished", f"{folder}/eval_results.json")
    """
    explog("run", "--name", "e", write("script.py", script))
    listed = {Path(run["path"]).parts[-1 - bool(run["source"])]: run for run in records()}
    assert listed.keys() == {"e.log", "other"}
    assert listed["e.log"]["metrics"]["printed/test_loss"]["last"] == pytest.approx(1 / 11)


def test_the_test_score_beside_the_result_is_that_of_the_best_weights():
    tests = {"test_acc_best": [None, 0.25, None], "test_acc_last": [None, None, 0.75]}
    log("a", val_acc=[0.5, 0.8, 0.6], **tests)
    assert lines()[1].startswith("a.log finished 0.8 0.25 ")


def test_a_running_mean_is_not_judged_by_its_lucky_first_episode():
    means = [40.0, 20.0, *map(float, range(1, 29))]
    write_log("a.log", steps(30, values=lambda step: {"avg_reward": means[step - 1]}))
    for found in records()[0], summary("a.log"):
        metric = found["metrics"]["avg_reward"]
        assert (metric["best"], metric["best_step"]) == (28, 30)


def test_a_test_score_without_any_value_gives_its_place_to_one_that_has_some():
    log("a", val_acc=[0.5, 0.8, 0.6], test_acc=[math.nan] * 3, test_f1=[0.1, 0.2, 0.3])
    assert lines()[0].startswith("Log status best val_acc test_f1 age")


def test_a_test_score_has_the_way_that_the_script_shows_for_the_validations():
    rows = steps(3, values=lambda step: {"valid": [0.5, 0.8, 0.6][step - 1], "test": step / 8})
    write_log("a.log", rows, goals={"valid": "max"})
    head, line = lines()
    assert head.startswith("Log status best valid test age")
    assert line.startswith("a.log finished 0.8 0.25 ")


def test_a_short_head_still_tells_a_setting_from_one_that_all_runs_share():
    for name, rate in ("a", 0.1), ("b", 0.2):
        write_log(f"{name}.log", steps(3), args={"plan": {"lr": {"end": rate}, "beta": {"end": 1}}})
    assert lines()[0].startswith("Log status lr.end ")


def test_a_setting_that_a_library_or_a_folder_repeats_has_one_column():
    for name, rate in ("a", 0.1), ("b", 0.2):
        args = {
            "lr": rate,
            "learning_rate": rate,
            "dropout": rate,
            "modelSavePath": f"logs/lr_{rate}",
        }
        write_log(
            f"{name}.log", steps(3), args=args | {"out": f"x{name}", "output_dir": f"x{name}"}
        )
    head, *runs = lines()
    assert (head, len(runs)) == ("Log status lr dropout age steps samples/s loss out", 2)


@pytest.mark.parametrize(
    ("phases", "values", "is_said"),
    [({"eval": 0.01}, {}, True), ({"eval": 0.01}, {"acc": 0.5}, False), ({}, {}, False)],
)
def test_an_evaluation_whose_score_was_not_seen_gets_a_note(phases, values, is_said):
    rows = steps(3, phases, lambda step: {"loss": 1.0} | values)
    write_log("a.log", rows, steps_by="optimizer updates")
    assert any("no score was seen" in note for note in summary("a.log")["notes"]) == is_said
