"""The paths of a run's files, of the bundled data and of the user's settings."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Callable

PACKAGE = Path(__file__).resolve().parents[1]


def bundled(name: str) -> Path:
    """The folder `conf` or `recipes`, which is inside the package in a wheel and beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def user_folders() -> list[Path]:
    """The folders of the user's own recipes, policies and settings, the more specific first."""
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [Path.cwd() / "conf" / "launcher", home / "launcher"]


def state_folder() -> Path:
    """The folder in which a user's runs leave information for each other."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "launcher")


def is_under(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)


def is_installed(file: str) -> bool:
    """Whether a source file is Python's own or part of an installed package, and so not the user's."""
    is_standard = is_under(file, os.path.dirname(os.__file__)) or file.startswith("<frozen")
    return is_standard or "/site-packages/" in file or "/dist-packages/" in file


def is_copy(old: str, new: str) -> bool:
    """Whether the run folder `new`, which was created as `old`, is a copy: the original is still there."""
    return os.path.realpath(old) != os.path.realpath(new) and os.path.exists(RunFolder(old).ledger)


def relocation(old: str, new: str) -> Callable[[str], str | None]:
    """A function that maps a run's recorded paths to today's, now that its folder is `new` and not `old`.

    For a copy of a run it returns None for paths outside the folder, as those belong to the original.
    """
    moves = [(old, new), (new, new)]
    copied = is_copy(old, new)
    while not copied and not os.path.exists(os.path.dirname(old)):  # a folder above it was moved
        (old, was), (new, name) = os.path.split(old), os.path.split(new)
        if was != name:
            break
        moves.append((old, new))

    def place(path: str) -> str | None:
        for before, after in moves:
            if is_under(path, before):
                return after + path[len(before) :]
        return None if copied else path

    return place


class AttemptFolder:
    """The paths of one attempt's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "probe.json"
        self.inventory = path / "checkpoints.json"
        self.autosave_orders = path / "autosave.json"
        self.losses = path / "losses.bin"
        self.last_losses = path / "last-rank-losses.bin"
        self.job_began = path / "job-began"  # the function of a Hydra job has been called
        self.returned = path / "returned.pickle"  # by that function
        self.returned_numbers = path / "returned.json"

    @property
    def curve(self) -> Path:
        """The file of the first rank's losses; or the last rank's, as in a pipeline the first has none."""
        return self.last_losses if not self.losses.exists() and self.last_losses.exists() else self.losses

    def rank(self, rank: int, kind: str) -> Path:
        """One of a rank's files. `kind` is out, err, events, beat, stack or position."""
        return self.path / f"rank-{rank}.{kind}"

    def node(self, node: int, kind: str) -> Path:
        """A node's file: out and err for what is printed outside the ranks, ranks, request, asks or stack."""
        return self.path / f"node-{node}.{kind}"


class RunFolder:
    """The paths of a run's files."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.plan = self.path / "plan.json"
        self.ledger = self.path / "ledger.jsonl"
        self.lock = self.path / "lock"
        self.progress = self.path / "progress.json"
        self.stop = self.path / "stop"
        self.reserve = self.path / "reserve"
        self.report = self.path / "report.html"
        self.log = self.path / "supervisor.log"
        self.errors = self.path / "launcher-errors.log"
        self.loader_lengths = self.path / "loader-lengths.json"
        self.attempts = self.path / "attempts"
        self.kept = self.path / "kept"
        self.autosaves = self.path / "autosaves"
        self.shadow = self.path / "shadow"
        self.slurm = self.path / "slurm"

    def attempt(self, number: int) -> AttemptFolder:
        return AttemptFolder(self.attempts / f"{number:03d}")
