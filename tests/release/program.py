"""A program as it was written against release d5c8b9a. Never edit it to make a test pass."""

import sys

import torch

import explog


class Steps(explog.ExternalLogger):
    def set_runtime_args(self, runtime_args):
        print("width", runtime_args["width"])

    def log(self, log_dict):
        print("step", log_dict["cumulative_batch_count"])


def by_hand():
    with explog.ModelTrainerLog("hand", {"width": 4}, [Steps()], filename="hand.log") as log:
        for step in (1, 2):
            with explog.timer("augment"):
                pass
            log.log(8 * step, step, {"loss": 1 / step})
        log.logstr("done")
    run = explog.read(log.filename)
    print(run.name, run.summary.steps, run.frame["loss"].to_list())


def captured():
    torch.manual_seed(0)
    explog.config(width=4)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(40 * 8, 4), 8), 1):
        explog.step(samples=len(batch))
        optimizer.zero_grad()
        model(batch).pow(2).mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        explog.log(grad_norm=norm)
        if step % 20 == 0:
            print(f"val_acc {step / 50}")


globals()[sys.argv[1]]()
