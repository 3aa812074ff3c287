"""The job's memory per node, in megabytes."""

from contextlib import suppress

from launcher.run.plan import Plan
from launcher.slurm.allocation import number
from launcher.slurm.job_settings import megabytes


def granted() -> int:
    """What the job has now. 0 where the cluster does not hand out memory, or the job has all of it."""
    return number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")


def original(plan: Plan) -> int:
    """What the job had at first, which `more_memory` multiplies. A default is noted down for later jobs."""
    if plan.slurm.mem:
        return megabytes(plan.slurm.mem) or 0
    note = plan.folder.slurm / "memory"
    with suppress(OSError, ValueError):
        return int(note.read_text())
    with suppress(OSError):
        note.write_text(str(granted()))
    return granted()
