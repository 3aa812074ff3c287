"""The frozen plan: all that a supervisor needs, settled before anything starts."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from launcher.checkpoints.schema import Layout, Rollback
from launcher.policy.rules import Policy
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import RunFolder, relocation
from launcher.slurm.job_settings import Slurm
from launcher.util.errors import UsageError


@dataclass
class Hang:
    timeout: float | None = None  # seconds without progress; set, it kills without further evidence
    startup: float = 1800.0  # seconds allowed before the first sign of progress
    warn: float = 300.0
    patience: float = 1800.0  # without a timeout: the least stall that may be called a hang


@dataclass
class Limits:
    attempts: int = 100
    deadline: float | None = None  # seconds since the epoch
    bytes: int = 50 * 10**9  # our own logs and spare checkpoints: this run's share


@dataclass
class Switch:
    """How a trainer's own arguments or variables carry out a remedy."""

    args: list[str] = field(default_factory=list)  # appended; `{value}` is the remedy's
    env: dict[str, str] = field(default_factory=dict)
    multiply: list[str] = field(default_factory=list)  # arguments whose number takes the remedy's factor
    divide: list[str] = field(default_factory=list)


@dataclass
class Place:
    """A file or folder that a var names."""

    about: str = ""
    holds: list[str] = field(default_factory=list)  # globs that must match inside it


@dataclass
class Needs:
    """What the preflight looks for. `paths` and `values` are by the name of a var."""

    paths: dict[str, Place] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)
    gpus: int = 0  # per node
    disk: str | None = None


@dataclass
class Recipe:
    name: str = ""
    about: str = ""
    command: list[str] = field(default_factory=list)  # as after `--`
    progress: str | None = None  # a pattern with the groups step, total and loss, each optional
    checkpoints: Layout = field(default_factory=Layout)
    remedies: dict[str, Switch] = field(default_factory=dict)
    forbid: list[str] = field(default_factory=list)
    advice: dict[str, str] = field(default_factory=dict)  # by failure class
    needs: Needs = field(default_factory=Needs)


@dataclass
class Source:
    """What the plan was made from, so that `launch resume` can take overrides. As secret as the plan."""

    settings: dict[str, Any] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)  # the words after `--`
    config_dirs: list[str] = field(default_factory=list)


@dataclass
class Plan:
    name: str
    run_dir: str  # absolute
    cwd: str  # absolute; where the trainer runs
    command: list[str]  # with its placeholders; without the torchrun part
    python: str
    torchrun: list[str] | None = None  # the user's own options for it; None: once per node, without it
    nodes: int = 1
    nproc: int = 1  # ranks per node, resolved to a number
    executor: str = "local"
    vars: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    unset: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)  # shell lines
    prefix: list[str] = field(default_factory=list)
    resume_args: list[str] = field(default_factory=list)
    apply: list[str] = field(default_factory=list)
    warm: bool = True
    snapshot: bool = False
    stop_signal: str = "SIGTERM"  # asks the trainer to save and end
    grace: float = 30.0  # seconds that it gets for that
    notify: list[str] = field(default_factory=list)  # Apprise URLs
    hook: list[str] = field(default_factory=list)  # a command that receives each event as JSON
    signatures: list[str] = field(default_factory=list)  # the user's own signature files
    recipe: Recipe = field(default_factory=Recipe)
    policy: Policy = field(default_factory=Policy)
    hang: Hang = field(default_factory=Hang)
    rollback: Rollback = field(default_factory=Rollback)
    limits: Limits = field(default_factory=Limits)
    slurm: Slurm = field(default_factory=Slurm)
    swept: dict[str, str] = field(default_factory=dict)  # this element's values in a sweep
    arguments: list[str] = field(default_factory=list)  # `launch` with these makes this one run
    launched_in: str = ""  # the folder that those arguments were typed in
    torchrun_module: str = "torch.distributed.run"
    follow_python: bool = False  # `python` was a guess, and yields to one that setup or prefix puts on PATH
    source: Source = field(default_factory=Source)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run_dir)

    @property
    def names_checkpoint(self) -> bool:
        words = [*self.resume_args, *self.env.values(), *(self.torchrun or ())]
        return any("{checkpoint}" in word for word in words)

    @property
    def tells_to_resume(self) -> bool:
        return bool(self.resume_args) or self.names_checkpoint

    def save(self) -> None:
        # Commands and notification URLs may hold tokens, so this file is the owner's alone.
        write_atomically(self.folder.plan, msgspec.json.format(msgspec.json.encode(self)), mode=0o600)


def load_plan(run_dir: Path | str) -> Plan:
    path = RunFolder(run_dir).plan
    try:
        return msgspec.json.decode(path.read_bytes(), type=Plan)
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"Cannot read the plan {path}: {error}") from error


def relocated(plan: Plan, folder: RunFolder) -> Plan:
    """The plan of a run whose folder has been moved, alone or with the project around it."""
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
        """A relative path into the run's folder, where that has left the working folder behind."""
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
