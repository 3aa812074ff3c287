"""The part of this machine that one run of a parallel sweep has to itself, and what there is to share out."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "LAUNCHER_SHARE"  # in a supervisor's environment: the variables that show a trainer its GPUs
CPUS, CPU_QUOTA = Path("/sys/devices/system/cpu"), Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class Share:
    """Some GPUs, or some cores."""

    devices: tuple[str, ...]  # a core is the list of its hardware threads, such as `3,35`
    variables: tuple[str, ...] = ()  # those that list the visible GPUs; none for cores

    def __str__(self) -> str:
        kind = "GPU" if self.variables else "core"
        names = [device.partition(",")[0] for device in self.devices]
        listing = ",".join(names) if len(names) <= 8 else f"{names[0]},…,{names[-1]}"
        return f"{kind}{'s' * (len(names) > 1)} {listing}" if names else "the devices that it chooses"

    def confine(self) -> None:
        """Hold the trainers that this process starts to the share. Call it before any thread is started."""
        listing = ",".join(self.devices)
        if self.variables:
            os.environ[VARIABLE] = json.dumps(dict.fromkeys(self.variables, listing))
        elif listing:
            os.sched_setaffinity(0, map(int, listing.split(",")))


def variables() -> dict[str, str]:
    """What to set for the trainer, over the user's own list of GPUs, which the share was taken from."""
    return dict(json.loads(os.environ.get(VARIABLE, "{}")))


def cores() -> tuple[str, ...]:
    """The physical cores that we may use. Whole ones, since MKL starts no more threads than it has cores."""
    by_core: dict[str, list[str]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        core = str(cpu)
        with suppress(OSError):
            core = (CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
        by_core.setdefault(core, []).append(str(cpu))
    return tuple(",".join(threads) for threads in by_core.values())


def core_quota() -> int | None:
    """How many cores' worth of time a container may use, however many it sees."""
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA.read_text().split())
        return max(1, quota // period)
    return None
