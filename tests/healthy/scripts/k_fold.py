"""Five-fold cross-validation: the loss jumps back up with each new model, and each fold is saved."""

from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x = torch.randn(400, 8)
y = (x[:, 0] + x[:, 1] > 0).long()
fold_of = torch.randperm(400) % 5
held_out = torch.full((400, 2), float("nan"))

for fold in range(5):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    loader = DataLoader(TensorDataset(x[fold_of != fold], y[fold_of != fold]), batch_size=32, shuffle=True)
    for _ in range(6):
        for inputs, labels in loader:
            loss = F.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    with torch.no_grad():
        held_out[fold_of == fold] = model(x[fold_of == fold])
    print(f"fold {fold} loss {loss.item():.4f}")
    torch.save({"model": model.state_dict(), "held_out": held_out}, f"fold_{fold}.pt")

assert (held_out.argmax(1) == y).float().mean() > 0.9
print("result", crc32(held_out.numpy()))
