"""A mean teacher: an EMA copy labels the unlabelled data, and the weight of that term is ramped up."""

import copy
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
y = torch.arange(256) % 2
x = torch.randn(256, 8) + 1.5 * y[:, None]
student = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
teacher = copy.deepcopy(student).requires_grad_(False)
optimizer = torch.optim.SGD(student.parameters(), lr=0.05, momentum=0.9)

for step in range(1, 251):
    logits = student(x + 0.5 * torch.randn_like(x))
    consistency = F.mse_loss(logits.softmax(1), teacher(x).softmax(1))
    loss = F.cross_entropy(logits[:32], y[:32]) + 10 * min(1, max(0, step - 80) / 40) * consistency
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast, 0.05)
    if step % 50 == 0:
        print(f"step {step} loss {loss.item():.4f}")
        torch.save({"student": student.state_dict(), "teacher": teacher.state_dict()}, "last.pt")

assert (teacher.eval()(x).argmax(1) == y).float().mean() > 0.9
print("result", crc32(parameters_to_vector(teacher.parameters()).detach().numpy()))
