"""What one process writes between two updates, and which of that belongs to a save."""

from __future__ import annotations

import os
from collections import Counter
from typing import TYPE_CHECKING

from ...checkpoints.journal import Holds
from ...shared.paths import is_under

if TYPE_CHECKING:
    from ..stages import Stage

MOST_FILES = 16  # from one line of the script; more are samples or predictions
MOST_FOLDERS = 1000


class Pause:
    def __init__(self, stage: Stage | None, segment: str, round_: int = 0) -> None:
        self.stage, self.round = stage, round_
        self.step = stage.step if stage else 0
        self.id = f"{segment}:{self.step - stage.start.step if stage else 0}:{round_}"
        self.files: dict[str, Holds | None] = {}  # those that are on record
        self.waiting: dict[str, int] = {}  # the others, with the site of the write
        self.counts: Counter[int] = Counter()  # of the files that hold no state, by site
        self.unsealed: set[str] = set()
        self.busy: set[str] = set()  # being written by a call that saves state, or left torn by one
        self.folders: list[str] = []  # that it made
        self.state_folders: set[str] = set()  # the folders of its state
        self.fingerprints: list[list[int]] | None = None  # None: the live model is not on record
        self.buffered: tuple[Holds, int] | None = None  # state that was saved to memory, and its size
        self.presumed: dict[str, int] = {}  # files that are taken to hold that
        self.exported = False  # the script has asked for a state dict

    def takes(self, path: str) -> bool:
        """Whether it is a save, and that file may be a part of it. Hidden folders hold libraries' caches."""
        return self.is_beside(path) or (
            bool(self.state_folders) and f"{os.sep}." not in os.path.dirname(path)
        )

    def is_beside(self, path: str) -> bool:
        """In the weights' folder or the one above, in a folder of either, or in one made for the save."""
        folder = os.path.dirname(path)
        return any(
            {folder, os.path.dirname(folder)} & {state_folder, os.path.dirname(state_folder)}
            or any(is_under(state_folder, made) and is_under(path, made) for made in self.folders)
            for state_folder in self.state_folders
        )

    def move(self, source: str, target: str) -> None:
        def moved(path: str) -> str:
            return target + path[len(source) :] if is_under(path, source) else path

        self.files = {moved(path): holds for path, holds in self.files.items()}
        self.unsealed, self.state_folders = (
            set(map(moved, self.unsealed)),
            set(map(moved, self.state_folders)),
        )
        self.folders = [*map(moved, self.folders), target]
