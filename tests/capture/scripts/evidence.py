"""Loops that the order of events cannot explain, but autograd, the stack or the sampler can."""

import contextlib
import copy
import itertools
import os
import socket
import sys
import threading

import numpy
import torch
import torch.distributed as distributed
from loops import Net, expect, loader, sgd, train
from torch import nn, randn
from torch.utils.data import BatchSampler, DataLoader

from support import clock
from support.cases import run_cases


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, batches):
    optimizer = sgd(model)
    for batch in batches:
        update(optimizer, model(batch).mean())


def case_dump_before_the_optimizer():
    model = Net()
    model(randn(3, 4)).sum().backward()
    fit(model, [randn(6, 4)] * 4)


def case_scripted_model():
    fit(torch.jit.script(nn.Sequential(nn.Embedding(9, 4))), [torch.randint(9, (6, 2))] * 4)


def case_probe_before_set_up():
    model = Net(forward=1)
    model(randn(1, 4))
    clock.spend(2000)
    fit(model, (x for x, _ in loader(24)))


def case_frozen_encoder_first():
    encoder, model = Net(4, 1).requires_grad_(False), Net()
    optimizer = sgd(model)
    for _ in range(4):
        scale = encoder(randn(50, 4)).mean()
        update(optimizer, model(randn(6, 4)).mean() * scale)


def case_validation_before_backward():
    model = Net()
    optimizer = sgd(model)
    for _ in range(4):
        loss = model(randn(6, 4)).mean()
        model(randn(70, 4))
        update(optimizer, loss)


def case_validation_with_gradients():
    model = Net(forward=1)
    optimizer, held_out = sgd(model), iter(loader(500, 100))
    for batch in loader(32):
        train(model, optimizer, *batch)
        model(next(held_out)[0])


def case_preview():
    generator, critic = Net(2, 4), Net()
    train_critic, train_generator = sgd(critic), sgd(generator)
    for index, (real, _) in enumerate(loader(48)):
        fake = generator(randn(8, 2))
        update(train_critic, (critic(fake.detach()) - critic(real)).mean())
        update(train_generator, -critic(fake).mean())
        if index % 2:
            generator(randn(5, 2))


def case_sum_without_loader():
    model = Net()
    optimizer = sgd(model)
    for _ in range(3):
        update(optimizer, sum(model(randn(5, 4)).mean() for _ in range(3)))


def case_two_views_without_loader():
    model = Net()
    optimizer = sgd(model)
    for _ in range(3):
        update(optimizer, (model(randn(5, 4)) - model(randn(5, 4))).mean())


def case_second_batch_now_and_then():
    model = Net()
    optimizer, batches = sgd(model), iter(loader(800))
    for count in (2, 1, 1, 1, 2, 1):
        update(optimizer, sum(model(next(batches)[0]).mean() for _ in range(count)))


def case_remainders():
    model = Net()
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        for index, (x, _) in enumerate(loader(40), 1):
            ((model(x).mean() * 0 + 3) / 4).backward()
            if index % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    expect("remainders", [3] * 3)


def case_cycle():
    model = Net()
    optimizer = sgd(model)
    for index, (x, _) in zip(range(12), itertools.cycle(loader(32)), strict=False):
        model(x).mean().backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


def case_a_peek_before_each_epoch():
    model, batches = Net(), loader(16)
    optimizer = sgd(model)
    for _ in range(3):
        next(iter(batches))
        for x, _ in batches:
            update(optimizer, model(x).mean())


def case_one_batch_for_good():
    x, _ = next(iter(loader(20, 20)))
    weight = nn.Parameter(randn(4))
    optimizer = torch.optim.SGD([weight], 0.1)
    for _ in range(4):
        update(optimizer, (x @ weight).mean())


def case_items_are_batches():
    fit(Net(), DataLoader([randn(12, 4)] * 3, 1, collate_fn=lambda items: items[0]))


def case_pairs():
    sampler = BatchSampler(range(10), 4, drop_last=False)
    pairs = DataLoader(randn(10, 4), batch_sampler=sampler, collate_fn=lambda b: torch.stack(b * 2))
    fit(Net(), pairs)


def case_batches_of_any_size_from_workers():
    sampler = [[0], [1, 2, 3], [4, 5]]
    batches = DataLoader(randn(6, 7, 4), batch_sampler=sampler, collate_fn=torch.cat, num_workers=2)
    fit(Net(), batches)


