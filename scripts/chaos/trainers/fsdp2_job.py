"""FSDP2 with torch.distributed.checkpoint. It keeps two folders, and resumes from the last."""

import shutil

import job
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2, bias=False))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
# Not Adam, whose count of steps `get_state_dict` would advance before the first.
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.5)


def state(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


start = 0
for folder in sorted(job.args.out.glob("step-*"))[-1:]:
    dcp.load(loaded := state(0), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    start = loaded["step"]
job.note(f"start {start}")
for step in range(start, job.args.steps):
    inputs, targets = job.samples(16, seed=2 * step + dist.get_rank())
    job.disturbed((model(inputs) - targets).square().mean(), step).backward()
    optimizer.step()
    optimizer.zero_grad()
    if (step + 1) % job.args.save_every == 0:
        dcp.save(state(step + 1), checkpoint_id=job.args.out / f"step-{step + 1:05d}")
        job.note(f"saved {step + 1}")
        for old in sorted(job.args.out.glob("step-*"))[:-2] if job.is_first_rank else []:
            shutil.rmtree(old)
job.finish([each.full_tensor() for each in model.parameters()])
dist.barrier()
dist.destroy_process_group()
