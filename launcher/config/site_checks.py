"""The preflight checks for what differs between sites: requeueing, OOM kills and containers."""

import os
from collections.abc import Iterator

from launcher.command import pyxis
from launcher.run.plan import Plan
from launcher.slurm import allocation, job, site


def problems(plan: Plan) -> Iterator[str]:
    if plan.executor == "slurm" and any(key.startswith("container") for key in plan.slurm.options):
        yield (
            "slurm.options would put the whole batch script in a container, where there is no srun. "
            "Give the container's options in slurm.srun."
        )
    if not pyxis.is_used(plan):
        return
    if (workdir := pyxis.workdir(plan)) not in (None, plan.cwd):
        yield f"The trainer starts in `cwd`, whatever --container-workdir says. Add cwd={workdir}."
    for path in pyxis.mounts(plan):
        if set(path) & set(",:\\") or path.split() != [path]:
            yield f"The launcher needs {path} in the container, and pyxis cannot mount a path of that name."
    if system := pyxis.system_folder():
        yield (
            f"The launcher runs in the container too, but its Python is the system's, in {system}, and "
            "cannot be mounted there. Install it with a Python from conda or uv, or start the container with "
            "prefix=[enroot,start,…], which leaves the launcher outside."
        )


def notes(plan: Plan) -> Iterator[str]:
    """What weakens the run in the user's own job. The script of one of ours overrides the site's defaults."""
    job_id = allocation.job_id()
    if plan.executor == "slurm" or job_id is None:
        return
    if plan.slurm.requeue and (obstacle := job.requeue_obstacle(job_id)):
        yield (
            f"Warning: slurm.requeue=true has no effect, since job {job_id} cannot be requeued: {obstacle}. "
            "The run goes on until the job's time limit."
        )
    elif allocation.runs_batch_script() and not site.requeues_by_default() and job.requeue_obstacle(job_id):
        yield (
            "Warning: this cluster has JobRequeue=0, so a preemption or a failed node ends the run. "
            "`#SBATCH --requeue` lets it go on."
        )
    # On several nodes the supervisors are in a step of their own, for which we turn this off.
    if os.environ.get("SLURM_OOM_KILL_STEP") == "1" and plan.nodes == 1 and plan.srun is None:
        yield (
            "Warning: this job has OOMKillStep, so running out of memory would kill the launcher too. "
            "Ask for the job with --oom-kill-step=0."
        )
