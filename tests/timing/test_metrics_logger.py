import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import explog
from explog import CPUMetric, CUDAMetric, MetricsLogger, TrainerBase
from explog.logging_core.timing import clocks, spans
from support import ROOT, python, rows, write
from support.simulated_device import SimulatedDevice


@pytest.fixture
def gpu(monkeypatch):
    """A simulated GPU, which is not the rank's, and whose host time is the host clock's."""
    gpu = SimulatedDevice(index=2).install(monkeypatch)
    monkeypatch.setattr(clocks, "perf_counter_ns", gpu.now_ns)
    yield gpu
    gpu.finish()
    spans.poll()


def durations(path, name):
    return [row[f"timer/{name}"] for row in rows(path) if f"timer/{name}" in row]


def time_kernel(logger, gpu, key, seconds):
    logger.record_start("pass", key, "forward", cuda=True)
    gpu.launch(seconds)
    logger.record_end("pass", key)


def test_durations_are_seconds_under_type_and_name(gpu):
    logger = MetricsLogger()
    for key, name, seconds in [(1, "read", 0.5), (2, "write", 2.0), (3, "read", 0.25)]:
        logger.record_start("io", key, name, False)
        gpu.pass_time(seconds)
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


def test_queued_kernels_are_timed_and_only_reading_waits(gpu):
    logger = MetricsLogger(rank=0)
    time_kernel(logger, gpu, 1, 0.02)
    time_kernel(logger, gpu, 2, 0.03)
    assert gpu.now() == 0
    assert isinstance(logger.get_metrics()["pass"][1], CUDAMetric)
    with gpu.allowing_waits():
        assert logger.get_processed_metrics() == {"pass,forward": pytest.approx([0.02, 0.03])}


def test_gpu_durations_reach_the_log_without_a_wait(gpu):
    logger = MetricsLogger(rank=0)
    with explog.ModelTrainerLog("e", {}, filename="e.log") as log:
        for step in range(1, 51):
            time_kernel(logger, gpu, step, step / 1000)
            logger.clear_metrics()
            log.log(step, step)
            gpu.finish()
        assert durations("e.log", "forward") == pytest.approx([s / 1000 for s in range(1, 50)])
    assert gpu.events_made <= 4


def test_a_later_log_gets_no_earlier_duration(gpu):
    logger = MetricsLogger(rank=0)
    time_kernel(logger, gpu, 1, 0.02)
    with explog.ModelTrainerLog("e", {}, filename="e.log"), gpu.allowing_waits():
        time_kernel(logger, gpu, 2, 0.03)
        logger.get_processed_metrics()
    assert durations("e.log", "forward") == pytest.approx([0.03])


def test_the_last_gpu_durations_reach_the_log_at_exit():
    script = """
        import pytest, explog
        from support.simulated_device import SimulatedDevice

        gpu = SimulatedDevice().install(pytest.MonkeyPatch())
        logger = explog.MetricsLogger(0)
        for key in range(2):
            logger.record_start("pass", key, "forward", True)
            gpu.launch(0.5)
            logger.record_end("pass", key)
            if key == 0:
                explog.ModelTrainerLog("e", {}, filename="e.log")
        (waits := gpu.allowing_waits()).__enter__()
    """
    python(write("t.py", script), env={"PYTHONPATH": str(ROOT / "tests")})
    assert durations("e.log", "forward") == [0.5]


def test_a_timer_inside_graph_capture_is_left_out(gpu):
    logger = MetricsLogger(rank=0)
    time_kernel(logger, gpu, 1, 0.02)
    with gpu.capturing_graph():
        time_kernel(logger, gpu, 2, 0.0)
    gpu.finish()
    with gpu.allowing_waits():
        assert logger.get_processed_metrics() == {"pass,forward": pytest.approx([0.02])}
        with pytest.raises(RuntimeError, match="graph capture"):
            logger.get_metrics()["pass"][2].elapsed_time()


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
    def __init__(self, gpu):
        super().__init__(rank=0)
        self.gpu = gpu

    def train(self):
        self.record_batch_start("0,0")
        self.record_forward_start("0,0")
        self.gpu.launch(0.01)
        self.record_forward_end("0,0")
        self.record_backward_start("0,0")
        self.gpu.launch(0.02)
        self.record_backward_end("0,0")
        self.record_start("hook", "0,0", "all_reduce")
        self.gpu.launch(0.04)
        self.record_end("hook", "0,0")
        self.record_batch_end("0,0")

    @TrainerBase.methodmetric("descend", cuda=False)
    def descend(self, depth, *, then):
        """Go down."""
        self.gpu.pass_time(1.0)
        return self.descend(depth - 1, then=then) if depth else then()


def test_a_trainer_must_define_train():
    with pytest.raises(TypeError, match="train"):
        TrainerBase(0)


def test_a_trainer_times_its_batches_and_passes(gpu):
    trainer = Trainer(gpu)
    with explog.ModelTrainerLog("e", {}, filename="e.log"):
        trainer.train()
        with gpu.allowing_waits():
            assert trainer.get_metrics() == {
                "batch_level_metric,batch_all": pytest.approx([0.07]),
                "forward_metric,forward_pass": pytest.approx([0.01]),
                "backward_metric,backward": pytest.approx([0.02]),
                "hook,all_reduce": pytest.approx([0.04]),
            }
    assert durations("e.log", "batch_all") == pytest.approx([0.07])
    trainer.clear_metrics()
    assert trainer.get_metrics() == {}


def test_methodmetric_handles_keywords_recursion_and_exceptions(gpu):
    trainer = Trainer(gpu)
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
