import argparse
import copy
import dataclasses
import gc
import logging
import math
import os
import pickle
import re
import shlex
import socket
import time
import tracemalloc
import weakref
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import explog
from explog import ExplogError, ExternalLogger, ModelTrainerLog
from explog.logging_core.api import model_trainer_log
from explog.logging_core.log import format as fmt
from support import SAMPLES, events, python, rows, write
from support.trainer_logs import LOG, column, frame, new_log, values, without_git  # noqa: F401

CAFFE2_COLUMNS = [
    "time_spent",
    "cumulative_time_spent",
    "input_count",
    "cumulative_input_count",
    "cumulative_batch_count",
    "inputs_per_sec",
]


class Memory(ExternalLogger):
    def __init__(self):
        self.rows, self.calls = [], []

    def set_runtime_args(self, runtime_args):
        self.args = runtime_args

    def update_runtime_args(self, runtime_args):
        self.args = runtime_args

    def log(self, log_dict):
        self.rows.append(log_dict)

    def set_status(self, status, exit_code):
        self.calls.append((status, exit_code))

    def close(self):
        self.calls.append("close")


@pytest.fixture
def clock(monkeypatch):
    """Seconds that pass only when a test says so."""
    now = [0.0]
    monkeypatch.setattr(model_trainer_log, "perf_counter_ns", lambda: round(now[0] * 1e9))
    monkeypatch.setattr(time, "perf_counter_ns", lambda: round(now[0] * 1e9))
    monkeypatch.setattr(time, "time", lambda: 1000 + now[0])

    def wait(seconds):
        now[0] += seconds

    return wait


def test_it_has_caffe2s_file_name_attributes_and_columns(clock):
    log = ModelTrainerLog(expname="exp", runtime_args={"lr": 0.1}, external_loggers=None)
    assert re.fullmatch(r"exp_\d{8}_\d{6}", log.experiment_id)
    assert Path(log.filename) == Path.cwd() / f"{log.experiment_id}.log"
    assert (log.headers, log.last_input_count, log.external_loggers) == (None, 0, [])
    assert log.start_time == log.last_time == 1000
    clock(2)
    log.log(input_count=64, batch_count=1, additional_values={"loss": 0.5, "acc": 0.25})
    clock(4)
    log.log(96, 2, {"loss": 0.25, "acc": 0.5})
    assert log.headers == [*CAFFE2_COLUMNS, "acc", "loss"]
    assert (log.last_input_count, log.last_time) == (96, 1006)
    assert Path(log.filename).read_text().splitlines()[1:] == [
        ",".join(log.headers),
        "2.0,2.0,64,64,1,32.0,0.25,0.5",
        "4.0,6.0,32,96,2,8.0,0.5,0.25",
    ]
    log.close()


def test_a_name_may_lead_with_a_folder():
    with ModelTrainerLog("out/exp", {}) as log:
        assert Path(log.filename).parent == Path("out").absolute()


def test_setting_last_time_leaves_a_pause_out_of_the_row(clock):
    with new_log() as log:
        clock(100)
        log.last_time = time.time()
        clock(2)
        log.log(8, 1)
    assert (column(fmt.TIME), column(fmt.ELAPSED)) == ([2], [102])


def test_what_cannot_be_measured_is_empty(clock, capsys):
    with new_log() as log:
        log.log(8, 1)
        for total, step in [
            (4, 2),
            (None, 3),
            (16, 4),
            (math.nan, "x"),
            (np.int64(8), np.zeros(1)),
        ]:
            clock(1)
            log.log(total, step)
    assert [row.get(fmt.INPUTS) for row in rows(LOG)] == [8, None, None, None, None, None]
    assert column(fmt.RATE) == []
    assert column(fmt.STEP) == [1, 2, 3, 4, 4, 0]
    assert capsys.readouterr().err.count("must be a finite number") == 2


def test_lines_are_echoed_to_the_experiment_logger(clock, caplog):
    caplog.set_level(logging.INFO, "experiment_logger")
    with new_log() as log:
        clock(1)
        log.log(8, 1)
        log.logstr("100% done")
    assert caplog.messages == [",".join(CAFFE2_COLUMNS), "1.0,1.0,8,8,1,8.0", "100% done"]