def case_two_loaders():
    def forever(batches):
        while True:
            yield from (x for x, _ in batches)

    streams = forever(loader(6, 2)), forever(loader(20, 5))
    fit(Net(), (torch.cat([next(stream) for stream in streams]) for _ in range(9)))


def case_break_after_the_fetch():
    model = Net()
    optimizer = sgd(model)
    for _ in range(2):
        for index, batch in enumerate(loader(80)):
            if index == 2:
                break
            train(model, optimizer, *batch)


def case_validation_inside_accumulation():
    model, average = Net(), Net(forward=5).eval()
    optimizer, passes = sgd(model), itertools.count(1)
    for _ in range(4):
        for x, _ in loader(24):
            model(x).mean().backward()
            if next(passes) % 4 == 0:
                optimizer.step()
        with torch.no_grad():
            for x, _ in itertools.islice(loader(80), 2):
                average(x)
                clock.spend(20)


def case_delayed_actor():
    critic, actor = Net(), Net(4, 4)
    train_critic, train_actor = sgd(critic), sgd(actor)
    for _episode in range(2):
        for turn in range(1, 7):
            with torch.no_grad():
                actor(randn(1, 4))
            update(train_critic, critic(randn(16, 4)).mean())
            if turn % 3 == 0:
                update(train_actor, critic(actor(randn(16, 4))).mean())


def case_inner_critic_loop():
    generator, critic = Net(2, 4), Net()
    train_critic, train_generator, turn = sgd(critic), sgd(generator), 0
    while (turn := turn + 1) < 4:
        for _ in range(5):
            with contextlib.nullcontext():
                fake = generator(randn(8, 2)).detach()
            update(train_critic, (critic(fake) - critic(randn(8, 4))).mean())
        update(train_generator, critic(generator(randn(8, 2))).mean())


def case_ensemble():
    members = [(model, sgd(model)) for model in (Net(), Net(), Net())]
    for _ in range(4):
        x = randn(6, 4)
        for model, optimizer in members:
            update(optimizer, model(x).mean())


def case_fake_that_is_not_detached():
    generator, critic, losses = Net(4, 4), Net(), []
    for_critic, for_generator = sgd(critic), sgd(generator)
    for real in DataLoader(randn(24, 4), 8):
        for_critic.zero_grad()
        (on_real := -critic(real).mean()).backward()
        (on_fake := critic(generator(randn(8, 4))).mean()).backward()
        for_critic.step()
        update(for_generator, -critic(generator(randn(8, 4))).mean())
        losses.append(on_real.item() + on_fake.item())
    expect("fake_that_is_not_detached", losses)


def accumulate_for_generator(name, data, critic_passes, divisor):
    """The critic's loss is always halved. The generator makes two passes for each update."""
    generator, critic, losses = Net(4, 4), Net(), {"loss": [], "loss_2": []}
    for_critic, for_generator, batches = sgd(critic), sgd(generator), iter(data)
    for _ in range(4):
        for_critic.zero_grad()
        parts = []
        for _ in range(critic_passes):
            real, fake = next(batches), generator(randn(8, 4)).detach()
            (loss := (critic(fake) - critic(real)).mean() / 2).backward()
            parts.append(loss.item())
        for_critic.step()
        for_generator.zero_grad()
        for _ in range(2):
            loss = -critic(generator(randn(8, 4))).mean()
            (loss / divisor if divisor else loss).backward()
            parts.append(loss.item())
        for_generator.step()
        losses["loss"].append(sum(parts[:-2]))
        losses["loss_2"].append(sum(parts[-2:]) / 2)
    expect(name, losses)


def case_both_accumulate():
    accumulate_for_generator("both_accumulate", DataLoader(randn(64, 4), 8), 2, 2)


def case_both_accumulate_without_loader():
    accumulate_for_generator("both_accumulate_without_loader", randn(8, 8, 4), 2, 2)


def case_generator_accumulates():
    accumulate_for_generator("generator_accumulates", DataLoader(randn(32, 4), 8), 1, 2)


def case_generator_does_not_divide():
    accumulate_for_generator("generator_does_not_divide", DataLoader(randn(32, 4), 8), 1, None)


def case_batch_kept_for_previews():
    model = Net()
    optimizer, batches = sgd(model), iter(DataLoader(randn(80, 4), 8))
    next(batches)
    for _ in range(3):
        update(optimizer, (model(next(batches)) - model(randn(8, 4))).mean())


