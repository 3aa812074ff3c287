"""Symlinks and small text files that name the newest checkpoint."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.checkpoints import names
from launcher.checkpoints.model import Layout
from launcher.checkpoints.versions import ORIGIN, Generation, Version
from launcher.supervisor.keeper.aside import Aside
from launcher.supervisor.keeper.history import History

MOST_BYTES = 4096


class Pointers:
    def __init__(self, history: History, layout: Layout, cwd: str, aside: Aside) -> None:
        self.history, self.layout, self.cwd, self.aside = history, layout, cwd, aside
        self.store = history.store
        written = [version for version in self.store if version.generation != ORIGIN and not version.backup]
        files = {version.path for version in written + history.parts(ORIGIN) if version.holds_state}
        self.folders = {os.path.dirname(path) for path in files}
        self.ours = files | self.folders
        self.shapes = {names.shape(path) for path in self.ours}

    def aim(self, target: Generation | None) -> None:
        """Make them all name `target`, or take them away if there is none."""
        parts = [part for part in self.history.parts(target) if part.holds_state] if target else []
        declared = {path for each in self.layout.pointers + self.layout.links for path in glob.glob(each)}
        for pointer in sorted(declared | set(self._found())):
            text = _read(pointer)
            if text is None:
                continue
            base = self._base(pointer, text)
            named = os.path.realpath(os.path.join(base, text)) if text else ""
            if not self._is_stale_or_ours(
                named, pointer in declared or not text and names.is_pointer(pointer)
            ):
                continue
            wanted = self._counterpart(pointer, named, parts)
            if wanted is None and not os.path.exists(named):
                self.aside.take_pointer(pointer, self._step(named))
            elif wanted and wanted != named:
                self.aside.copy_pointer(pointer, self._step(named))
                self._write(pointer, wanted if os.path.isabs(text) else os.path.relpath(wanted, base))
        for pointer, part in self._expected(parts):
            if not os.path.lexists(pointer):
                self._write(pointer, os.path.relpath(part.path, os.path.dirname(pointer)))

    def _found(self) -> Iterator[str]:
        for folder in self.folders | {os.path.dirname(folder) for folder in self.folders}:
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if names.is_latest(entry.path) and not self.store.at(entry.path):
                        yield entry.path

    def _is_stale_or_ours(self, named: str, declared: bool) -> bool:
        if not named:  # emptied by a writer that then died
            return declared
        return named in self.ours or (
            not os.path.exists(named) and (declared or names.shape(named) in self.shapes)
        )

    def _base(self, pointer: str, text: str) -> str:
        """What a relative name in it is relative to."""
        beside = os.path.realpath(os.path.dirname(pointer))
        from_cwd = os.path.realpath(os.path.join(self.cwd, text))
        return self.cwd if not os.path.islink(pointer) and names.shape(from_cwd) in self.shapes else beside

    def _counterpart(self, pointer: str, named: str, parts: list[Version]) -> str | None:
        """The file or folder of the target that has the place that `named` has in its generation."""
        folders = {os.path.dirname(part.path) for part in parts}
        if named in folders or any(part.path == named for part in parts):
            return named
        if alike := sorted(folder for folder in folders if names.shape(folder) == names.shape(named)):
            return alike[0]
        if not parts or named in self.folders:
            return None
        rank = names.shard(pointer) if names.shard(pointer) is not None else names.shard(named)
        return min(
            parts,
            key=lambda part: (
                names.shard(part.path) != rank,
                names.shape(part.path) != names.shape(named),
                not part.weights,
                part.path,
            ),
        ).path

    def _expected(self, parts: list[Version]) -> Iterator[tuple[str, Version]]:
        """The recipe's pointers, of which a rank that died may not have written its first."""
        for pattern in self.layout.pointers:
            for part in parts:
                rank = names.shard(part.path)
                pointer = pattern if rank is None else pattern.replace("*", str(rank))
                if part.weights and not glob.has_magic(pointer):
                    yield pointer, part

    def _step(self, named: str) -> int:
        return (
            max((version.generation.step for version in self.store.under(named)), default=0) if named else 0
        )

    def _write(self, pointer: str, text: str) -> None:
        with self.store.files.staging(pointer) as temporary:
            if os.path.islink(pointer):
                os.symlink(text, temporary)
            else:
                old = Path(pointer).read_bytes() if os.path.exists(pointer) else b""
                Path(temporary).write_bytes(os.fsencode(text) + old[len(old.rstrip()) :])
            os.replace(temporary, pointer)


def _read(pointer: str) -> str | None:
    """None if it cannot be a pointer."""
    if os.path.islink(pointer):
        return os.readlink(pointer)
    if not os.path.isfile(pointer) or os.path.getsize(pointer) > MOST_BYTES:
        return None
    try:
        text = Path(pointer).read_text("utf-8-sig").strip()
    except (OSError, ValueError):
        return None
    return text if text.isprintable() else None
