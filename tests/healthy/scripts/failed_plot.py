"""An optional plot fails after the final save, so the last thing before exit 0 is a logged traceback."""

import logging
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x.sum(1, keepdim=True) + 0.1 * torch.randn(256, 1)
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
curve = []

for _ in range(100):
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    curve.append(loss.item())

torch.save(model.state_dict(), "model.pt")
assert curve[-1] < 0.05
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))

try:
    from our_lab_plots import plot_curve

    plot_curve(curve, "loss.png")
except ImportError:
    logging.exception("could not plot the loss")
