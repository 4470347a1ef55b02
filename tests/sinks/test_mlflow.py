import math
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from explog import ModelTrainerLog
from explog.cli.sync import command
from explog.logging_core.delivery.spec import parse_spec
from explog.logging_core.errors import UsageError
from explog.sinks import MlflowSink
from explog.testing import check_sink
from support import python
from support.sinks import START_TIME, Log


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/store.db"


@pytest.fixture
def client(uri):
    from mlflow import MlflowClient

    return MlflowClient(uri)


def runs(client, experiment):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_one_run_has_params_metrics_times_and_status_across_segments(client, uri):
    def sync():
        arguments = ["e.log", "--sink", f"mlflow:tracking_uri={uri},experiment=vision"]
        assert CliRunner().invoke(command, arguments).exit_code == 0

    log = Log(experiment_id="it's_1", args={"lr": 0.1, "data": {"sizes": [1]}, "a&b": "x" * 9000})
    odd = {"acc (%)": 1, "acc [%]": 2, "/a//../b/": 3, "k" * 300: 4, "text": "hi", "n": math.nan}
    log.steps(1, 2).values(2, **odd).end("killed")
    sync()
    assert runs(client, "vision")[0].info.status == "KILLED"
    log.event("segment", args={"lr": 0.01}).steps(3, 3).end()
    sync()

    [run] = runs(client, "vision")
    assert (run.info.run_name, run.info.status) == ("it's_1", "FINISHED")
    assert (run.data.params["lr"], run.data.tags["lr"]) == ("0.1", "0.01")
    assert run.data.params["data.sizes"] == "[1]"
    history = client.get_metric_history(run.info.run_id, "loss")
    expected = [(step, step, (START_TIME + step / 2) * 1000) for step in (1, 2, 3)]
    assert [(point.step, point.value, point.timestamp) for point in history] == expected
    renamed = [v for k, v in run.data.metrics.items() if k.startswith(("acc", "_", "kk"))]
    assert sorted(renamed) == [1, 2, 3, 4]
    assert math.isnan(run.data.metrics["n"])


def test_a_resumed_run_comes_without_its_abandoned_steps_and_with_its_origin(client, uri):
    log = Log(command=["python", "t.py"], git={"commit": "abc", "dirty": False})
    log.steps(1, 4).values(4, acc=9).event("segment").event("resume", step=2, inputs=16)
    log.steps(3, 3, loss=30).end().event("facts", tags=["best"])
    arguments = ["e.log", "--sink", f"mlflow:tracking_uri={uri},experiment=resumed"]
    assert "3 were replaced" in CliRunner().invoke(command, arguments).output
    [run] = runs(client, "resumed")
    history = client.get_metric_history(run.info.run_id, "loss")
    assert [(point.step, point.value) for point in history] == [(1, 1), (2, 2), (3, 30)]
    assert "acc" not in run.data.metrics
    origin = {"mlflow.source.name": "python t.py", "mlflow.source.git.commit": "abc"}
    assert run.data.tags.items() >= (origin | {"explog.tags": '["best"]'}).items()


def test_it_passes_the_check_for_sinks(client, uri):
    def read_losses(name):
        [run] = [run for run in runs(client, "explog") if run.info.run_name == name]
        return [point.value for point in client.get_metric_history(run.info.run_id, "loss")]

    check_sink(lambda: MlflowSink(uri), read_losses)


def test_the_default_store_stays_where_the_sink_was_made(tmp_path):
    assert f"sqlite:///{tmp_path}/mlflow.db" in MlflowSink().destination


def test_a_missing_extra_is_refused_before_training(monkeypatch):
    monkeypatch.setattr("explog.sinks.mlflow.find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install mlflow-skinny"):
        parse_spec("mlflow")


def losses(client, experiment):
    [run] = [run for run in runs(client, experiment) if "explog.replaced" not in run.data.tags]
    return [point.value for point in client.get_metric_history(run.info.run_id, "loss")]


def sync(sink, *options, status=0):
    arguments = ["e.log", "--sink", sink, *options]
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result.stderr


def test_the_experiment_is_that_of_the_id_unless_one_is_named(client, uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("by id"))
    Log().steps(1, 2).end()
    sync(f"mlflow:tracking_uri={uri}")
    sync(f"mlflow:tracking_uri={uri},experiment=named")
    assert losses(client, "by id") == losses(client, "named") == [1, 2]


@pytest.mark.parametrize("variable", ["NAME", "ID"])
def test_a_deleted_experiment_gets_a_successor(variable, client, uri, monkeypatch):
    client.delete_experiment(number := client.create_experiment(variable))
    monkeypatch.setenv(f"MLFLOW_EXPERIMENT_{variable}", number if variable == "ID" else variable)
    log = Log().steps(1, 2).end()
    assert f"goes to '{variable}-2'" in sync(f"mlflow:tracking_uri={uri}")
    log.event("segment").steps(3, 3).end()
    sync(f"mlflow:tracking_uri={uri}")
    assert losses(client, f"{variable}-2") == [1, 2, 3]
    assert client.get_experiment(number).lifecycle_stage == "deleted"


