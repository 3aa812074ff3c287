"""The files that one process writes between two optimizer steps."""

from __future__ import annotations

import os
from collections import Counter
from typing import TYPE_CHECKING

from ...checkpoints.journal import Holds
from ...shared.paths import is_under

if TYPE_CHECKING:
    from ..stages import Stage

MOST_FILES = 16  # from one call site; more are samples or predictions
MOST_FOLDERS = 1000


class Pause:
    """The time between two updates, with the files written in it and which of them belong to a save.

    A file is `waiting` until the pause turns out to be a save that includes it. It is then among the `files`
    in the journal, and `unsealed` until it is known to be complete.
    """

    def __init__(self, stage: Stage | None, segment: str, round_: int = 0) -> None:
        self.stage, self.round = stage, round_
        self.step = stage.step if stage else 0
        self.id = f"{segment}:{self.step - stage.start.step if stage else 0}:{round_}"
        self.files: dict[str, Holds | None] = {}  # the files in the journal, with what they hold
        self.waiting: dict[str, int] = {}  # the other files, with the call site that wrote each
        self.counts: Counter[int] = Counter()  # the number of files without state, by call site
        self.unsealed: set[str] = set()
        self.serialized: set[str] = set()  # written by a call such as `torch.save`, or copies of those
        self.busy: set[str] = set()  # being written by a call that saves state, or left torn by one
        self.folders: list[str] = []  # the folders that it has created
        self.state_folders: set[str] = set()  # where it has saved training state
        self.fingerprints: list[list[int]] | None = None  # None: the live model is not on record
        self.buffered: tuple[Holds, int] | None = None  # state that was saved to memory, and its size
        self.presumed: dict[str, int] = {}  # files presumed to hold that buffer, with its size
        self.exported = False  # the script has asked for a state dict

    def takes(self, path: str) -> bool:
        """Whether this pause is a save that may include `path`. Hidden folders are libraries' caches."""
        return self.is_beside(path) or (
            bool(self.state_folders) and f"{os.sep}." not in os.path.dirname(path)
        )

    def is_beside(self, path: str) -> bool:
        """Whether `path` lies near the saved weights.

        That is in their folder or its parent, in a subfolder of either, or in a folder made for the save.
        """
        folder = os.path.dirname(path)
        return any(
            {folder, os.path.dirname(folder)} & {state_folder, os.path.dirname(state_folder)}
            or any(is_under(state_folder, made) and is_under(path, made) for made in self.folders)
            for state_folder in self.state_folders
        )

    def move(self, source: str, target: str) -> None:
        """Follow the renaming of a folder."""

        def moved(path: str) -> str:
            return target + path[len(source) :] if is_under(path, source) else path

        self.files = {moved(path): holds for path, holds in self.files.items()}
        self.unsealed = set(map(moved, self.unsealed))
        self.serialized = set(map(moved, self.serialized))
        self.state_folders = set(map(moved, self.state_folders))
        self.folders = [*map(moved, self.folders), target]
