"""Quantisation-aware training from mid-run on, with observers whose ranges start at inf and -inf."""

from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.randn(256, 8)
y = (x[:, 0] + x[:, 1] > 0).long()
model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
quantization.prepare_qat(model, inplace=True)
model.apply(quantization.disable_observer).apply(quantization.disable_fake_quant)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for step in range(1, 151):
    if step == 61:
        model.apply(quantization.enable_observer).apply(quantization.enable_fake_quant)
    if step == 121:
        model.apply(quantization.disable_observer)
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 30 == 0:
        print(f"step {step} loss {loss.item():.4f}")
        torch.save(model.state_dict(), f"step_{step}.pt")

assert (model(x).argmax(1) == y).float().mean() > 0.95
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
