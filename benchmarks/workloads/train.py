"""An ordinary training loop, which takes turns with others unless it is given --steps."""

import argparse
import itertools
import random
import threading
import time
from contextlib import nullcontext

import floors
import torch
from blocks import off_the_clock, serve
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

WIDTH, BATCH_SIZE, MICRO_BATCHES = 16, 4, 4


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


def forever(loader):
    while True:
        yield from loader


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.001)


def plain(model, loader, tracer):
    optimizer = sgd(model)
    while True:
        for inputs, targets in loader:
            with tracer(model):
                optimizer.zero_grad()
                mse_loss(model(inputs), targets).backward()
                optimizer.step()
            yield


def unbatched(model, loader, tracer):
    """The data set makes its own batches."""
    return plain(model, DataLoader(list(loader), batch_size=None), tracer)


def accumulation(model, loader, tracer):
    optimizer, batches = sgd(model), forever(loader)
    while True:
        with tracer(model):
            optimizer.zero_grad()
            for inputs, targets in itertools.islice(batches, MICRO_BATCHES):
                (mse_loss(model(inputs), targets) / MICRO_BATCHES).backward()
            optimizer.step()
        yield


def gan(generator, loader, tracer):
    critic = nn.Sequential(*layers(1))
    train_critic, train_generator = sgd(critic), sgd(generator)
    while True:
        for noise, real in loader:
            with tracer(generator):
                fake = generator(noise)
                train_critic.zero_grad()
                (critic(fake.detach()) - critic(real)).mean().backward()
                train_critic.step()
                train_generator.zero_grad()
                (-critic(fake)).mean().backward()
                train_generator.step()
            yield


def no_backward(model, loader, tracer):
    """After one step of training, it only calls the model, with gradients on."""
    yield next(plain(model, loader, tracer))
    for inputs, _ in forever(loader):
        yield model(inputs)


LOOPS = {loop.__name__: loop for loop in (plain, unbatched, accumulation, gan, no_backward)}


def printing(steps, shape):
    """Print a line after each step. A `new` shape has a word that no line had before."""
    words = map("".join, itertools.product("bjqvxz", repeat=8))
    for step, (_, word) in enumerate(zip(steps, words, strict=False)):
        loss, accuracy, word = random.random(), random.random(), word if shape == "new" else "b" * 8
        line = f"[{word}] step {step}: loss {loss:.4f}, acc {accuracy:.3f}, lr {loss / 100:.2e}"
        yield shape == "none" or print(line)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--loop", choices=LOOPS, default="plain")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--tracer", choices=("write", "bare", "traceml"))
    parser.add_argument("--prints", choices=("none", "seen", "new"))
    args = parser.parse_args()
    # Real training has threads. Until the first starts, glibc skips its locks, which saves 1.5%.
    threading.Thread(target=threading.Event().wait, daemon=True).start()

    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # Gradients vanish in `deep`, and denormals are slow.
    model, tracer = nn.Sequential(*MODELS[args.model]()), nullcontext
    if args.tracer == "write":
        tracer = floors.one_write()
    elif args.tracer == "bare":
        tracer = floors.bare_wrappers()
    elif args.tracer == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        tracer = traceml_ai.trace_step

    data = TensorDataset(torch.randn(4096, WIDTH), torch.randn(4096, WIDTH))
    steps = LOOPS[args.loop](model, DataLoader(data, BATCH_SIZE), tracer)
    steps = printing(steps, args.prints) if args.prints else steps
    if args.steps is None:
        serve(steps.__next__)
    for _ in range(args.steps or 0):
        next(steps)


if __name__ == "__main__":
    main()
