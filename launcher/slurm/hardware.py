"""What the nodes of a partition have, and what a job was given on its own."""

import re
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from launcher.slurm import site
from launcher.slurm.commands import SlurmError, ask, table
from launcher.slurm.job_settings import gpus_in

_PATIENCE = 10.0


class GrantedGpus(NamedTuple):
    """A job's GPUs."""

    counts: list[int]  # on each of its nodes, once for nodes that have the same
    are_per_node: bool  # they were requested so, and not in all, for each task or by taking whole nodes


def granted_gpus(job_id: str) -> GrantedGpus:
    """There are no counts if SLURM does not say."""
    details = ""
    with suppress(SlurmError):
        details = ask("scontrol", "--details", "show", "job", job_id, timeout=_PATIENCE)
    counts = [gpus_in(gres) for gres in re.findall(r"^ +Nodes=.* GRES=(.*)", details, re.MULTILINE)]
    return GrantedGpus(counts, bool(re.search(r"^ +TresPerNode=\S*gpu", details, re.MULTILINE)))


@cache
def has_default_cpus_per_gpu(partitions: str | None) -> bool:
    """Whether the site gives a job CPUs for each of its GPUs, as long as it asks for none itself."""
    defaults = [site.settings().get("JobDefaults", "")]
    with suppress(SlurmError):
        for line in ask("scontrol", "--oneliner", "show", "partition", timeout=_PATIENCE).splitlines():
            fields = dict(word.partition("=")[::2] for word in line.split())
            if _is_chosen(fields.get("PartitionName", ""), fields.get("Default") == "YES", partitions):
                defaults.append(fields.get("JobDefaults", ""))
    return any("DefCpuPerGPU" in each for each in defaults)


@cache
def cpus_per_gpu(partitions: str | None) -> int | None:
    """A GPU's share of the CPUs, on the nodes where that is smallest. None if SLURM names no such node."""
    shares = []
    with suppress(SlurmError):
        for name, cpus, gres in table("sinfo", "-ahe", "--format=%P|%c|%G", columns=3, timeout=_PATIENCE):
            is_chosen = _is_chosen(name.removesuffix("*"), name.endswith("*"), partitions)
            if is_chosen and cpus.isdecimal() and gpus_in(gres):
                shares.append(max(1, int(cpus) // gpus_in(gres)))
    return min(shares, default=None)


def _is_chosen(name: str, is_default: bool, partitions: str | None) -> bool:
    return name in partitions.split(",") if partitions else is_default
