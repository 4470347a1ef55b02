import math

import pytest
from click.testing import CliRunner

from explog.cli.sync import command
from explog.logging_core.delivery.spec import parse_spec
from explog.logging_core.errors import UsageError
from explog.sinks import MlflowSink
from explog.testing import check_sink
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
