"""A learning-rate finder on the model itself, which runs a dozen steps past NaN and then restores it."""

import math
import os
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x.sum(1, keepdim=True) + 0.1 * torch.randn(256, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.5)


def update():
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "before_search.pt")
losses, failures = {}, 0
while failures <= 12:
    rate, loss = optimizer.param_groups[0]["lr"], update()
    if math.isnan(loss):
        failures += 1
        print(f"lr {rate:.3g} loss {loss}")
    else:
        losses[rate] = loss
    optimizer.param_groups[0]["lr"] *= 1.2

before = torch.load("before_search.pt")
os.remove("before_search.pt")
model.load_state_dict(before["model"])
optimizer.load_state_dict(before["optimizer"])
optimizer.param_groups[0]["lr"] = min(losses, key=losses.get) / 10
for _ in range(150):
    loss = update()

print(f"loss {loss:.4f}")
torch.save(model.state_dict(), "model.pt")
assert loss < 0.05
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