def test_the_log_stays_where_it_began():
    home = Path.cwd()
    with new_log() as log:
        log.log(1, 1, {"i": 1})
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
        log.log(2, 2, {"i": 2, "late": 1})
    assert list(frame(home / LOG)["i"]) == [1, 2]
    assert os.listdir() == []


@dataclasses.dataclass
class Config:
    lr: float = 0.1


@pytest.mark.parametrize(
    "args", [{"lr": 0.1}, argparse.Namespace(lr=0.1), Config(), namedtuple("Config", "lr")(0.1)]
)
def test_arguments_reach_log_and_sink_and_are_not_changed(args):
    before, sink = repr(args), Memory()
    with ModelTrainerLog("e", args, [sink], filename=LOG) as log:
        pass
    assert repr(args) == before
    assert events(LOG, "start")[0]["args"] == {"lr": 0.1}
    identity = {"experiment_id": log.experiment_id, "hostname": socket.gethostname()}
    assert sink.args.pop("run_command") == shlex.join(events(LOG, "start")[0]["command"])
    assert sink.args == {"lr": 0.1} | identity


def test_any_argument_becomes_strict_json():
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    args = {"path": Path("a"), "sizes": (1, np.int8(2)), "clip": math.inf, "act": Config, 3: None}
    args |= {"odd": Unprintable(), "self": args}
    ModelTrainerLog("e", args, filename=LOG).close()
    plain = {"path": "a", "sizes": [1, 2], "clip": "inf", "act": "Config", "3": None}
    assert events(LOG, "start")[0]["args"] == plain | {"odd": "?", "self": "..."}


def test_values_of_every_kind(capsys):
    import torch

    loss = torch.ones((), requires_grad=True) * 1.5
    graph, sink = weakref.ref(loss), Memory()
    row = {"none": None, "flag": True, "numpy": np.float32(0.5), "loss": loss, "a": {"b": 1}}
    row |= {"matrix": torch.ones(2, 2), "time_spent": 7, "phase/x": 8}
    with new_log(sinks=[sink]) as log:
        log.log(torch.tensor(8), torch.tensor(1), row)
        log.log(16, 2, row)
        log.log(24, 3, {"loss": loss})
        del loss, row
        gc.collect()
        assert graph() is None
    plain = {"flag": 1, "numpy": 0.5, "loss": 1.5, "a/b": 1}
    assert values() == [plain | {"user/time_spent": 7, "user/phase/x": 8}] * 2 + [{"loss": 1.5}]
    assert sink.rows == rows(LOG)
    (message,) = capsys.readouterr().err.splitlines()
    assert "'matrix' is not logged" in message


def test_two_keys_that_flatten_to_one_name_are_reported(capsys):
    with new_log() as log:
        log.log(1, 1, {"a/b": 1, "a": {"b": 2}})
    assert values() == [{"a/b": 1}]
    assert "two keys" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: ModelTrainerLog("e", 3), "must be a dict"),
        (lambda: ModelTrainerLog("e", {}, append=True), "needs filename"),
        (lambda: ModelTrainerLog("e", {}, [Memory]), "not the class"),
        (lambda: ModelTrainerLog("e", {}, [object()]), "not a sink"),
        (lambda: explog.log(0.5), "dict or keywords"),
        (lambda: explog.timer(""), "needs a name"),
    ],
)
def test_wrong_usage_is_refused_before_any_file_exists(call, remedy):
    with pytest.raises(ExplogError, match=remedy):
        call()
    assert os.listdir() == []


def test_values_without_names_are_refused():
    with new_log() as log, pytest.raises(ExplogError, match="must be a dict"):
        log.log(1, 1, 0.5)


def test_the_sink_interface_is_abstract():
    with pytest.raises(TypeError, match="abstract"):
        ExternalLogger()


def test_a_sink_gets_its_own_copy_after_the_row_is_written(clock):
    class Vandal(Memory):
        def log(self, log_dict):
            self.rows.append(len(rows(LOG)))
            log_dict.clear()

    vandal, sink = Vandal(), Memory()
    with new_log(sinks=[vandal, sink]) as log:
        clock(2)
        log.log(8, 1, {"loss": 0.5, "gone": None})
        explog.log(acc=1)
    assert vandal.rows == [1, 2]
    assert list(sink.rows[0]) == [*CAFFE2_COLUMNS, "loss"]
    assert sink.rows[0].wall_time == 1002
    assert math.isnan(sink.rows[1][fmt.TIME])
    assert sink.calls == [("finished", None), "close"]


