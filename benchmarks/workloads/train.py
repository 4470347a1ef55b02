"""An ordinary training loop, which takes turns with others unless it is given --steps."""

import argparse
from contextlib import nullcontext

import torch
from blocks import serve
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# Width, pairs of layers and batch size. A step of `wide` takes about 10 ms on one core.
MODELS = {"tiny": (16, 1, 4), "wide": (512, 4, 128), "deep": (16, 500, 4)}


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
    parser.add_argument("--traceml", action="store_true")
    args = parser.parse_args()
    tracer = nullcontext
    if args.traceml:
        import traceml_ai

        traceml_ai.init(mode="auto")
        tracer = traceml_ai.trace_step

    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # Gradients vanish in `deep`, and denormals are slow.
    width, pairs, batch_size = MODELS[args.model]
    layers = [layer for _ in range(pairs) for layer in (nn.Linear(width, width), nn.Tanh())]
    data = TensorDataset(torch.randn(4096, width), torch.randn(4096, width))
    steps = train(nn.Sequential(*layers), DataLoader(data, batch_size), tracer)
    if args.steps is None:
        serve(steps.__next__)
    for _ in range(args.steps or 0):
        next(steps)


if __name__ == "__main__":
    main()
