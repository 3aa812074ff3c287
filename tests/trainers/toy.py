"""An ordinary, deterministic trainer that resumes from OUT/last.pt, and fails on request.

It runs alone or under torchrun, and ends by writing OUT/result.json: the weights' digest, whether they
are finite, and the loss before and after.
"""

import argparse
import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

FAULTS = "io kill kill-in-save loop key-error label ecc nan wait"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument("--sleep", type=float, default=0.0, help="seconds per step")
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--warmup", type=int, default=1)
parser.add_argument("--raise-on-nan", action="store_true")
parser.add_argument("--half", action="store_true", help="fp16 autocast, with activations that outgrow it")
parser.add_argument("--unused", action="store_true", help="leave a head unused on every third step")
parser.add_argument("--twice", action="store_true", help="run one block twice, under checkpointing")
parser.add_argument("--starve", action="store_true", help="use the head only where the output is finite")
parser.add_argument("--static-graph", action="store_true")
parser.add_argument("--noisy", action="store_true", help="print what looks like trouble")
parser.add_argument("--numbered", action="store_true", help="save OUT/step-N.pt, and resume from the latest")
parser.add_argument("--ballast", type=int, default=0, help="numbers that make a checkpoint larger")
parser.add_argument("--history", type=Path, help="a file in which to note each start, save and NaN")
parser.add_argument("--no-resume", action="store_true")
parser.add_argument("--exit-0-on-term", action="store_true", help="save, then exit 0")
parser.add_argument(
    "--fault",
    action="append",
    default=[],
    metavar="KIND@STEP[:RANK]",
    help=f"strikes once, on rank 0 by default. The kinds: {FAULTS}. `ecc` is a stand-in message; "
    "`wait` creates OUT/waiting-STEP and waits until OUT/go-STEP exists",
)
args = parser.parse_args()
rank = int(os.environ.get("RANK", 0))
terminated = []


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8, bias=False)
        self.block = nn.Linear(8, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, inputs, step):
        hidden = self.first(inputs)
        if args.half:
            scale = 1.4**step
            hidden = (hidden * scale).float() / scale
        for _ in range(2 if args.twice else 0):
            hidden = hidden + 0.01 * checkpoint(self.block, hidden, use_reentrant=True).tanh()
        output = (hidden + 0.01 * self.block(inputs).tanh()).sum(1, keepdim=True)
        if (args.unused and step % 3 == 2) or (args.starve and not output.isfinite().all()):
            return output
        return output + 0.1 * self.head(inputs)


class Killer:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def note(text):
    if args.history:
        with args.history.open("a") as file:
            print(text, file=file)


def due(kind, step):
    if not {f"{kind}@{step}:{rank}", f"{kind}@{step}" if rank == 0 else ""} & set(args.fault):
        return False
    marker = args.out / f"struck-{kind}-{step}-{rank}"
    fresh = not marker.exists()
    marker.touch()
    return fresh


def strike(step):
    if due("io", step):
        raise OSError(5, "Input/output error", "/data/shard-0007.tar")
    if due("kill", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if due("key-error", step):
        print({"image": 0}["label"])
    if due("label", step):
        nn.functional.cross_entropy(torch.zeros(1, 10), torch.tensor([12]))
    if due("ecc", step):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if due("loop", step):
        while True:
            print("retrying the next batch", flush=True)
            time.sleep(0.05)
    if due("wait", step):
        (args.out / f"waiting-{step}").touch()
        while not (args.out / f"go-{step}").exists() and not terminated:
            time.sleep(0.05)


def batch(step):
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(1000 * step + rank))
    return inputs, inputs @ torch.linspace(-1, 1, 8)[:, None]


def save(step, model, optimizer, scheduler):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    state["scheduler"] = scheduler.state_dict()
    state["ballast"] = torch.zeros(args.ballast)
    if due("kill-in-save", step):
        state["killer"] = Killer()
    torch.save(state, args.out / (f"step-{step:05d}.pt" if args.numbered else "last.pt"))
    note(f"saved {step}")


def train():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr / 8, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / args.warmup))

    def evaluate():
        inputs, targets = batch(0)
        with torch.no_grad():
            return nn.functional.mse_loss(model(inputs, 0), targets).item()

    untrained, start = evaluate(), 0
    saved = sorted(args.out.glob("step-*.pt" if args.numbered else "last.pt"))
    if saved and not args.no_resume:
        state = torch.load(saved[-1])
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        scheduler.load_state_dict(state["scheduler"])
        start = state["step"]
        print(f"resumed from step {start}")
    if rank == 0:
        note(f"start {start}")
    wrapped = model
    if dist.is_initialized():
        wrapped = nn.parallel.DistributedDataParallel(model, static_graph=args.static_graph)

    for step in range(start, args.steps):
        strike(step)
        inputs, targets = batch(step)
        if due("nan", step):
            note("nan")
            inputs = inputs / 0
        with torch.autocast("cpu", dtype=torch.float16 if args.half else torch.bfloat16, enabled=args.half):
            loss = nn.functional.mse_loss(wrapped(inputs, step).float(), targets)
        if args.raise_on_nan and not loss.isfinite():
            raise FloatingPointError(f"Loss became infinite or NaN at iteration={step}!")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        time.sleep(args.sleep)
        if args.noisy:
            print(f"step {step} loss: {loss.item():.4f} (inf) mAP: nan")
            print(
                "WARNING: caught 'CUDA out of memory. Tried to allocate 2.00 GiB', skipping", file=sys.stderr
            )
        if rank == 0 and ((step + 1) % args.save_every == 0 or terminated):
            save(step + 1, model, optimizer, scheduler)
        if terminated:
            sys.exit(0)

    if rank == 0:
        weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        result = {
            "digest": hashlib.sha256(repr(weights.tolist()).encode()).hexdigest(),
            "finite": bool(weights.isfinite().all()),
            "untrained": untrained,
            "loss": evaluate(),
        }
        (args.out / "result.json").write_text(json.dumps(result))
    if dist.is_initialized():
        dist.barrier()


args.out.mkdir(parents=True, exist_ok=True)
if args.exit_0_on_term:
    signal.signal(signal.SIGTERM, lambda *_: terminated.append(True))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
try:
    train()
finally:
    if dist.is_initialized():
        dist.destroy_process_group()
