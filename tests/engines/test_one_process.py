import os
import time
from collections import OrderedDict, defaultdict, namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import explog
from explog import AMPEngine, DeviceEngine, DistributedDataParallelEngine, IEngine
from explog.logging_core.errors import UsageError
from support import rows

CPU = DeviceEngine("cpu")


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def linear():
    return nn.Linear(2, 1)


def step(engine, model, optimizer, value=1.0):
    with engine.autocast():
        loss = model(torch.full((1, 2), value)).sum()
    engine.zero_grad(loss, model, optimizer)
    engine.backward_loss(loss, model, optimizer)
    engine.optimizer_step(loss, model, optimizer)
    return loss


def test_one_process_is_the_master_of_a_world_of_one():
    assert (CPU.device.type, CPU.rank, CPU.world_size, CPU.backend) == ("cpu", -1, 1, None)
    assert (CPU.is_ddp, CPU.is_master_process, CPU.is_worker_process) == (False, True, False)
    assert CPU.spawn(lambda a, b: a - b, 3, b=1) == 2
    assert CPU.ddp_sync_run(lambda: "ran") == "ran"
    tensor = torch.ones(2)
    assert CPU.sync_tensor(tensor, "sum") is CPU.sync_tensor(tensor, "mean") is tensor
    assert CPU.sync_tensor(tensor, "all") == [tensor]
    metrics = {"a": torch.tensor(0.5), "b": np.float32(2), "c": "text", "d": None}
    assert CPU.sync_metrics(metrics) == {"a": 0.5, "b": 2.0, "c": "text", "d": None}
    with pytest.raises(TypeError, match="device"):
        IEngine()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: DeviceEngine("gpu"), "'gpu' is no device"),
        (lambda: DeviceEngine("cuda:99"), "there is no cuda:99"),
        (lambda: DeviceEngine(99), "there is no cuda:99"),
        (lambda: DeviceEngine("xla"), "there is no xla"),
        (lambda: AMPEngine("cpu", dtype="bf16"), "torch.bfloat16, not 'bf16'"),
        (lambda: CPU.sync_tensor(torch.ones(1), "max"), "no mode 'max'; use 'sum'"),
        (lambda: DistributedDataParallelEngine(backend="glue"), "'gloo' or 'nccl'"),
        (lambda: DistributedDataParallelEngine(world_size=0), "1 or more"),
        (lambda: DistributedDataParallelEngine(backend="gloo", sync_bn=True), "needs GPUs"),
        (lambda: DistributedDataParallelEngine().setup_process(), "engine.spawn"),
        (lambda: DistributedDataParallelEngine().setup_process(2, 2), "no rank 2 among 2"),
        (lambda: DistributedDataParallelEngine().barrier(), "setup_process first"),
        (lambda: DistributedDataParallelEngine().init_components(linear), "setup_process first"),
    ],
)
def test_a_mistake_gets_one_clear_line(mistake, message):
    with pytest.raises(UsageError, match=message) as caught:
        mistake()
    assert "\n" not in str(caught.value)


def test_nccl_is_refused_without_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UsageError, match="use 'gloo'"):
        DistributedDataParallelEngine(process_group_kwargs={"backend": "nccl"})


def test_sync_device_moves_what_is_nested_and_keeps_its_types():
    Pair = namedtuple("Pair", "x name")
    batch = OrderedDict(
        pair=Pair(torch.ones(1), "text"),
        lists=[(np.arange(6).reshape(2, 3)[:, ::-1], None)],
        counts=defaultdict(list, module=linear()),
        words=np.array(["a"]),
        table=np.zeros(2, dtype=[("x", ">f4")]),
        packed=nn.utils.rnn.pack_sequence([torch.ones(2)]),
    )
    moved = DeviceEngine("meta").sync_device(batch)
    assert [type(moved), type(moved["pair"])] == [OrderedDict, Pair]
    assert moved["pair"].x.is_meta and not batch["pair"].x.is_meta
    assert type(moved["lists"][0]) is tuple and moved["lists"][0][0].is_meta
    assert moved["counts"]["module"].weight.is_meta and moved["counts"]["new"] == []
    assert moved["words"] is batch["words"]
    assert moved["table"]["x"].is_meta
    assert moved["packed"].data.is_meta and not moved["packed"].batch_sizes.is_meta
    assert CPU.sync_device(batch["lists"])[0][0].tolist() == [[2, 1, 0], [5, 4, 3]]


def test_factories_are_optional_and_get_an_argument_if_they_take_one():
    assert CPU.init_components() == (None, None, None, None)
    model = linear()
    for optimizer_fn in [
        sgd,
        lambda net: sgd(net),
        lambda *, model: sgd(model),
        lambda: sgd(model),
        lambda lr=0.1: torch.optim.SGD(model.parameters(), lr=lr),
        partial(torch.optim.SGD, lr=0.1),
    ]:
        scheduler_fn = partial(torch.optim.lr_scheduler.StepLR, step_size=1)
        _, _, optimizer, scheduler = CPU.init_components(
            lambda: model, None, optimizer_fn, scheduler_fn
        )
        assert optimizer.param_groups[0]["params"][0] is model.weight
        assert scheduler.optimizer is optimizer


def test_zero_grad_reaches_weights_outside_the_model():
    model, temperature = linear(), nn.Parameter(torch.ones(1))
    (model(torch.ones(2)) * temperature).backward()
    CPU.zero_grad(None, model, torch.optim.SGD([temperature], lr=0.1))
    assert model.weight.grad is None and temperature.grad is None


