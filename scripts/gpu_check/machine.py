"""Describes the device that the checks run on. torch is asked in a child, whose CUDA context ends with it."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass

from launcher.command.machine import gpus
from launcher.util.errors import UsageError

OLDEST_TORCH = (2, 4)  # for a fused optimizer and a GradScaler on either device
NEEDED_MEGABYTES = 2048


@dataclass
class Machine:
    torch: str
    gpu: str | None = None
    has_bf16: bool = True
    free_megabytes: int = 0

    def __str__(self) -> str:
        versions = f"torch {self.torch}, Python {sys.version.split()[0]} ({sys.executable})"
        if self.gpu:
            return f"{self.gpu} with {self.free_megabytes:,} MB free; {versions}"
        return f"A rehearsal on the CPU, which shows nothing about any GPU; {versions}"


def find(rehearse: bool) -> Machine:
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {})
    child = subprocess.run([sys.executable, "-m", __name__], env=env, capture_output=True, text=True)
    if child.returncode:
        raise UsageError(f"torch cannot run here:\n{child.stderr.strip()[-1500:]}")
    machine = Machine(**json.loads(child.stdout.splitlines()[-1]))
    if tuple(map(int, machine.torch.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise UsageError(
            f"The checks need torch {oldest} or later, and {sys.executable} has {machine.torch}."
        )
    if not (machine.gpu or rehearse) and gpus({}):
        raise UsageError(
            f"This machine has a GPU, but torch {machine.torch} in {sys.executable} cannot use it. "
            "Name another interpreter in PYTHON, or rehearse with --cpu."
        )
    if machine.gpu and machine.free_megabytes < NEEDED_MEGABYTES:
        raise UsageError(
            f"{machine.gpu} has {machine.free_megabytes:,} MB free, and the checks need "
            f"{NEEDED_MEGABYTES:,}. CUDA_VISIBLE_DEVICES chooses another GPU."
        )
    return machine


def _ask_torch() -> Machine:
    import torch

    if not torch.cuda.is_available():
        return Machine(str(torch.__version__))
    torch.ones(1, device="cuda").sum().item()  # fails if this build has no kernels for the GPU
    return Machine(
        str(torch.__version__),
        gpu=torch.cuda.get_device_name(0),
        has_bf16=torch.cuda.get_device_capability(0)[0] >= 8,
        free_megabytes=torch.cuda.mem_get_info(0)[0] // 2**20,
    )


if __name__ == "__main__":
    print(json.dumps(asdict(_ask_torch())))
