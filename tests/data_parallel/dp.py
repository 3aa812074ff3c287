"""A DataParallel script whose model returns a list of ints, which `DataParallel.gather` cannot join."""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.head = nn.Linear(8, 3)
        self.seen = 0

    def forward(self, x):
        self.seen += len(x)
        features = self.body(x)
        return [16, 4, 1], self.head(features), features


def pretend_two_gpus(model):
    """On a CPU DataParallel only calls its module. This makes its real `forward` and `gather` run."""
    model.device_ids, model.output_device, model.dim = [0, 1], 0, 0
    model.src_device_obj = torch.device("cpu")
    model.scatter = lambda args, kwargs, ids: ([(part,) for part in args[0].chunk(len(ids))], [{}] * len(ids))
    model.replicate = lambda module, ids: [module] * len(ids)
    model.parallel_apply = lambda replicas, inputs, kwargs: [replicas[0](*args) for args in inputs]


def train(out, parallel=True, own_order=False):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(23, 6).double(), torch.randint(3, (23,)))
    order = torch.Generator().manual_seed(os.getpid()) if own_order else None
    model = nn.DataParallel(Detector().double())
    if parallel:
        pretend_two_gpus(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    out.mkdir(exist_ok=True)
    for _ in range(3):
        for x, y in DataLoader(data, batch_size=10, shuffle=True, generator=order):
            anchors, logits, features = model(x)
            contrastive = F.cross_entropy(features @ model(x + 0.1)[2].T, torch.arange(len(x)))
            loss = F.cross_entropy(logits, y, reduction="sum") / len(anchors) + contrastive
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad(), open(out / "evaluation.txt", "a") as log:
            print(F.cross_entropy(model(data.tensors[0])[1], data.tensors[1]).item(), file=log)
    torch.save(model.state_dict(), out / "model.pt")
    (out / "work.json").write_text(json.dumps(model.module.seen))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--own-order", action="store_true", help="shuffle differently in each process")
    train(Path("out"), own_order=parser.parse_args().own_order)
