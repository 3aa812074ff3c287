"""The run's `kept` folder: a record of each version, and shelves for those that left their path."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Iterable, Iterator

from ..layout import write_atomically
from . import names
from .files import Files, files_under
from .versions import Generation, Stamp, Version

SPARE = "spare"  # what the trainer overwrote or pruned; thinned
PINNED = "pinned"  # what it overwrote and must not lose; never deleted
ASIDE = "aside"  # what we took away; never deleted


class Store:
    """Any number of processes, on any node, may share one: each record is a file that never changes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = Files(folder / "scratch")
        self.shapes: set[str] = set()  # of the paths that are known to hold state
        self._records = folder / "records"
        self._versions: dict[str, Version] = {}
        self._by_path: dict[str, dict[str, Version]] = defaultdict(dict)
        self._unwritten: set[str] = set()

    def create(self) -> None:
        for name in (SPARE, PINNED, ASIDE, self._records.name, self.files.notes.name):
            (self.folder / name).mkdir(parents=True, exist_ok=True)

    def __iter__(self) -> Iterator[Version]:
        return iter(list(self._versions.values()))

    def at(self, path: str) -> list[Version]:
        """The versions that `path` has had, the newest first."""
        versions = self._by_path.get(path, {}).values()
        return sorted(versions, key=lambda version: (version.generation, version.time), reverse=True)

    def current(self, path: str) -> Version | None:
        """The version that is at `path` now, if it is a known one."""
        versions = self.at(path)
        found = Stamp.of(path) if versions else None
        return next((version for version in versions if version.stamp and version.stamp.fits(found)), None)

    def under(self, folder: str) -> list[Version]:
        return [version for version in self if (version.path + os.sep).startswith(folder + os.sep)]

    def refresh(self) -> None:
        """Catch up with the other processes."""
        try:
            ids = {name for name in os.listdir(self._records) if not name.startswith(".")}
        except FileNotFoundError:
            ids = set()
        for id_ in self._versions.keys() - ids - self._unwritten:
            self._unlist(self._versions[id_])
        for id_ in ids - self._versions.keys():
            with suppress(FileNotFoundError, ValueError):
                self._list(Version.decode((self._records / id_).read_text()))

    def add(self, version: Version) -> None:
        """On a full disk the record waits in memory for the next one."""
        self._list(version)
        self._unwritten.add(version.id)
        with suppress(OSError):
            for id_ in list(self._unwritten):
                write_atomically(self._records / id_, self._versions[id_].encode().encode())
                self._unwritten.discard(id_)

    def forget(self, version: Version) -> None:
        """Delete its record and its spare copy."""
        Path(self.shelf(SPARE, version)).unlink(missing_ok=True)
        (self._records / version.id).unlink(missing_ok=True)
        self._unlist(version)

    def shelf(self, name: str, version: Version) -> str:
        return os.path.join(self.folder, name, version.name)

    def locate(self, version: Version) -> str | None:
        """Where an intact copy of it is."""
        places = (version.path, self.shelf(SPARE, version), self.shelf(PINNED, version), version.was)
        return next((place for place in places if place and version.is_at(place)), None)

    def spares(self) -> list[Version]:
        with suppress(FileNotFoundError):
            ids = (name.split(".")[1] for name in os.listdir(self.folder / SPARE) if name.startswith("step-"))
            return [self._versions[id_] for id_ in ids if id_ in self._versions]
        return []

    def drop(self, versions: Iterable[Version]) -> int:
        """Delete the spare copies of these, and return their size."""
        freed = 0
        for version in versions:
            with suppress(FileNotFoundError):
                os.unlink(self.shelf(SPARE, version))
                freed += version.stamp.size if version.stamp else 0
        return freed

    def forget_if_gone(self, generation: Generation) -> None:
        """Records go together, so that what is left of a generation never looks like all of it."""
        versions = [version for version in self if version.generation == generation]
        if not any(self.locate(v) if v.stamp else os.path.exists(v.path) for v in versions):
            for version in versions:
                self.forget(version)

    def is_bundle(self, folder: str) -> bool:
        """Whether `folder` is one checkpoint, with all that is in it, rather than a place for many."""
        if names.number(folder) is None:
            return False
        inside = self.under(folder)
        if len({version.generation.step for version in inside}) != 1:
            return False
        if any(names.is_from_library(version.path) for version in inside):
            return True
        if inside[0].generation.attempt == 0:
            return os.path.exists(os.path.join(folder, "trainer_state.json"))
        # The probe claims a folder that is made in the midst of training.
        return bool(self.at(folder)) and (
            names.is_checkpoint_folder(folder)
            or any(shape.startswith(names.shape(folder) + os.sep) for shape in self.shapes)
        )

    def adopt_contents(self, folder: str) -> None:
        """Record the files of a checkpoint's folder that no save of tensors wrote."""
        newest = max(self.under(folder), key=lambda version: version.generation)
        blank = Version("", newest.generation, time=newest.time, world=newest.world, plain=True)
        for path in files_under(folder):
            known = self.at(path)
            if self.current(path) or any(not version.plain for version in known) or _is_torn_json(path):
                continue
            if stamp := Stamp.of(path):
                self.add(replace(blank, path=path, stamp=stamp))
                for stale in known:
                    if stale.generation == newest.generation:
                        self.forget(stale)

    def _list(self, version: Version) -> None:
        self._versions[version.id] = self._by_path[version.path][version.id] = version
        if version.holds_state:
            self.shapes.add(names.shape(version.path))

    def _unlist(self, version: Version) -> None:
        self._unwritten.discard(version.id)
        self._versions.pop(version.id, None)
        self._by_path[version.path].pop(version.id, None)
        if not self._by_path[version.path]:
            del self._by_path[version.path]


def _is_torn_json(path: str) -> bool:
    if not path.endswith(".json"):
        return False
    try:
        json.loads(Path(path).read_bytes())
    except (OSError, ValueError):
        return True
    return False
