"""One process that never saves: epochs over a shuffled loader with a worker, dropout, and a validation."""

import job
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCH = 50  # steps

model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.1)
loader = DataLoader(TensorDataset(*job.samples(EPOCH * 16)), 16, shuffle=True, num_workers=1)
held_out = DataLoader(TensorDataset(*job.samples(64, seed=1)), 32)

for epoch in range(job.args.steps // EPOCH):
    model.train()
    for index, (inputs, targets) in enumerate(loader):
        loss = job.disturbed(nn.functional.mse_loss(model(inputs), targets), epoch * EPOCH + index)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        plateau.step(sum(nn.functional.mse_loss(model(x), y).item() for x, y in held_out))
job.finish(model.state_dict().values())
