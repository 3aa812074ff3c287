"""A tiny GPT-2 under transformers' Trainer, which keeps two checkpoint folders and resumes from the last."""

import job
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

EPOCH = 25  # steps


class Notes(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        job.note(f"start {state.global_step}")

    def on_save(self, args, state, control, **_):
        job.note(f"saved {state.global_step}")


class DisturbedTrainer(Trainer):
    def compute_loss(self, *arguments, **options):
        return job.disturbed(super().compute_loss(*arguments, **options), self.state.global_step)


no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, **no_dropout))
settings = TrainingArguments(
    str(job.args.out),
    use_cpu=True,
    num_train_epochs=job.args.steps // EPOCH,
    per_device_train_batch_size=4,
    learning_rate=0.001,
    save_steps=job.args.save_every,
    save_total_limit=2,
    disable_tqdm=True,
)
texts = [{"input_ids": text, "labels": text} for text in torch.randint(16, (EPOCH * 4, 8))]
trainer = DisturbedTrainer(model, settings, train_dataset=texts, callbacks=[Notes()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(job.args.out))
job.finish(model.parameters())
