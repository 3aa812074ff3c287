"""Trains one model with each of the wrappers that the arguments name, and never saves.

With KILLS set, the last rank dies at step 13 and at step 22 of each.
"""

import hashlib
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
RANK = dist.get_rank()


def fault(name, step):
    marker = f"struck-{name}-{step}"
    is_due = os.environ.get("KILLS") and step in (13, 22) and dist.get_rank() == dist.get_world_size() - 1
    if is_due and not os.path.exists(marker) and not open(marker, "w").close():
        os.kill(os.getpid(), signal.SIGKILL)


def wrap(name, model):
    if name == "fsdp":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    if name == "fsdp2":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)
    if name == "power_sgd":  # the hook counts the steps, and changes its method after both kills
        from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=100)  # two buckets hang on gloo
        model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=26), powerSGD_hook)
        return model
    model = nn.parallel.DistributedDataParallel(model)
    return model if name == "ddp" else torch.compile(model, backend=name)


def train(name, width):
    torch.manual_seed(0)
    inputs = torch.randn(90, 4)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 512)
    model = wrap(name, nn.Sequential(*layers, nn.Tanh(), nn.Linear(512, 1)))
    optimizer, sampler, step = torch.optim.AdamW(model.parameters(), 1e-3), DistributedSampler(data), 0
    torch.manual_seed(RANK)
    for epoch in range(5):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(data, 8, sampler=sampler):
            loss = (model(x) - y).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            fault(name, step := step + 1)
        with torch.no_grad():
            score = model.eval()(inputs).sum()
            dist.all_reduce(score)
            model.train()
    outputs = model.eval()(inputs).tolist(), score.item()
    os.write(1, f"result {name} {RANK} {hashlib.sha1(repr(outputs).encode()).hexdigest()}\n".encode())


for number, name in enumerate(sys.argv[1:]):
    train(name, width=512 + number)
dist.barrier()
dist.destroy_process_group()
