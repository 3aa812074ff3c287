"""A deterministic trainer for a GPU that saves nothing and cannot resume. Each fault strikes once.

Several ranks can share one GPU: NCCL takes them for separate hosts, and connects them over loopback.
"""

import argparse
import hashlib
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--fault", default="", help="KIND@STEP, on the last rank")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--half", action="store_true")
parser.add_argument("--fused", action="store_true")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--workers", type=int, default=1)
parser.add_argument("--rows", type=int, default=1, help="times that each sample is repeated")
parser.add_argument("--megabytes", type=int, help="of the GPU's memory that may be used")
parser.add_argument("--uneven", action="store_true")
parser.add_argument("--slow", action="store_true", help="keep the last rank's GPU busy in each step")
parser.add_argument("--timeout", type=float, default=600)
args = parser.parse_args()
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", CUBLAS_WORKSPACE_CONFIG=":4096:8")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

torch.manual_seed(0)
torch.cuda.set_device(0)
if args.megabytes:
    torch.cuda.set_per_process_memory_fraction(args.megabytes * 2**20 / torch.cuda.mem_get_info()[1])
if "RANK" in os.environ:
    dist.init_process_group("nccl", timeout=timedelta(seconds=args.timeout))
blocks = [nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1)) for _ in range(12)]
core = model = nn.Sequential(*blocks, nn.Linear(64, 10)).cuda()
if args.fsdp:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
elif dist.is_initialized():
    model = nn.parallel.DistributedDataParallel(model, device_ids=[0], broadcast_buffers=False)
if args.compile:
    model = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=args.fused)
scaler = torch.amp.GradScaler(enabled=args.half)
inputs = torch.randn(640 - 32 * rank * args.uneven, 64, generator=torch.Generator().manual_seed(rank))
data = torch.utils.data.TensorDataset(inputs, inputs[:, :10].argmax(1))
loader = torch.utils.data.DataLoader(data, 32, shuffle=True, num_workers=args.workers, pin_memory=True)


def due(kind, always=False):
    if args.fault != f"{kind}@{step}" or rank != world - 1 or (Path("struck").exists() and not always):
        return False
    Path("struck").touch()
    return True


step = 0
while step < args.steps:
    for x, y in loader:
        step += 1
        x, y = x.cuda(non_blocking=True), y.cuda(non_blocking=True)
        x, y = x.repeat(args.rows, 1), y.repeat(args.rows)
        if args.slow and rank == world - 1:
            torch.cuda._sleep(2 * 10**8)
        if due("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if due("stuck"):
            time.sleep(3600)
        if due("label", always=True):
            y += 10
        if due("batch", always=True):
            x = x * float("nan")
        if due("evaluation", always=True):
            with torch.no_grad():
                until = time.time() + 1.5 * args.timeout
                while time.time() < until:
                    nn.Identity()(x).sum().item()
        if due("skip", always=True):
            continue
        with torch.autocast("cuda", torch.float16, enabled=args.half):
            if args.fault.startswith("overflow") and step >= int(args.fault.partition("@")[2]):
                x = nn.functional.linear(x * 1e6, torch.eye(64, device="cuda")).float() / 1e6
            loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        print(f"step {step} loss {loss.item():.4f}", flush=True)
        time.sleep(0.02)
    if dist.is_initialized():
        dist.barrier()

weights = [getattr(each, "_local_tensor", each).detach().cpu() for each in core.parameters()]
assert all(each.isfinite().all() for each in weights)
if rank == 0:
    Path("digest").write_text(
        hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights)).hexdigest()
    )
if dist.is_initialized():
    dist.destroy_process_group()
