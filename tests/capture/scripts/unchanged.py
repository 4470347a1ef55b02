"""Does with torch what instrumentation tends to break, and prints all that could differ."""

import copy
import hashlib
import io
import os
import pickle
import sys
import time
import traceback
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from explog import timer

PAUSES = {"data": 0.010, "forward": 0.020, "backward": 0.030, "optimizer": 0.005, "other": 0.035}


class Slow(TensorDataset):
    def __getitem__(self, index):
        time.sleep(PAUSES["data"] / 2)
        return super().__getitem__(index)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))

    def forward(self, x):
        time.sleep(PAUSES["forward"])
        y = self.layers(x)
        y.register_hook(lambda _: time.sleep(PAUSES["backward"]))
        return y


def digest(model):
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters()))


def train_with_pauses():
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_post_hook(lambda *_: time.sleep(PAUSES["optimizer"]))
    for (x,) in DataLoader(Slow(torch.randn(20, 4)), batch_size=2, shuffle=True):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        time.sleep(PAUSES["other"])
    print("weights", digest(model).hexdigest(), torch.rand(1).item())
    torch.save({"model": model.layers, "optimizer": optimizer}, sys.argv[1])
    print("pickled", len(pickle.dumps(model)), digest(copy.deepcopy(model)).hexdigest())


def train_with_spawned_workers():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for (x,) in DataLoader(TensorDataset(torch.randn(8, 4)), batch_size=4, num_workers=2):
        model(x).sum().backward()
        optimizer.step()
    print("spawned", digest(model).hexdigest())


def model_class(number):
    namespace = {"nn": nn, "timer": timer}
    exec(
        f"""class Model{number}(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)
        def forward(self, x):
            with timer("inside"):
                return self.layer(x).sin() * {number}""",
        namespace,
    )
    return namespace[f"Model{number}"]


def compile_things():
    graphs = []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph

    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x).sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    x = torch.randn(2, 4)
    for number in range(10):
        model = torch.compile(model_class(number)(), backend=backend, fullgraph=True)
        print("compiled", step(model, torch.optim.SGD(model.parameters(), 0.1), x).item())
    model = model_class(10)()
    model.compile(backend=backend)
    print("in place", model(x).sum().item())
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    optimizer, compiled = torch.optim.Adam(model.parameters()), torch.compile(step, backend=backend)
    print("whole step", [compiled(model, optimizer, x).item() for _ in range(3)])
    counters = torch._dynamo.utils.counters
    print("graphs", graphs, dict(counters["frames"]), sum(counters["graph_break"].values()))

    print("exported", len(torch.export.export(model, (x,), strict=True).graph.nodes))
    print("exported", len(torch.export.export(model, (x,)).graph.nodes))
    print("fx", torch.fx.symbolic_trace(model).code)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.script(model), io.BytesIO())
        print("traced", torch.jit.trace(model, x)(x).sum().item())


def fail_inside_torch():
    for attempt in (
        lambda: nn.Sequential(nn.Linear(4, 4))(torch.randn(3)),
        lambda: torch.save(nn.Linear(4, 4), "no such folder/model.pt"),
        lambda: torch.load("no such file"),
        lambda: os.replace("no such file", "another"),
    ):
        try:
            attempt()
        except (RuntimeError, OSError):
            print(traceback.format_exc())


def cause_warnings():
    """torch gives each of these the line of its caller."""
    nn.Softmax()(torch.ones(2, 2))
    torch.optim.SGD([nn.Parameter(torch.ones(1))] * 2, 0.1)
    torch.save(torch.ones(1), "one.pt")
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    torch.load("one.pt")


if __name__ == "__main__":
    torch.multiprocessing.set_start_method("spawn")
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        train_with_pauses()
        train_with_spawned_workers()
        compile_things()
        cause_warnings()
        if sys.version_info >= (3, 11):
            fail_inside_torch()
    print("warnings", [(str(each.message), each.filename, each.lineno) for each in warned])
