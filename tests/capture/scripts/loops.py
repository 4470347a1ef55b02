"""Training loops whose steps, samples and losses are known by construction."""

import contextlib
import copy
import dataclasses
import functools
import gc
import io
import itertools
import json
import math
import pickle
import queue
import random
import sys
import threading
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

import explog
from explog.logging_core.active import pipeline
from explog.logging_core.runs import active
from support import clock
from support.cases import run_cases


class Net(nn.Module):
    def __init__(self, inputs=4, outputs=1, forward=0, backward=0):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))
        self.costs = forward, backward

    def forward(self, x):
        clock.spend(self.costs[0])
        y = self.inner(x)
        if y.requires_grad:
            y.register_hook(lambda _: clock.spend(self.costs[1]))
        return y


class Slow(Dataset):
    def __init__(self, size, cost):
        self.size, self.cost = size, cost

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        clock.spend(self.cost)
        return torch.randn(4), torch.randn(1)


class SlowToSave:
    def __reduce__(self):
        clock.spend(40)
        return dict, ()


def loader(samples, batch_size=8, cost=0, **options):
    return DataLoader(Slow(samples, cost), batch_size, **options)


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr)


def train(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def expect(name, values):
    Path(f"{name}.json").write_text(json.dumps(values))


def case_phases():
    class Criterion(nn.MSELoss):
        def forward(self, *args):
            clock.spend(2)
            return super().forward(*args)

    model = Net(forward=20, backward=30)
    optimizer = sgd(model)
    optimizer.register_step_post_hook(lambda *_: clock.spend(5))
    for x, y in loader(10, batch_size=1, cost=10):
        Criterion()(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        with explog.timer("augment"):
            clock.spend(3)
        clock.spend(30)
    pickle.dumps(model.state_dict())
    torch.save(SlowToSave(), "phases.pt")


def case_last_batch():
    model = Net()
    optimizer = sgd(model)
    expect("last_batch", [train(model, optimizer, *batch) for batch in loader(10, 4)])


def case_workers():
    model = Net()
    optimizer = sgd(model)
    for _ in range(2):
        for batch in loader(10, 4, num_workers=2):
            train(model, optimizer, *batch)


def accumulate(name, scale):
    model, losses = Net(), []
    optimizer = sgd(model)
    for index, (x, y) in enumerate(loader(96), 1):
        loss = F.mse_loss(model(x), y)
        losses.append(loss.item())
        scale(loss).backward()
        if index % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    expect(name, [sum(losses[start : start + 4]) / 4 for start in (0, 4, 8)])


def case_accumulation():
    accumulate("accumulation", lambda loss: loss / 4)


def case_accumulation_of_parts():
    accumulate("accumulation_of_parts", lambda loss: loss * 0.5 / 4 + loss * 0.5 / 4)


def case_accumulation_of_sums():
    accumulate("accumulation_of_sums", lambda loss: loss.expand(8).sum() / 8)


def case_undivided_accumulation():
    accumulate("undivided_accumulation", lambda loss: loss)


def case_scaler():
    model, losses = Net(), []
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for index, (x, y) in enumerate(loader(40)):
        loss = F.mse_loss(model(x), y)
        losses.append(loss.item())
        scaler.scale(loss).backward()
        if index == 2:
            next(model.parameters()).grad.fill_(float("inf"))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() < 2**16
    expect("scaler", losses)


def case_validation():
    model = Net(forward=1)
    optimizer, training = sgd(model), loader(40)
    list(zip(range(4), loader(40, cost=100), strict=False))
    for epoch in range(2):
        for batch in training:
            train(model, optimizer, *batch)
        if epoch == 0:
            with torch.no_grad():
                for x, _ in loader(16, cost=10):
                    model(x)


def case_teacher():
    model, teacher = Net(forward=1), Net(forward=10).eval()
    average, optimizer = copy.deepcopy(model), sgd(model)
    for x, _ in loader(40):
        with torch.no_grad():
            target = teacher(x) + average(x)
        train(model, optimizer, x, target)


def case_roll_outs():
    policy = Net(forward=1)
    optimizer = sgd(policy)
    for _ in range(5):
        with torch.no_grad():
            actions = [policy(torch.randn(4)) for _ in range(16)]
        train(policy, optimizer, torch.randn(16, 4), torch.stack(actions))


def case_acting_in_evaluation_mode():
    policy = Net(forward=1)
    optimizer = sgd(policy)
    for _ in range(5):
        with torch.no_grad():
            actions = [policy.eval()(torch.randn(1, 4))[0] for _ in range(16)]
        train(policy.train(), optimizer, torch.randn(16, 4), torch.stack(actions))


def case_agent_that_is_evaluated():
    policy = Net(forward=1)
    optimizer = sgd(policy)

    def evaluate():  # As some policies call the choice of an action.
        policy(torch.randn(1, 4))

    def eval_policy():
        for _ in range(5):
            evaluate()

    for step in range(6):
        evaluate()
        train(policy, optimizer, torch.randn(16, 4), torch.randn(16, 1))
        if step % 3 == 2:
            eval_policy()


def case_wrapped_model_on_single_files():
    model = nn.DataParallel(Net(forward=1))
    optimizer = sgd(model)
    for _ in range(2):
        for batch in loader(24):
            train(model.train(), optimizer, *batch)
        with torch.no_grad():
            for _ in range(5):
                model.module.eval()(torch.randn(1, 4))


def gan(critic_updates):
    generator, critic, losses = Net(2, 4), Net(), []
    train_generator, train_critic = sgd(generator, 0.02), sgd(critic, 0.01)
    for real, _ in loader(80 * 32, 32):
        for _ in range(critic_updates):
            critic.zero_grad()
            on_real = F.softplus(-critic(real)).mean()
            on_real.backward()
            fake = generator(torch.randn(32, 2))
            on_fake = F.softplus(critic(fake.detach())).mean()
            on_fake.backward()
            train_critic.step()
        generator.zero_grad()
        fooled = F.softplus(-critic(fake)).mean()
        fooled.backward()
        train_generator.step()
        losses.append([on_real.item() + on_fake.item(), fooled.item()])
    return losses


def case_gan():
    expect("gan", gan(critic_updates=1))


def case_gan_with_critic_updates():
    gan(critic_updates=5)


def case_gradient_penalty():
    model = Net()
    optimizer = sgd(model)
    for x, _ in loader(24):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        slope.square().mean().backward()
        optimizer.step()


def case_no_optimizer():
    model = Net()
    for x, y in loader(40):
        F.mse_loss(model(x), y).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
            parameter.grad = None


def case_no_loader():
    model, x = Net(), torch.randn(6, 4)
    optimizer = sgd(model)
    for _ in range(5):
        loss = model(x).mean()
        x = torch.randn(6, 4)
        clock.spend(7)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def case_two_stages():
    model = Net()
    for optimizer in [sgd(model, 0.1), torch.optim.Adam(model.parameters(), 0.01)]:
        for _ in range(3):
            train(model, optimizer, torch.randn(6, 4), torch.randn(6, 1))


class Recurrent(nn.Module):
    def __init__(self, transposes=False):
        super().__init__()
        self.embed, self.rnn, self.transposes = nn.Embedding(20, 4), nn.LSTM(4, 4), transposes

    def forward(self, ids, attention_mask=None):
        return self.rnn(self.embed(ids.T if self.transposes else ids))[0].mean()


def fit(model, batches):
    optimizer = sgd(model)
    for batch in batches:
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def case_sequence_first():
    fit(Recurrent(), [[torch.randint(20, (8, 10))]] * 2)


def case_packed_sequences():
    class Packed(Recurrent):
        def forward(self, packed):
            return self.rnn(packed)[0].data.mean()

    fit(Packed(), [[nn.utils.rnn.pack_sequence([torch.randn(n, 4) for n in (7, 5, 2)])]] * 2)


def case_transposed_inside():
    fit(Recurrent(transposes=True), [[torch.randint(20, (8, 10))]] * 2)


def case_sequence_first_loader():
    data = TensorDataset(torch.randint(20, (13, 8)))
    fit(Recurrent(), DataLoader(data, 10, collate_fn=lambda b: [torch.stack([x for (x,) in b], 1)]))


def case_separate_layers():
    model = Recurrent()
    optimizer = sgd(model)
    for _ in range(2):
        model.forward(torch.randint(20, (8, 10))).backward()
        optimizer.step()


def case_concatenated():
    clouds = [torch.zeros(50, 3)] * 20
    fit(Anything(), DataLoader(clouds, 16, collate_fn=lambda batch: [torch.cat(batch)]))


def case_loader_error():
    model, batches = Net(), iter(DataLoader([torch.ones(4)] * 8 + [None] + [torch.ones(4)] * 7, 4))
    optimizer = sgd(model)
    for _ in range(4):
        with contextlib.suppress(TypeError):
            x = next(batches).repeat(2, 1)
            train(model, optimizer, x, x[:, :1])


def case_logging_workers():
    def collate(batch):
        explog.log(collated=len(batch))
        return torch.utils.data.default_collate(batch)

    model = Net()
    optimizer = sgd(model)
    for batch in loader(16, num_workers=2, collate_fn=collate):
        train(model, optimizer, *batch)


def case_mask():
    mask = torch.tensor([[1] * 8, [1] * 3 + [0] * 5])
    fit(Recurrent(transposes=True), [[torch.randint(20, (2, 8)), mask]] * 2)


@dataclasses.dataclass
class Record:
    names: list
    pixels: torch.Tensor


class Anything(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, batch):
        return self.weight.sum()


def shapes():
    images = [torch.zeros(3, size, 9) for size in (4, 5, 6, 7, 8)]
    yield {"epoch": 3, "x": torch.zeros(5, 2)}
    yield Record(list("abcde"), torch.zeros(5, 2))
    yield (torch.zeros(5, 2), torch.zeros(5))
    yield images
    yield (images, [{"boxes": torch.zeros(2, 4)}] * 5)


def case_shapes_of_inputs():
    fit(Anything(), [[batch] for batch in shapes()])


def case_shapes_of_batches():
    fit(Anything(), ([None] for _ in DataLoader(list(shapes()), None, collate_fn=lambda b: b)))


def case_prefetching_thread():
    batches = queue.Queue()
    thread = threading.Thread(target=lambda: [batches.put(b) for b in loader(40, cost=10)])
    thread.start()
    thread.join()
    model = Net()
    optimizer = sgd(model)
    while not batches.empty():
        train(model, optimizer, *batches.get())


def case_training_in_a_thread():
    thread = threading.Thread(target=case_no_loader)
    thread.start()
    thread.join()


def case_closure():
    model, calls = Net(forward=2, backward=3), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    for x, y in loader(24):
        calls.append(0)

        def closure(x=x, y=y):
            calls[-1] += 1
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)
    expect("closure", calls)


def case_activation_checkpointing():
    model = Net(forward=2)
    optimizer = sgd(model)
    for index, (x, _) in enumerate(loader(32)):
        checkpoint(model, x.requires_grad_(), use_reentrant=index < 2).sum().backward()
        optimizer.step()


def case_compiled_model():
    model = torch.compile(nn.Linear(4, 1), backend="aot_eager", fullgraph=True)
    optimizer = sgd(model)
    expect("compiled_model", [train(model, optimizer, *batch) for batch in loader(20)])


def case_compiled_loss_after_a_probe():
    model = nn.Linear(4, 1)
    optimizer, loss = sgd(model), torch.compile(lambda x: model(x).mean(), backend="aot_eager")
    model(torch.ones(2, 4))
    for x, _ in loader(24):
        loss(x).backward()
        optimizer.step()


def case_compiled_step():
    model = nn.Linear(4, 1)
    optimizer, step = sgd(model), torch.compile(train, backend="eager")
    expect("compiled_step", [step(model, optimizer, *batch) for batch in loader(24)])


def case_collections():
    """Steps of 0.1 ms, of which a batch of rows would otherwise have a thousand."""
    model, collections = nn.Linear(4, 1), []
    optimizer, batch = sgd(model), (torch.randn(8, 4), torch.randn(8, 1))
    for step in range(6000):
        if step == 2000:
            gc.callbacks.append(lambda phase, _: collections.append(phase))
        train(model, optimizer, *batch)
        clock.spend(0.1)
    expect("collections", collections.count("start"))


def irregular(has_loader, has_loss_module, is_batched):
    """Plain steps, which now and then do something else at a random place."""
    pipeline.DRAIN_INTERVAL = pipeline._BATCH_EVENTS = 10**12 if is_batched else 0
    chance, model = random.Random(0), Net(forward=2, backward=3)
    criterion = nn.MSELoss() if has_loss_module else nn.functional.mse_loss
    optimizer = sgd(model)

    def evaluate():
        with torch.no_grad():
            for x, _ in loader(16, cost=1):
                model(x)

    def timed():
        with explog.timer("extra"):
            clock.spend(4)

    others = [
        evaluate,
        timed,
        optimizer.zero_grad,
        lambda: active.add_duration("side", 0.5),
        lambda: explog.log(value=chance.random()),
        lambda: print(f"loss {chance.random():.3f}"),
        lambda: torch.save({}, "irregular.pt"),
        lambda: model(torch.randn(3, 4)).sum().backward(),
    ]

    def perhaps(*_):
        clock.spend(chance.randrange(3))
        if chance.random() < 0.04:
            chance.choice(others)()

    model.inner.register_forward_hook(lambda *_: (chance.random() < 0.02 and timed()) or None)
    optimizer.register_step_post_hook(lambda *_: chance.random() < 0.02 and timed())
    for epoch in range(12):
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + epoch)
        batches = loader(8 * 40 + 3, cost=1)
        for x, y in batches if has_loader else [(torch.randn(5, 4), torch.randn(5, 1))] * 40:
            perhaps()
            output = model(x)
            perhaps()
            loss = criterion(output, y)
            if chance.random() < 0.02:
                loss = loss + math.inf
            perhaps()
            loss.backward()
            perhaps()
            if chance.random() > 0.02:
                optimizer.step()
            perhaps(optimizer.zero_grad())