def test_a_sinks_errors_reach_neither_the_trainer_nor_other_sinks(capsys):
    class Unspeakable(Exception):
        __str__ = None

    class AtSetUp(Memory):
        def set_runtime_args(self, runtime_args):
            raise Unspeakable

    class OnEveryRow(Memory):
        log = close = lambda *_: 1 / 0

    sink = Memory()
    with new_log(sinks=[AtSetUp(), OnEveryRow(), sink]) as log:
        for step in range(3):
            log.log(step, step)
    assert (len(sink.rows), sink.calls[-1]) == (3, "close")
    first, second = capsys.readouterr().err.splitlines()
    assert "AtSetUp" in first
    assert "OnEveryRow" in second


def test_a_sink_that_logs_does_not_feed_itself():
    class Chatty(Memory):
        def log(self, log_dict):
            explog.log(ignored=1)
            log.log(0, 0, {"echo": 1})

    with new_log(sinks=[Chatty()]) as log:
        log.log(1, 1, {"i": 1})
    assert values() == [{"i": 1}, {"echo": 1}]


def test_a_sink_may_be_added_to_the_list_later():
    early, late = Memory(), Memory()
    with new_log(sinks=[early]) as log:
        log.log(1, 1)
        log.external_loggers.append(late)
        log.log(2, 2)
    assert (len(early.rows), len(late.rows), late.args["lr"]) == (2, 1, 0.1)


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("pass", 0, "finished"),
        ("log.close(); log.close()", 0, "finished"),
        ("1 / 0", 1, "failed"),
        ("with log: raise SystemExit(7)", 7, "failed"),
        ("with log: raise KeyboardInterrupt", -2, "killed"),
    ],
)
def test_the_log_says_once_how_the_script_ended(ending, code, status):
    script = f"""
        import explog
        log = explog.ModelTrainerLog("e", None, filename="e.log")
        log.log(1, 1, dict(b=1)), log.log(2, 2, dict(a=1))
        {ending}
    """
    python(write("t.py", script), status=code)
    assert [end["status"] for end in events(LOG, "end")] == [status]
    assert len(frame()) == 2


def test_a_row_logged_after_close_is_kept():
    with new_log() as log:
        log.log(1, 1, {"i": 1})
    log.log(2, 2, {"i": 2})
    assert column("i") == [1, 2]


def test_without_a_log_the_functions_do_nothing():
    explog.log({"a": 1}, b=2)
    explog.config({"lr": 1})
    explog.step()
    with explog.timer("augment"):
        pass
    assert os.listdir() == []


def test_values_join_the_step_of_the_open_log():
    with new_log() as log:
        log.log(8, 5)
        explog.log({"a": 1}, b=2)
        assert (column(fmt.STEP), values()[1]) == ([5, 5], {"a": 1, "b": 2})
        assert fmt.TIME not in rows(LOG)[1]
    explog.log(late=1)
    assert len(rows(LOG)) == 2


def test_where_nothing_else_makes_steps_each_call_is_one():
    for _ in range(2):
        with new_log(append=True):
            explog.log(a=1)
            explog.log(a=2)
    assert column(fmt.STEP) == [1, 2, 3, 4]


def test_the_functions_act_on_the_newest_open_log():
    with new_log():
        with new_log("inner.log"):
            explog.log(a=1)
        explog.log(a=2)
    assert (column("a", "inner.log"), column("a")) == ([1], [2])


def test_timers_share_out_the_row_to_the_innermost(clock):
    @explog.timer("augment")
    def augment():
        clock(2)

    with new_log() as log:
        with explog.timer("data"):
            clock(1)
            augment()
        clock(4)
        log.log(8, 1)
        clock(1)
        log.log(16, 2)
    assert values() == [{"time_data": 1, "phase/augment": 2, "time_other": 4}, {}]


def test_config_adds_to_the_arguments_once():
    sink = Memory()
    with new_log(sinks=[sink]):
        explog.config({"seed": 1}, depth=2)
        explog.config(seed=1)
    assert events(LOG, "args") == [{"args": {"seed": 1, "depth": 2}}]
    assert (sink.args["lr"], sink.args["seed"]) == (0.1, 1)


