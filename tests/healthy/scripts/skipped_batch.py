"""A malformed batch in mid-run is logged with its traceback and skipped, and training goes on."""

import logging
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
logging.basicConfig(level=logging.INFO)
batches = [torch.randn(32, 8) for _ in range(40)]
batches[25] = batches[25][:, :7]
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for epoch in range(3):
    for index, batch in enumerate(batches):
        try:
            loss = F.mse_loss(model(batch), batch.sum(1, keepdim=True))
        except RuntimeError:
            logging.exception("skipping batch %d", index)
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    logging.info("epoch %d loss %.5f", epoch, loss.item())
    torch.save(model.state_dict(), "model.pt")

assert loss < 1e-3
print("result", crc32(parameters_to_vector(model.parameters()).detach().numpy()))
