"""Questions and requests about the job that this process is in, and about the cluster's nodes.

The source of SLURM 22.05 to 26.05 has all that we rely on: `requeue Incomplete`; squeue's PreemptTime,
RestartCnt and EndTime; the reasons TimeLimit and NodeDown; updates of ExcNodeList and MinMemoryNode; and
`srun --whole`. What a requeue does to a job's state, the signals of a grace time, and that srun kills its
tasks on SIGTERM were read in 26.05 or later.
"""

from contextlib import suppress
from dataclasses import dataclass

from launcher.slurm.commands import SlurmError, ask, table

_HURRY = 10.0  # after SIGTERM, SLURM's default leaves us 30 s
_DOWN = ("down", "fail", "not_responding", "no_respond")
_UNUSABLE = (*_DOWN, "drain", "inval", "future")


@dataclass
class Condition:
    """A job's state as squeue shows it."""

    state: str
    restarts: int
    preempted: bool
    end: float | None
    reason: str

    @property
    def running(self) -> bool:
        return self.state in ("RUNNING", "SIGNALING", "RESIZING", "SUSPENDED", "STOPPED", "CONFIGURING")


def condition(job_id: str) -> Condition:
    columns = "State:|,RestartCnt:|,PreemptTime:|,EndTime:|,Reason:"
    argv = ("squeue", "-ahr", "--states=all", f"--jobs={job_id}", f"--Format={columns}")
    for state, restarts, preempted, end, reason in table(*argv, columns=5, timeout=_HURRY):
        if restarts.isdecimal():
            return Condition(state, int(restarts), bool(_time(preempted)), _time(end), reason)
    raise SlurmError(f"squeue does not list job {job_id}")


def _time(text: str) -> float | None:
    return float(text) if text.isdecimal() else None  # or N/A, NONE, Unknown


def past_state(job_id: str, when: float) -> str | None:
    """How the job's allocation of that time ended, where the cluster keeps accounts."""
    with suppress(SlurmError):
        rows = table("sacct", "-nXPD", "--format=Start,State", f"--jobs={job_id}", columns=2)
        # The margin is for clocks that differ; no two allocations of a job start that close together.
        earlier = [(begun, state) for start, state in rows if (begun := _time(start)) and begun <= when + 2]
        if earlier:
            return max(earlier)[1].partition(" ")[0]
    return None


@dataclass
class Machine:
    """A node's state and memory as sinfo shows them."""

    state: str
    megabytes: int

    @property
    def down(self) -> bool:
        return self.state.startswith(_DOWN) or self.state.endswith("*")

    @property
    def usable(self) -> bool:
        return not self.down and not self.state.startswith(_UNUSABLE)


def machines() -> dict[str, Machine]:
    rows = table("sinfo", "-ahN", "--format=%N|%T|%m", columns=3, timeout=_HURRY)
    return {name: Machine(state, int(memory)) for name, state, memory in rows if memory.isdecimal()}


def excluded(job_id: str) -> list[str]:
    """The nodes that the job excludes, as host lists to be joined with commas."""
    listed = ask("squeue", "-ahr", "--states=all", f"--jobs={job_id}", "--format=%x").split()
    return [hosts for hosts in listed if hosts != "(null)"]


def requeue(job_id: str, even_if_ended: bool) -> None:
    """Requeue the job. Without `Incomplete`, scontrol would also bring back one that was just cancelled."""
    ask("scontrol", "requeue", *([] if even_if_ended else ["Incomplete"]), job_id)


def update(job_id: str, setting: str) -> None:
    ask("scontrol", "update", f"JobId={job_id}", setting)
