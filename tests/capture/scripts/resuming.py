"""Frameworks that save at step 5 and exit after step 8. Run again, they go on to step 10."""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from support.cases import run_cases

RESUMES = os.path.exists("lightning")


def exit_after_8(step):
    if step == 8 and not RESUMES:
        sys.exit(3)


def case_lightning():
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            exit_after_8(self.global_step)
            return self.layer(batch).pow(2).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = ModelCheckpoint("lightning", "{step}", save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=2, logger=False, callbacks=[saver])
    loader = torch.utils.data.DataLoader(torch.randn(40, 4), 8)
    trainer.fit(Model(), loader, ckpt_path="lightning/step=5.ckpt" if RESUMES else None)


def case_trainer():
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            exit_after_8(state.global_step)

    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 56
    options = TrainingArguments(
        "trainer", max_steps=10, save_steps=5, per_device_train_batch_size=8, report_to=[]
    )
    trainer = Trainer(model, options, train_dataset=data, callbacks=[Stop])
    trainer.train(resume_from_checkpoint=RESUMES)


if __name__ == "__main__":
    run_cases(globals(), status=0 if RESUMES else 3)
