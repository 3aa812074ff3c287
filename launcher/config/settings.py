"""Every key that a user can set, with its type and default. docs/reference/keys.md says what they mean."""

from dataclasses import dataclass, field
from typing import Literal

from launcher.checkpoints.schema import Rollback
from launcher.policy.rules import Policy
from launcher.run.plan import Autosave, Executor, Hang, Limits, RunOptions, Workload
from launcher.run.recipe import Recipe
from launcher.slurm.job_settings import Slurm

CALL_KEYS = ("dry_run", "wait", "detach")  # they say how this call launches, and are not part of a plan


@dataclass
class LimitSettings:
    """`Limits` as a user writes them."""

    attempts: int = Limits.attempts
    deadline: str | None = None  # 8h, 07:00 or 2030-01-31T07:00
    bytes: str = f"{Limits.bytes // 10**9}G"  # for the run, or for the whole sweep


@dataclass
class WorkloadSettings:
    """A `Workload` as a user writes it. `freeze` works out what is left as None or `auto`."""

    name: str | None = None
    run_dir: str | None = None
    cwd: str | None = None
    executor: Executor = Workload.executor
    nodes: int = Workload.nodes
    nproc: int | Literal["auto", "gpu", "cpu"] = "auto"
    python: str | None = None
    vars: dict[str, str | None] = field(default_factory=dict)
    env: dict[str, str | None] = field(default_factory=dict)


@dataclass
class Settings(RunOptions, WorkloadSettings):
    """The merged and type-checked configuration of one run, as `launch --cfg job` prints it."""

    dry_run: bool = False
    wait: bool = False
    detach: bool = False
    hang: Hang = field(default_factory=Hang)
    autosave: Autosave = field(default_factory=Autosave)
    rollback: Rollback = field(default_factory=Rollback)
    limits: LimitSettings = field(default_factory=LimitSettings)
    slurm: Slurm = field(default_factory=Slurm)
    recipe: Recipe = field(default_factory=Recipe)
    policy: Policy = field(default_factory=Policy)
