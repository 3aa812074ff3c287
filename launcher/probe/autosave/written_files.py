"""Makes the files that the script has written in training agree with the state that it lands in.

Dry steps write nothing, so the script believes in files that only an earlier attempt wrote. Later steps may
have rewritten or pruned them, the script's start may have emptied them, or they lie in another output folder.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ...checkpoints import journal
from ...shared.paths import is_under
from ..patching import Patches
from .restore import Mismatch
from .store import Store

if TYPE_CHECKING:
    from ..core import Probe

_MOST_COPIED = 2**24  # bytes in one autosave
_LARGEST_COPY = 2**22
_LOGS = (".csv", ".tsv", ".jsonl", ".log", ".txt")  # they may be written by the clock, and so at another step


class Written(NamedTuple):
    """One file, as it was at an autosave."""

    step: int  # at which it was last written
    size: int
    modified: int
    copy: str | None  # its name in the autosave; None for a large one

    def is_at(self, path: str) -> bool:
        with suppress(OSError):
            status = os.stat(path)
            return (status.st_size, status.st_mtime_ns) == (self.size, self.modified)
        return False


class Made(NamedTuple):
    """What dry steps have left in the shadow, by its real paths."""

    files: dict[str, int]  # with the step at which each was last written
    folders: list[str]


class Copier:
    """Notes the script's latest files at each autosave, and keeps the small ones in it."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._noted: dict[str, Written] = {}
        self._store: Store | None = None

    def note(self, store: Store, since: int) -> dict[str, Written]:
        """The files that were written after step `since`."""
        noted, room = {}, _MOST_COPIED
        for path, step in reversed(list(self.probe.written.items())):
            with suppress(FileNotFoundError, IsADirectoryError, PermissionError):
                if step > since:
                    status = os.stat(path)
                    is_small = status.st_size <= min(room, _LARGEST_COPY)
                    room -= status.st_size * is_small
                    copy = self._copy(path, store) if is_small else None
                    noted[path] = Written(step, status.st_size, status.st_mtime_ns, copy)
        self._noted, self._store = noted, store
        return noted

    def _copy(self, path: str, store: Store) -> str:
        old = self._noted.get(path)
        if old and old.copy and self._store and old.is_at(path) and store.link(self._store, old.copy):
            return old.copy
        with self.probe.muting(), open(path, "rb") as file:
            return store.put(file.read())


class Provider:
    """Supplies, after a landing, what is missing of the files that dry steps have `made`."""

    def __init__(self, probe: Probe, store: Store, written: dict[str, Written], made: Made) -> None:
        self.probe, self.store, self.written, self.made = probe, store, written, made
        self._absent: set[str] = set()  # pruned since the autosave
        self._newer: dict[str, int] = {}  # rewritten since, each with its time of modification
        self._copies: dict[str, bytes] = {}  # of those, to be put back only if the script reads them

    def provide(self, removed: list[str], on_read: Callable[[str], None]) -> None:
        """`removed` is what the script deleted at its start. `on_read` gets a path that is read in vain."""
        for path, step in self.made.files.items():
            with self.probe.saving(), self.probe.muting():
                self._provide(path, step, is_removed=any(is_under(path, each) for each in removed))
            self.probe.note_written(os.path.realpath(path), step)
        # The folder of a checkpoint that has been pruned since must not come back empty.
        pruned = {os.path.dirname(path) for path in self._absent}
        for folder in self.made.folders:
            if folder not in pruned or not any(map(str.isdigit, os.path.basename(folder))):
                os.makedirs(folder, exist_ok=True)
        self._absent |= pruned
        if self._absent or self._newer:
            self._guard(on_read)

    def _provide(self, path: str, step: int, is_removed: bool) -> None:
        source = self._counterpart(os.path.realpath(path), step)
        then, exists = self.written.get(source or ""), os.path.lexists(path)
        if then and then.is_at(path):
            return
        is_emptied = then and then.copy and os.path.isfile(path) and os.path.getsize(path) < then.size
        is_elsewhere = source != os.path.realpath(path)
        if then and then.copy and (is_emptied or (not exists and (is_removed or is_elsewhere))):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            Path(path).write_bytes(self.store.get(then.copy))
        elif source and then and not exists and then.is_at(source):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copyfile(source, path)
        elif is_removed and not exists:
            raise Mismatch(f"it deletes {path} at its start, which is too large for the autosave to keep")
        elif not exists:
            self._absent.add(path)
        elif then and os.path.isfile(path):
            self._newer[path] = os.stat(path).st_mtime_ns
        if then and then.copy and (path in self._absent or path in self._newer):
            self._copies[path] = self.store.get(then.copy)

    def _counterpart(self, path: str, step: int) -> str | None:
        """The path itself, or else the file of its name that the same step wrote to another folder."""
        if path in self.written:
            return path
        ours, beside = path.split(os.sep), []
        for earlier, then in self.written.items():
            theirs = earlier.split(os.sep)
            is_beside = (
                ours[-1] == theirs[-1]
                and len(ours) == len(theirs)
                and sum(map(str.__ne__, ours, theirs)) == 1
            )
            if is_beside and earlier not in self.made.files and (then.step == step or path.endswith(_LOGS)):
                beside.append(earlier)
        return beside[0] if beside else None

    def _take_back(self, path: str, content: bytes) -> None:
        """Give a file its earlier content, and keep the later one. A log that has only grown stays."""
        with self.probe.muting():
            later = Path(path).read_bytes()
            if later.startswith(content):
                return
            aside = self.probe.stages.kept / journal.kept_name(
                journal.ASIDE, self.probe.step, path, os.getpid()
            )
            aside.parent.mkdir(exist_ok=True)
            aside.write_bytes(later)
            aside.with_name(f"{aside.name}.json").write_text(json.dumps({"path": path}))
        Path(path).write_bytes(content)

    def _guard(self, on_read: Callable[[str], None]) -> None:
        """Let the script delete what is absent, and have it read what it wrote by the autosave's step."""
        copies, stamps = self._copies, self._newer

        def is_absent(path: Any) -> bool:
            is_path = isinstance(path, (str, os.PathLike))
            return is_path and os.path.abspath(path) in self._absent and not os.path.lexists(path)

        def remove(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
            with suppress(*[FileNotFoundError] * is_absent(path)):
                original(path, *args, **kwargs)

        def opening(event: str, arguments: Any) -> None:
            if (
                event != "open"
                or not isinstance(arguments[0], (str, os.PathLike))
                or arguments[2] & os.O_WRONLY
            ):
                return
            if arguments[2] & os.O_CREAT or getattr(self.probe.muted, "on", False) or not self.probe.claimed:
                return
            path = os.path.abspath(arguments[0])
            is_newer = (
                path in stamps and os.path.exists(path) and stamps.pop(path) == os.stat(path).st_mtime_ns
            )
            if is_newer and path in copies:
                self._take_back(path, copies.pop(path))
            elif is_absent(path) and path in copies and os.path.isdir(os.path.dirname(path)):
                Path(path).write_bytes(copies.pop(path))
            elif is_newer or is_absent(path):
                on_read(path)

        patches = Patches()
        for module, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
            patches.add(module, name, remove)
        patches.spread()
        sys.addaudithook(opening)
