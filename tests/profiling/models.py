"""Trainings that `test_profile.py` runs under `explog run --profile`, each in a child."""

import copy
import gc
import json
import time
from pathlib import Path

import torch
import torch._dynamo.testing
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from support.cases import run_cases

torch.set_num_threads(1)


def train(model, x, steps=20, each_step=lambda step: None, call=None):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (call or model)(x).pow(2).mean().backward()
        optimizer.step()
        each_step(step)


def count_and_train(name, model, x):
    """Leave what torch's own counter makes of a step. It sees attention only in its plain form."""
    model, twin = copy.deepcopy(model), model  # The older of the two is the idle one.
    train(model, x)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        train(twin, x, steps=1)
    Path(f"{name}.flops").write_text(json.dumps(counter.get_total_flops()))


class Slow(nn.Module):
    """Sleeps for 30 ms in its backward pass."""

    def forward(self, x):
        x = x * 2
        if x.requires_grad:
            x.register_hook(lambda _: time.sleep(0.03))
        return x


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.Dropout(), nn.Linear(8, 2)))


def case_convolutions():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 5, stride=2, padding=2),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 8, (3, 1), dilation=2, padding="same"),
        nn.ConvTranspose2d(8, 4, 4, stride=2),
        nn.Flatten(2),
        nn.Conv1d(4, 6, 3, stride=3),
        nn.LazyLinear(5),
    )
    with torch.no_grad():
        model(x := torch.randn(2, 3, 15, 17))
    count_and_train("convolutions", model, x)


def case_transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    count_and_train("transformer", nn.TransformerEncoder(layer, 2), torch.randn(3, 7, 16))


def case_slow_backward():
    model = mlp()
    model[1].insert(1, Slow())
    twin = copy.deepcopy(model)

    def evaluate_and_save(step):
        with torch.no_grad():
            model.eval()(torch.ones(500, 4))
        torch.save(model.train(), "model.pt")

    train(model, torch.ones(3, 4), each_step=evaluate_and_save)
    train(twin, torch.ones(3, 4))  # Only a process's first training is profiled.
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert b"explog" not in Path("model.pt").read_bytes()


def case_recomputed():
    model = mlp()
    train(model, torch.ones(3, 4), call=lambda x: checkpoint(model, x, use_reentrant=False))


def case_recomputed_and_compiled():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    call = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager")
    train(model, torch.ones(3, 4, requires_grad=True), call=call)


def case_uncounted():
    model, sparse = mlp(), torch.eye(3).to_sparse()
    train(model, torch.ones(3, 4), call=lambda x: torch.fft.rfft(sparse @ model(x)).abs())


def case_compiled():
    model, counter = mlp(), torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    model[0].register_forward_hook(lambda *_: None)  # With it, torch.compile traces `_call_impl`.
    model[1] = torch.compile(model[1], backend=counter, fullgraph=True)
    head = torch.compile(lambda x: model[0](x), backend=counter, fullgraph=True)
    train(model, torch.ones(3, 4), call=lambda x: model[1](head(x)))
    assert counter.frame_count == 2


def case_scripted_bystander():
    bystander = torch.jit.script(nn.Sequential(nn.ReLU()))
    train(mlp(), bystander(torch.ones(3, 4)))


def case_frozen():
    model = mlp()
    gc.freeze()  # It hides the model from `gc.get_objects`.
    train(model, torch.ones(3, 4))


def own_profiler(first_step):
    profiler = torch.profiler.profile()
    actions = {first_step: profiler.start, first_step + 3: profiler.stop}
    train(mlp(), torch.ones(3, 4), each_step=lambda step: actions.get(step, int)())
    assert sum(event.name == "aten::linear" for event in profiler.events()) == 2 * 3


def case_own_profiler_before():
    own_profiler(9)


def case_own_profiler_during():
    own_profiler(13)


def case_too_short():
    train(mlp(), torch.ones(3, 4), steps=4)


def case_ends_while_profiled():
    train(mlp(), torch.ones(3, 4), steps=13)


def case_two_models_and_workers():
    class Data(list):
        def __getitem__(self, index):
            assert nn.Module._call_impl.__module__ == nn.Module.__module__
            return torch.ones(4)

    models = mlp(), mlp()
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    for _ in range(2):  # The second worker is forked while the profiler runs.
        for x in DataLoader(Data(range(3 * 13)), 3, num_workers=1):
            for model, optimizer in zip(models, optimizers, strict=True):
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()


if __name__ == "__main__":
    run_cases(globals())
