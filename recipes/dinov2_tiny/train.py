"""Self-supervised DINOv2 training at toy size, on one process or under torchrun. Needs torch 2.3 or later.

An ordinary script that knows nothing of any launcher, with one weakness on purpose: in fp16, the default,
`losses.sinkhorn` overflows after a few checkpoints and the loss becomes NaN.
"""

from __future__ import annotations

import argparse
import copy
import json
import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from data import Images, digits, folder, knn_accuracy, patch_mask, two_views
from losses import dinov2_loss, over_ranks
from model import PATCHES, Network
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
WARMUP_STEPS, WEIGHT_DECAY, MAX_GRAD_NORM, TEACHER_MOMENTUM = 50, 0.04, 3.0, 0.95


def say(line: str) -> None:
    if RANK == 0:
        print(line, flush=True)


def arguments() -> tuple[argparse.Namespace, Images]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output"), help="for last.pt and results.json")
    parser.add_argument("--data", default="digits", help="'digits', or a folder of images")
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=32, help="images in a step, over all ranks")
    parser.add_argument("--lr", type=float, default=0.004)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--log-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.batch < 2 * WORLD or min(args.steps, args.save_every, args.log_every) < 1:
        parser.error("--batch needs two images for each rank; every count of steps must be positive")
    try:
        return args, digits() if args.data == "digits" else folder(Path(args.data).expanduser())
    except ValueError as error:
        parser.error(str(error))


def join_ranks() -> torch.device:
    """Picks this rank's device: a GPU if there is one for each rank."""
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if WORLD > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def lr_factor(step: int, steps: int) -> float:
    """Linear warm-up, then a cosine."""
    if step <= WARMUP_STEPS:
        return step / WARMUP_STEPS
    return (1 + math.cos(math.pi * (step - WARMUP_STEPS) / (steps - WARMUP_STEPS))) / 2


class Trainer:
    """The student, its teacher and their optimizer."""

    def __init__(self, student: Network, device: torch.device, half: bool) -> None:
        self.device, self.half = device, half
        self.student = student
        self.teacher = copy.deepcopy(student).requires_grad_(False)
        self.parallel = DistributedDataParallel(student) if WORLD > 1 else student
        self.optimizer = torch.optim.AdamW(student.parameters(), weight_decay=WEIGHT_DECAY, foreach=True)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=half)

    def step(self, views: Tensor, lr: float) -> float:
        """One update. Returns the mean loss over the ranks, so that all of them see a NaN together."""
        views = views.to(self.device)
        mask = patch_mask(len(views), PATCHES).to(self.device)
        with torch.autocast(self.device.type, torch.float16, enabled=self.half):
            _, teacher_cosines = self.teacher(views)
            features, cosines = self.parallel(views, mask)
        loss = dinov2_loss(features, cosines, teacher_cosines, mask)

        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), MAX_GRAD_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.teacher.follow(self.student, TEACHER_MOMENTUM)
        return over_ranks(loss.detach() / WORLD).item()

    def parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("student", "teacher", "optimizer", "scaler")}

    def save(self, path: Path, step: int) -> None:
        torch.save({"step": step} | {name: part.state_dict() for name, part in self.parts().items()}, path)

    def resume(self, path: Path) -> int:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        for name, part in self.parts().items():
            if saved[name]:  # a scaler that was off saves nothing
                part.load_state_dict(saved[name])
        say(f"resumed from {path.name} at step {saved['step']}")
        return saved["step"]


def train(trainer: Trainer, pixels: Tensor, args: argparse.Namespace) -> None:
    checkpoint = args.out / "last.pt"
    done = trainer.resume(checkpoint) if checkpoint.exists() else 0
    for step in range(done + 1, args.steps + 1):
        # Seeding by step lets a resumed run see the batches that an undisturbed one would have seen.
        torch.manual_seed((args.seed * args.steps + step) * WORLD + RANK)
        lr = args.lr * lr_factor(step, args.steps)
        loss = trainer.step(two_views(pixels, args.batch // WORLD), lr)
        is_last = step == args.steps
        if step % args.log_every == 0 or is_last or not math.isfinite(loss):
            say(f"step {step}/{args.steps}  loss {loss:.4f}  lr {lr:.5f}")
        if not math.isfinite(loss):
            raise FloatingPointError(f"loss is {loss} at step {step}")
        if (step % args.save_every == 0 or is_last) and RANK == 0:
            trainer.save(checkpoint, step)


def evaluate(trained: Network, untrained: Network, images: Images, device: torch.device, out: Path) -> None:
    if len(images.labels.unique()) < 2:
        say("no k-NN accuracy: that needs the images in one folder for each class")
        return
    after, before = (knn_accuracy(network.backbone, images, device) for network in (trained, untrained))
    (out / "results.json").write_text(json.dumps({"knn": after, "knn_untrained": before}) + "\n")
    say(f"k-NN accuracy {after:.1f}% (untrained model: {before:.1f}%)")


def main() -> None:
    args, images = arguments()
    device = join_ranks()
    args.out.mkdir(parents=True, exist_ok=True)
    if not (args.out / "last.pt").exists():
        say(f"dinov2_tiny: {len(images.pixels)} images, {WORLD} rank(s) on {device.type}")
        if args.precision == "fp16":
            say("weak on purpose: under fp16 autocast its Sinkhorn step overflows (see losses.py)")

    torch.manual_seed(args.seed)
    _, channels, size, _ = images.pixels.shape
    untrained = Network(channels, size).to(device)
    trainer = Trainer(copy.deepcopy(untrained), device, half=args.precision == "fp16")
    train(trainer, images.pixels[~images.held_out], args)
    if RANK == 0:
        evaluate(trainer.teacher, untrained, images, device, args.out)
    if WORLD > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
