"""Six steps of eight samples on each rank, under whichever launcher starts it."""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset


def batches(rank):
    return DataLoader(TensorDataset(torch.full((48, 4), rank + 1.0)), 8)


def train(rank, options):
    model = torch.nn.Linear(4, 1)
    if options.way == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, (x,) in enumerate(batches(rank), 1):
        optimizer.zero_grad()
        loss = 0 * model(x).sum() + x.mean()  # It is the rank's number, from 1.
        first_attempt = os.getenv("TORCHELASTIC_RESTART_COUNT") == "0"
        if (rank, step) == (1, options.dies_at) and first_attempt:
            time.sleep(2)  # The supervisor orders the ends of the ranks that it has seen alive.
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
    dist.barrier()
    del model  # If it outlives the group, torch may hang as it frees gloo's threads.
    dist.destroy_process_group()


def spawned(rank, options):
    dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
    train(rank, options)


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return 0 * self.layer(batch[0]).sum() + batch[0].mean()

        def train_dataloader(self):
            return batches(self.global_rank)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = {"max_epochs": 1, "logger": False, "use_distributed_sampler": False}
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options).fit(Module())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--way", default="launcher")
    parser.add_argument("--dies-at", type=int)
    options = parser.parse_args()
    if options.way == "spawn":
        torch.multiprocessing.spawn(spawned, (options,), nprocs=2)
    elif options.way == "lightning":
        with_lightning()
    else:
        # Each attempt has keys of its own in the launcher's store.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.getenv("TORCHELASTIC_RESTART_COUNT", ""), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        train(rank, options)