for flags in itertools.product((False, True), repeat=3):
    globals()["case_irregular_{}_{}_{}".format(*flags)] = functools.partial(irregular, *flags)


def case_saves_from_a_signal_handler():
    """A tracer stands in for the handler, to reach every line of the hooks."""
    chance, model = random.Random(0), Net(forward=2, backward=3)
    optimizer = sgd(model)

    def handler(frame, event, _):
        if "/hooks/" not in frame.f_code.co_filename:
            return None
        if chance.random() < 0.01:
            torch.save({}, io.BytesIO())
        if chance.random() < 0.01:
            with explog.timer("handler"):
                pass
        return handler

    sys.settrace(handler)
    for batch in loader(8 * 200):
        train(model, optimizer, *batch)
        clock.spend(1)
    sys.settrace(None)


def caught_interrupts(seed):
    chance, model = random.Random(seed), Net(forward=2, backward=3)
    optimizer = sgd(model)

    def interrupt(probability, frame, *_):
        if "/logging_core/" in frame.f_code.co_filename and chance.random() < probability:
            raise KeyboardInterrupt

    # The last interrupt comes at a known place: after the fetch, and before the forward pass.
    for probability in [0] + [0.02] * 200 + [1, 0]:
        tracer = functools.partial(interrupt, probability)
        with contextlib.suppress(KeyboardInterrupt):
            for index, batch in enumerate(loader(8 * 10, cost=0.5)):
                sys.settrace(tracer if probability and index > 2 else None)
                train(model, optimizer, *batch)
                clock.spend(1)
        sys.settrace(None)


