"""Follows checkpoints through the trainer's own file operations.

Python announces each one to an audit hook just before it happens, whichever library makes the call.
That is the moment to keep what it destroys and to record what it will create.
"""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Any, Callable

from ...checkpoints import names
from ...checkpoints.files import files_under
from ...checkpoints.versions import Version
from .loading import note_read
from .recorder import EDITED, TRUNCATED, UNLINKED, Recorder

_WRITING = os.O_WRONLY | os.O_RDWR
_NO_FOLDER = (None, -1)  # as `dir_fd`; rmtree works through descriptors, and is handled as a whole


def install(recorder: Recorder) -> None:
    follower = Follower(recorder)
    handlers: dict[str, Callable[..., None]] = {
        "open": follower.open,
        "os.mkdir": follower.mkdir,
        "os.remove": follower.remove,
        "os.rename": follower.rename,
        "os.truncate": follower.truncate,
        "shutil.copyfile": follower.copy,
        "shutil.rmtree": follower.remove_tree,
    }

    is_finalizing = sys.is_finalizing  # by then this module may have lost its names

    def handle(event: str, arguments: tuple[Any, ...]) -> None:
        if not is_finalizing() and recorder.watching and isinstance(arguments[0], (str, bytes, os.PathLike)):
            if event == "open" and not follower.may_matter(*arguments):
                return
            with recorder.working("following a file"):
                handlers[event](*arguments)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:  # and no more than this, as even `id()` is an event
            handle(event, arguments)

    sys.addaudithook(hook)


class Follower:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def may_matter(self, name: Any, mode: Any, flags: int) -> bool:
        """Quick, as every import and every sample of a data set comes this way."""
        # The probe writes its own files under a lock that a save waits for: they must not wait for a save.
        if os.fsdecode(name).startswith(f"{self.recorder.probe.folder.path}{os.sep}"):
            return False
        if flags & _WRITING:
            return True
        resuming = self.recorder.probe.settings.get("checkpoint") and self.recorder.may_resume
        return bool(resuming) and not os.fsdecode(name).endswith((".py", ".pyc"))

    def open(self, name: Any, mode: Any, flags: int) -> None:
        recorder = self.recorder
        if not flags & _WRITING:
            path = os.path.abspath(os.fsdecode(name))
            if recorder.store.at(path):
                note_read(recorder, path)
            return
        path = os.path.realpath(os.fsdecode(name))
        if flags & os.O_EXCL and os.path.exists(path):
            return
        if os.access(path, os.W_OK):
            recorder.preserve(path, TRUNCATED if flags & os.O_TRUNC else EDITED)
        familiar = self._is_familiar(path)
        if recorder.holding and (familiar or names.has_checkpoint_suffix(path)):
            recorder.release(path)
        elif familiar and flags & os.O_TRUNC:
            recorder.claim(path)

    def truncate(self, name: Any, length: int) -> None:
        self.recorder.preserve(os.path.realpath(os.fsdecode(name)), EDITED)

    def mkdir(self, name: Any, mode: int, folder: int | None) -> None:
        if folder in _NO_FOLDER and self.recorder.training and not os.path.lexists(name):
            self._claim_folder(_entry(name))

    def remove(self, name: Any, folder: int | None) -> None:
        if folder in _NO_FOLDER and not os.path.islink(name):
            self.recorder.preserve(_entry(name), UNLINKED)
            self.recorder.tidy()

    def remove_tree(self, name: Any, folder: int | None = None) -> None:
        recorder, store = self.recorder, self.recorder.store
        if folder not in _NO_FOLDER or os.path.islink(name):
            return
        root = _entry(name)
        store.refresh()
        for parent in {os.path.dirname(version.path) for version in store.under(root)}:
            if (parent + os.sep).startswith(root + os.sep) and store.is_bundle(parent):
                store.adopt_contents(parent)
        for path in {version.path for version in store.under(root)}:
            recorder.preserve(path, UNLINKED)
        recorder.tidy()

    def rename(self, old: Any, new: Any, old_folder: int | None, new_folder: int | None) -> None:
        recorder, store = self.recorder, self.recorder.store
        if old_folder not in _NO_FOLDER or new_folder not in _NO_FOLDER:
            return
        source, target = _entry(old), _entry(new)
        if source == target or not os.path.lexists(source):
            return
        if os.path.isdir(source) and not os.path.islink(source):
            store.refresh()
            if store.under(source):
                self._claim_folder(target)
                for path in files_under(source):
                    self._follow(path, target + path[len(source) :])
                for claim in store.at(source):
                    store.forget(claim)
            return
        recorder.preserve(target, UNLINKED)
        if not self._follow(source, target) and recorder.holding:
            recorder.release(target, source)
        recorder.tidy()

    def copy(self, old: Any, new: Any) -> None:
        store = self.recorder.store
        version = store.current(os.path.realpath(os.fsdecode(old)))
        target = os.path.realpath(os.fsdecode(new))
        if version and version.stamp and version.generation.attempt and target != version.path:
            stamp = version.stamp._replace(mtime=None)
            self.recorder.record(replace(version, path=target, stamp=stamp, backup=self._is_old(version)))

    def _follow(self, source: str, target: str) -> bool:
        recorder = self.recorder
        version = recorder.store.current(source)
        if version is None:
            return False
        if self._is_old(version):  # a rotation: last.pt becomes previous.pt
            recorder.preserve(source, UNLINKED)
            recorder.store.add(replace(version, path=target, backup=True, was=None))
        else:
            recorder.record(replace(version, path=target, was=source))
            recorder.store.forget(version)
        return True

    def _is_old(self, version: Version) -> bool:
        now = self.recorder.blank(version.path).generation
        return version.backup or (version.generation[:2] != now[:2] and not names.is_temporary(version.path))

    def _is_familiar(self, path: str) -> bool:
        recorder = self.recorder
        return names.shape(path) in recorder.store.shapes or names.matching(path, recorder.patterns) == path

    def _claim_folder(self, path: str) -> None:
        if names.number(path) is not None:
            self.recorder.claim(path)


def _entry(name: Any) -> str:
    """The absolute path of a folder's entry, which may itself be a symlink."""
    folder, last = os.path.split(os.path.abspath(os.fsdecode(name)))
    return os.path.join(os.path.realpath(folder), last)
