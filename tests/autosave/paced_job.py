"""A job that never saves. It trains at 20 steps a second until the file `enough` names its last step."""

import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
torch.manual_seed(1 + dist.get_rank())
step, last = 0, torch.zeros(1, dtype=torch.int64)
while not 0 < last.item() <= step:
    optimizer.zero_grad()
    (model(torch.randn(8, 4)) - 1).square().mean().backward()
    optimizer.step()
    step += 1
    time.sleep(0.05 * (not last.item()))
    last[0] = int(Path("enough").read_text() or 0) if os.path.exists("enough") else 0
    dist.all_reduce(last, dist.ReduceOp.MIN)
if dist.get_rank() == 0:
    Path("result").write_text(hashlib.sha1(repr(model.module.weight.tolist()).encode()).hexdigest())
dist.barrier()
dist.destroy_process_group()
