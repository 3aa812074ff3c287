"""A linear probe on a tiny BERT with transformers' Trainer. It resumes from the last checkpoint in out/."""

import os

import problem
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

torch.manual_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
model = BertForSequenceClassification(BertConfig(vocab_size=8, num_labels=1, **sizes, **no_dropout))
model.bert.requires_grad_(False)
_, targets = problem.samples()
tokens = torch.randint(8, (len(targets), 4))
optimizer = problem.WatchedSGD(model.classifier, problem.too_high_a_rate(model.bert(tokens).pooler_output))

os.makedirs("out", exist_ok=True)
Trainer(
    model,
    TrainingArguments(
        "out",
        use_cpu=True,
        bf16=True,
        max_steps=problem.STEPS,
        save_steps=problem.SAVE_EVERY,
        save_total_limit=2,  # by the time of the NaN it has deleted every checkpoint from before the climb
        per_device_train_batch_size=problem.BATCH,
        max_grad_norm=0,
        average_tokens_across_devices=False,  # it would multiply this loss by the number of ranks
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    ),
    train_dataset=[{"input_ids": x, "labels": y.item()} for x, y in zip(tokens, targets, strict=True)],
    optimizers=(optimizer, problem.schedule(optimizer)),
).train(resume_from_checkpoint=get_last_checkpoint("out"))
