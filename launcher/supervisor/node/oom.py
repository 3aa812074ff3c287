"""Tells the kernel's out-of-memory killer from any other SIGKILL."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")
SCARCE = 0.02  # of the machine's memory


class OomWatch:
    """Watches for OOM kills from the start of an attempt."""

    def __init__(self) -> None:
        self._counters = _counter_files()
        self._before = self._kills()
        self._scarce = False

    def sample(self) -> None:
        memory = psutil.virtual_memory()
        self._scarce = memory.available < SCARCE * memory.total

    def has_killed(self) -> bool:
        """Goes by the cgroup's counter if there is one, and otherwise by how little memory was free."""
        return self._kills() > self._before if self._counters else self._scarce

    def _kills(self) -> int:
        kills = 0
        for path in self._counters:
            with suppress(OSError):
                kills += int(dict(line.split() for line in path.read_text().splitlines()).get("oom_kill", 0))
        return kills


def _counter_files() -> list[Path]:
    """A kill is counted in its victim's cgroup, whichever limit was hit.

    Ranks inherit ours, or that of another task of the same SLURM step.
    """
    files = []
    with suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):
                root, name = CGROUPS / "memory", "memory.oom_control"
            elif not controllers:
                root, name = CGROUPS, "memory.events"
            else:
                continue
            own = root / group.lstrip("/")
            if own.name.startswith("task_") and (tasks := list(own.parent.glob(f"task_*/{name}"))):
                files += tasks
                continue
            # Version 2 may count only further up, and in a container the mount's root may be our own group.
            files += [each / name for each in (own, *own.parents) if (each / name).exists()][:1]
    return files
