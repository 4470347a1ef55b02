from pathlib import Path

import pytest

from support.reading import read

START = 1_700_000_000


def test_the_folder_of_a_run_that_mlflow_wrote_has_its_metrics_params_and_name(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    client = pytest.importorskip("mlflow").MlflowClient(Path("mlruns").absolute().as_uri())
    run = client.create_run("0", start_time=1000 * START, run_name="first").info.run_id
    client.log_param(run, "lr", 0.1)
    for step, loss in enumerate([4, 3, 2], 1):
        client.log_metric(run, "loss", loss, 1000 * (START + 2 * step), step)
    client.log_metric(run, "val/acc", 0.5, 1000 * (START + 6), 3)
    client.log_metric(run, "system/cpu", 90, 1000 * (START + 7), 700)
    client.set_terminated(run, "FAILED")
    log = read(f"mlruns/0/{run}")
    assert (log.steps, log.column("loss"), log.rows[2]["val/acc"]) == ([1, 2, 3], [4, 3, 2], 0.5)
    assert (log.start["name"], log.start["args"]) == ("first", {"lr": 0.1})
    assert (log.start["start_time"], log.column("time_spent")) == (START, [2, 2, 2])
    assert log.events[-1].fields["status"] == "failed"


@pytest.mark.parametrize("line", ["{}000 {} 0\n", "{} {}\n"], ids=["step 0", "early releases"])
def test_values_without_steps_are_counted(line):
    log = read("loss", "".join(line.format(START + n, 1 / n) for n in (1, 2, 4)) + "17")
    assert (log.steps, log.column("loss")) == ([1, 2, 3], [1, 0.5, 0.25])
    assert (log.column("time_spent"), len(log.damage)) == ([1, 2], 1)
