import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import explog
from explog import CPUMetric, MetricsLogger, TrainerBase
from explog.logging_core.timing import clocks
from support import python, rows, write


class Time:
    """Stands for the host's clock, and moves only when told to."""

    nanoseconds = 0

    def pass_time(self, seconds):
        self.nanoseconds += round(seconds * 1e9)


@pytest.fixture
def host(monkeypatch):
    host = Time()
    monkeypatch.setattr(clocks, "perf_counter_ns", lambda: host.nanoseconds)
    return host


def durations(path, name):
    return [row[f"timer/{name}"] for row in rows(path) if f"timer/{name}" in row]


def test_durations_are_seconds_under_type_and_name(host):
    logger = MetricsLogger()
    for key, name, seconds in [(1, "read", 0.5), (2, "write", 2.0), (3, "read", 0.25)]:
        logger.record_start("io", key, name, False)
        host.pass_time(seconds)
        logger.record_end("io", key)
    logger.record_start("io", 4, "unfinished", False)
    assert logger.get_processed_metrics() == {"io,read": [0.5, 0.25], "io,write": [2.0]}
    assert pickle.loads(pickle.dumps(logger.get_metrics()))["io"][2].elapsed_time() == 2.0

    ended, running = logger.get_metrics()["io"][2], logger.get_metrics()["io"][4]
    assert isinstance(ended, CPUMetric)
    assert (ended.get_name(), ended.elapsed_time()) == ("write", 2.0)
    assert ended.get_end() is not None
    assert running.get_end() is None
    with pytest.raises(RuntimeError, match="has not ended"):
        running.elapsed_time()
    logger.clear_metrics()
    assert logger.get_metrics() == logger.get_processed_metrics() == {}


def test_misuse_raises_and_spoils_nothing():
    logger = MetricsLogger()
    logger.record_start("a", 1, "first", False)
    with pytest.raises(RuntimeError, match="already exists"):
        logger.record_start("a", 1, "second", False)
    for type, key in [("a", 2), ("b", 1)]:
        with pytest.raises(RuntimeError, match="not found"):
            logger.record_end(type, key)
    with pytest.raises(RuntimeError, match="rank is required"):
        logger.record_start("c", 1, "gpu", True)
    logger.record_end("a", 1)
    with pytest.raises(RuntimeError, match=r"end for .* already exists"):
        logger.record_end("a", 1)
    assert list(logger.get_metrics()) == ["a"]
    assert list(logger.get_processed_metrics()) == ["a,first"]


def test_threads_share_a_logger_and_a_log():
    logger = MetricsLogger()

    def work(key):
        logger.record_start("rpc", key, "call", False)
        logger.record_end("rpc", key)

    with explog.ModelTrainerLog("e", {}, filename="e.log"), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(400)))
    assert sorted(durations("e.log", "call")) == sorted(logger.get_processed_metrics()["rpc,call"])
    assert len(durations("e.log", "call")) == 400


def test_the_timers_need_no_torch_and_use_the_host_without_a_gpu():
    script = """
        import sys, explog

        logger = explog.MetricsLogger(rank=0)
        logger.record_start("a", 1, "b", cuda=True)
        logger.record_end("a", 1)
        assert logger.get_metrics()["a"][1].clock.name == "host"
        assert logger.get_processed_metrics()["a,b"][0] >= 0
        explog.TrainerBase, explog.TimerMetric().on_end({})
        assert not {"torch", "torchbearer", "numpy"} & set(sys.modules)
    """
    python(write("t.py", script))


class Trainer(TrainerBase):
    def __init__(self, host):
        super().__init__(rank=0)
        self.host = host

    def train(self):
        pass

    @TrainerBase.methodmetric("descend", cuda=False)
    def descend(self, depth, *, then):
        """Go down."""
        self.host.pass_time(1.0)
        return self.descend(depth - 1, then=then) if depth else then()


def test_a_trainer_must_define_train():
    with pytest.raises(TypeError, match="train"):
        TrainerBase(0)


def test_methodmetric_handles_keywords_recursion_and_exceptions(host):
    trainer = Trainer(host)
    assert trainer.descend(depth=2, then=lambda: "bottom") == "bottom"
    with pytest.raises(ZeroDivisionError):
        trainer.descend(0, then=lambda: 1 / 0)
    assert trainer.get_metrics() == {"method_metric,descend": [3.0, 2.0, 1.0, 1.0]}
    assert trainer.descend.__doc__ == "Go down."
    trainer.descend(1, then=trainer.clear_metrics)
    assert trainer.get_metrics() == {}


def test_methodmetric_without_a_name_is_refused():
    with pytest.raises(explog.ExplogError, match="needs a name"):
        TrainerBase.methodmetric(lambda self: None)


def test_timers_of_two_types_with_one_name_are_logged_apart(host):
    logger = MetricsLogger()
    with explog.ModelTrainerLog("e", {}, filename="e.log"):
        for kind, seconds in [("disk", 1), ("network", 5), ("disk", 2)]:
            logger.record_start(kind, 0, "read", False)
            host.pass_time(seconds)
            logger.record_end(kind, 0)
            logger.clear_metrics()
    assert (durations("e.log", "read"), durations("e.log", "network/read")) == ([1, 2], [5])
