"""Early stopping far short of a schedule's declared total, with a best-so-far that starts at inf."""

from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
EPOCHS = 500
x = torch.randn(256, 8)
y = x.sum(1, keepdim=True) + 0.3 * torch.randn(256, 1)
loader = DataLoader(TensorDataset(x[:160], y[:160]), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
model.register_buffer("best", torch.tensor(float("inf")))
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=EPOCHS * len(loader))
waited = 0

for epoch in range(1, EPOCHS + 1):
    for inputs, targets in loader:
        loss = F.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        validation = F.mse_loss(model(x[160:]), y[160:])
    print(f"Epoch {epoch}/{EPOCHS} val_loss {validation.item():.4f} best {model.best.item():.4f}")
    torch.save({"model": model.state_dict(), "schedule": schedule.state_dict()}, "last.pt")
    waited += 1
    if validation < model.best:
        model.best, waited = validation, 0
        torch.save(model.state_dict(), "best.pt")
    if waited == 5:
        break

model.load_state_dict(torch.load("best.pt"))
assert model.best < 0.3 and epoch < EPOCHS / 10
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
