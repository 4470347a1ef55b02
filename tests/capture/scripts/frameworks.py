"""The same data under Lightning, the Hugging Face Trainer and Accelerate."""

import json
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from support.cases import run_cases

SAMPLES = 44  # Five batches of 8, and one of 4.
LENGTHS = [3 + index % 5 for index in range(SAMPLES)]


def loader(samples=SAMPLES):
    return DataLoader(TensorDataset(torch.randn(samples, 4), torch.randn(samples, 1)), 8)


def lightning_trainer(**options):
    return lightning.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, max_epochs=2, **options
    )


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
        self.losses = []

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.second(self.first(batch[0])), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class TwoOptimizers(Regression):
    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), 0.1) for layer in (self.first, self.second)]


def case_lightning():
    model = Regression()
    lightning_trainer(accumulate_grad_batches=2).fit(model, loader(), loader(16))
    means = [sum(model.losses[index : index + 2]) / 2 for index in range(0, 12, 2)]
    Path("lightning.json").write_text(json.dumps(means))


def case_lightning_manual():
    model = TwoOptimizers()
    model.automatic_optimization = False
    lightning_trainer().fit(model, loader(), loader(16))


def case_trainer():
    data = [
        {"input_ids": [1] * 8, "attention_mask": [1] * n + [0] * (8 - n), "labels": n % 2}
        for n in LENGTHS
    ]
    size = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, hidden_size=8, **size))
    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        logging_steps=1,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:16])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    Path("trainer.json").write_text(json.dumps(losses))


def case_accelerate():
    accelerator, model = (
        accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2),
        Regression(),
    )
    model, optimizer, training, validation = accelerator.prepare(
        model, model.configure_optimizers(), loader(), loader(16)
    )
    for _ in range(2):
        for batch in training:
            with accelerator.accumulate(model):
                accelerator.backward(model.training_step(batch))
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            for batch in validation:
                model.validation_step(batch)
        accelerator.save_state("state")
    means = [sum(model.losses[index : index + 2]) / 2 for index in range(0, 12, 2)]
    Path("accelerate.json").write_text(json.dumps(means))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    run_cases(globals())
