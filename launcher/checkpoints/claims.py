"""Lets runs find out that they write the same checkpoint file.

A run claims a file by leaving a symlink to its own folder in a shared place, under a hash of the file's path.
"""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:20]


class Claims:
    """One run's claims, in a folder that other runs see too. No method fails if that is read-only."""

    def __init__(self, folder: Path, run_dir: str) -> None:
        self.folder, self.run_dir = folder, run_dir

    def add(self, path: str) -> None:
        self._link(path, self.run_dir)

    def others(self, path: str) -> list[str]:
        """The other runs that have written `path`."""
        return [run_dir for run_dir in self._links(path) if run_dir != self.run_dir]

    def tell(self, run_dir: str, path: str) -> None:
        """Tell another run that both have written `path`. It may never write there again, and so not look."""
        self._link(run_dir, json.dumps([self.run_dir, path]))

    def told(self) -> list[list[str]]:
        """What other runs have told this one: pairs of their folder and a path that both have written."""
        return list(map(json.loads, self._links(self.run_dir)))

    def release(self, paths: list[str]) -> None:
        entries = [(path, self.run_dir) for path in paths] + [
            (self.run_dir, each) for each in self._links(self.run_dir)
        ]
        for about, target in entries:
            with suppress(OSError):
                (self.folder / _key(about) / _key(target)).unlink()
                (self.folder / _key(about)).rmdir()

    def _link(self, about: str, target: str) -> None:
        with suppress(OSError):
            (self.folder / _key(about)).mkdir(parents=True, exist_ok=True)
            (self.folder / _key(about) / _key(target)).symlink_to(target)

    def _links(self, about: str) -> list[str]:
        with suppress(OSError):
            return [os.readlink(link) for link in (self.folder / _key(about)).iterdir()]
        return []
