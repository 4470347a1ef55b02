import json
import math
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from explog import ModelTrainerLog
from explog.logging_core.delivery.external_logger import LogDict
from explog.sinks import WandbSink
from explog.testing import check_sink
from support import execute, explog, python, wait_for, write
from support.fake_wandb import (
    WANDB,
    FakeWandb,
    offline_history,
    offline_records,
    offline_runs,
    offline_summary,
)
from support.sinks import START_TIME, Log
from support.synthetic import HEALTHY, steps, write_log

STEP = "cumulative_batch_count"


@pytest.fixture
def server(monkeypatch, tmp_path):
    fake = FakeWandb()
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", fake.url)
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    yield fake
    fake.shutdown()
    fake.server_close()


def test_an_offline_run_has_config_history_times_and_our_step_as_its_axis():
    git, command = {"commit": "abc", "dirty": True}, ["python", "my train.py"]
    log = Log(args={"lr": 0.1, "sizes": [1, 2]}, git=git, command=command).steps(1, 5)
    log.event("segment").event("resume", step=1, inputs=8).steps(2, 2)
    log.event("args", args={"lr": 0.2}).event("facts", tags=["best", "x" * 70])
    log.event("alert", kind="non_finite", message="The loss is NaN.", evidence="At step 2.", step=2)
    log.values(3, acc=math.nan, _step=7).values(2, note="hi").end("failed", 3)
    explog("sync", "e.log", "--sink", "wandb")
    [run] = offline_runs()
    history, summary = offline_history(run), offline_summary(run)
    assert [row[STEP] for row in history] == [1, 2, 3, 2]
    assert [row.get("loss") for row in history] == [1, 2, None, None]
    assert (history[2]["acc"], history[2]["user/_step"], history[3]["note"]) == ("NaN", 7, "hi")
    assert "time_spent" not in history[2]
    assert history[1]["_timestamp"] == START_TIME + 1
    assert summary["config"] == {
        "lr": 0.2,
        "sizes": [1, 2],
        "experiment_id": "e_1",
        "hostname": "h",
        "run_command": "python 'my train.py'",
        "run_tags": ["best", "x" * 70],
        "git_commit": "abc",
        "git_dirty": True,
    }
    described = offline_records(run, "run")
    assert (described[-1]["tags"], described[0]["git"]["commit"]) == (["best", "x" * 64], "abc")
    [alert] = offline_records(run, "alert")
    assert (alert["title"], alert["text"]) == ("The loss is NaN.", "The loss is NaN.\nAt step 2.")
    assert (summary["run_id"], summary["exit_code"]) == ("e_1", 3)
    assert any(metric.get("step_metric") == STEP for metric in offline_records(run, "metric"))


def fast_log(rows):
    """A thousand rows a second, with a rare metric and one NaN."""
    items = steps(rows, dict.fromkeys(HEALTHY) | {"other": 0.001}, lambda step: {"loss": step})
    for step in range(500, rows, 500):
        items[step - 1]["val_acc"] = step
    items[5678]["loss"] = math.nan
    return write_log("e.log", items, experiment_id="e_1", start_time=START_TIME)


def test_a_fast_run_is_thinned_with_one_message_unless_every_row_is_asked_for(server):
    said = explog("sync", fast_log(6001), "--sink", "wandb").stderr
    history = server.history()
    sent = [row[STEP] for row in history]
    assert sent[:5000] == list(range(1, 5001)) and sent == sorted(set(sent))
    assert len(sent) < 5150 and sent[-1] == 6001 and 5679 in sent
    assert [row["val_acc"] for row in history if "val_acc" in row] == list(range(500, 6001, 500))
    assert said.count("every_row=true") == 1

    sink = "wandb:every_row=true,mode=offline"
    assert "every_row" not in explog("sync", "e.log", "--sink", sink).stderr
    assert len(offline_history(*offline_runs())) == 6001


