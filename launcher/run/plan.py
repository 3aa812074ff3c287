"""The plan of a run: its settings, fully resolved at launch and saved for the supervisor."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from launcher.checkpoints.schema import Rollback
from launcher.policy.rules import Policy
from launcher.run.recipe import Recipe
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import RunFolder, relocation
from launcher.slurm.job_settings import Slurm
from launcher.util.errors import UsageError
from launcher.util.units import parse_duration

Executor = Literal["local", "slurm"]


@dataclass
class Hang:
    """The `hang.*` keys, which say when a stalled run counts as hung."""

    timeout: float | None = None  # seconds without progress; if set, that alone counts as a hang
    startup: float = 1800.0  # seconds allowed before the first sign of progress
    warn: float = 300.0
    patience: float = 1800.0  # if there is no timeout: the shortest stall that may count as a hang


@dataclass
class Autosave:
    """The `autosave.*` keys."""

    every: str = "auto"  # or `never`, a number of steps, or a duration

    @property
    def steps(self) -> int | None:
        return int(self.every) if self.every.isdecimal() else None

    @property
    def seconds(self) -> float | None:
        is_duration = self.every not in ("auto", "never") and self.steps is None
        return parse_duration(self.every) if is_duration else None


@dataclass
class Limits:
    attempts: int = 100
    deadline: float | None = None  # seconds since the epoch
    bytes: int = 50 * 10**9  # our own logs, spare checkpoints and autosaves: this run's share


@dataclass
class Source:
    """What the plan was built from, so that `launch resume` can apply overrides. It may hold secrets."""

    settings: dict[str, Any] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)  # the words after `--`
    config_dirs: list[str] = field(default_factory=list)


@dataclass
class Workload:
    """The part of a plan that says what to run and where, with every path and count resolved."""

    name: str
    run_dir: str  # absolute
    cwd: str  # absolute; where the trainer runs
    command: list[str]  # with its placeholders; without the srun and torchrun parts
    python: str
    torchrun: list[str] | None = None  # the user's torchrun options; None: run once per node, without it
    nodes: int = 1
    nproc: int = 1  # ranks per node
    executor: Executor = "local"
    vars: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class RunOptions:
    """The keys that a user's `Settings` and a `Plan` have in common. One added here appears in both."""

    unset: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)  # shell lines
    prefix: list[str] = field(default_factory=list)
    resume_args: list[str] = field(default_factory=list)
    apply: list[str] = field(default_factory=list)
    warm: bool = True
    snapshot: bool = False
    stop_signal: str = "SIGTERM"  # asks the trainer to save and end
    grace: float = 30.0  # seconds between that signal and SIGKILL
    notify: list[str] = field(default_factory=list)  # Apprise URLs
    hook: list[str] = field(default_factory=list)  # a command that receives each event as JSON
    signatures: list[str] = field(default_factory=list)  # the user's own signature files
    node_check: list[str] = field(default_factory=list)  # a command that fails on a sick node
    parallel: int | Literal["auto"] = "auto"  # the most runs of its sweep that go at once


@dataclass
class Plan(RunOptions, Workload):
    """Everything that a supervisor needs to know about one run. It is saved as plan.json.

    The fields' names are that file's keys. `Workload`'s come first, then `RunOptions`', then these.
    """

    recipe: Recipe = field(default_factory=Recipe)
    policy: Policy = field(default_factory=Policy)
    hang: Hang = field(default_factory=Hang)
    rollback: Rollback = field(default_factory=Rollback)
    limits: Limits = field(default_factory=Limits)
    slurm: Slurm = field(default_factory=Slurm)
    swept: dict[str, str] = field(default_factory=dict)  # this element's values in a sweep
    arguments: list[str] = field(default_factory=list)  # the command line that would launch this run alone
    launched_in: str = ""  # the folder that those arguments were typed in
    torchrun_module: str = "torch.distributed.run"
    follow_python: bool = False  # `python` is a guess: prefer one that setup or prefix puts on PATH
    source: Source = field(default_factory=Source)
    autosave: Autosave = field(default_factory=Autosave)
    srun: list[str] | None = None  # the options of the `srun` that the command began with, if it did
    counts_gpus: bool = False  # `nproc` is provisional: each node of the job starts a rank for each GPU
    works_in_run_dir: bool = False  # Hydra changes to that folder before it calls the job's function
    code_dir: str | None = None  # where the command's code is, if `cwd` is made for the run

    @property
    def has_tasks(self) -> bool:
        """Whether the command runs once in each task of the user's srun."""
        return self.srun is not None and self.torchrun is None

    @property
    def srun_options(self) -> list[str]:
        """All that the user has for srun, in the command and in `slurm.srun`."""
        return [*(self.srun or ()), *self.slurm.srun]

    @property
    def runs_once_per_node(self) -> bool:
        """Whether it is left to the command to start the ranks, and to join those of several nodes."""
        return self.srun is None and self.torchrun is None

    @property
    def overrides(self) -> list[str]:
        """The `arguments` before `--`."""
        return self.arguments[: self.arguments.index("--")] if "--" in self.arguments else self.arguments

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run_dir)

    @property
    def snapshot_dir(self) -> str:
        return os.path.join(self.run_dir, "code")

    @property
    def placeholders(self) -> dict[str, str]:
        """The values of the placeholders that are the same for every attempt."""
        return self.vars | {"run_dir": self.run_dir}

    @property
    def names_checkpoint(self) -> bool:
        words = [*self.resume_args, *self.env.values(), *(self.torchrun or ())]
        return any("{checkpoint}" in word for word in words)

    @property
    def tells_to_resume(self) -> bool:
        return bool(self.resume_args) or self.names_checkpoint

    def save(self) -> None:
        """Write plan.json, and make a working folder that lies in the run's."""
        if self.code_dir:
            os.makedirs(self.cwd, exist_ok=True)
        # Commands and notification URLs may hold tokens, so only the owner may read this file.
        write_atomically(self.folder.plan, msgspec.json.format(msgspec.json.encode(self)), mode=0o600)


def load_plan(run_dir: Path | str) -> Plan:
    path = RunFolder(run_dir).plan
    try:
        return msgspec.json.decode(path.read_bytes(), type=Plan)
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"Cannot read the plan {path}: {error}") from error


def relocated(plan: Plan, folder: RunFolder) -> Plan:
    """The plan with its paths updated, after the run's folder or the whole project has been moved."""
    place = relocation(plan.run_dir, str(folder.path))

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [moved(item) for item in value]
        return (
            re.sub(r"(?<![^='\":])/[^'\":]*", lambda path: place(path[0]) or path[0], value)
            if isinstance(value, str)
            else value
        )

    def followed(word: str) -> str:
        """Rewrite a relative path into the run's folder, if that moved and the working folder did not."""
        name, equals, value = word.rpartition("=")
        old = os.path.normpath(os.path.join(plan.cwd, value))
        is_inside = Path(old).is_relative_to(plan.run_dir) and not Path(plan.cwd).is_relative_to(plan.run_dir)
        return name + equals + (place(old) or value) if is_inside and place(plan.cwd) == plan.cwd else word

    new = msgspec.convert(moved(msgspec.to_builtins(plan)), Plan)
    new.command, new.source.command = (
        list(map(followed, words)) for words in (new.command, new.source.command)
    )
    new.run_dir = str(folder.path)
    return new
