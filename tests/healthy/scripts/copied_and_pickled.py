"""Training goes on with copies of the model, optimizer, schedule and loader, then with TorchScript."""

import copy
import pickle
from zlib import crc32

import cloudpickle
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x.sum(1, keepdim=True) + 0.1 * torch.randn(256, 1)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
loader = DataLoader(TensorDataset(x, y), batch_size=16, shuffle=True)


def train(model, optimizer, schedule, loader):
    for inputs, targets in loader:
        loss = F.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    schedule.step()
    print(f"loss {loss.item():.4f}")


def through_file(state):
    torch.save(state, "whole.pt")
    return torch.load("whole.pt", weights_only=False)


state = model, optimizer, schedule, loader
for _ in range(2):
    train(*state)
    train(*(state := copy.deepcopy(state)))
    train(*(state := pickle.loads(pickle.dumps(state))))
    train(*(state := through_file(state)))
    # A function of the main module travels by value, as it would to a Ray or Dask worker.
    shipped, state = pickle.loads(cloudpickle.dumps((train, state)))
    shipped(*state)

scripted = torch.jit.script(state[0])
train(scripted, *state[1:])
scripted.save("scripted.pt")
model = torch.jit.load("scripted.pt")
assert F.mse_loss(model(x), y) < 0.05
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
