"""A real training script in which any one fault can be planted, by its name."""

from support import write

SCRIPT = """
    import os, sys, time
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, Dataset

    fault, steps = sys.argv[1], int(sys.argv[2])
    rank = int(os.environ.get("RANK", 0))
    DELAY = 0.04
    # Sleeping stands in for a device's work: unlike computing, it is the same on a busy machine.
    WORK = float(sys.argv[3]) if len(sys.argv) > 3 else 0.02


    def plant(name, seconds=DELAY):
        if fault == name or fault == f"{name}@{rank}":
            time.sleep(seconds)


    class Lines(Dataset):
        def __init__(self, batches):
            self.inputs = torch.randn(batches * 8, 4)

        def __len__(self):
            return len(self.inputs)

        def __getitem__(self, index):
            if index % 8 == 0:
                plant("loader")
            return self.inputs[index], self.inputs[index].sum(0, keepdim=True)


    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            # Its buffers make DDP's ranks wait for each other in forward as well.
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

        def forward(self, inputs):
            if WORK:
                time.sleep(WORK)
            plant("forward")
            return self.layers(inputs)


    class State:
        def __reduce__(self):
            plant("checkpoint", 5 * DELAY)
            return dict, ()


    def get_batch(batch):
        if fault == "get_batch":
            time.sleep(DELAY)  # the slow line
        return batch


    torch.manual_seed(0)
    model = Model()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    kept = []
    for step, batch in enumerate(DataLoader(Lines(steps), batch_size=8), 1):
        inputs, targets = get_batch(batch)
        if step > steps // 2:
            plant("slowdown")
            if fault == "diverge":  # Climb for a while, and stop short of an overflow.
                optimizer.param_groups[0]["lr"] = -0.02 if loss < 1000 else 0
            if fault == "nan":
                inputs = inputs * float("nan")
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        plant("body")
        if fault == "leak":
            kept.append(torch.ones(250_000))
        if step % 10 == 0:
            model.eval()
            with torch.no_grad():
                for _ in range(20 if fault == "eval" else 1):
                    model(inputs)
            model.train()
            torch.save([model.state_dict(), State()], f"model{rank}.pt")
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
"""


def write_script():
    """Write `train.py FAULT STEPS [WORK]`. A fault such as `loader@1` strikes that rank alone."""
    return write("train.py", SCRIPT)
