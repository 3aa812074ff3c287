"""Takes the user's files out of the script's sight. Nothing that goes this way is ever deleted."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace

from launcher.checkpoints.store import ASIDE, Store
from launcher.checkpoints.versions import Generation, Stamp, Version
from launcher.layout import write_atomically


class Aside:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.moved: list[str] = []

    def take(self, version: Version) -> None:
        """Move the file or folder that is at the version's path."""
        self.store.files.move(version.path, self._destination(version))
        self.moved.append(version.path)

    def take_unknown(self, path: str, step: int) -> None:
        self.take(_describe(path, step))

    def copy_pointer(self, path: str, step: int) -> None:
        shutil.copy2(path, self._destination(_describe(path, step)), follow_symlinks=False)
        self.moved.append(path)

    def take_pointer(self, path: str, step: int) -> None:
        self.copy_pointer(path, step)
        os.unlink(path)

    def _destination(self, version: Version) -> str:
        """A name that is free, with a note beside it of where the file came from."""
        destination = self.store.shelf(ASIDE, version)
        while os.path.lexists(destination):
            version = replace(
                version, generation=version.generation._replace(round=version.generation.round + 1)
            )
            destination = self.store.shelf(ASIDE, version)
        with suppress(OSError):  # on a full disk; the ledger lists what moved too
            write_atomically(self.store.folder / ASIDE / f"{version.name}.json", version.encode().encode())
        return destination


def _describe(path: str, step: int) -> Version:
    return Version(path, Generation(0, step), Stamp.of(path), time.time())
