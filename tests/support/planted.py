"""Trains once for each `FAULT:STEPS` on the command line, with that fault planted.

Each training is a forked child, so torch is imported once. `loader@1` strikes rank 1 of two.
Times are milliseconds of the injected clock, so the machine's speed is in no row.
"""

import multiprocessing
import os
import sys
import time

import torch
import torch._dynamo  # Or each child's optimizer would import it.
from torch import nn
from torch.utils.data import DataLoader, Dataset

from support import clock

DELAY, WORK = 200, 100
# Python's own overhead, which is most of a tiny model's step.
OVERHEAD, TINY_WORK = 1, 0.1
FORKING = multiprocessing.get_context("fork")
ARRIVALS, MEETING = FORKING.RawArray("d", 2), FORKING.Barrier(2)

fault, rank, spent = None, 0, 0


def spend(milliseconds):
    global spent
    spent += milliseconds
    clock.spend(milliseconds)


def plant(name, milliseconds=DELAY):
    if fault in (name, f"{name}@{rank}"):
        spend(milliseconds)


def wait_for_other_ranks():
    if "@" in fault:
        ARRIVALS[rank] = spent
        MEETING.wait()
        spend(max(ARRIVALS) - spent)
        MEETING.wait()


class Lines(Dataset):
    def __init__(self, batches):
        self.inputs = torch.randn(batches * 8, 4)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        if index % 8 == 0:
            spend(OVERHEAD)
            plant("loader")
        return self.inputs[index], self.inputs[index].sum(0, keepdim=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def forward(self, inputs):
        if self.training:
            wait_for_other_ranks()  # As DDP does here, to send the buffers.
        spend(TINY_WORK if fault in ("tiny", "get_batch") else WORK)
        return self.layers(inputs)


class State:
    def __reduce__(self):
        plant("checkpoint", 5 * DELAY)
        return dict, ()


def get_batch(batch):
    if fault == "get_batch":
        # Stacks are sampled by the real clock. A slow machine only makes this take longer.
        time.sleep(0.04)  # the slow line
        clock.catch_up()
    return batch


def train(own_rank, ranks, steps):
    global rank
    rank = own_rank
    torch.manual_seed(rank)
    model = Model()
    if ranks > 1:
        store = f"file://{os.path.abspath(fault)}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    kept, loss = [], 0
    for step, batch in enumerate(DataLoader(Lines(steps), batch_size=8), 1):
        inputs, targets = get_batch(batch)
        if step > steps // 2:
            plant("slowdown", 5 * DELAY)
            if fault == "diverge":  # Climb for a while, and stop short of an overflow.
                optimizer.param_groups[0]["lr"] = -0.02 if loss < 1000 else 0
            if fault == "nan":
                inputs = inputs * float("nan")
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        spend(OVERHEAD)
        plant("body")
        if fault == "leak":
            kept.append(torch.ones(250_000))
            time.sleep(0.02)  # Memory is read once in a real second.
        if step % 10 == 0:
            model.eval()
            with torch.no_grad():
                for _ in range(20 if fault == "eval" else 1):
                    model(inputs)
            model.train()
            torch.save([model.state_dict(), State()], f"model{rank}.pt")
    del model  # If it outlives the group, torch may hang as it frees gloo's threads.
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    for word in sys.argv[1:]:
        fault, steps = word.split(":")
        ranks = 2 if "@" in fault else 1
        torch.multiprocessing.start_processes(
            train, (ranks, int(steps)), ranks, start_method="fork"
        )
