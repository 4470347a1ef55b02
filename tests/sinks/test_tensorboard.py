import itertools
import math
from contextlib import contextmanager
from pathlib import Path

import pytest

from explog import ModelTrainerLog, read
from explog import log as log_values
from explog.logging_core.delivery.external_logger import LogDict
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
    log.values(0, acc=0.1).steps(1, 5).values(5, gone=1, acc=9)
    log.event("args", args={"lr": 0.2, "late": True}).end("killed")
    explog("sync", "e.log", "--sink", "tensorboard")
    log.event("segment", elapsed=0, start_time=START_TIME + 100).values(0, ready=1)
    log.event("resume", step=2, inputs=16)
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
        assert not get(f"{scalars}gone")
        assert "hi" in get("/data/plugin/text/text?run=e_1&tag=sample/text")[0]["text"]
        [group] = get("/data/plugin/hparams/session_groups", HPARAMS)["sessionGroups"]
    expected = {"sizes": "[1, 2]", "resume": "null", "data.path": "a/b", "lr": 0.2, "late": True}
    assert group["hparams"].items() >= expected.items()
    assert "loss" in [metric["name"]["tag"] for metric in group["metricValues"]]


@pytest.mark.parametrize("fast", ["true", "false"])
def test_values_for_earlier_steps_erase_no_later_ones_in_a_running_server(fast):
    log = Log().steps(1, 2).values(2, acc=2).steps(3, 4).values(4, acc=4)
    explog("sync", "e.log", "--sink", "tensorboard")
    with tensorboard_server("runs", fast) as get:

        def curve(tag):
            points = get(f"/data/plugin/scalars/scalars?run=e_1&tag={tag}") or ()
            return [tuple(point[1:]) for point in points]

        wait_for(lambda: len(curve("acc")) == 2)
        log.values(2, after=4, acc=20, test=1).values(1, after=4, acc=10).end()
        explog("sync", "e.log", "--sink", "tensorboard")
        wait_for(lambda: curve("acc") == [(1, 10), (2, 20), (4, 4)] and curve("test") == [(2, 1)])
        assert curve("loss") == [(step, step) for step in range(1, 5)]
        assert dict(curve("cumulative_time_spent")) == {1: 0.5, 2: 1, 3: 1.5, 4: 2}
    assert shown("acc") == [(1, 10), (2, 20), (4, 4)]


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


def shown(tag):
    [run] = Path("runs").iterdir()
    return tensorboard_scalars(run, tag)


@pytest.fixture(params=["in line", "after each segment", "at the end"])
def segment(request):
    """Return a way to append a segment, and to have TensorBoard's files after the `last`."""

    @contextmanager
    def opened(last=False):
        sinks = [TensorBoardSink()] * (request.param == "in line")
        with ModelTrainerLog("e", {}, sinks, filename="e.log", append=True) as log:
            yield log
        if not sinks and (last or request.param == "after each segment"):
            explog("sync", "e.log", "--sink", "tensorboard")

    return opened


def test_shared_steps_and_counts_that_start_again_erase_nothing(segment):
    for epochs in ([0, 1], [2, 3], [3]):
        with segment(last=epochs == [3]) as log:
            for epoch, batch in itertools.product(epochs, (1, 2, 3)):
                step = epoch * 3 + batch
                log.log(step * 8, batch, {"loss": step})
                log.log(step * 8, batch, {"acc": -step})
    assert shown("loss") == [(step, step) for step in range(1, 13)]
    assert shown("acc") == [(step, -step) for step in range(1, 13)]


def test_an_evaluation_on_resuming_neither_erases_nor_is_erased(segment):
    with segment() as log:
        for step in range(1, 6):
            log.log(step * 8, step, {"loss": 1})
    with segment() as log:
        log.log(32, 4, {"acc": 7})
    with segment(last=True) as log:
        log_values(val=5)
        log.log(32, 4, {"top": 1})
    assert shown("loss") == [(step, 1) for step in range(1, 6)]
    assert (shown("acc"), shown("val")) == ([(4, 7)], [(4, 5)])


def test_validation_by_epoch_and_a_later_evaluation_are_where_the_summary_has_them(segment):
    with segment() as log:
        for step in range(1, 7):
            log.log(step * 8, step, {"loss": 1})
            if step % 3 == 0:
                log.log(step * 8, step // 3, {"val_acc": step})
    with segment(last=True) as log:
        log.log(16, 2, {"bleu": 5})
    assert shown("loss") == [(step, 1) for step in range(1, 7)]
    assert (shown("val_acc"), shown("bleu")) == ([(3, 3), (6, 6)], [(2, 5)])
    assert [step for step, _ in shown("cumulative_time_spent")] == [1, 2, 3, 3, 4, 5, 6, 6]


def test_values_ahead_of_a_segment_that_goes_back_move_to_its_start():
    log = Log().steps(1, 5).event("segment", elapsed=0, start_time=START_TIME + 100)
    log.values(5, val=5).steps(3, 3).end()
    for again in ([], ["--again"]):
        explog("sync", "e.log", "--sink", "tensorboard", *again)
        assert (shown("val"), shown("loss")) == ([(2, 5)], [(1, 1), (2, 2), (3, 3)])


def test_its_files_read_back_with_times_and_samples_and_no_false_metrics():
    with ModelTrainerLog("e", {}, [TensorBoardSink()], filename="e.log") as log:
        for step in range(1, 6):
            log.log(step * 8, step, {"loss": 1})
            log.log(step * 8, step, {"acc": 1})
    ours, back = (read(path).summary for path in ("e.log", f"runs/{log.experiment_id}"))
    assert (list(back.metrics), back.steps, back.inputs) == (["loss", "acc"], 5, 40)
    assert back.inputs_per_sec == pytest.approx(ours.inputs_per_sec)
