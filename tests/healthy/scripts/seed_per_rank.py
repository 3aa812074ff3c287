"""Two torchrun ranks with no process group: each trains its own seed, for its own time, into its own file."""

import os
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x.sum(1, keepdim=True) + 0.1 * torch.randn(256, 1)
seed = int(os.environ["RANK"])
torch.manual_seed(seed)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for step in range(1, 101 + 200 * seed):
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        torch.save(model.state_dict(), f"seed_{seed}.pt")
        with open("losses.csv", "a") as table:
            print(seed, step, loss.item(), sep=",", file=table)

assert loss < 0.05
digest = crc32(parameters_to_vector(model.parameters()).detach().numpy())
# In one piece, as the ranks share their output.
print(f"result {seed} {digest}\n", end="")
