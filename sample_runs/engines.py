"""One training loop under any engine. It learns to tell two spirals apart.

python engines.py --engine amp
explog run --name spirals engines.py --engine ddp
torchrun --nproc-per-node 2 engines.py --engine ddp
"""

import argparse
import math
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import explog

ENGINES = {
    "device": explog.DeviceEngine,
    "amp": explog.AMPEngine,
    "dp": explog.DataParallelEngine,
    "ddp": explog.DistributedDataParallelEngine,
    "accelerate": lambda: explog.AccelerateEngine(cpu=not torch.cuda.is_available()),
}
POINTS = 1024
GLOBAL_BATCH = 64


def spirals():
    labels = torch.arange(POINTS) % 2
    radius = torch.rand(POINTS) + 0.2
    angle = 5 * radius + math.pi * labels + 0.2 * torch.randn(POINTS)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels)


def network():
    return nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )


def train_epoch(engine, loader, model, criterion, optimizer):
    losses, hits = [], []
    for batch in engine.autocast_loader(loader):
        points, labels = engine.sync_device(batch)
        with engine.autocast():
            scores = model(points)
            loss = criterion(scores, labels)
        engine.zero_grad(loss, model, optimizer)
        engine.backward_loss(loss, model, optimizer)
        engine.optimizer_step(loss, model, optimizer)
        losses.append(loss.detach())
        hits.append(scores.argmax(1) == labels)
    return engine.sync_metrics(
        {"loss": torch.stack(losses).mean(), "accuracy": torch.cat(hits).float().mean()}
    )


def train(engine, args):
    torch.manual_seed(0)
    data = spirals()
    # Together, the ranks see the batches that one process would.
    sampler = DistributedSampler(data, engine.world_size, max(engine.rank, 0))
    loader = DataLoader(data, GLOBAL_BATCH // engine.world_size, sampler=sampler)
    components = model, criterion, optimizer, scheduler = engine.init_components(
        network,
        nn.CrossEntropyLoss,
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    )
    done = 0
    if args.resume:
        checkpoint = engine.load_checkpoint(args.resume)
        engine.unpack_checkpoint(checkpoint, *components)
        done = checkpoint["epoch"]

    for epoch in range(done + 1, args.epochs + 1):
        sampler.set_epoch(epoch)
        metrics = train_epoch(engine, loader, model, criterion, optimizer)
        scheduler.step()
        if engine.is_master_process:
            print(f"epoch {epoch}  loss {metrics['loss']:.4f}  accuracy {metrics['accuracy']:.3f}")
            if args.save:
                engine.save_checkpoint(engine.pack_checkpoint(*components, epoch=epoch), args.save)
    engine.deinit_components()


def work(rank=-1, world_size=1, *, engine, args):
    """Run in each process. Only a distributed engine passes the first two."""
    engine.setup_process(rank, world_size)
    try:
        train(engine, args)
    finally:
        engine.cleanup_process()


def main(argv=None):
    parser = argparse.ArgumentParser(description="One training loop under any engine.")
    parser.add_argument("--engine", choices=ENGINES, default="device")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--save", type=Path, help="write a checkpoint here after each epoch")
    parser.add_argument("--resume", type=Path, help="go on from this checkpoint")
    args = parser.parse_args(argv)
    engine = ENGINES[args.engine]()
    engine.spawn(work, engine=engine, args=args)


if __name__ == "__main__":
    main()
