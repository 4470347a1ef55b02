"""A script cannot notice the patches, and a block of `explog.capture` leaves none behind."""

import re
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from explog.logging_core.hooks import table
from support import ROOT, column, events, explog, python, summary, write


def targets():
    """Return each `module:function` of the table."""
    parts = [part for name, part in vars(table).items() if name.startswith("of_")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("explog.logging_core.dynamo.shield", lambda hook: hook)
        return [target for part in parts for rows in part(MagicMock()).values() for target in rows]


def test_the_manual_lists_what_is_wrapped():
    page = (ROOT / "docs/patches.md").read_text()
    listed = re.findall(r"`([\w.]+)`", "".join(re.findall(r"(?m)^\|.*", page)))
    assert set(listed) == {target.partition(":")[2] for target in targets()}


BLOCK = """
import functools, importlib, inspect, os, pickle, sys, tempfile, threading
from concurrent.futures import ThreadPoolExecutor
from os import rename
from shutil import copyfile
import explog, torch, torch._dynamo
from torch import save
from torch.nn.utils import clip_grad_norm_

def train(steps=5):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(torch.ones(2 * steps, 4), 2):
        optimizer.zero_grad()
        model(x).sum().backward()
        clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return model

def functions():
    for module, name in (target.split(":") for target in sys.argv[1:]):
        if module in sys.modules:
            yield name, functools.reduce(getattr, name.split("."), sys.modules[module])

def state():
    parts = ("__code__", "__kwdefaults__", "__wrapped__")
    found = [(f, *(getattr(f, part, None) for part in parts)) for _, f in functions()]
    modules = torch.nn.modules.module, os, torch, sys.stdout
    return found, [sorted(vars(each)) for each in modules], list(sys.meta_path), dict(os.environ)

def signature(function):
    return str(inspect.signature(function)) if inspect.isfunction(function) else None

train()
before, signatures = state(), {name: signature(f) for name, f in functions()}
with explog.capture("e"):
    model = train()
    save(model.state_dict(), "first.pt")
    descriptor, draft = tempfile.mkstemp(dir=".")
    with os.fdopen(descriptor, "wb") as file:
        save(model, file)
    os.replace(draft, "last.pt")
    copyfile("last.pt", "best.pt")
    for name, function in [*functions(), ("rename", rename), ("copyfile", copyfile)]:
        assert pickle.loads(pickle.dumps(function)) is function, name
        assert signature(function) == signatures[name], name
    assert os.rename in os.supports_dir_fd
    assert type("Holder", (), {"open": open})().open(__file__).close() is None
assert state() == before

both = threading.Barrier(2)
def trial(name):
    both.wait()
    with explog.capture(name):
        train()
for _ in range(2):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(trial, ["a", "b"]))
assert state() == before
train()
"""


def test_a_block_sees_earlier_imports_keeps_functions_picklable_and_leaves_nothing():
    python(write("t.py", BLOCK), *targets())
    assert column("e.log", "grad_norm") == [pytest.approx(20**0.5)] * 5
    saved = {Path(each["path"]).name: each["step"] for each in events("e.log", "checkpoint")}
    assert {"first.pt": 5, "last.pt": 5, "best.pt": 5}.items() <= saved.items()


def test_inference_with_gradients_keeps_nothing():
    source = """
        import gc, tracemalloc, torch
        model, loader = torch.nn.Linear(3, 1), torch.utils.data.DataLoader(torch.ones(8, 3), 4)
        tracemalloc.start()
        for _ in range(2):
            for _ in range(2050):
                model(next(iter(loader)))
            gc.collect()
            print(tracemalloc.get_traced_memory()[0])
    """
    first, second = map(int, explog("run", write("t.py", source)).stdout.split())
    assert second - first < 50_000


@pytest.mark.parametrize("kind", ["classmethod", "staticmethod"])
def test_a_stand_in_for_stdout_may_write_without_an_instance(kind):
    source = f"""
        import sys, explog
        class Output:
            write = {kind}(lambda *args: sys.__stdout__.write(args[-1]) if len(args) < 3 else 1 / 0)
            flush = sys.__stdout__.flush
        sys.stdout = Output()
        for step in (1, 2):
            explog.step()
            print(f"loss: 0.{{step}}")
    """
    assert explog("run", "--name=e", write("t.py", source)).stdout == "loss: 0.1\nloss: 0.2\n"
    assert summary("e.log")["metrics"]["printed/loss"]["count"] == 2


def test_the_method_that_writes_to_stdout_still_pickles():
    source = """
        import sys, cloudpickle, explog
        explog.step()
        cloudpickle.loads(cloudpickle.dumps(sys.stdout.write))("loss: 0.5\\n")
    """
    assert explog("run", write("t.py", source)).stdout == "loss: 0.5\n"
