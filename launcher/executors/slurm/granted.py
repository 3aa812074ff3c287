"""Fits a plan to what SLURM has granted on this node."""

from dataclasses import replace

from launcher.command import machine
from launcher.run.plan import Plan
from launcher.slurm import allocation


def as_granted(plan: Plan) -> Plan:
    """The plan with its true `nodes` and `nproc`. Nodes may differ in `nproc`, so it is never saved."""
    nodes, nproc = plan.nodes, plan.nproc
    if plan.has_tasks:
        nodes, nproc = allocation.number("SLURM_STEP_NUM_NODES", nodes), allocation.tasks_here()
    # A job of ours that got no GPUs must not take those of a shared node.
    elif plan.counts_gpus and (plan.executor != "slurm" or allocation.gpus_here()):
        nproc = machine.gpus(plan.env) or 1
    counts = {"nodes": str(nodes), "nproc": str(nproc)} if plan.recipe.name else {}
    return replace(plan, nodes=nodes, nproc=nproc, vars=plan.vars | counts)
