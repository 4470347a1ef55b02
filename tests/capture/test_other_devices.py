"""Devices that the host's clock times. A tensor subclass stands in for each, as none is at hand."""

import pytest

from support import column, summary, write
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