def test_an_experiment_may_be_deleted_during_the_run(client, uri):
    with ModelTrainerLog("e", {"lr": 0.1}, [MlflowSink(uri, "live")]) as log:
        client.delete_experiment(client.get_experiment_by_name("live").experiment_id)
        log.log(8, 1, {"loss": 1})
    assert losses(client, "live-2") == [1]
    assert runs(client, "live-2")[0].data.params["lr"] == "0.1"


@pytest.mark.parametrize("folder", ["mlruns", "file:mlruns"])
def test_a_folder_is_refused_before_training_with_a_remedy_that_works(folder, monkeypatch):
    with pytest.raises(UsageError, match="MLFLOW_ALLOW_FILE_STORE=true"):
        parse_spec(f"mlflow:tracking_uri={folder}")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    Log().steps(1, 2).end()
    assert "sent 2 of 2" in sync(f"mlflow:tracking_uri={folder}")


@pytest.mark.parametrize("workspace", ["databricks", "databricks://profile"])
def test_databricks_needs_a_path_or_an_id(workspace, monkeypatch):
    """Only the options are checked, so nothing connects."""
    with pytest.raises(UsageError, match="experiment=/Users/"):
        parse_spec(f"mlflow:tracking_uri={workspace}")
    parse_spec(f"mlflow:tracking_uri={workspace},experiment=/Shared/e")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "7")
    parse_spec(f"mlflow:tracking_uri={workspace}")


def test_a_run_has_its_own_start_and_end_also_after_a_later_tag(client, uri):
    log = Log().steps(1, 4).event("end", status="finished", elapsed=60)
    for _ in range(2):
        sync(f"mlflow:tracking_uri={uri},experiment=times")
        [run] = runs(client, "times")
        assert (run.info.start_time, run.info.end_time) == (
            START_TIME * 1e3,
            (START_TIME + 60) * 1e3,
        )
        log.event("facts", tags=["best"])


def test_a_run_that_goes_on_is_not_shown_as_finished(client, uri):
    with ModelTrainerLog("e", {}, filename="e.log") as log:
        log.log(8, 1)
        sync(f"mlflow:tracking_uri={uri},experiment=going")
    assert runs(client, "going")[0].info.status == "RUNNING"


def test_only_a_resume_that_abandons_rows_makes_a_new_run(client, uri):
    sink = f"mlflow:tracking_uri={uri},experiment=requeued"
    log = Log(args={"lr": 0.1}).steps(1, 4).values(4, acc=9).end("killed")
    sync(sink)
    log.event("segment").event("resume", step=2).steps(3, 3, loss=30).end("killed")
    assert "sent 3 of 6" in sync(sink)
    log.event("segment").event("resume", step=3).steps(4, 4, loss=40).values(2, acc=1).end()
    sync(sink)
    old, new = sorted(runs(client, "requeued"), key=lambda run: run.info.status, reverse=True)
    assert (old.info.run_name, new.info.run_name) == ("e_1 (replaced)", "e_1")
    assert (losses(client, "requeued"), new.data.params["lr"]) == ([1, 2, 30, 40], "0.1")
    assert [(p.step, p.value) for p in client.get_metric_history(new.info.run_id, "acc")] == [
        (2, 1)
    ]


def test_a_run_that_was_deleted_comes_back_whole_with_its_next_job(client, uri):
    log = Log().steps(1, 2).end()
    sync(sink := f"mlflow:tracking_uri={uri},experiment=deleted run")
    client.delete_run(runs(client, "deleted run")[0].info.run_id)
    log.event("segment").steps(3, 3).end()
    sync(sink)
    assert losses(client, "deleted run") == [1, 2, 3]


def test_the_database_of_an_older_release_is_left_as_it_is(client, uri):
    from alembic import command as alembic
    from mlflow.store.db import utils

    shutil.copy(uri.removeprefix("sqlite:///"), "mlflow.db")
    alembic.downgrade(utils._get_alembic_config("sqlite:///mlflow.db"), "-1")
    before = Path("mlflow.db").read_bytes()
    Log().steps(1, 2).end()
    assert "another MLflow release" in sync("mlflow", status=1)
    assert Path("mlflow.db").read_bytes() == before


def test_telemetry_is_off_by_the_time_that_mlflow_is_imported():
    """The import is stopped, so nothing could connect."""
    code = """if True:
        import os, sys, explog.sinks
        sink = explog.sinks.MlflowSink()
        def stop(event, arguments):
            if event == "import" and arguments[0] == "mlflow":
                sys.exit(print(os.environ.get("MLFLOW_DISABLE_TELEMETRY")))
        sys.addaudithook(stop)
        sink.set_runtime_args({"experiment_id": "e"})
    """
    environment = {k: v for k, v in os.environ.items() if k != "MLFLOW_DISABLE_TELEMETRY"}
    assert python("-c", code, env=environment).stdout == "true\n"
