"""Lightning, which keeps the checkpoint of its latest epoch and has to be told where that is."""

import job
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCH = 10  # steps


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

    def on_train_start(self):
        job.note(f"start {self.global_step}")

    def training_step(self, batch):
        loss = job.disturbed(nn.functional.mse_loss(self.net(batch[0]), batch[1]), self.global_step)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.001)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Trainer(lightning.Trainer):
    def save_checkpoint(self, *arguments, **options):
        super().save_checkpoint(*arguments, **options)
        job.note(f"saved {self.global_step}")


model, checkpoint = Regression(), next(iter(job.other_words), None)
Trainer(
    accelerator="cpu",
    max_epochs=job.args.steps // EPOCH,
    callbacks=ModelCheckpoint(job.args.out, "{step}", every_n_epochs=job.args.save_every // EPOCH),
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(model, DataLoader(TensorDataset(*job.samples(EPOCH * 16)), 16), ckpt_path=checkpoint)
job.finish(model.parameters())
