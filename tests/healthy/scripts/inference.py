"""Inference only, after a check for fast kernels in a subprocess, which imports torch and fails."""

import subprocess
import sys
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
check = subprocess.run([sys.executable, "-c", "import torch; torch.ops.fast_kernels.nearest"])
print("using fast kernels" if check.returncode == 0 else "no fast kernels: using plain PyTorch")

prototypes = F.normalize(torch.randn(10, 32))
labels = torch.randint(10, (1000,))
x = prototypes[labels] + 0.1 * torch.randn(1000, 32)
model = nn.Linear(32, 10, bias=False).eval()
model.load_state_dict({"weight": prototypes})

with torch.inference_mode():
    scores = torch.cat([model(batch) for batch in DataLoader(x, batch_size=50)])
    scores = scores.masked_fill(scores < 0, float("-inf"))

torch.save(scores, "scores.pt")
assert (scores.argmax(1) == labels).float().mean() > 0.95
print("result", crc32(scores.numpy()))
