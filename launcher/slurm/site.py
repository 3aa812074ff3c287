"""How the cluster is configured."""

import re
from functools import cache

from launcher.slurm.commands import SlurmError, ask

_PATIENCE = 10.0


@cache
def settings() -> dict[str, str]:
    """The settings of slurm.conf, by name. Empty where SLURM cannot be asked."""
    try:
        lines = ask("scontrol", "show", "config", timeout=_PATIENCE).splitlines()
    except SlurmError:
        return {}
    return {name.strip(): value.strip() for name, _, value in (line.partition("=") for line in lines)}


def largest_array() -> int | None:
    """How many elements a job array may have: 0 where there are no arrays, None where that is not known."""
    tasks = re.findall(r"max_array_tasks=(\d+)", settings().get("SchedulerParameters", ""), re.IGNORECASE)
    limits = [settings().get("MaxArraySize", ""), *tasks]
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def signals_every_process() -> bool:
    """Whether a signal for a step is known to reach more than its tasks.

    cgroup.conf's SignalChildrenProcesses has that effect too, but scontrol does not show it.
    """
    return settings().get("ProctrackType", "proctrack/cgroup") != "proctrack/cgroup"


def requeues_by_default() -> bool:
    return settings().get("JobRequeue", "1").lower() not in ("0", "no")
