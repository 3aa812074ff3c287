"""Gradient descent by hand on bare tensors, with no module and no optimizer, saved by NumPy."""

from zlib import crc32

import numpy
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.randn(256, 8)
y = (x[:, 0] + x[:, 1] > 0).long()
weights = [(0.3 * torch.randn(shape)).requires_grad_() for shape in [(8, 16), (16, 2)]]

for step in range(1, 301):
    logits = (x @ weights[0]).tanh() @ weights[1]
    loss = F.cross_entropy(logits, y)
    loss.backward()
    for weight in weights:
        weight.data -= 0.5 * weight.grad
        weight.grad = None
    if step % 100 == 0:
        print(f"step {step} loss {loss.item():.4f}")
        numpy.savez("weights.npz", *(weight.detach().numpy() for weight in weights))

assert (logits.argmax(1) == y).float().mean() > 0.97
print("result", crc32(parameters_to_vector(weights).detach().numpy()))
