"""Decides how many runs of a local sweep go at once, and on which GPUs or cores: the key `parallel`."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import psutil

from launcher.command import machine, pyxis, share
from launcher.command.placeholders import fill
from launcher.command.share import Share
from launcher.config import collisions
from launcher.run import hydra_job
from launcher.run.plan import Plan
from launcher.slurm import allocation
from launcher.util.units import counted

MEMORY_PER_RANK = 2 * 10**9  # what `auto` leaves for each rank on CPUs; a trainer's real need is not known


@dataclass(frozen=True)
class Demand:
    """What one run needs: `count` of the devices in `pool`."""

    pool: Share
    count: int
    exclusive: bool = True

    @property
    def slots(self) -> int:
        return len(self.pool.devices) // self.count

    def take(self, held: Iterable[Share]) -> Share | None:
        """The run's share, given those of the running ones. None if it has to wait."""
        alike = (other for other in held if other.variables == self.pool.variables)
        users = Counter(device for other in alike for device in other.devices)
        chosen = sorted(self.pool.devices, key=users.__getitem__)[: self.count]
        if self.exclusive and any(users[device] for device in chosen):
            return None
        return Share(tuple(chosen), self.pool.variables)


@dataclass
class Schedule:
    """How a sweep runs. Without `demands`, its runs go in turn, each with the whole machine."""

    note: str = ""  # for the user
    limit: int = 1
    demands: list[Demand] = field(default_factory=list)  # one for each run


def schedule(plans: list[Plan]) -> Schedule:
    """How these runs are to go, with a note that spells the keys as their user has to."""
    found = _schedule(plans)
    if hydra_job.is_job(plans[0].command):
        found.note = re.sub(r"\b(parallel|nproc|executor)=", r"hydra.launcher.\g<0>", found.note)
    return found


def _schedule(plans: list[Plan]) -> Schedule:
    """A number is the user's word that the runs can go side by side. For `auto`, that has to show."""
    asked = None if plans[0].parallel == "auto" else int(plans[0].parallel)
    # Under a number, a sweep's last run gets the same share as the others, even if it is resumed alone.
    if asked == 1 or (asked is None and len(plans) == 1):
        return Schedule()
    if obstacle := next(filter(None, map(_job_obstacle, plans)), None):
        return Schedule(f"The runs go in turn, since {obstacle}." if asked else "")
    cores = Share(share.cores())
    demands = [_gpu_demand(plan, asked) or _core_demand(plan, asked, cores, len(plans)) for plan in plans]
    limit = _capacity(demands, asked or min(len(plans), _automatic_limit(plans, demands)))
    if limit == 1:
        return Schedule(_why_one(demands[0], asked))
    if asked is None and (doubt := _doubt(plans, demands)):
        return Schedule(f"The runs go in turn, since {doubt}. parallel={limit} would run {limit} at a time.")
    return Schedule(_announcement(plans, demands, limit, asked), limit, demands)


def _job_obstacle(plan: Plan) -> str | None:
    if allocation.job_id() is None:
        return None
    if plan.nodes > 1 or plan.srun is not None or pyxis.is_used(plan) or allocation.node_name() is None:
        return "each is a step of srun on all that the job has; executor=slurm gives each a job"
    return "with slurm.requeue one could requeue the job while another saves" if plan.slurm.requeue else None


def _env(plan: Plan) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in plan.unset}
    return inherited | {name: fill(value, plan.placeholders) for name, value in plan.env.items()}


def _gpu_demand(plan: Plan, asked: int | None) -> Demand | None:
    """One GPU for each rank, so that the number of ranks is never changed to make room."""
    pool = machine.visible_gpus(_env(plan))
    if not pool.devices:
        return None
    if asked and collisions.chooses_gpus(plan):
        return Demand(Share(()), 0)
    return Demand(pool, min(len(pool.devices), max(plan.nproc, plan.recipe.needs.gpus)))


