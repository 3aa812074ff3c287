"""A DDP trainer on gloo that stalls in the way that its first argument names, and writes `done-RANK`.

With `--spin` it stands in for NCCL, under which a rank waits at full CPU, in its own code.
"""

import argparse
import os
import re
import threading
import time
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

parser = argparse.ArgumentParser()
parser.add_argument("fault")
parser.add_argument("--spin", action="store_true")
parser.add_argument("--timeout", type=float, default=1800)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
lock = threading.Lock()


def due(fault, once=False):
    if args.fault != fault or rank != world - 1 or (once and Path("struck").exists()):
        return False
    Path("struck").touch()
    return True


def work_for(seconds):
    until = time.time() + seconds
    while time.time() < until:
        torch.ones(8).sum()
        time.sleep(0.01)
        torch.ones(8).mean()
        time.sleep(0.01)


class Samples(data.Dataset):
    def __len__(self):
        return 24 if args.fault.startswith("uneven") and rank == world - 1 else 32

    def __getitem__(self, index):
        with lock:
            return torch.full((4,), index / 32)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.rand(24 if rank == world - 1 else 32, 4))


class Unwritable:
    def __reduce__(self):
        threading.Event().wait()


def average_gradients():
    for parameter in model.parameters():
        work = dist.all_reduce(parameter.grad, async_op=True)
        while not work.is_completed():
            os.sched_yield()


def evaluate():
    model.eval()
    with torch.no_grad():
        for _ in range(3):
            model(torch.ones(4, 4))
    model.train()


if args.fault == "late-start" and rank == world - 1:
    for _ in range(int(1.5 * args.timeout)):
        time.sleep(1)
dist.init_process_group("gloo", timeout=timedelta(seconds=args.timeout))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
model = model if args.spin else nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
is_stream = args.fault == "uneven-stream"
loader = data.DataLoader(Stream() if is_stream else Samples(), 4, not is_stream, num_workers=args.workers)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16 if is_stream else 2 * len(loader))
held_out = data.DataLoader(torch.ones(12 * (rank + 1), 4), 4, shuffle=True)
step = 0
for epoch in range(args.epochs):
    if epoch and due("worker"):  # the workers are forked while the lock is held
        lock.acquire()
        threading.Timer(0.5, lock.release).start()
    # Lightning, for one, stops at the length and never asks for a batch beyond it.
    for batch in islice(loader, len(loader)) if args.fault == "uneven-by-length" else loader:
        step += 1
        if step == 11 and due("sleep", once=True):
            time.sleep(3600)
        if step == 11 and due("gil", once=True):
            re.match(r"(a+)+b", "a" * 99)
        if step == 3 and due("skip"):
            continue
        if due("slow"):
            time.sleep(0.08)
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        if args.spin:
            average_gradients()
        optimizer.step()
        schedule.step()
    if due("evaluate"):
        evaluate()
    if not epoch and due("long-work"):
        work_for(1.5 * args.timeout)
    if due("save", once=True):
        torch.save({"model": model.state_dict(), "more": Unwritable()}, "last.pt")
    if due("leave"):
        break
    if args.fault == "skip":
        dist.all_reduce(torch.ones(1))
    if args.fault != "leave":
        dist.barrier()
if args.fault == "race":
    tried = Path(os.environ["LAUNCHER_ATTEMPT"], "tried")
    try:
        while rank == 0 and not tried.exists():  # it is always behind
            time.sleep(0.01)
        if rank == 0:
            os.makedirs("final", exist_ok=True)
        torch.save(model.state_dict(), f"final/{rank}.pt")
    finally:
        tried.touch()
        while not Path("final/0.pt").exists():
            time.sleep(0.01)
    dist.barrier()
assert len(held_out) == len(list(held_out))
Path(f"done-{rank}").write_text(f"{step} {next(model.parameters()).tolist()}")
dist.destroy_process_group()
