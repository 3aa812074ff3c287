"""A Lightning job or one with transformers' Trainer. It saves now and then, and passes no checkpoint.

With KILLS set, it dies at step 17 and at step 33.
"""

import hashlib
import os
import signal
import sys

import torch
from torch.utils.data import DataLoader


def fault(step):
    marker = f"struck-{step}"
    is_due = os.environ.get("KILLS") and step in (17, 33) and os.environ.get("RANK", "0") == "0"
    if is_due and not os.path.exists(marker) and not open(marker, "w").close():
        os.kill(os.getpid(), signal.SIGKILL)


def with_lightning():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(
                torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)
            )

        def training_step(self, batch):
            fault(self.global_step)
            return self.measure(batch, "loss")

        def validation_step(self, batch):
            self.measure(batch, "score")

        def measure(self, batch, name):
            loss = (self.net(batch)[:, 0] - batch.sum(1).sin()).square().mean()
            self.log(name, loss, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "score"}

    model, data = Regression(), torch.randn(192, 4)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, max_steps=50, log_every_n_steps=4)
    trainer.fit(model, DataLoader(data, 8, shuffle=True), DataLoader(data[:32], 8))
    return model


def with_transformers():
    import transformers

    class Fault(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            fault(state.global_step)

    config = transformers.GPT2Config(vocab_size=16, n_positions=12, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    texts = [{"input_ids": text, "labels": text} for text in torch.randint(16, (96, 12))]
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "logging_steps": 4}
    arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=50, save_steps=14, **settings)
    transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[Fault()]).train()
    return model


torch.manual_seed(0)
weights = [each.tolist() for each in globals()[f"with_{sys.argv[1]}"]().parameters()]
os.write(1, f"\nresult {hashlib.sha1(repr(weights).encode()).hexdigest()}\n".encode())