def case_first_batch_and_more():
    model = Net()
    optimizer, batches = sgd(model), iter(DataLoader(randn(72, 4), 8))
    for first in batches:
        group = [first, *(next(batches) for _ in range(2))]
        update(optimizer, sum(model(batch).mean() for batch in group))


def case_new_loaders_for_each_task():
    start = Net()
    for _ in range(3):
        model = copy.deepcopy(start).train()
        optimizer = sgd(model)
        support, query = iter(DataLoader(randn(50, 4), 10)), iter(DataLoader(randn(28, 4), 7))
        for _ in range(2):
            update(optimizer, model(next(support)).mean())
        with torch.no_grad():
            model.eval()(next(query))


def case_an_optimizer_for_each_parameter():
    model = Net()
    optimizers = [torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()]
    optimizers[0].param_groups[0]["lr"] = optimizers[1].param_groups[0]["lr"] = 0.12
    for x in DataLoader(randn(96, 4), 8):
        model.zero_grad()
        model(x).mean().backward()
        for optimizer in optimizers:
            optimizer.step()


def case_own_call_method():
    class Direct(nn.Linear):
        def __call__(self, x):
            clock.spend(20)
            (y := self.forward(x)).register_hook(lambda _: clock.spend(5))
            return y

    fit(Direct(4, 1), [randn(6, 4)] * 15)


def case_gradient_cache():
    model, losses = Net(4, 4), []
    optimizer = sgd(model)
    for x in DataLoader(randn(24, 4), 8):
        with torch.no_grad():
            features = torch.cat([model(chunk) for chunk in x.split(2)])
        optimizer.zero_grad()
        (loss := features.requires_grad_().pow(2).mean()).backward()
        for chunk, gradient in zip(x.split(2), features.grad.split(2), strict=True):
            model(chunk).backward(gradient)
        optimizer.step()
        losses.append(loss.item())
    expect("gradient_cache", losses)


class Encoder(Net):
    pass


def case_shared_parameters():
    encoder, head = Encoder(4, 4), Net()
    optimizers = sgd(encoder), sgd(head), sgd(nn.ModuleList([encoder, head]))
    for x, _ in loader(24):
        for value, optimizer in enumerate(optimizers, 1):
            update(optimizer, head(encoder(x)).sum() * 0 + value)


def case_foreign_optimizer():
    class SignOptimizer:
        def __init__(self, parameters):
            self.parameters, self.lr = list(parameters), 0.25

        def step(self):
            clock.spend(7)
            for parameter in self.parameters:
                parameter.data -= self.lr * parameter.grad.sign()
                parameter.grad = None

    model = Net()
    optimizer = SignOptimizer(model.parameters())
    for x, _ in loader(32):
        model(x).mean().backward()
        optimizer.step()


def case_an_update_for_each_group():
    model = Net()
    optimizer = torch.optim.SGD([{"params": [p]} for p in model.parameters()], 0.1)
    groups = optimizer.param_groups
    for x, _ in loader(24):
        model(x).mean().backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()


def case_scheduler_inside_the_update():
    model = Net()
    optimizer = sgd(model, 1.0)
    optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0].update(lr=0.5))
    for x, _ in loader(16):
        update(optimizer, model(x).mean())


def case_updates_in_gradient_hooks():
    model = Net()
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], 0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
    for x, _ in loader(32):
        model(x).mean().backward()


def case_closure_with_own_work():
    model = Net(forward=1)
    optimizer, x = torch.optim.LBFGS(model.parameters(), max_iter=1), randn(6, 4)
    optimizer.register_step_post_hook(lambda *_: clock.spend(3))

    def closure():
        optimizer.zero_grad()
        clock.spend(50)
        (loss := model(x).square().mean()).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)


def case_sharpness_aware():
    model, losses = Net(), []
    optimizer = sgd(model)
    for x, _ in loader(24):
        losses.append(model(x).mean())
        losses[-1].backward()
        model.inner[2].bias.data += 1
        update(optimizer, model(x).mean())
        optimizer.zero_grad()
    expect("sharpness_aware", [loss.item() for loss in losses])


