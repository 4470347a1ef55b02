"""Devices that the host's clock times. A tensor subclass stands in for each, as none is at hand."""

import pytest

from support import column, explog, rows, summary, write
from support.cases import logs_of_cases

SCRIPT = """
import types, torch
from support import clock
from support.cases import run_cases

def train(kind):
    class OnDevice(torch.Tensor):
        is_cpu, is_mps = False, kind == "mps"
        device = types.SimpleNamespace(type=kind)

        def __float__(self):
            print("waited", file=waits, flush=True)
            return super().__float__()

        def item(self):
            return float(self)

    waits = open(f"{kind}.txt", "w")
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(torch.ones(256, 4), 8):
        torch.autograd._engine_run_backward(
            (model(x).sum().as_subclass(OnDevice),), (torch.ones(()),), False, False, (),
            allow_unreachable=True, accumulate_grad=True,
        )
        optimizer.step()
        optimizer.zero_grad()
        clock.spend(300)  # On a CPU, this would be a finding.

run_cases({f"case_{kind}": lambda kind=kind: train(kind) for kind in ("mps", "xla")})
"""


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    return logs_of_cases(write(folder / "t.py", SCRIPT), folder)


@pytest.mark.parametrize(("device", "reads"), [("mps", 2), ("xla", 0)])
def test_the_loss_is_rarely_read_and_no_finding_rests_on_host_times(logs, device, reads):
    log = logs[device]
    assert log.with_name(f"{device}.txt").read_text().count("waited") == reads
    assert sum(loss is not None for loss in column(log, "loss")) == reads
    found = summary(log)
    assert (found["steps"], found["inputs"], found["findings"]) == (32, 256, [])
    assert f"while the {device} device runs behind" in found["notes"][0]


PAUSING = """
import threading, time, types, torch
from pathlib import Path
from torch.utils.tensorboard import SummaryWriter

class OnMps(torch.Tensor):
    is_cpu, is_mps = False, True
    device = types.SimpleNamespace(type="mps")

    @classmethod
    def __torch_function__(cls, function, *rest, **more):
        if threading.current_thread() is not threading.main_thread():
            print("another thread called", function.__name__)
        return super().__torch_function__(function, *rest, **more)

class Model(torch.nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids).sum().as_subclass(OnMps)

def on_mps(values):
    return torch.tensor(values).as_subclass(OnMps)

model, writer = Model(2, 1, _weight=torch.ones(2, 1)), SummaryWriter("board")
optimizer = torch.optim.SGD(model.parameters(), on_mps(0.0), foreach=False)
torch.nn.utils.clip_grad._clip_grads_with_norm_ = lambda *arguments: None
torch.nn.utils.clip_grad._get_total_norm = lambda *arguments: on_mps(5.0)
for step, ids in enumerate(torch.utils.data.DataLoader(torch.ones(18, 4).long()), 1):
    torch.autograd._engine_run_backward(
        (model(ids, attention_mask=on_mps([[1, 1, 1, 0]])),), (torch.ones(()),), False, False, (),
        allow_unreachable=True, accumulate_grad=True,
    )
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    writer.add_scalar("score", on_mps(float(step)))
    if step == 18:  # Step 17 has ended, and only a thread of explog's can write it now.
        while sum(line[0].isdigit() for line in Path("e.log").read_text().splitlines()) < 17:
            time.sleep(0.05)
"""


def test_only_the_scripts_own_thread_touches_a_tensor_on_mps():
    assert "another thread" not in explog("run", write("t.py", PAUSING), "--name=e").stdout
    steps = rows("e.log")
    assert [steps[16].get(key) for key in ("loss", "grad_norm", "lr", "token_count")] == [
        4,
        5,
        0,
        3,
    ]
    assert column("e.log", "logged/score") == list(range(1, 19))
