"""L-BFGS with a closure and a line search: many backward passes in each step, some at far worse points."""

from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.linspace(-3, 3, 128, dtype=torch.float64)[:, None]
model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)).double()
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=8, history_size=10, line_search_fn="strong_wolfe")


def closure():
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), x.sin())
    loss.backward()
    return loss


for step in range(1, 26):
    loss = optimizer.step(closure)
    if step % 5 == 0:
        print(f"step {step} loss {loss.item():.2e}")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")

assert loss < 1e-3
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
