import math
from pathlib import Path

import pytest

from explog import ModelTrainerLog
from explog.logging_core.external_logger import LogDict
from explog.sinks import TensorBoardSink
from explog.testing import check_sink
from support import explog, python, wait_for, write
from support.sinks import START_TIME, Log, tensorboard_scalars, tensorboard_server

HPARAMS = {
    "experimentName": "",
    "startIndex": 0,
    "sliceSize": 9,
    "allowedStatuses": ["STATUS_UNKNOWN"],
}


@pytest.mark.parametrize("fast", ["true", "false"])
def test_a_server_shows_one_run_with_scalars_and_hparams_across_a_restart(fast):
    log = Log(args={"sizes": [1, 2], "resume": None, "data": {"path": "a/b"}, "lr": 0.1})
    log.values(0, acc=0.1).steps(1, 5).event("args", args={"lr": 0.2, "late": True}).end("killed")
    explog("sync", "e.log", "--sink", "tensorboard")
    log.event("segment", elapsed=0, start_time=START_TIME + 100).values(0, ready=1)
    log.steps(3, 4, loss=lambda step: step * 10).values(4, acc=math.nan, sample="hi").end()
    explog("sync", "e.log", "--sink", "tensorboard")

    with tensorboard_server("runs", fast) as get:
        scalars = "/data/plugin/scalars/scalars?run=e_1&tag="
        wait_for(lambda: len(get(f"{scalars}acc") or ()) == 2)
        assert get("/data/runs") == ["e_1"]
        assert [point[1:] for point in get(f"{scalars}acc")] == [
            [0, pytest.approx(0.1)],
            [4, "NaN"],
        ]
        times = [START_TIME + seconds for seconds in (0.5, 1, 101.5, 102)]
        assert get(f"{scalars}loss") == [
            *map(list, zip(times, [1, 2, 3, 4], [1, 2, 30, 40], strict=True))
        ]
        assert "hi" in get("/data/plugin/text/text?run=e_1&tag=sample/text")[0]["text"]
        [group] = get("/data/plugin/hparams/session_groups", HPARAMS)["sessionGroups"]
    expected = {"sizes": "[1, 2]", "resume": "null", "data.path": "a/b", "lr": 0.2, "late": True}
    assert group["hparams"].items() >= expected.items()
    assert "loss" in [metric["name"]["tag"] for metric in group["metricValues"]]


def test_it_passes_the_check_for_sinks():
    check_sink(
        "tensorboard", lambda run: [v for _, v in tensorboard_scalars(f"runs/{run}", "loss")]
    )


def test_continuing_within_a_step_drops_nothing_of_that_step():
    log = Log().steps(1, 2).values(3, acc=0.5)
    explog("sync", "e.log", "--sink", "tensorboard")
    log.steps(3, 3).end()
    explog("sync", "e.log", "--sink", "tensorboard:log_dir=./runs/")
    assert tensorboard_scalars("runs/e_1", "acc") == [(3, 0.5)]
    assert tensorboard_scalars("runs/e_1", "loss") == [(1, 1), (2, 2), (3, 3)]


def test_the_fast_path_writes_what_the_plain_path_writes():
    cells = {"a": 1, "b": -2.5, "c": 1e39, "d": -math.inf, "e": 16777217, "f": 2**70}
    sink = TensorBoardSink()
    sink.set_runtime_args({"experiment_id": "e"})
    sink.log(LogDict.of({"cumulative_batch_count": 1, **dict.fromkeys(cells, 9)}, 0))
    sink.log(LogDict.of({"cumulative_batch_count": 2, **cells}, 0))
    sink.log(LogDict.of({"cumulative_batch_count": 3, **cells, "x": "text", "y": 10**400}, 0))
    sink.close()
    for tag in cells:
        first, fast, plain = (value for _, value in tensorboard_scalars("runs/e", tag))
        assert first == 9 and fast == plain != 9
    assert tensorboard_scalars("runs/e", "y") == [(3, math.inf)]


def test_in_line_it_writes_each_row_at_once_where_it_was_made(monkeypatch, tmp_path):
    sink = TensorBoardSink("tb")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with ModelTrainerLog("e", {"out": Path("x")}, [sink]) as log:
        log.log(8, 1, {"loss": 0.5})
        assert tensorboard_scalars(tmp_path / "tb" / log.experiment_id, "loss") == [(1, 0.5)]


def test_it_never_imports_torch():
    write(
        "t.py",
        """
        import sys, explog, explog.sinks
        assert not {"tensorboard", "wandb", "mlflow", "rich"} & set(sys.modules)
        with explog.ModelTrainerLog("e", {}, [explog.sinks.TensorBoardSink()]) as log:
            log.log(8, 1)
        assert "torch" not in sys.modules
        """,
    )
    assert python("t.py").stderr == ""
