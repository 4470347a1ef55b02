"""Ranks that train on the same samples count them once."""

from pathlib import Path

import pytest

from support import explog, summary, write

SCRIPT = """
import sys, torch, torch.distributed as distributed, torch.multiprocessing
import torch._dynamo  # Or each child's optimizer would import it.
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

def train(rank, way):
    distributed.init_process_group("gloo", f"file://{sys.argv[1]}/{way}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=None if "unnamed" in way else (way,))
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4))
    if way == "unnamed tp":
        parallelize_module(model[1], mesh, ColwiseParallel())
    elif way == "unnamed fsdp":
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for ids in torch.utils.data.DataLoader(torch.ones(24, 5, dtype=torch.long), 8):
        model(ids).sum().backward()
        optimizer.step()

for way in sys.argv[2:]:
    torch.multiprocessing.start_processes(train, [way], 2, start_method="fork")
"""
TOTALS = {
    "dp": (48, 240),
    "pp": (24, 120),
    "cp": (24, 240),
    "unnamed tp": (24, 120),
    "unnamed fsdp": (48, 240),
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    explog("run", "--name=e", write(folder / "t.py", SCRIPT), folder, *TOTALS, cwd=folder)
    names = ["e.log", *(f"e-{number}.log" for number in range(2, len(TOTALS) + 1))]
    return {way: folder / name for way, name in zip(TOTALS, names, strict=True)}


@pytest.mark.parametrize("way", TOTALS)
def test_totals(logs, way):
    found = summary(logs[way])
    notes = [note for note in found["notes"] if "waited for a free CPU" not in note]
    assert (found["steps"], found["world_size"], notes) == (3, 2, [])
    assert (found["inputs"], found["tokens"]) == TOTALS[way]


def test_a_profile_counts_the_flops_of_the_ranks_own_shard():
    script = write("t.py", SCRIPT.replace("ones(24,", "ones(160,"))
    explog("run", "--profile", "--name=e", script, Path.cwd(), "unnamed tp")
    # 40 tokens go through half of a 4 by 4 matrix, once forward and twice backward.
    assert summary("e.log")["profile"]["flops_per_step"] == 3 * 2 * 40 * 4 * 2
