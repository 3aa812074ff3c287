"""Building blocks for the scripts in the checkpoint tests. Each has its own way to save and resume.

FAULTS lists the faults to inject, once each: `kill@25`, `nan@35`, `climb@45` (NaN 30 steps later), `bug@7`,
`wait@9`. A prefix names the model: `b:nan@15`.
"""

import os
import signal
import sys
import time

import torch

rank = int(os.environ.get("RANK", 0))
handed = sys.argv[-1] if "--resume" in sys.argv else None


def once(name):
    marker = os.path.join(os.environ.get("MARKERS", "."), f"struck-{name}-{rank}")
    return not os.path.exists(marker) and not open(marker, "w").close()


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.02)


class Fatal:
    """Kills the process in the middle of the save that it is part of."""

    __reduce__ = die


class Job:
    def __init__(self, name="", seed=0, momentum=0.5):
        if seed is not None:
            torch.manual_seed(seed)
        self.name, self.step = name, 0
        self.model = torch.nn.Linear(4, 2)
        self.model.register_buffer("updates", torch.tensor(0))
        self.new_optimizer(momentum=momentum)
        self.weight = 1.0  # of the loss
        self._blow = 1.0

    def new_optimizer(self, lr=0.002, momentum=0.5):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr, momentum)

    def due(self, kind):
        fault = f"{self.name}{':' if self.name else ''}{kind}@{self.step + 1}"
        return fault in os.environ.get("FAULTS", "").split() and once(fault)

    def run(self, until, every=10):
        """Train, and yield at every step at which to save."""
        print(f"start {self.name}{self.step}")
        while self.step < until:
            self.train()
            if self.step % every == 0:
                yield self.step
        print(f"end {self.name}{self.step} after {int(self.model.updates)} updates")

    def train(self):
        if self.due("wait"):
            open(f"waiting-{self.name}", "w").close()
            wait_for(f"go-{self.name}")
        if self.due("kill"):
            die()
        if self.due("bug"):
            raise NameError("a typo")
        if self._blow > 1 or self.due("climb"):
            self._blow *= 2
        if explodes := self.due("nan"):  # from sound weights it would be a bad batch, and only be dropped
            self.model.weight.data.fill_(1e30)
        factor = float("nan") if explodes or self._blow > 2**30 else self._blow * self.weight
        self.optimizer.zero_grad()
        ((self.model(torch.ones(4)) - 30).square().sum() * factor).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.model.updates += 1
        self.step += 1

    def state(self, **more):
        return {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            **more,
        }

    def restore(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.step = state["step"]

    def resume(self, path):
        if path and os.path.exists(path):
            self.restore(torch.load(path))
        return self