def test_a_continued_run_counts_the_rows_that_the_server_has(server):
    server.runs["e_1"] = {0: json.dumps({"_step": 499_999})}
    sink = WandbSink()
    sink.set_runtime_args({"experiment_id": "e_1"})
    for step in range(1, 5101):
        sink.log(LogDict.of({STEP: step, "cumulative_time_spent": step}, START_TIME + step))
        if step == 1:
            sink.flush()
    sink.close()
    assert 5000 < len(server.history()) < 5020


@pytest.mark.parametrize("name", ["WANDB_RESUME_FROM", "WANDB_FORK_FROM"])
def test_the_run_that_the_script_rewinds_or_forks_is_not_the_sinks(name, server, monkeypatch):
    monkeypatch.setenv(name, "theirs?_step=2")
    explog("sync", Log().steps(1, 3).end().path, "--sink", "wandb")
    assert [row["loss"] for row in server.history()] == [1, 2, 3]
    assert "theirs" not in json.dumps(server.upserts)


def test_it_passes_the_check_for_sinks():
    def read_losses(run):
        rows = [row for folder in offline_runs(f"*-{run}*") for row in offline_history(folder)]
        return [row["loss"] for row in rows if "loss" in row]

    check_sink(WandbSink, read_losses)


def test_online_rows_arrive_and_an_appended_segment_continues_the_run(server, monkeypatch):
    monkeypatch.setenv("WANDB_ENTITY", "team")
    sink = "wandb:project=vision,tags=a,tags=b"
    log = Log(experiment_id="my run?_1").steps(1, 3).end("killed", 143)
    assert server.url in explog("sync", "e.log", "--sink", sink).stderr
    log.event("segment", elapsed=1.5).steps(4, 5).end()
    explog("sync", "e.log", "--sink", sink)
    assert [row["loss"] for row in server.history()] == [1, 2, 3, 4, 5]
    assert server.exit_codes == [143, 0]
    first = server.upserts[0]
    assert (first["project"], first["entity"], first["tags"]) == ("vision", "team", ["a", "b"])
    assert first["displayName"] == "my run?_1"
    assert len({upsert["name"] for upsert in server.upserts if upsert.get("name")}) == 1


def test_without_a_key_it_logs_offline_and_a_later_sync_uploads_everything(server, monkeypatch):
    Log().steps(1, 3).end()
    without_key = {name: value for name, value in os.environ.items() if name != "WANDB_API_KEY"}
    said = explog("sync", "e.log", "--sink", "wandb", env=without_key).stderr
    assert "no API key" in said and "offline" in said
    assert len(offline_history(*offline_runs())) == 3
    assert not server.upserts

    monkeypatch.setenv("WANDB_PROJECT", "explog")
    explog("sync", "e.log", "--sink", "wandb")
    assert [row["loss"] for row in server.history()] == [1, 2, 3]


