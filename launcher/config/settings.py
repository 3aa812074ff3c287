"""Every key that a user can set, with its type and default. docs/configuration.md says what they mean."""

from dataclasses import dataclass, field
from typing import Literal

from launcher.checkpoints.schema import Rollback
from launcher.policy.rules import Policy
from launcher.run.plan import Hang, Limits, Plan, Recipe
from launcher.slurm.job_settings import Slurm


@dataclass
class TypedLimits:
    attempts: int = Limits.attempts
    deadline: str | None = None  # 8h, 07:00 or 2030-01-31T07:00
    bytes: str = f"{Limits.bytes // 10**9}G"  # for the run, or for the whole sweep


@dataclass
class Settings:
    name: str | None = None
    run_dir: str | None = None
    cwd: str | None = None
    executor: Literal["local", "slurm"] = "local"
    nodes: int = 1
    nproc: int | Literal["auto", "gpu", "cpu"] = "auto"
    python: str | None = None
    vars: dict[str, str | None] = field(default_factory=dict)
    env: dict[str, str | None] = field(default_factory=dict)
    unset: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    prefix: list[str] = field(default_factory=list)
    resume_args: list[str] = field(default_factory=list)
    apply: list[str] = field(default_factory=list)
    warm: bool = Plan.warm
    snapshot: bool = Plan.snapshot
    stop_signal: str = Plan.stop_signal
    grace: float = Plan.grace
    notify: list[str] = field(default_factory=list)
    hook: list[str] = field(default_factory=list)
    signatures: list[str] = field(default_factory=list)
    dry_run: bool = False
    wait: bool = False
    detach: bool = False
    hang: Hang = field(default_factory=Hang)
    rollback: Rollback = field(default_factory=Rollback)
    limits: TypedLimits = field(default_factory=TypedLimits)
    slurm: Slurm = field(default_factory=Slurm)
    recipe: Recipe = field(default_factory=Recipe)
    policy: Policy = field(default_factory=Policy)
