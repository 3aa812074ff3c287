"""A grid search in one process, where two trials, the last among them, go to NaN and are discarded."""

import math
import shutil
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x.sum(1, keepdim=True) + 0.1 * torch.randn(256, 1)
scores = []

for trial, rate in enumerate([0.001, 5.0, 0.05, 0.01, 20.0]):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for step in range(1, 61):
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            torch.save(model.state_dict(), f"trial_{trial}.pt")
    print(f"trial {trial} lr {rate} loss {loss.item():.4f}")
    scores.append(loss.item())

score, best = min((score, trial) for trial, score in enumerate(scores) if math.isfinite(score))
shutil.copy(f"trial_{best}.pt", "best.pt")
assert score < 0.05 and math.isnan(scores[1]) and math.isnan(scores[-1])
print("result", crc32(parameters_to_vector(torch.load("best.pt").values()).numpy()))
