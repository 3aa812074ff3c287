"""A Lightning job that writes to a new timestamped folder each time, and passes `fit` no checkpoint."""

import os
import time

import lightning
import problem
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

features, targets = problem.samples()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.head(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = problem.WatchedSGD(self.head, problem.too_high_a_rate(features))
        return [optimizer], [{"scheduler": problem.schedule(optimizer), "interval": "step"}]


lightning.seed_everything(0)
lightning.Trainer(
    accelerator="cpu",
    devices=2,
    num_nodes=int(os.environ.get("NODES", 1)),
    strategy="ddp",
    precision="bf16-mixed",
    max_steps=problem.STEPS,
    callbacks=ModelCheckpoint(f"out/{time.time_ns()}", every_n_train_steps=problem.SAVE_EVERY),
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(
    Regression(),
    DataLoader(TensorDataset(features, targets), problem.BATCH),
)
