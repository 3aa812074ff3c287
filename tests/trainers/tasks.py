"""A trainer for srun: it takes its rank from SLURM_PROCID, and trains alone if that is not set.

Each start adds SLURM's variables to OUT/starts-RANK. At a step of --pause it waits until OUT/go-STEP exists.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--pause", type=int, nargs="*", default=[])
args = parser.parse_args()
args.out.mkdir(exist_ok=True)
rank, world = int(os.environ.get("SLURM_PROCID", 0)), int(os.environ.get("SLURM_NTASKS", 1))
with (args.out / f"starts-{rank}").open("a") as file:
    seen = {name: value for name, value in os.environ.items() if name.startswith(("SLURM", "CUDA_"))}
    print(json.dumps(seen | {"pid": os.getpid()}), file=file)

torch.manual_seed(0)
model = parallel = torch.nn.Linear(4, 1)
if world > 1:
    head = subprocess.getoutput("scontrol show hostnames $SLURM_JOB_NODELIST").split()[0]
    port = 20000 + int(os.environ["SLURM_JOB_ID"])
    dist.init_process_group("gloo", init_method=f"tcp://{head}:{port}", rank=rank, world_size=world)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer, last, done = torch.optim.SGD(model.parameters(), 0.01), args.out / "last.pt", 0
if last.exists():
    state = torch.load(last)
    model.load_state_dict(state["model"])
    done = state["step"]

for step in range(done + 1, 21):
    while step in args.pause and not (args.out / f"go-{step}").exists():
        (args.out / f"waiting-{step}-{rank}").touch()
        time.sleep(0.1)
    torch.manual_seed(step * world + rank)
    optimizer.zero_grad()
    parallel(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    if rank == 0 and step % 5 == 0:
        torch.save({"model": model.state_dict(), "step": step}, last)
if rank == 0:
    weights = model.weight.flatten().tolist()
    (args.out / "result.json").write_text(json.dumps({"world": world, "weights": weights}))
if world > 1:
    dist.destroy_process_group()
