"""What the environment says about the allocation that this process is in."""

import os
from typing import Any


def job_id() -> str | None:
    """`123_4` in an array: the last element's own id is the array's, and would address all of them."""
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{index}" if array and index else os.environ.get("SLURM_JOB_ID") or None


def number(variable: str, default: int = 0) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def node_count() -> int:
    return number("SLURM_JOB_NUM_NODES", 1)


def on_a_node() -> bool:
    """False in the shell that `salloc` opens on the login node."""
    return "SLURMD_NODENAME" in os.environ


def defaults() -> dict[str, Any]:
    """`nodes`, and in an array a `suffix` that keeps its elements' default run folders apart."""
    job = job_id()
    if job is None:
        return {}
    return {"nodes": node_count()} | ({"suffix": job} if "_" in job else {})
