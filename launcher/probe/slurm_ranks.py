"""Lets a script that was written for srun run under our torchrun."""

from __future__ import annotations

import os
from typing import Any

from ..shared.variables import JOB_VARIABLE
from .core import Probe
from .patching import around

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


def set_variables(probe: Probe) -> None:
    """Give a rank in a SLURM job the variables that it would have as a task of srun."""
    env, kept = os.environ, probe.settings.kept_variables
    if kept is None or not (probe.claimed and "LOCAL_WORLD_SIZE" in env):
        return
    here, world = int(env["LOCAL_WORLD_SIZE"]), int(env["WORLD_SIZE"])
    first, nodes = int(env["RANK"]) - int(env["LOCAL_RANK"]), int(env.get("GROUP_WORLD_SIZE", "1"))
    values = {
        "JOB_ID": env[JOB_VARIABLE],
        "JOBID": env[JOB_VARIABLE],
        "PROCID": env["RANK"],
        "LOCALID": env["LOCAL_RANK"],
        "GTIDS": ",".join(map(str, range(first, first + here))),
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), str(world)),
        **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), str(nodes)),
    }
    if here * nodes == world:
        values["NTASKS_PER_NODE"] = str(here)
        layout = f"{here}(x{nodes})" if nodes > 1 else str(here)
        values.update(dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), layout))
    env.update({f"SLURM_{name}": value for name, value in values.items() if f"SLURM_{name}" not in kept})
    port = env.get("MASTER_PORT")
    probe.after_import("torch.distributed.rendezvous", lambda module: _serve_own_store(module, port))


def _serve_own_store(rendezvous: Any, agents_port: str | None) -> None:
    """Under torchrun no rank serves the store, so at a port of the script's own all would wait for ever."""

    def create_store(original: Any, host: str, port: int, *args: Any, **kwargs: Any) -> Any:
        if str(port) == agents_port or os.environ.get(_AGENT_STORE) != "True":
            return original(host, port, *args, **kwargs)
        os.environ[_AGENT_STORE] = "False"
        try:
            return original(host, port, *args, **kwargs)
        finally:
            os.environ[_AGENT_STORE] = "True"

    around(rendezvous, "_create_c10d_store", create_store)