for seed in range(0, 12, 2):
    globals()[f"case_caught_interrupts_{seed}"] = functools.partial(caught_interrupts, seed)


def case_interrupted_writes():
    """A Ctrl-C lands in each write of a batch of rows, every time at a later place in it."""
    model, places = nn.Linear(4, 1), itertools.count()
    optimizer, batch = sgd(model), (torch.randn(8, 4), torch.randn(8, 1))

    def interrupt(frame, event, _):
        nonlocal is_writing, left
        if frame.f_code.co_name == "write_rows" and event in ("call", "return"):
            is_writing, left = event == "call", next(places) // 2 if event == "call" else left
        if is_writing and event in ("call", "c_return") and (left := left - 1) < 0:
            raise KeyboardInterrupt

    updates, calls, interrupts = [], [], 0
    model.register_forward_hook(lambda *_: calls.append(1))
    optimizer.register_step_post_hook(lambda *_: updates.append(1))
    while len(updates) < 400:
        is_writing, left = False, 0
        try:
            sys.setprofile(interrupt)
            train(model, optimizer, *batch)
        except KeyboardInterrupt:
            interrupts += 1
        sys.setprofile(None)
        clock.spend(30)
    expect("interrupted_writes", [interrupts, len(calls)])


def case_dropped_batches():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1))
    optimizer, ids = sgd(model), torch.randint(9, (160, 5))
    for batches in (DataLoader(ids, 8), ids.split(8)):
        for index, batch in enumerate(batches):
            loss = model(batch).mean()
            if index not in (8, 9, 10, 15):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()


