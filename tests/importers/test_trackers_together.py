"""The runs of several tools in one project. The real libraries and explog's sinks write them."""

import csv
import io
import json
import math
import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from explog.logging_core.errors import LogError
from support import explog, python, summary, write
from support.reading import read

SECRET = "hf_" + "aB3dE5gH7j" * 3 + "K9mN"
TOOLS = f"""
    import argparse, os, pathlib, shutil
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    import explog, mlflow, numpy as np, torch, wandb
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    from torch.utils.tensorboard import SummaryWriter

    CURVE = list(enumerate([0.5, 0.75, 0.625], 1))
    def config(seed):
        return {{"optimizer": {{"lr": 0.5}}, "seed": seed, "hub_token": "{SECRET}"}}

    with explog.ModelTrainerLog("own", config(1)) as log:
        for step, score in CURVE:
            log.log(step, step, {{"val_acc": score}})

    with wandb.init(name="by-wandb", config=config(2)) as run:
        for step, score in CURVE:
            run.log({{"val_acc": score + 2 / 64}}, step=step)

    for seed, uri in ((3, "mlruns"), (4, "sqlite:///mlflow.db")):
        client = mlflow.MlflowClient(uri)
        group = client.create_experiment("trial")
        for name, status in (("good", "FINISHED"), ("bad", "FAILED"), ("gone", "FINISHED")):
            run = client.create_run(group, run_name=f"{{name}}{{seed}}").info.run_id
            given = {{"optimizer/lr": 0.5, "seed": seed, "hub_token": "{SECRET}"}}
            for key, value in given.items():
                client.log_param(run, key, value)
            for step, score in CURVE:
                score += seed / 64 + (name != "good") / 8
                client.log_metric(run, "val_acc", score, step=step)
            client.log_metric(run, "test_acc", 0.25)
            client.set_terminated(run, status)
        model = client.create_logged_model(group, source_run_id=run, params={{"a": "1"}})
        client.log_metric(run, "size", 1, model_id=model.model_id)
        client.delete_run(run)
    client.create_run(group, start_time=1_700_000_000_000, run_name="abandoned")
    shutil.copy("mlflow.db", "../before.db")

    for seed, logger in ((5, CSVLogger(".", "csv")), (6, TensorBoardLogger(".", "events"))):
        logger.log_hyperparams({{"cfg": argparse.Namespace(**config(seed))}})
        for step, score in CURVE:
            logger.log_metrics({{"val_acc": score + seed / 64}}, step)
        logger.save()
        logger.finalize("success")

    with SummaryWriter("runs/board") as writer:
        for step, score in CURVE:
            writer.add_scalar("val_acc", score + 7 / 64, step)
            writer.add_scalars("loss", {{"train": 1, "val": 2}}, step)
        given = {{"optimizer.lr": 0.5, "seed": 7, "hub_token": "{SECRET}"}}
        writer.add_hparams(given, {{"val_acc": 0.875, "hparam/f1": 0.5}})

    with SummaryWriter("../sweep") as writer:
        for lr in (1, 2):
            writer.add_hparams({{"lr": lr}}, {{"val_acc": lr / 4}}, run_name=f"lr{{lr}}")

    logger = CSVLogger("..", "objects")
    logger.log_hyperparams({{
        "net": torch.nn.Linear(2, 2), "kind": torch.optim.Adam, "data": pathlib.Path("/a/b"),
        "betas": (0.5, 0.25), "lr": np.float64(0.125), "device": torch.device("cpu"), "cap": None,
    }})
    logger.log_metrics({{"loss": 1}}, 1)
    logger.save()

    run = client.create_run(client.create_experiment("odd"), run_name="odd").info.run_id
    client.log_param(run, "day", "2024_01")
    client.log_param(run, "sizes", [1, 2])
    client.set_tag(run, "model", "mlp")
    for step, value in enumerate(["nan", "inf", "-inf", 0]):
        client.log_metric(run, "loss", float(value), step=step)
    os.rename("mlflow.db", "../later.db")
    os.rename("../before.db", "mlflow.db")
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    (folder / "project").mkdir()
    python(write(folder / "tools.py", TOOLS), cwd=folder / "project")
    return folder


def listed(*folders):
    result = explog("ls", *folders, "--json")
    assert not result.stderr
    return json.loads(result.stdout)


def state(folder):
    """Return what any write to a folder would change."""
    paths = (path for path in Path(folder).rglob("*") if not path.is_symlink())
    foreign = (path for path in paths if path.relative_to(folder).parts[0] != ".explog")
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in foreign}


def test_each_run_is_listed_once_with_its_name_and_status(made):
    statuses = sorted((run["name"], run["status"]) for run in listed(made / "project"))
    assert statuses == [
        *[("abandoned", "killed"), ("bad3", "failed"), ("bad4", "failed")],
        *[("board", "incomplete"), ("by-wandb", "finished")],
        *[("gone3", "deleted"), ("gone4", "deleted"), ("good3", "finished")],
        *[("good4", "finished"), ("own", "finished"), *[("version_0", "incomplete")] * 2],
    ]


def test_the_seeds_of_all_tools_are_one_pool_without_failed_and_deleted_runs(made):
    result = explog("ls", made / "project", "--group-by", "lr", "--sort", "val_acc", "--json")
    pool = json.loads(result.stdout)[0]
    assert (pool["count"], pool["mean"]) == (7, pytest.approx(0.75 + 27 / 64 / 7))
    assert sorted(pool["left_out"].values()) == ["deleted", "deleted", "failed", "failed"]


def test_every_address_works_in_other_commands_shows_no_secret_and_changes_nothing(made):
    before = state(made / "project")
    runs = [run for run in listed(made / "project") if run["steps"]]
    for run in runs:
        result = summary(run["path"])
        assert result["args"]["hub_token"] == "***"
        assert result["metrics"]["val_acc"]["best_step"] == 2
    (stored,) = (run["path"] for run in runs if run["name"] == "good4")
    exported = csv.DictReader(io.StringIO(explog("export", stored).stdout))
    assert [row["test_acc"] for row in exported] == ["", "", "0.25"]
    explog("report", *(run["path"] for run in runs))
    assert SECRET not in Path("report.html").read_text()
    assert state(made / "project") == before


def test_sync_sends_each_run_once_and_keeps_its_positions_outside_the_stores(made):
    for store in ("mlruns", "wandb"):
        shutil.copytree(made / "project" / store, store, symlinks=True)
    shutil.copy(made / "project/mlflow.db", ".")
    command = "sync", "mlflow.db/good4", "mlruns", "wandb", "--sink", "tensorboard"
    assert explog(*command).stderr.count("sent 3 of 3 rows") == 5
    assert explog(*command).stderr.count("has all 3 rows already") == 5
    assert list(Path().rglob(".explog")) == [Path(".explog")]


def test_a_second_listing_reads_no_run_again(made):
    listed(made / "project")
    result = explog("ls", made / "project", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert {"good3", "by-wandb"} <= set(result.stdout.split())
    assert "polars" not in result.stderr


def test_a_run_in_a_database_is_named_by_its_name_or_the_start_of_its_id(made):
    log = read(made / "later.db/odd")
    assert log.start["args"] == {"day": "2024_01", "sizes": [1, 2], "tags.model": "mlp"}
    assert repr(log.column("loss")) == repr([math.nan, math.inf, -math.inf, 0.0])
    with pytest.raises(LogError, match=r"has 5 runs.*such as .*later\.db/\w{32}") as refusal:
        read(made / "later.db")
    example = str(refusal.value).split()[-1]
    assert read(example[:-24]).start == read(example).start
    with pytest.raises(LogError, match="no run of the name or id 'even'"):
        read(made / "later.db/even")


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_database_is_read_as_it_is_written_and_gets_no_new_file(made, journal):
    def best(folder):
        before = state(folder)
        (run,) = (run for run in listed(folder) if run["name"] == "good4")
        assert state(folder) == before
        return run["metrics"]["val_acc"]["best"]

    os.mkdir("store")
    with closing(sqlite3.connect(shutil.copy(made / "project/mlflow.db", "store"))) as writer:
        writer.execute(f"PRAGMA journal_mode={journal}")
    assert best("store") == 0.8125
    with closing(sqlite3.connect("store/mlflow.db")) as writer:
        row = f"'val_acc', 1, {int(time.time() * 1000)}, run_uuid, 4, 0"
        columns = "key, value, timestamp, run_uuid, step, is_nan"
        writer.execute(f"INSERT INTO metrics ({columns}) SELECT {row} FROM runs")
        writer.commit()
        assert best("store") == 1
        shutil.copytree("store", "backup", ignore=shutil.ignore_patterns("*-shm"))
        assert best("backup") == 1


def test_another_database_is_passed_over_and_a_spoilt_store_is_named(made):
    with closing(sqlite3.connect("optuna.db")) as other:
        other.execute("CREATE TABLE trials (id)")
    Path("mlflow.db").write_bytes((made / "project/mlflow.db").read_bytes()[:5000])
    problems = explog("ls").stderr
    assert "mlflow.db cannot be read as an MLflow store" in problems
    assert "optuna" not in problems


def test_the_scores_of_add_hparams_stand_at_the_end_and_apart_from_the_curves(made):
    log = read(made / "project/runs/board")
    assert log.steps == [1, 2, 3]
    assert (log.rows[-1]["summary/val_acc"], log.rows[-1]["hparam/f1"]) == (0.875, 0.5)


def test_each_call_of_add_hparams_with_other_settings_is_a_run(made):
    runs = [
        (run["args"], run["metrics"]["val_acc"]["last"]) for run in listed(made / "sweep")[::-1]
    ]
    assert runs == [({"lr": 1}, 0.25), ({"lr": 2}, 0.5)]


def test_lightnings_objects_become_plain_settings(made):
    assert read(made / "objects/version_0").start["args"] == {
        "net": "Linear",
        "kind": "Adam",
        "data": "/a/b",
        "betas": [0.5, 0.25],
        "lr": 0.125,
        "device": "cpu",
        "cap": None,
    }


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("lr: [1", "no valid YAML"),
        (
            "a: &a [1, 2]\n"
            + "".join(
                f"{b}: &{b} [{f'*{a},' * 50}]\n" for a, b in zip("abcdefg", "bcdefgh", strict=True)
            ),
            "left out",
        ),
    ],
    ids=["cut off", "huge"],
)
def test_hparams_that_cannot_be_read_cost_no_rows(text, note):
    write("version_0/hparams.yaml", text)
    log = read("version_0/metrics.csv", "step,loss\n1,0.5\n")
    assert (log.column("loss"), note in log.notes) == ([0.5], True)


def test_trainers_checkpoints_and_events_are_one_run(made):
    for step in (2, 10):
        history = [{"step": n, "loss": 1} for n in range(1, step + 1)]
        write(f"out/checkpoint-{step}/trainer_state.json", json.dumps({"log_history": history}))
    shutil.copytree(made / "project/runs", "out/runs")
    assert [run["path"] for run in listed()] == ["out/checkpoint-10/trainer_state.json"]


def test_what_sinks_have_copied_is_listed_only_when_the_log_is_gone(made):
    shutil.copy(*made.glob("project/own*.log"), "own.log")
    shutil.copy(made / "project/mlflow.db", ".")  # Making one takes seconds.
    explog("sync", "own.log", "--sink", "tensorboard", "--sink", "wandb", "--sink", "mlflow")
    own = summary("own.log")
    assert [run["path"] for run in listed() if run["name"].startswith("own")] == ["own.log"]
    os.remove("own.log")
    (name,) = os.listdir("runs")
    assert [run["path"] for run in listed() if name in run["path"]] == [f"mlflow.db/{name}"]
    for copy in (f"runs/{name}", f"mlflow.db/{name}", *Path().glob("wandb/offline-run-*")):
        result = summary(copy)
        assert result["metrics"] == own["metrics"]
        assert (result["steps"], result["args"]["seed"]) == (3, 1)
        assert "experiment_id" not in result["args"]
