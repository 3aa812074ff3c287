"""An FSDP2 job that saves with torch.distributed.checkpoint, keeps two folders and resumes from the last."""

import argparse
import shutil
from pathlib import Path

import sharded
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--background", action="store_true")
background = parser.parse_args().background
dist.init_process_group("gloo")
for_saves = dist.new_group(backend="gloo")
model = sharded.network()
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), mp_policy=policy)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


class Writer(dcp.FileSystemWriter):
    def write_data(self, *arguments):
        written = super().write_data(*arguments)
        sharded.kill_if(self.path.name == "030", "save")
        return written


def state():
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


step, saving = 0, None
for folder in sorted(Path("out").glob("*"))[-1:]:
    dcp.load(loaded := state(), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    step = loaded["step"]
sharded.say(f"start {step}")
while step < sharded.STEPS:
    outputs = model(sharded.batch(step))
    sharded.loss(outputs, step).backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if saving and step % 10 == 3:
        saving.result()
    if step % 10 == 0:
        writer = Writer(f"out/{step:03d}")
        if background:
            saving = dcp.async_save(state(), storage_writer=writer, process_group=for_saves)
        else:
            dcp.save(state(), storage_writer=writer)
    if step % 10 == 4 and dist.get_rank() == 0:
        for old in sorted(Path("out").glob("*"))[:-2]:
            shutil.rmtree(old)
    sharded.kill_if(step == 15, "step")
if saving:
    saving.result()
sharded.say(f"end {outputs.dtype}")
dist.barrier()
dist.destroy_process_group()
