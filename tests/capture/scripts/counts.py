"""Loops whose samples, losses or environment steps are not what they seem at first sight."""

import itertools
import types

import gymnasium
import numpy
import torch
import torch.nn.functional as F
from evidence import fit, update
from loops import Net, expect, sgd
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from torch import nn, randn
from torch.utils.data import DataLoader

import explog
from support.cases import run_cases


class Reader(Net):
    def forward(self, batch):
        return super().forward(torch.as_tensor(batch.x, dtype=torch.float32))


class Slotted:
    __slots__ = ("name", "x")

    def __init__(self, x):
        self.name, self.x = "batch", x


def case_batch_objects():
    fit(Reader(), [types.SimpleNamespace(x=numpy.ones((7, 4))), Slotted(randn(5, 4))])


def case_inference():
    model = Net(forward=20).eval()
    with torch.no_grad():
        for x in DataLoader(randn(24, 4), 6):
            explog.step(samples=len(x))
            model(x)


def case_rollouts():
    model = Net(outputs=4, forward=10)
    optimizer = sgd(model)
    for prompts in DataLoader(randn(9, 4), 3):
        with torch.no_grad():
            answers = model.eval()(prompts.repeat(4, 1))
        for batch in DataLoader(answers, 6):
            update(optimizer, model.train()(batch).mean())


def case_validation_without_a_module():
    model, held_out = Net(), DataLoader(randn(30, 4), 5)
    optimizer, training = sgd(model), DataLoader(randn(8, 4), 4)
    batches = iter(held_out)
    list(itertools.islice(batches, 2))
    for _ in range(2):
        for x in training:
            update(optimizer, model(x).mean())
        batches = iter(held_out)
        list(itertools.islice(batches, 3))


def accumulate(name, part, whole):
    """Back-propagate `part(errors, mask)` of three micro-batches, and expect `whole` of those."""
    model, losses = Net(outputs=10), []
    optimizer = sgd(model)
    for _ in range(12):
        parts = []
        for kept in (5, 5, 9):
            parts.append(part(model(randn(2, 4)), (torch.arange(10) < kept).expand(2, 10)))
            parts[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(whole(sum(parts).item()))
    expect(name, losses)


def case_masked_means():
    accumulate("masked_means", lambda y, mask: (y * mask).sum() / mask.sum(), lambda x: x / 3)


def case_full_masks():
    accumulate("full_masks", lambda y, _: y.sum() / torch.tensor(20), lambda x: x / 3)


def case_mean_over_the_update():
    accumulate("mean_over_the_update", lambda y, mask: (y * mask).sum() / torch.tensor(38), float)


def case_weighted_by_share():
    accumulate("weighted_by_share", lambda y, mask: y.mean() * (mask.sum().item() / 38), float)


def case_summed_samples():
    def part(y, _):
        return F.mse_loss(y, torch.ones(2, 10), reduction="sum") + y.sum()

    accumulate("summed_samples", part, lambda x: x / 6)


def case_summed_targets():
    def part(y, mask):
        targets = torch.where(mask, 1, -100).flatten()
        return F.cross_entropy(y.view(20, 1) * torch.arange(3), targets, reduction="sum")

    accumulate("summed_targets", part, lambda x: x / 38)


def case_printed_sum():
    model, losses = Net(), []
    optimizer, criterion = sgd(model), nn.L1Loss(reduction="sum")
    for step in range(3):
        update(optimizer, loss := criterion(model(randn(8, 4)), randn(8, 1)))
        losses.append(loss.item())
        if not step:
            print(f"loss: {losses[0]:.2f}")
    expect("printed_sum", losses)


def act(environment, action, steps):
    environment.reset(seed=0)
    for _ in range(steps):
        environment.step(action)


def learn(environment, action):
    model, held_out = Net(), gymnasium.make("Pendulum-v1")
    optimizer = sgd(model)
    act(held_out, [0.0], 7)
    for rollout in range(3):
        act(environment, action, 5)
        for _ in range(2):
            update(optimizer, model(randn(5, 4)).mean())
        if rollout:
            act(held_out, [0.0], 7)
    environment.close()


def case_environment():
    learn(gymnasium.make("Pendulum-v1"), [0.0])


def case_vector():
    learn(gymnasium.make_vec("Pendulum-v1", 2, "sync"), numpy.zeros((2, 1)))


def case_vector_of_processes():
    learn(gymnasium.make_vec("Pendulum-v1", 2, "async"), numpy.zeros((2, 1)))


def case_ppo():
    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=16, batch_size=8, n_epochs=1).learn(32)
    evaluate_policy(agent, agent.get_env(), 1)
    agent.learn(16)


def case_dqn():
    DQN("MlpPolicy", "CartPole-v1", buffer_size=50, learning_starts=10, train_freq=4).learn(20)


def case_given_steps():
    explog.log(baseline=1, step=0)
    fit(Net(), [randn(3, 4)] * 5)
    explog.log({"val_acc": 0.5}, step=torch.tensor(2))
    explog.log({"step": 77})
    explog.log(ahead=1, step=500)


def case_logging_worker():
    """The worker is one batch ahead, and each step waits until it has loaded that one."""
    model, loaded = Net(), torch.multiprocessing.get_context("fork").Semaphore(0)
    optimizer = sgd(model)
    options = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": "fork"}
    for index, x in enumerate(DataLoader(Logging(loaded), None, **options)):
        for _ in range((index < 5) + (index == 0)):
            loaded.acquire()
        update(optimizer, model(x).mean())


class Logging:
    def __init__(self, loaded):
        self.loaded = loaded

    def __len__(self):
        return 6

    def __getitem__(self, index):
        explog.log(item=index)
        self.loaded.release()
        return randn(3, 4)


if __name__ == "__main__":
    run_cases(globals())
