"""A deterministic trainer that saves nothing, cannot resume, and notices a NaN only at its end."""

import argparse
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

from common import RANK, WORLD, classifier, device, nn, report, torch

parser = argparse.ArgumentParser()
parser.add_argument("--fault", default="", help="KIND@STEP, on the last rank")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--accumulation", type=int, default=1)
parser.add_argument("--half", action="store_true")
parser.add_argument("--fused", action="store_true")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--workers", type=int, default=1)
parser.add_argument("--rows", type=int, default=1, help="times that each sample is repeated")
parser.add_argument("--megabytes", type=float, help="of the GPU's memory that may be used")
parser.add_argument("--uneven", action="store_true")
parser.add_argument("--slow", action="store_true", help="keep the last rank's GPU busy in each step")
parser.add_argument("--timeout", type=float, default=600)
args = parser.parse_args()
dist, on_gpu = torch.distributed, device.TYPE == "cuda"

torch.manual_seed(0)
device.prepare(args.megabytes)
if "RANK" in os.environ:
    dist.init_process_group(device.BACKEND, timeout=timedelta(seconds=args.timeout))
core = model = classifier()
if args.fsdp:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
elif dist.is_initialized():
    model = nn.parallel.DistributedDataParallel(model, [0] if on_gpu else None, broadcast_buffers=False)
if args.compile:
    model = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=args.fused)
scaler = torch.amp.GradScaler(device.TYPE, enabled=args.half)
inputs = torch.randn(640 - 32 * RANK * args.uneven, 64, generator=torch.Generator().manual_seed(RANK))
data = torch.utils.data.TensorDataset(inputs, inputs[:, :10].argmax(1))
loader = torch.utils.data.DataLoader(
    data, args.batch_size, shuffle=True, num_workers=args.workers, pin_memory=on_gpu
)


def due(kind: str, always: bool = False) -> bool:
    if args.fault != f"{kind}@{step}" or RANK != WORLD - 1 or (Path("struck").exists() and not always):
        return False
    Path("struck").touch()
    return True


step = samples = 0
while step < args.steps:
    for index, (x, y) in enumerate(loader):
        if index % args.accumulation == 0:
            step += 1
            optimizer.zero_grad()
        samples += len(x)
        x, y = x.to(device.TYPE, non_blocking=True), y.to(device.TYPE, non_blocking=True)
        x, y = x.repeat(args.rows, 1), y.repeat(args.rows)
        if args.slow and RANK == WORLD - 1:
            device.occupy(2 * 10**8)
        if due("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if due("stuck"):
            time.sleep(3600)
        if due("label", always=True):
            y += 10
        if due("kernel", always=True):
            device.fail_in_a_kernel()
        if due("fragments", always=True):
            device.fragment()
        if due("batch", always=True):
            x = x * float("nan")
        if due("evaluation", always=True):
            with torch.no_grad():
                until = time.time() + 1.5 * args.timeout
                while time.time() < until:
                    nn.Identity()(x).sum().item()
        if due("skip", always=True):
            continue
        with torch.autocast(device.TYPE, torch.float16, enabled=args.half):
            if args.fault.startswith("overflow") and step >= int(args.fault.partition("@")[2]):
                x = nn.functional.linear(x * 1e6, torch.eye(64, device=device.TYPE)).float() / 1e6
            output = model(x)
            loss = nn.functional.cross_entropy(output, y)
        scaler.scale(loss / args.accumulation).backward()
        if (index + 1) % args.accumulation == 0:
            scaler.step(optimizer)
            scaler.update()
            print(f"step {step} loss {loss.item():.4f}", flush=True)
            time.sleep(0.02)
    if dist.is_initialized():
        dist.barrier()

report(
    core,
    steps=step,
    samples=samples,
    batch=len(x) // args.rows,
    loss=loss.item(),
    dtype=str(output.dtype).removeprefix("torch."),
    peak=device.peak_megabytes(),
    expandable=device.has_expandable_segments(),
    backend=dist.get_backend() if dist.is_initialized() else None,
)
if dist.is_initialized():
    dist.destroy_process_group()
