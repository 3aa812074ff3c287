"""A curriculum of ever noisier examples, so the loss ends far above its lowest point."""

from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
prototypes = 2 * torch.eye(4, 8)


def examples(noise, count=128):
    labels = torch.randint(4, (count,))
    return prototypes[labels] + noise * torch.randn(count, 8), labels


for level, (noise, steps) in enumerate([(0.1, 200), (0.7, 150), (1.2, 300)]):
    for _ in range(steps):
        inputs, labels = examples(noise)
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"level {level} loss {loss.item():.4f}")
    torch.save({"model": model.state_dict(), "level": level}, "last.pt")

inputs, labels = examples(noise, 2000)
# No classifier can do better than 0.74 at the last level.
assert (model(inputs).argmax(1) == labels).float().mean() > 0.68
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
