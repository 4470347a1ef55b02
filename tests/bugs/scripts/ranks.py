"""Two ranks train one model after another, each as a trial with a log of its own."""

import os

import torch
from task import LOADER, TRAIN, Net, X, Y, adam, epoch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import explog


def shards():
    return DataLoader(TRAIN, 4, sampler=DistributedSampler(TRAIN))


def healthy(model, optimizer):
    epoch(model, optimizer, loader=shards())


def bypassed(model, optimizer):
    epoch(model.module, optimizer, loader=shards())


def one_seed(model, optimizer):
    epoch(model, optimizer)


def sliced_after_loading(model, optimizer):
    rank = distributed.get_rank()
    epoch(model, optimizer, loader=((x[rank::2], y[rank::2]) for x, y in LOADER))


def whole_graph(model, optimizer):
    epoch(model, optimizer, loader=[(X, Y.roll(distributed.get_rank()))] * 16)


def local_sgd(model, optimizer):
    with model.no_sync():
        epoch(model, optimizer, loader=shards())


def ensemble(model, optimizer):
    member = Net()
    epoch(member, adam(member, lr=1e-3 * (1 + distributed.get_rank())))


def sharded(loader=None, part=False):
    model, mesh = Net(), init_device_mesh("cpu", (2,))
    for each in [model.body] if part else [model.body, model]:
        fully_shard(each, mesh=mesh)
    epoch(model, adam(model), loader=loader or shards())


def sharded_in_part():
    sharded(part=True)


def sharded_with_one_seed():
    sharded(LOADER)


def sharded_beside_another_group():
    distributed.new_group()
    sharded(LOADER)


def main(rank, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    address = f"file://{os.getcwd()}/store"
    distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    for case in cases:
        explog.config(case=case.__name__)
        model = DistributedDataParallel(Net())
        case(model, adam(model))
    for case in (sharded, sharded_in_part, sharded_with_one_seed, sharded_beside_another_group):
        explog.config(case=case.__name__)
        case()
    del model  # If it outlives the group, torch may hang as it frees gloo's threads.
    distributed.destroy_process_group()


if __name__ == "__main__":
    cases = [healthy, bypassed, one_seed, sliced_after_loading, whole_graph, local_sgd, ensemble]
    torch.multiprocessing.start_processes(main, (cases,), nprocs=2, start_method="fork")