def case_summed_batches():
    model, loss = Net(), 0
    optimizer = sgd(model)
    for index, (x, _) in enumerate(loader(8 * 21)):
        loss = loss + model(x).sum()
        if index % 2 == 0:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss = 0


def case_summed_batches_in_a_later_stage():
    model = Net()
    optimizer, batches = sgd(model), iter(loader(8 * 50))
    for count in [1] * 30 + [2] * 10:
        sum(model(next(batches)[0]).sum() for _ in range(count)).backward()
        optimizer.step()
        optimizer.zero_grad()


def late_optimizer(batches):
    first, second, late = Net(), Net(), None
    optimizer = sgd(first)
    for index, (x, _) in enumerate(batches):
        torch.autograd.backward([first(x).sum() * 0 + 1, torch.ones((), requires_grad=True)])
        optimizer.step()
        if index >= 4:
            late = late or sgd(second, 0.5)
            (second(x).sum() * 0 + 77).backward()
            late.step()


def case_late_optimizer():
    late_optimizer(loader(80))


def case_late_optimizer_without_loader():
    late_optimizer([(torch.randn(8, 4), None)] * 10)


def case_declared():
    model = Net()
    optimizer = sgd(model)
    for _ in range(3):
        explog.step(samples=100, tokens=700)
        for _ in range(2):
            train(model, optimizer, torch.randn(6, 4), torch.randn(6, 1))


