"""MAML: an inner step through torch.autograd.grad, and several backward passes for each outer step."""

from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)


def loss_after_adapting():
    x = torch.randn(64, 4)
    y = x @ (2 + torch.randn(4, 1))
    weights = dict(model.named_parameters())
    gradients = torch.autograd.grad(F.mse_loss(model(x[:32]), y[:32]), weights.values(), create_graph=True)
    adapted = {name: weights[name] - 0.1 * g for name, g in zip(weights, gradients, strict=True)}
    return F.mse_loss(functional_call(model, adapted, x[32:]), y[32:])


for step in range(1, 121):
    optimizer.zero_grad()
    for _ in range(4):
        loss = loss_after_adapting()
        (loss / 4).backward()
    optimizer.step()
    if step % 30 == 0:
        print(f"step {step} loss {loss.item():.3f}")

torch.save(model.state_dict(), "model.pt")
# Without adapting, the best possible loss is 4.
assert sum(loss_after_adapting().item() for _ in range(40)) / 40 < 1.5
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