def test_amp_on_a_cpu_computes_in_bfloat16():
    engine = AMPEngine("cpu")
    model, _, optimizer, _ = engine.init_components(linear, optimizer_fn=sgd)
    assert step(engine, model, optimizer).dtype == torch.bfloat16
    assert model.weight.dtype == torch.float32


def test_float16_skips_an_overflow_and_resumes_its_scale():
    engine, resumed = (AMPEngine("cpu", {"init_scale": 8.0}, dtype=torch.float16) for _ in "ab")
    model, _, optimizer, _ = engine.init_components(linear, optimizer_fn=sgd)
    before = model.weight.detach().clone()
    step(engine, model, optimizer, value=6e4)
    assert torch.equal(model.weight, before)
    step(engine, model, optimizer)
    torch.testing.assert_close(model.weight, before - 0.1)
    resumed.unpack_checkpoint(engine.pack_checkpoint())
    assert resumed.scaler.get_scale() == 4.0


def test_a_checkpoint_holds_dicts_of_components_without_their_wrappers():
    models = {
        "actor": nn.DataParallel(linear()),
        "critic": torch.compile(linear(), backend="eager"),
    }
    optimizers = {name: sgd(model) for name, model in models.items()}
    packed = CPU.pack_checkpoint(models, nn.functional.mse_loss, optimizers, epoch=3)
    CPU.save_checkpoint(packed, "new/folder/c.pt")
    loaded = CPU.load_checkpoint("new/folder/c.pt")
    assert set(loaded) == {"epoch"} | {
        f"{kind}_{name}_state_dict" for kind in ("model", "optimizer") for name in models
    }
    plain = {"actor": linear(), "critic": linear()}
    CPU.unpack_checkpoint(loaded, plain, nn.MSELoss())
    assert torch.equal(plain["critic"].weight, models["critic"].weight)


def test_a_missing_state_is_named_and_nothing_is_loaded():
    model = linear()
    before = model.weight.detach().clone()
    with pytest.raises(UsageError, match="no optimizer_state_dict, only model_state_dict"):
        CPU.unpack_checkpoint(CPU.pack_checkpoint(linear()), model, optimizer=sgd(model))
    assert torch.equal(model.weight, before)


def test_a_failed_save_leaves_the_old_checkpoint_and_no_draft():
    CPU.save_checkpoint({"epoch": 1}, "c.pt")
    with pytest.raises(TypeError, match="pickle"):
        CPU.save_checkpoint({"epoch": 2, "generator": (x for x in ())}, "c.pt")
    assert os.listdir() == ["c.pt"]
    assert CPU.load_checkpoint("c.pt") == {"epoch": 1}


def test_a_private_checkpoint_stays_private_when_it_is_replaced():
    Path("c.pt").touch(0o600)
    CPU.save_checkpoint({"epoch": 2}, "c.pt")
    assert Path("c.pt").stat().st_mode & 0o777 == 0o600


def test_numpy_scalars_come_back_as_plain_numbers():
    packed = CPU.pack_checkpoint(torch.nn.Linear(1, 1), best=np.mean([0.5]), seen=[(np.int64(3),)])
    CPU.save_checkpoint(packed, "c.pt")
    loaded = CPU.load_checkpoint("c.pt")
    assert (loaded["best"], loaded["seen"]) == (0.5, [(3,)])
    assert loaded["model_state_dict"]._metadata == packed["model_state_dict"]._metadata
    assert type(packed["best"]) is np.float64


def test_objects_are_loaded_only_on_request():
    CPU.save_checkpoint({"data": Path("x")}, "c.pt")
    with pytest.raises(UsageError, match="weights_only=False"):
        CPU.load_checkpoint("c.pt")
    assert CPU.load_checkpoint("c.pt", weights_only=False) == {"data": Path("x")}


def test_calls_are_phases_of_an_open_log(monkeypatch):
    passed, real = [], time.perf_counter_ns

    def now():
        return real() + sum(passed) * 10**9

    monkeypatch.setattr(time, "perf_counter_ns", now)
    monkeypatch.setattr("explog.logging_core.api.model_trainer_log.perf_counter_ns", now)
    monkeypatch.setattr(torch, "save", lambda *args: passed.append(3000))
    model, _, optimizer, _ = CPU.init_components(linear, optimizer_fn=sgd)
    model.weight.register_hook(lambda gradient: passed.append(1000))
    optimizer.register_step_pre_hook(lambda *args: passed.append(2000))
    with explog.ModelTrainerLog("e", {}, filename="e.log") as log:
        step(CPU, model, optimizer)
        CPU.save_checkpoint({}, "c.pt")
        log.log(1, 1)
    (row,) = rows("e.log")
    times = [row[f"time_{phase}"] for phase in ("backward", "optimizer", "checkpoint", "other")]
    assert times == pytest.approx([1000, 2000, 3000, 0], abs=100)


def test_a_compiled_step_does_not_trace_the_timers(recwarn):
    model, _, optimizer, _ = CPU.init_components(linear, optimizer_fn=sgd)
    before = model.weight.detach().clone()
    with explog.ModelTrainerLog("e", {}):
        torch.compile(step, backend="eager")(CPU, model, optimizer)
    torch.testing.assert_close(model.weight, before - 0.1)
    assert not [warning for warning in recwarn if "Dynamo" in str(warning.message)]
