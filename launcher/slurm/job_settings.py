"""The `slurm.*` keys. What is left at None is left to the cluster."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

GPU_FLAGS = ("gres", "gpus-per-node")


@dataclass
class Slurm:
    """What a run asks of the cluster."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    time: str | None = None  # as sbatch spells it: 90 (minutes), 4:00:00, 2-0
    gpus: str | None = None  # per node: 8, or a100:8
    gpu_flag: str = "gres"  # or gpus-per-node: sites accept one or the other
    cpus: int | None = None  # per node
    cpus_per_gpu: int | None = None  # where `cpus` is not set, and as far as the nodes have them
    mem: str | None = None  # per node: 64G
    max_mem: str | None = None  # the most that a remedy may ask for; None: what the node has
    exclude: str | None = None  # a host list
    parallel: int | None = None  # how many elements of a sweep may run at once
    warning: int | None = None  # seconds before the time limit at which to save; None: grace + 30
    requeue: bool = False  # whether an allocation of the user's own may be requeued
    silence: float = 60.0  # seconds after which a node that does not answer counts as lost
    scratch: str | None = None  # the folder for runs that are given no run_dir
    options: dict[str, Any] = field(default_factory=dict)  # any other sbatch option; true for a bare flag
    srun: list[str] = field(default_factory=list)  # further options for srun

    @property
    def gpu_count(self) -> int | None:
        return gpu_count(self.gpus)

    @property
    def sbatch_options(self) -> dict[str, Any]:
        """`options`, by the names that sbatch knows."""
        return {key.replace("_", "-"): value for key, value in self.options.items()}

    def gpus_per_node(self, nodes: int) -> int | None:
        """The GPUs that each node will have, where the request settles that."""
        options = {key: str(value) for key, value in self.sbatch_options.items()}
        in_all = gpu_count(options.get("gpus")) or 0
        return (
            self.gpu_count
            or gpu_count(options.get("gpus-per-node"))
            or gpus_in(options.get("gres", ""))
            or (None if in_all % nodes else in_all // nodes or None)
        )

    @property
    def asks_for_gpus(self) -> bool:
        """Whether the job gets GPUs, by `gpus` or by any of sbatch's own options."""
        return bool(self.gpu_count) or any(
            key.startswith("gpus") or (key.startswith(("gres", "tres")) and "gpu" in str(value))
            for key, value in self.options.items()
            if value
        )


def gpu_count(request: str | None) -> int | None:
    """The number in `8` or `a100:8`."""
    count = (request or "").rpartition(":")[2]
    return int(count) if count.isdecimal() else None


def gpus_in(gres: str) -> int:
    """The GPUs in a list of generic resources, such as `gpu:8` or `nvme:1,gpu:a100:8(S:0-1)`."""
    return sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(,\s]+)?:(\d+)", gres)))


def megabytes(text: str) -> int | None:
    """A size as SLURM spells it; None if it is not one."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(?:([KMGT])B?)?", text.strip().upper())
    return int(float(match[1]) * 1024.0 ** ("KMGT".index(match[2] or "M") - 1)) if match else None


def seconds(text: str) -> float | None:
    """A time limit as sbatch spells it; None if it is not one."""
    if text.lower() in ("infinite", "unlimited"):
        return math.inf
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    total = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return total or math.inf
