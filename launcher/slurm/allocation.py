"""What the environment says about the allocation that this process is in."""

import os


def job_id() -> str | None:
    """The job's id, or None. `123_4` in an array, as the last element's own id would address all of them."""
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{index}" if array and index else os.environ.get("SLURM_JOB_ID") or None


def number(variable: str, default: int = 0) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def node_count() -> int:
    return number("SLURM_JOB_NUM_NODES", 1)


def node_name() -> str | None:
    """This node's name. None in the shell that `salloc` opens on the login node."""
    return os.environ.get("SLURMD_NODENAME")


def runs_batch_script() -> bool:
    """Whether this process comes from the job's script, and so would be started again after a requeue."""
    return os.environ.get("ENVIRONMENT") == "BATCH"


def tasks_here() -> int:
    """How many tasks of this step run on this node."""
    return os.environ.get("SLURM_GTIDS", "").count(",") + 1


def gpus_here() -> int:
    """How many GPUs this step has on this node, however they were requested."""
    return number("SLURM_GPUS_ON_NODE") if job_id() else 0


def variables() -> list[str]:
    """The variables that describe this allocation, and would mislead a job that is submitted from it."""
    ours = (name for name in os.environ if name.startswith(("SLURM_", "SLURMD_")))
    return (
        sorted(name for name in ours if not name.startswith(("SLURM_CONF", "SLURM_JWT"))) if job_id() else []
    )


def defaults() -> dict[str, int]:
    """The settings that this allocation implies; none outside one."""
    return {"nodes": node_count()} if job_id() else {}