def case_explicit_values():
    explog.log(baseline=9)
    explog.log(parameters=41)
    model = Net()
    optimizer = sgd(model)
    for number, batch in enumerate(loader(24), 1):
        explog.log(before=number)
        train(model, optimizer, *batch)
        explog.log({"after": number, "loss": -1})


def case_joined():
    model = Net(forward=2, backward=3)
    optimizer = sgd(model)
    with explog.ModelTrainerLog("ignored", {"depth": 2}) as log:
        for epoch in (1, 2):
            for batch in loader(24):
                train(model, optimizer, *batch)
            log.log(epoch * 24, epoch * 3, {"loss": 1 / epoch})
    assert Path(log.filename).name.startswith("c-")


def case_clipping():
    def clip(model, norm):
        for parameter in model.parameters():
            parameter.grad.fill_(norm)
        nn.utils.clip_grad_norm_(model.parameters(), 1)

    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    both = nn.Sequential(first, second)
    optimizers = [sgd(both)]
    for step in range(4):
        both.zero_grad()
        both(torch.ones(2, 1)).sum().backward()
        clip(first, 3)
        clip(second, 4)
        for optimizer in optimizers:
            optimizer.step()
        if step == 1:
            optimizer, optimizers = None, []  # The old one is gone before the new ones are made.
            optimizers += [sgd(first), sgd(second)]
        if step == 3:
            explog.log(grad_norm=7)


def case_engine():
    engine = explog.AMPEngine("cpu", {"init_scale": 8.0}, dtype=torch.float16)
    model, _, optimizer, _ = engine.init_components(
        lambda: Net(forward=20, backward=30), optimizer_fn=lambda model: sgd(model, 0)
    )
    optimizer.register_step_pre_hook(lambda *_: clock.spend(5))
    for x, _ in loader(12, 4):
        loss = model(x).sum() * 0 + 1.5
        engine.zero_grad(loss, model, optimizer)
        engine.backward_loss(loss, model, optimizer)
        engine.optimizer_step(loss, model, optimizer)
        engine.save_checkpoint(engine.pack_checkpoint(model, slow=SlowToSave()), "engine.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    run_cases(globals())
