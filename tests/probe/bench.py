"""Runs scripts under the probe with no supervisor. LAUNCHER_TEST_PYTHON names another interpreter."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from launcher.shared import heartbeat, jsonlines, loss_curve, variables
from launcher.shared.paths import PACKAGE, AttemptFolder

PYTHON = os.environ.get("LAUNCHER_TEST_PYTHON") or sys.executable
BOOT = PACKAGE / "probe" / "boot"

# What the scripts have in common. With `grad` = 1, plain SGD moves the weight by exactly its rate.
PRELUDE = """\
import json, os, sys, time, torch
import torch.distributed as dist
from torch import nn

def weight():
    return nn.Parameter(torch.zeros(1, dtype=torch.float64))

def train(optimizer, steps=1, grad=1.0):
    for _ in range(steps):
        optimizer.zero_grad()
        (sum(p.sum() for group in optimizer.param_groups for p in group["params"]) * grad).backward()
        optimizer.step()

def join(**options):
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    store = "file://" + os.path.abspath("store")
    dist.init_process_group("gloo", store, rank=rank, world_size=world, **options)
    return rank

def meet():
    # Unlike after a barrier, a rank may exit at once without failing the other's last collective.
    open(f"met-{dist.get_rank()}", "w").close()
    while not (os.path.exists("met-0") and os.path.exists("met-1")):
        time.sleep(0.01)

def answer(value):
    with open("answer.json", "w") as file:
        json.dump(value, file)

"""


def environment(**added):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("LAUNCHER_", "SLURM_")) and name not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    }
    return {**inherited, "PYTHONPATH": str(BOOT), "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **added}


class Attempt:
    """A script, the folder that the supervisor would have made for it, and what it left there."""

    def __init__(self, root: Path, source: str, remedies=None, prelude=PRELUDE):
        self.cwd = root
        self.folder = AttemptFolder(root / "run" / "attempts" / "001")
        self.folder.path.mkdir(parents=True)
        settings = {
            "number": 1,
            "run_dir": str(root / "run"),
            "remedies": remedies or {},
            "keep": 2,
            "patterns": [],
            "nproc": 1,
        }
        self.folder.settings.write_text(json.dumps(settings))
        self.script = root / "train.py"
        self.script.write_text(prelude + textwrap.dedent(source))
        self.env = {variables.ATTEMPT_VARIABLE: str(self.folder.path), variables.NODE_VARIABLE: "0"}
        self.codes = []

    def start(self, *launcher, **env):
        """Start the script cold, in a new interpreter."""
        with self.folder.node(0, "out").open("ab") as out, self.folder.node(0, "err").open("ab") as err:
            command = [PYTHON, *launcher, str(self.script)]
            env = environment(**{**self.env, **env})
            return subprocess.Popen(command, cwd=self.cwd, env=env, stdout=out, stderr=err)

    def run(self, *launcher, **env):
        self.codes = [self.start(*launcher, **env).wait()]
        return self

    def events(self, kind, rank=0):
        return [event for event in jsonlines.read(self.folder.rank(rank, "events")) if event["kind"] == kind]

    def names(self, kind, rank=0):
        names = {event.get("name") or event["remedy"] for event in self.events(kind, rank)}
        return names - {"old_allocator"}  # a fact about torch, not about the script

    def beat(self, rank=0):
        return heartbeat.read_beat(self.folder.rank(rank, "beat"))

    @property
    def losses(self):
        return loss_curve.read_losses(self.folder.losses)

    @property
    def answer(self):
        return json.loads((self.cwd / "answer.json").read_text())

    @property
    def stderr(self):
        return "".join(path.read_text() for path in sorted(self.folder.path.glob("*.err")))

    def ended(self, *codes):
        """Check the exit codes, and that no fault of the probe's was passed over as a warning."""
        assert self.codes == list(codes), self.stderr
        assert [event for rank in range(len(codes)) for event in self.events("warning", rank)] == []
        return self
