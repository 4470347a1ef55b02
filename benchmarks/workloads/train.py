"""An ordinary training loop, which takes turns with others unless it is given --steps."""

import argparse
import itertools
import threading
import time
from contextlib import nullcontext

import floors
import torch
from blocks import off_the_clock, serve
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH, BATCH_SIZE = 16, 4


class Ballast(nn.Module):
    """Multiplies matrices for 5 ms forward and 5 ms backward, with the benchmark's clock stopped.

    That leaves the caches as cold as a large layer would, without its noise, which is several
    times the cost that is sought.
    """

    def __init__(self):
        super().__init__()
        self.weights = torch.randn(16, 512, 512).unbind()

    def forward(self, inputs):
        self._work()
        inputs.register_hook(self._work)
        return inputs

    def _work(self, _gradient=None):
        with off_the_clock():
            end = time.perf_counter() + 0.005
            for weight in itertools.cycle(self.weights):
                weight[:32] @ weight
                if time.perf_counter() > end:
                    break


def layers(pairs):
    return [layer for _ in range(pairs) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]


MODELS = {
    "tiny": lambda: layers(1),
    "long": lambda: [*layers(1), Ballast()],
    "deep": lambda: layers(500),
}


def train(model, loader, tracer):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    while True:
        for inputs, targets in loader:
            with tracer(model):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
            yield


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--tracer", choices=("write", "bare", "traceml"))
    args = parser.parse_args()
    # Real training has threads. Until the first starts, glibc skips its locks, which saves 1.5%.
    threading.Thread(target=threading.Event().wait, daemon=True).start()

    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # Gradients vanish in `deep`, and denormals are slow.
    model, tracer = nn.Sequential(*MODELS[args.model]()), nullcontext
    if args.tracer == "write":
        tracer = floors.one_write()
    elif args.tracer == "bare":
        tracer = floors.bare_wrappers(model)
    elif args.tracer == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        tracer = traceml_ai.trace_step

    data = TensorDataset(torch.randn(4096, WIDTH), torch.randn(4096, WIDTH))
    steps = train(model, DataLoader(data, BATCH_SIZE), tracer)
    if args.steps is None:
        serve(steps.__next__)
    for _ in range(args.steps or 0):
        next(steps)


if __name__ == "__main__":
    main()
