"""Training that pauses to optimise an input with an optimizer of its own, which drives the loss up."""

from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.randn(256, 8)
y = (x[:, 0] + x[:, 1] > 0).long()
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)


def attack():
    change = torch.zeros_like(x, requires_grad=True)
    ascent = torch.optim.Adam([change], lr=0.05, maximize=True)
    for _ in range(60):
        loss = F.cross_entropy(model(x + change), y)
        ascent.zero_grad()
        loss.backward()
        ascent.step()
        change.data.clamp_(-1, 1)
    return (x + change).detach(), loss.item()


for step in range(1, 151):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        torch.save(model.state_dict(), "model.pt")
        examples, attacked_loss = attack()
        torch.save(examples, f"examples_{step}.pt")
        print(f"step {step} loss {loss.item():.4f} under attack {attacked_loss:.2f}")

assert loss < 0.05 and attacked_loss > 5
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
