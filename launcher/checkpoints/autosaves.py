"""The files of autosaves, which are the launcher's own checkpoints, and the orders that the ranks get.

An autosave is a folder. Each rank writes its state there at the end of a step, and its `Receipt` one step
later. The autosave is complete once every rank's receipt is there.
"""

from __future__ import annotations

import json
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

_NAME = re.compile(r"stage-(\d+)\.step-(\d+)\.attempt-(\d+)")
REQUEST = struct.Struct("<qq?")


class Name(NamedTuple):
    """What identifies an autosave."""

    stage: int
    step: int
    attempt: int

    @classmethod
    def parse(cls, text: str) -> Name | None:
        match = _NAME.fullmatch(text)
        return cls(*map(int, match.groups())) if match else None

    def folder(self, root: Path) -> Path:
        return root / f"stage-{self.stage}.step-{self.step:06d}.attempt-{self.attempt}"

    def receipt(self, root: Path, rank: int) -> Path:
        return self.folder(root) / f"rank-{rank}.json"

    def tape(self, root: Path, rank: int) -> Path:
        """The autosaves of one stage and attempt share a tape, which grows."""
        return root / "tapes" / f"stage-{self.stage}.attempt-{self.attempt}.rank-{rank}"


class Receipt(NamedTuple):
    """One rank's account of its part of an autosave."""

    world: int
    origin: int  # the step at which the script itself had begun
    earliest: int  # a fast-forward must begin here or later, as the steps before cannot be run dry
    turn: int  # how many optimizers had made their update of that step
    traits: list[int]  # as `journal.Start.traits`
    size: int  # the bytes that this rank wrote
    state: str  # the name of the file with its state
    tape: int  # the bytes of its tape that lead up to the autosave
    next_step: dict[str, Any]  # what happened next, to be compared after a landing
    logs: dict[str, str]  # for each text file that the script has open: the name of the copy
    written: dict[str, Any]  # the latest files that the script has written
    inputs: dict[str, int]  # a checksum of each file of settings or code that it read at its start
    since: float  # the time of its first update

    @classmethod
    def read(cls, path: Path) -> Receipt:
        """Raises OSError, ValueError or TypeError if the file is missing or damaged."""
        return cls(**json.loads(path.read_bytes()))


class Target(NamedTuple):
    """An autosave that a stage is to land on."""

    name: Name
    earliest: int  # the latest of all ranks' `Receipt.earliest`, so that they decide alike
    remedies: list[str]  # the remedies that have changed since
    same_command: bool  # and the same code
    is_only_stage: bool


class Orders(NamedTuple):
    """The content of an attempt's `autosave.json`. Without that file the ranks do not autosave."""

    cap: float  # the most bytes that autosaves may take
    every: int = 0  # steps; with 0 the ranks save only on request
    targets: list[Target] = []  # the newest first

    @classmethod
    def read(cls, path: Path) -> Orders:
        cap, every, targets = json.loads(path.read_bytes())
        return cls(cap, every, [Target(Name(*name), *rest) for name, *rest in targets])


class Request(NamedTuple):
    """The supervisor's call for an autosave, which each node passes to its ranks in a small file."""

    number: int = 0  # a new number replaces the request before
    step: int = 0  # save at this step's end; 0 only withdraws the request before
    is_last: bool = False  # then stand still until the request is replaced
