"""Questions and requests about the job that this process is in, and about the cluster's nodes.

They rely on `requeue Incomplete`; squeue's PreemptTime, RestartCnt and EndTime; the reasons TimeLimit and
NodeDown; and updates of ExcNodeList and MinMemoryNode. SLURM 22.05 to 26.05 has all of these.
"""

from contextlib import suppress
from dataclasses import dataclass

from launcher.slurm import allocation, hostlist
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
    start: float | None = None

    @property
    def running(self) -> bool:
        return self.state in ("RUNNING", "SIGNALING", "RESIZING", "SUSPENDED", "STOPPED", "CONFIGURING")


def condition(job_id: str) -> Condition:
    columns = "State:|,RestartCnt:|,PreemptTime:|,EndTime:|,StartTime:|,Reason:"
    argv = ("squeue", "-ahr", "--states=all", f"--jobs={job_id}", f"--Format={columns}")
    for state, restarts, preempted, end, start, reason in table(*argv, columns=6, timeout=_HURRY):
        if restarts.isdecimal():
            return Condition(state, int(restarts), bool(_time(preempted)), _time(end), reason, _time(start))
    raise SlurmError(f"squeue does not list job {job_id}")


def requeue_obstacle(job_id: str) -> str | None:
    """Why a requeue would be refused, or would not bring us back. None also where SLURM cannot be asked."""
    if not allocation.runs_batch_script():
        return "the allocation is interactive"
    argv = ("squeue", "-ahr", "--states=all", f"--jobs={job_id}", "--Format=BatchFlag:|,Requeue:")
    with suppress(SlurmError):
        for is_batch, may_requeue in table(*argv, columns=2, timeout=_HURRY):
            if is_batch == "0":
                return "the allocation is interactive"
            if may_requeue == "0":
                return "it was submitted with --no-requeue, or needs `#SBATCH --requeue` on this cluster"
    return None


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
    """A node as sinfo shows it."""

    state: str
    megabytes: int
    equipment: str = ""  # its CPUs, GPUs and features

    @property
    def down(self) -> bool:
        return self.state.startswith(_DOWN) or self.state.endswith("*")

    @property
    def usable(self) -> bool:
        return not self.down and not self.state.startswith(_UNUSABLE)

    def can_replace(self, other: "Machine") -> bool:
        return self.equipment == other.equipment and self.megabytes >= other.megabytes


def machines(partition: str | None = None) -> dict[str, Machine]:
    where = f"--partition={partition}" if partition else "--all"
    rows = table("sinfo", "-hN", where, "--format=%N|%T|%m|%c %G %f", columns=4, timeout=_HURRY)
    return {name: Machine(state, int(size), rest) for name, state, size, rest in rows if size.isdecimal()}


def has_spares(job_id: str, hosts: list[str]) -> bool:
    """Whether the job's partition has, for each of `hosts`, another node that is up and is its equal.

    That shows that the job could do without them, whatever it has asked for.
    """
    argv = ("squeue", "-ahr", f"--jobs={job_id}", "--format=%P|%N|%n|%v")
    for partition, own, required, reservation in table(*argv, columns=4, timeout=_HURRY):
        if {required, reservation} - {"", "(null)"}:
            return False
        nodes = machines(partition)
        taken = hostlist.expand(",".join([own, *excluded(job_id)]))
        spares = [node for name, node in nodes.items() if node.usable and name not in taken]
        for host in hosts:
            equals = [spare for spare in spares if host in nodes and spare.can_replace(nodes[host])]
            if not equals:
                return False
            spares.remove(equals[0])
        return True
    return False


def excluded(job_id: str) -> list[str]:
    """The nodes that the job excludes, as host lists to be joined with commas."""
    listed = ask("squeue", "-ahr", "--states=all", f"--jobs={job_id}", "--format=%x").split()
    return [hosts for hosts in listed if hosts != "(null)"]


def requeue(job_id: str, even_if_ended: bool) -> None:
    """Requeue the job. Without `Incomplete`, scontrol would also bring back one that was just cancelled."""
    ask("scontrol", "requeue", *([] if even_if_ended else ["Incomplete"]), job_id)


def update(job_id: str, setting: str) -> None:
    ask("scontrol", "update", f"JobId={job_id}", setting)