def _threads(plan: Plan) -> int | None:
    """The threads of a rank, unless they follow from its cores. Their number decides the order of sums."""
    env = _env(plan)
    if not (omp := env.get("OMP_NUM_THREADS", "1" if plan.torchrun is not None and plan.nproc > 1 else "")):
        return None
    counts = [omp, env.get("MKL_NUM_THREADS") or omp]
    return max(map(int, counts)) or None if all(count.isdecimal() for count in counts) else None


def _core_demand(plan: Plan, asked: int | None, cores: Share, runs: int) -> Demand:
    total = len(cores.devices)
    if asked:
        return Demand(cores, max(1, total // asked), exclusive=False)
    needed = min(total, plan.nproc * (_threads(plan) or 1))
    return Demand(cores, max(needed, total // runs))  # spare cores are for the loaders' workers


def _automatic_limit(plans: list[Plan], demands: list[Demand]) -> int:
    if all(demand.pool.variables for demand in demands):
        return len(plans)
    ranks = max(plan.nproc for plan in plans)
    busy = max(plan.nproc * (_threads(plan) or 1) for plan in plans)
    by_time = quota // busy if (quota := share.core_quota()) else len(plans)
    return max(1, min(by_time, psutil.virtual_memory().available // (MEMORY_PER_RANK * ranks)))


def _capacity(demands: list[Demand], limit: int) -> int:
    """The most runs, up to `limit`, that the devices have room for."""
    held: list[Share] = []
    for demand in sorted(dict.fromkeys(demands), key=lambda demand: demand.count):
        while len(held) < limit and (taken := demand.take(held)):
            held.append(taken)
    return len(held)


def _why_one(demand: Demand, asked: int | None) -> str:
    gpus = len(demand.pool.devices) if demand.pool.variables else 0
    if gpus > 1:
        return (
            f"The runs go in turn, since each may use {demand.count} of {gpus} GPUs. "
            f"With nproc=1 each would train on one, {gpus} at a time."
        )
    return "The runs go in turn, since each needs a GPU of its own and one is visible." if asked else ""


def _doubt(plans: list[Plan], demands: list[Demand]) -> str | None:
    """Why running them at once might change a result."""
    if not collisions.have_own_folders(plans):
        return "they may write the same files: nothing shows that each uses its own {run_dir}"
    if port := collisions.common_port(plans):
        return f"they may all listen on port {port}, where {{port}} would be a free one"
    for plan, demand in zip(plans, demands, strict=True):
        if not demand.pool.variables:
            if _threads(plan) is None or any("_NUM_THREADS" in line for line in plan.setup):
                return "fewer cores would change the order of their sums, unless OMP_NUM_THREADS is set"
        elif collisions.chooses_gpus(plan):
            return "the command chooses its own GPUs"
        elif collisions.may_use_all_gpus(plan):
            return "the script may use all the GPUs that it sees"
        elif len(machine.gpu_models(demand.pool.devices)) > 1:
            return "the GPUs are of different models"
    return None


def _announcement(plans: list[Plan], demands: list[Demand], limit: int, asked: int | None) -> str:
    first = demands[0]
    text = f"Up to {limit} runs go at a time"
    if first.count and all(demand.count == first.count for demand in demands):
        is_own = first.exclusive or min(limit, len(plans)) <= first.slots
        text += f", each on {counted(first.count, 'GPU' if first.pool.variables else 'core')}"
        text += " of its own" if is_own else " that it may share"
    text += ". `launch logs DIR` shows a run's output."
    if asked and limit < asked:
        text += f" There are too few GPUs for parallel={asked}."
    if asked and not first.count:
        text += " The command chooses its own GPUs."
    if asked and not first.exclusive and _threads(plans[0]) is None:
        text += "\nWith fewer threads, their sums may differ in the last digits from those of a lone run."
    if asked and len(plans) > 1 and (port := collisions.common_port(plans)):
        text += f"\nWarning: they may all listen on port {port}. {{port}} gives each a free one."
    return text
