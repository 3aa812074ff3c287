"""The job's memory per node, in megabytes."""

from contextlib import suppress

from launcher.run.plan import Plan
from launcher.slurm.allocation import number
from launcher.slurm.job_settings import megabytes


def granted() -> int:
    """0 where the cluster does not hand out memory, or the job has all of it."""
    return number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")


def original(plan: Plan) -> int:
    """What `more_memory` multiplies. The cluster's default is noted down, as a larger job cannot see it."""
    if plan.slurm.mem:
        return megabytes(plan.slurm.mem) or 0
    note = plan.folder.slurm / "memory"
    with suppress(OSError, ValueError):
        return int(note.read_text())
    with suppress(OSError):
        note.write_text(str(granted()))
    return granted()
