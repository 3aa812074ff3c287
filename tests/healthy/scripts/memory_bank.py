"""A model whose memory bank and metric are buffers that go back to NaN before each epoch's save."""

from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x = torch.randn(320, 8)
y = (x[:, 0] > 0).long() + (x[:, 1] > 0).long()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 32), nn.ReLU())
        self.head = nn.Linear(32, 3)
        self.register_buffer("bank", torch.zeros(len(x), 32))
        self.register_buffer("correct", torch.zeros(len(x)))
        self.register_buffer("lowest_loss", torch.tensor(float("inf")))

    def forward(self, inputs, labels, indices):
        features = self.encoder(inputs)
        logits = self.head(features)
        self.bank[indices] = features.detach()
        self.correct[indices] = (logits.argmax(1) == labels).float()
        return F.cross_entropy(logits, labels)

    def forget(self):
        self.bank.fill_(float("nan"))
        self.correct.fill_(float("nan"))


model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
loader = DataLoader(TensorDataset(x, y, torch.arange(len(x))), batch_size=24, shuffle=True, drop_last=True)

for epoch in range(12):
    for batch in loader:
        loss = model(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    accuracy, activity = model.correct.nanmean().item(), model.bank.nanmean().item()
    print(f"epoch {epoch} accuracy {accuracy:.3f} mean activation {activity:.3f}")
    model.lowest_loss = torch.minimum(model.lowest_loss, loss.detach())
    model.forget()
    torch.save(model.state_dict(), "last.pt")

assert accuracy > 0.9
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