def test_a_dead_server_means_offline_logging(server, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
        Log().steps(1, 3).end()
        assert "offline" in explog("sync", "e.log", "--sink", "wandb").stderr
    assert len(offline_history(*offline_runs())) == 3


def sync(*options, key=True, **keywords):
    environment = {k: v for k, v in os.environ.items() if key or k != "WANDB_API_KEY"}
    return explog("sync", "e.log", "--sink", "wandb", *options, env=environment, **keywords).stderr


def test_rows_that_the_server_did_not_take_in_time_come_with_the_next_sync(server, monkeypatch):
    log = Log().steps(1, 3).end()
    sync()
    log.event("segment").steps(4, 5).end()
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_FINISH_TIMEOUT", "1")
        server.deaf = True
        assert "to send the rest: explog sync e.log" in sync(status=1)
    server.deaf = False
    sync()
    assert (server.losses(), server.replaced()) == ([[1, 2, 3], [1, 2, 3, 4, 5]], {"e_1"})


def test_jobs_that_fell_back_to_offline_upload_as_one_run_and_double_no_rows_of_another(server):
    log = Log().steps(1, 2).end()
    sync()
    for step in (3, 4):
        log.event("segment").steps(step, step).end()
        sync(key=False)
    execute(WANDB, "sync", *offline_runs())
    assert server.losses() == [[1, 2], [1, 2, 3, 4]]


def test_a_resume_that_abandons_rows_makes_a_clean_run_which_later_jobs_continue(server):
    log = Log().steps(1, 4).end("killed")
    sync()
    log.event("segment").event("resume", step=2).steps(3, 3, loss=30).end("killed")
    sync()
    log.event("segment").event("resume", step=3).steps(4, 4, loss=40).values(2, acc=1).end()
    sync()
    assert (server.losses(), server.replaced()) == ([[1, 2, 3, 4], [1, 2, 30, 40]], {"e_1"})
    late = json.loads([*server.runs.values()][1][4])
    assert (late[STEP], late["acc"]) == (2, 1)


@pytest.mark.parametrize("is_deleted", [True, False])
def test_again_makes_a_new_run(is_deleted, server):
    Log().steps(1, 2).end()
    sync()
    if is_deleted:
        server.runs.clear()
        server.deleted.add("e_1")
    assert "offline" not in sync("--again")
    expected = ([[1, 2]], set()) if is_deleted else ([[1, 2], [1, 2]], {"e_1"})
    assert (server.losses(), server.replaced()) == expected


def test_an_object_gives_a_resumed_run_a_clean_curve_too(server):
    for losses in ({1: 1, 2: 2, 3: 3}, {2: 20}):
        with ModelTrainerLog("e", {}, [WandbSink()], filename="e.log", append=True) as log:
            for step, loss in losses.items():
                log.log(8 * step, step, {"loss": loss})
    assert server.losses() == [[1, 2, 3], [1, 20]]


def client_process():
    descendants = psutil.Process().children(recursive=True)
    return next((each for each in descendants if "wandb_child" in str(each.cmdline())), None)


@pytest.mark.parametrize("victim", ["the child", "its uploader"])
def test_a_named_sink_whose_client_dies_is_restarted_and_sends_the_rest(victim, capfd):
    with ModelTrainerLog("e", {}, ["wandb"]) as log:
        log.log(8, 1, {"loss": 1})
        wait_for(lambda: any(b'"row":1' in p.read_bytes() for p in Path(".explog").rglob("*.json")))
        child = client_process()
        (child if victim == "the child" else child.children()[0]).send_signal(signal.SIGKILL)
        log.log(16, 2, {"loss": 2})
    assert [row["loss"] for row in offline_history(offline_runs()[-1])] == [2]
    said = capfd.readouterr().err
    assert "is being restarted" in said and "Traceback" not in said


def test_an_object_whose_client_dies_warns_once(capfd):
    with ModelTrainerLog("e", {}, [WandbSink()]) as log:
        client_process().send_signal(signal.SIGKILL)
        for step in range(1, 4):
            log.log(8 * step, step, {"loss": 1})
    assert capfd.readouterr().err.count("its process died") == 1


def test_the_scripts_own_run_is_untouched_and_files_stay_where_the_run_began():
    write(
        "train.py",
        """
        import os, sys, explog, explog.sinks
        sink = explog.sinks.WandbSink()
        assert "wandb" not in sys.modules
        import wandb
        wandb.init(id="own", config={"mine": 1})
        os.mkdir("elsewhere"); os.chdir("elsewhere")
        with explog.ModelTrainerLog("e", {"lr": 1}, [sink]) as log:
            log.log(8, 1, {"loss": 1})
            wandb.log({"theirs": 1})
        wandb.log({"theirs": 2})
        wandb.finish()
        """,
    )
    python("train.py")
    [own], [ours] = offline_runs("*-own"), offline_runs("*-e_*")
    assert [row["theirs"] for row in offline_history(own)] == [1, 2]
    assert offline_summary(own)["config"] == {"mine": 1}
    assert "theirs" not in json.dumps(offline_history(ours))
    assert Path("wandb/latest-run").resolve() == own.resolve()
