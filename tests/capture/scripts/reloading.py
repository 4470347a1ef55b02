"""Trainings of six steps, whose best validation is at step 4, and that go back to those weights."""

import copy

import lightning
import torch
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

import explog
from support.cases import run_cases

SCORES = {2: 0.5, 4: 0.9, 6: 0.6}


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))


def train(model, steps=6, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model.train()(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        yield step


@torch.no_grad()
def evaluate(model):
    model.eval()(torch.randn(16, 4))


def fit(keep, report=lambda score: print(f"val_acc: {score}")):
    model = network()
    for step in train(model):
        if step in SCORES:
            evaluate(model)
            report(SCORES[step])
        if step == 4:
            best = keep(model)
    return model, best


def copied_state(model):
    return copy.deepcopy(model.state_dict())


def score(model):
    evaluate(model)
    print("val_acc: 0.9, test_acc: 0.75")


def case_copy():
    model, best = fit(copied_state)
    model.load_state_dict(best)
    score(model)


def case_clones():
    model, best = fit(lambda model: {k: v.cpu().clone() for k, v in model.state_dict().items()})
    model.load_state_dict(best)
    score(model)


def case_by_hand():
    model, best = fit(lambda model: [each.detach().clone() for each in model.parameters()])
    for parameter, kept in zip(model.parameters(), best, strict=True):
        parameter.data.copy_(kept)
    score(model)
    torch.save(model.state_dict(), "by_hand.pt")


def case_standing_still():
    model = network()
    for step in train(model, optimizer=torch.optim.SGD(model.parameters(), 0)):
        evaluate(model)
        print(f"step {step} reward: {step}.5")
        torch.save(model.state_dict(), f"still_{step}.pt")


def case_file():
    model, _ = fit(lambda model: torch.save(model.state_dict(), "file.pt"))
    model.load_state_dict(torch.load("file.pt"))
    score(model)


def case_new_model():
    fit(lambda model: torch.save({"model": model.state_dict()}, "new.pt"))
    model = network()
    model.load_state_dict(torch.load("new.pt")["model"])
    score(model)


def case_kept_model():
    score(fit(copy.deepcopy)[1])


def case_differs():
    model, best = fit(copied_state, lambda score: explog.log(val_acc=score))
    model.load_state_dict(best)
    evaluate(model)
    explog.log(val_acc=0.8)


def case_saved_late():
    model, best = fit(copied_state)
    torch.save(best, "best.pt")
    torch.save(model.state_dict(), "last.pt")
    model.load_state_dict(best)
    torch.save(model, "reloaded.pt")


def case_trains_on():
    model, best = fit(copied_state)
    model.load_state_dict(best)
    for _ in train(model, 1):
        print("train_loss: 0.25")
    evaluate(model)
    print("val_acc: 0.7")


def case_target_network():
    model, target = network(), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 7):
        with torch.no_grad():
            model(torch.randn(4, 4))  # It acts in four environments.
            goal = target(torch.randn(8, 4))
        (model(torch.randn(8, 4)) - goal).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 3 == 1:
            target.load_state_dict(model.state_dict())
        print(f"step {step} reward: {step}.5")


def case_average():
    model = network()
    average = torch.optim.swa_utils.AveragedModel(model)
    for step in train(model):
        average.update_parameters(model)
        evaluate(average)
        print(f"step {step} reward: {step}.5")


def case_state_dict():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in train(model, optimizer=optimizer):
        optimizer.zero_grad()
        get_state_dict(model, optimizer)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch):
        return self.network(batch).square().mean()

    def validation_step(self, batch):
        self.network(batch)
        self.log("val_acc", SCORES[self.global_step])

    def test_step(self, batch):
        self.network(batch)
        self.log("test_loss", 0.25)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def case_lightning():
    loader = torch.utils.data.DataLoader(torch.randn(16, 4), 8)
    trainer = lightning.Trainer(
        max_epochs=3,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(monitor="val_acc", mode="max"),
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), loader, copy.copy(loader))
    trainer.test(dataloaders=copy.copy(loader), ckpt_path="best", verbose=False)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, x, labels):
        return {"loss": (y := self.network(x)).square().mean(), "logits": y}


def case_trainer():
    data = [{"x": x, "labels": 0.0} for x in torch.randn(16, 4)]
    scores = iter([*SCORES.values(), SCORES[4]])
    arguments = transformers.TrainingArguments(
        "trainer",
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model="score",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        Regression(),
        arguments,
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"score": next(scores)},
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model("final")


if __name__ == "__main__":
    run_cases(globals())
