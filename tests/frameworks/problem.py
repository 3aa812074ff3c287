"""What the three jobs share: a regression that really diverges at their rate, and converges at half of it."""

import json
import os
import signal
from pathlib import Path

import torch

STEPS, WARMUP, SAVE_EVERY, BATCH = 150, 50, 15, 8
KILLED_AT = 40  # the step at which the rank VICTIM dies, once


def samples():
    """Features and targets. The features are nearly equal, so every batch has about the same curvature."""
    noise = torch.randn(64, 5, generator=torch.Generator().manual_seed(0))
    return 1 + 0.05 * noise[:, :4], 1 + 0.1 * noise[:, 4:]


def too_high_a_rate(features):
    """1.8 times the rate at which SGD on the mean squared error of a linear layer turns unstable."""
    with_bias = torch.nn.functional.pad(features, (0, 1), value=1)
    return 1.8 / torch.linalg.eigvalsh(with_bias.T @ with_bias / len(features))[-1].item()


class WatchedSGD(torch.optim.SGD):
    """Logs the rate that each step really used, found from how far the weights moved."""

    def __init__(self, head, lr):
        super().__init__(head.parameters(), lr)
        self.head, self.peak, self.steps = head, lr, 0
        head.register_forward_hook(lambda _, inputs, output: setattr(self, "dtype", str(output.dtype)))

    def step(self, closure=None):
        before = self.head.weight.detach().clone()
        loss = super().step(closure)
        rate = ((before - self.head.weight).norm() / self.head.weight.grad.norm()).item()
        entry = {
            "process": os.getpid(),
            "rate": rate / self.peak,
            "from": before.tolist(),
            "dtype": self.dtype,
        }
        rank = torch.distributed.get_rank()
        with open(f"steps-{rank}.jsonl", "a") as log:
            print(json.dumps(entry), file=log)
        self.steps += 1
        if self.steps == KILLED_AT and os.environ.get("VICTIM") == str(rank) and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return loss


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / WARMUP))
