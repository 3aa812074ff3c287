"""A search in a pool of daemon workers, which append to one table; one trial goes to NaN."""

import math
import multiprocessing
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x.sum(1, keepdim=True) + 0.1 * torch.randn(256, 1)


def run_trial(rate):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(60):
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.save(model.state_dict(), f"lr_{rate}.pt")
    with open("trials.csv", "a") as table:
        print(rate, loss.item(), sep=",", file=table)
    return loss.item(), rate


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        trials = pool.map(run_trial, [0.001, 10.0, 0.05, 0.01], chunksize=1)
    score, rate = min(trial for trial in trials if math.isfinite(trial[0]))
    print(f"best lr {rate} loss {score:.4f}")
    best = torch.load(f"lr_{rate}.pt")
    torch.save(best, "best.pt")
    assert score < 0.05 and math.isnan(trials[1][0])
    print("result", crc32(parameters_to_vector(best.values()).numpy()))
