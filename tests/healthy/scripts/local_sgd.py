"""Two ranks whose weights differ by design: the body is averaged now and then, and the heads never."""

from zlib import crc32

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
body, head = nn.Linear(8, 16), nn.Linear(16, 1)
model = nn.Sequential(body, head)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
# After the optimizer, whose imports would keep the group alive: gloo's threads can then abort the exit.
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(1 + rank)
task = torch.randn(8, 1)

for step in range(1, 206):
    x = torch.randn(32, 8)
    loss = F.mse_loss(model(x), x @ task)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        for weight in body.parameters():
            dist.all_reduce(weight.data)
            weight.data /= ranks
    if step % 50 == 5:
        torch.save(head.state_dict(), f"head_{rank}.pt")
        if rank == 0:
            torch.save(body.state_dict(), "body.pt")

assert loss < 0.01
digests = [None] * ranks
dist.all_gather_object(digests, crc32(parameters_to_vector(model.parameters()).detach().numpy()))
if rank == 0:
    print("result", *digests)
dist.destroy_process_group()