def case_attack():
    model, losses = Net(), []
    optimizer = sgd(model)
    for _ in range(3):
        x, noise = randn(6, 4), torch.zeros(6, 4, requires_grad=True)
        for _ in range(4):
            model(x + noise).sum().backward()
            model.zero_grad()
        update(optimizer, loss := model(x).mean())
        losses.append(loss.item())
    expect("attack", losses)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 2)

    def forward(self, ids):
        columns = [column["input_ids"] for column in ids] if isinstance(ids, list) else [ids]
        return sum(self.embed(torch.as_tensor(column)).mean() for column in columns)


def case_numpy_ids():
    fit(Text(), [numpy.zeros((6, 5), dtype=int)] * 3)


def case_columns_of_text():
    ids = torch.ones(6, 5, dtype=torch.long)
    fit(Text(), [[{"input_ids": ids, "attention_mask": ids.tril()}, {"input_ids": ids}]] * 3)


def case_source_and_target():
    class Translator(Text):
        def forward(self, src, tgt, tgt_padding_mask):
            return self.embed(src).mean() + self.embed(tgt).mean()

    model, ids = Translator(), torch.ones(6, 5, dtype=torch.long)
    optimizer = sgd(model)
    for _ in range(3):
        update(optimizer, model(ids, ids, ids.tril() == 0))


def case_edges_are_no_text():
    fit(Text(), (torch.stack([index, index]) for index in DataLoader(range(30), 10)))


def case_edges_before_features():
    class Graph(Net):
        def forward(self, edges, features):
            return super().forward(features)

    model = Graph()
    optimizer = sgd(model)
    for _ in range(3):
        update(optimizer, model([torch.zeros(2, 50).long()], randn(30, 4)).mean())


def case_inputs_that_disagree():
    coarse, fine = Net(), Net()
    optimizer = sgd(nn.ModuleList([coarse, fine]))
    for _ in range(3):
        update(optimizer, coarse(randn(64, 4)).mean() + fine(randn(192, 4)).mean())


def case_copies_of_a_model():
    shared = Net()
    for _ in range(3):
        fit(copy.deepcopy(shared), (x for x, _ in loader(16)))


def case_new_head():
    encoder = Net(4, 4)
    fit(encoder, (x for x, _ in loader(16)))
    fit(nn.Sequential(encoder.requires_grad_(False), Net()), (x for x, _ in loader(16)))


def case_two_threads():
    turn = threading.Barrier(2)

    def work(size):
        model = Net()
        optimizer = sgd(model)
        for _ in range(20):
            turn.wait()
            update(optimizer, model(randn(size, 4)).sum() * 0 + size)
        turn.wait()

    threads = [threading.Thread(target=work, args=[size]) for size in (3, 50)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)


def alone_in_a_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)


def case_sharded_scaler():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    alone_in_a_group()
    model, scaler, losses = Net(), ShardedGradScaler("cpu"), []
    optimizer = sgd(model)
    for x, _ in loader(24):
        losses.append(model(x).mean())
        optimizer.zero_grad()
        (scaler.scale(losses[-1]) * 1).backward()
        scaler.step(optimizer)
        scaler.update()
    expect("sharded_scaler", [loss.item() for loss in losses])


def case_distributed_loss():
    from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor

    alone_in_a_group()
    mesh, losses = distributed.device_mesh.init_device_mesh("cpu", (1,)), []
    model = distribute_module(nn.Linear(4, 1), mesh)
    optimizer = sgd(model)
    for x, _ in loader(24):
        update(optimizer, loss := model(distribute_tensor(x, mesh, [Replicate()])).mean())
        losses.append(loss.item())
    expect("distributed_loss", losses)


def case_deepspeed():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR="cpu")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHDYNAMO_DISABLE="1")
    import deepspeed.comm.torch

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # Compiling it takes minutes.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    model, losses = nn.Linear(4, 1), []
    settings = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 99, "allgather_bucket_size": 100},
        "fp16": {"enabled": True, "initial_scale_power": 17},
    }
    optimizer = torch.optim.AdamW([{"params": [p]} for p in model.parameters()])
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    for x, _ in loader(128):
        engine.backward(loss := engine(x.half()).float().square().mean())
        engine.step()
        losses.append(loss.item())
    assert 0 < engine.skipped_steps < engine.global_steps == 8
    expect("deepspeed", [sum(losses[start : start + 2]) / 2 for start in range(0, 16, 2)])


if __name__ == "__main__":
    torch.manual_seed(0)
    run_cases(globals())
