"""fp16 with a GradScaler that starts far too high and grows fast, so that it often skips a step."""

from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x.sum(1, keepdim=True) + 0.1 * torch.randn(256, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, growth_interval=10)
skipped = []

for step in range(1, 201):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    if not norm.isfinite():
        skipped.append(step)
        print(f"step {step} loss {loss.item():.4f} grad_norm {norm.item()}")
    if step % 50 == 0:
        torch.save({"model": model.state_dict(), "scaler": scaler.state_dict()}, "last.pt")

assert loss < 0.05 and skipped[:12] == list(range(1, 13)) and skipped[-1] > 100
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
