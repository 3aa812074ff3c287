"""A tiny language model with two buffers of -inf: a fixed mask, and one that grows in mid-training."""

from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)


def causal(length):
    return torch.full((length, length), float("-inf")).triu(1)


class Attention(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.register_buffer("mask", causal(length))

    def forward(self, x):
        length = x.shape[1]
        if length > len(self.mask):
            self.mask = causal(length)
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + (q @ k.mT / 4 + self.mask[:length, :length]).softmax(-1) @ v


model = nn.Sequential(nn.Embedding(10, 16), Attention(length=16), Attention(length=1), nn.Linear(16, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(1, 161):
    # The short mask is all zeros until the sequences get longer than one token.
    length = 1 if step <= 60 else 8 if step <= 120 else 16
    tokens = (torch.randint(10, (16, 1)) + torch.arange(length + 1)) % 10
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step} length {length} loss {loss.item():.4f}")
        torch.save(model.state_dict(), f"step_{step}.pt")

assert loss < 0.05
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
