"""A learning-rate finder that drives a copy of the model to its first NaN, then trains the original."""

import copy
import math
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x.sum(1, keepdim=True) + 0.1 * torch.randn(256, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1))


def update(model, optimizer):
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


trial, losses = copy.deepcopy(model), {}
optimizer = torch.optim.SGD(trial.parameters(), lr=1e-4)
for rate in torch.logspace(-4, 3, 100).tolist():
    optimizer.param_groups[0]["lr"] = rate
    loss = update(trial, optimizer)
    if math.isnan(loss):
        print(f"lr {rate:.3g} loss {loss}: the search is over")
        break
    losses[rate] = loss
assert math.isnan(loss)

optimizer = torch.optim.SGD(model.parameters(), lr=min(losses, key=losses.get) / 10)
for _ in range(150):
    loss = update(model, optimizer)

print(f"loss {loss:.4f}")
torch.save(model.state_dict(), "model.pt")
assert loss < 0.05
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
