"""Log a training loop by hand with `ModelTrainerLog`. Run it with plain `python`."""

import argparse

import torch
from torch import nn

import explog


def batch(size):
    x = torch.rand(size, 1) * 6 - 3
    return x, torch.sin(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--lr", type=float, default=0.02)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    val_x, val_y = batch(1000)

    with explog.ModelTrainerLog("manual", args) as log:
        for step in range(1, args.steps + 1):
            with explog.timer("data"):
                x, y = batch(args.batch_size)
            with explog.timer("forward"):
                loss = nn.functional.mse_loss(model(x), y)
            with explog.timer("backward"):
                loss.backward()
            with explog.timer("optimizer"):
                optimizer.step()
                optimizer.zero_grad()

            values = {"loss": loss}
            if step % 50 == 0:
                with explog.timer("eval"), torch.no_grad():
                    values["val_loss"] = nn.functional.mse_loss(model(val_x), val_y)
            log.log(step * args.batch_size, step, values)  # Both counts are cumulative.

    print(f"Now try: explog summarize {log.experiment_id}.log")


if __name__ == "__main__":
    main()