def test_memory_stays_flat():
    def train(steps):
        for step in steps:
            with explog.timer("data"):
                explog.log(note=f"text {step}", bad=math.nan)
            log.log(step, step, {"loss": step / 7})

    with new_log() as log:
        train(range(100))
        tracemalloc.start()
        train(range(100, 3100))
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert grown < 20_000


def test_logging_imports_no_heavy_library():
    script = """
        import sys, explog
        assert not [name for name in sys.modules if name.startswith("explog.")]
        with explog.ModelTrainerLog("e", {}) as log, explog.timer("data"):
            log.log(1, 1, {"b": 1}), explog.log(a=object()), explog.config(lr=1)
        print(*sys.modules)
    """
    heavy = {"torch", "wandb", "tensorboard", "rich", "click", "pandas", "polars", "numpy"}
    assert heavy.isdisjoint(python(write("t.py", script)).stdout.split())


def test_the_sample_learns_and_times_its_phases():
    python(SAMPLES / "manual_logging.py")
    table = frame(next(Path().glob("manual_*.log")))
    assert table["val_loss"].min() < table["loss"][0] / 10
    assert table["time_forward"].count() == table["loss"].count()


def test_a_column_with_a_line_end_keeps_its_name_when_read():
    with explog.ModelTrainerLog("e", {}, filename="e.log") as log:
        log.log(4, 1, {"a,b\n": 0.5, "text": "1_0"})
    frame = explog.read("e.log").frame
    assert (frame["a,b\n"][0], frame["text"][0]) == (0.5, "1_0")


def test_a_timed_generator_still_takes_values_and_errors_and_returns():
    @explog.timer("load")
    def echo():
        try:
            yield (yield "first")
        except KeyError:
            return "caught"

    items = echo()
    assert (next(items), items.send("second")) == ("first", "second")
    with pytest.raises(StopIteration, match="caught"):
        items.throw(KeyError())


def test_a_timer_on_a_generator_times_each_item(clock):
    @explog.timer("data")
    def batches():
        for batch in "ab":
            clock(2)
            yield batch

    with explog.ModelTrainerLog("", {}) as log:
        for step, _ in enumerate(batches(), 1):
            clock(1)
            log.log(step, step)
    assert Path(log.filename).parent == Path.cwd()
    assert [(row["time_data"], row["time_other"]) for row in rows(log.filename)] == [(2, 1)] * 2


def test_a_disk_that_stays_full_to_the_end_costs_rows_and_nothing_else():
    script = """
        import explog, resource, signal, time
        from explog.logging_core.log import disk as log_disk
        log_disk.SYNC_INTERVAL = 0.01
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with explog.ModelTrainerLog("e", {}, filename="e.log") as log:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
            for step in range(100):
                log.log(step, step)
                time.sleep(0.002)
    """
    stderr = python(write("t.py", script)).stderr
    assert [line.split()[0] for line in stderr.splitlines()] == ["explog:"] * 2
    assert f"up to {100 - len(rows('e.log'))} rows are lost" in stderr


def test_a_model_that_holds_a_log_can_be_copied_and_pickled():
    later = "import pickle; pickle.load(open('model.pkl', 'rb'))['log'].log({0}, {0})"
    with explog.ModelTrainerLog("e", {}, filename="e.log") as log:
        model = {"log": log, "timer": explog.timer("augment")}
        with model["timer"]:
            copy.deepcopy(model)["log"].log(1, 1)
            Path("model.pkl").write_bytes(pickle.dumps(model))
        pickle.loads(Path("model.pkl").read_bytes())["log"].log(2, 2)
        python("-c", later.format(3))
        log.log(4, 4)
    explog.ModelTrainerLog("other", {}, filename="e.log").close()
    python("-c", later.format(5))
    found = rows(f"{log.experiment_id}.log")
    assert [row["cumulative_batch_count"] for row in found] == [1, 2, 3, 4, 5]
    assert [row.get("input_count") for row in found] == [1, 1, None, 2, None]
    assert (len(events(f"{log.experiment_id}.log", "end")), rows("e.log")) == (1, [])
