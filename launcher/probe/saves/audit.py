"""Follows checkpoints through the trainer's own file operations.

Python announces each one to an audit hook just before it happens, whichever library makes the call.
That is the moment to keep what it destroys and to record what it will create.
"""

from __future__ import annotations

import os
import sys
from functools import cached_property
from typing import Any, Callable

from ...checkpoints.files import files_under
from ...shared.paths import is_under
from .keeping import EDITED, TRUNCATED, UNLINKED
from .recorder import Recorder

_WRITING = os.O_WRONLY | os.O_RDWR
_NO_FOLDER = (None, -1)  # as `dir_fd`; rmtree works through descriptors, and is handled as a whole
_SPECIAL = ("/dev/fd/", "/dev/std", "/proc/", "/sys/")
_CODE = (".py", ".pyc", ".so")


def install(recorder: Recorder) -> None:
    operations = Operations(recorder)
    handlers: dict[str, Callable[..., None]] = {
        "open": operations.open,
        "os.link": operations.link,
        "os.mkdir": operations.mkdir,
        "os.remove": operations.remove,
        "os.rename": operations.rename,
        "os.symlink": operations.symlink,
        "os.truncate": operations.truncate,
        "shutil.copyfile": operations.copy,
        "shutil.rmtree": operations.remove_tree,
    }

    is_finalizing = sys.is_finalizing  # by then this module may have lost its names

    def handle(event: str, arguments: tuple[Any, ...]) -> None:
        if (
            is_finalizing()
            or not recorder.watching
            or not isinstance(arguments[0], (str, bytes, os.PathLike))
        ):
            return
        name = os.fsdecode(arguments[0])
        # The probe writes its own files under a lock that a save waits for: they must not wait for a save.
        # `pymp-` begins the name of multiprocessing's temporary folder.
        if (name + os.sep).startswith(operations.own) or "__pycache__" in name or "/pymp-" in name:
            return
        if event == "open" and not arguments[2] & _WRITING:  # a read, as of every sample: take no lock
            if not name.endswith(_CODE):
                with recorder.probe.guard("noting a load"):
                    recorder.stages.reads.note(name)
            return
        with recorder.working("following a file"):
            handlers[event](*arguments)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:  # this must stay cheap, as even `id()` is an event
            handle(event, arguments)

    sys.addaudithook(hook)


class Operations:
    """The handlers of the audit events. Each takes its event's arguments and tells the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    @cached_property
    def own(self) -> tuple[str, ...]:
        """The folders of the probe's own files."""
        return tuple(f"{folder}{os.sep}" for folder in self.recorder.probe.own_folders)

    def open(self, name: Any, mode: Any, flags: int) -> None:
        recorder, path = self.recorder, regular_path(self.recorder, os.fsdecode(name))
        if path is None or (os.path.exists(path) and (flags & os.O_EXCL or not os.access(path, os.W_OK))):
            return
        if flags & os.O_APPEND:
            recorder.probe.note_written(path)
            recorder.drop(recorder.pause(), path)
        else:
            recorder.opening(path, TRUNCATED if flags & os.O_TRUNC else EDITED)

    def truncate(self, name: Any, length: int) -> None:
        self.open(name, None, os.O_WRONLY)

    def mkdir(self, name: Any, mode: int, folder: int | None) -> None:
        if folder in _NO_FOLDER and not _is_in_shadow(self.recorder, path := _entry(name)):
            self.recorder.making(path, self.recorder.pause())

    def symlink(self, target: Any, name: Any, folder: int | None) -> None:
        if folder in _NO_FOLDER and not os.path.lexists(name):
            self.recorder.opening(_entry(name), None)

    def link(self, old: Any, new: Any, *folders: int | None) -> None:
        if all(folder in _NO_FOLDER for folder in folders) and not os.path.lexists(new):
            self.copy(old, new)

    def copy(self, old: Any, new: Any) -> None:
        holds = self.recorder.pause().files.get(os.path.realpath(os.fsdecode(old)))
        if path := regular_path(self.recorder, os.fsdecode(new)):
            self.recorder.opening(path, TRUNCATED, holds)

    def remove(self, name: Any, folder: int | None) -> None:
        if folder in _NO_FOLDER:
            path, keeper = _entry(name), self.recorder.keeper
            # Rank 0 may prune what the others wrote. The supervisor knows whose it was.
            self._destroy(path, path in keeper.tracked or os.path.dirname(path) in keeper.state_folders)

    def _destroy(self, path: str, matters: bool) -> None:
        """Handle a file's removal. A file of an earlier pause is kept first, if it `matters`."""
        recorder = self.recorder
        pause = recorder.pause_of(path)
        if path in pause.files or path in pause.waiting:
            recorder.drop(pause, path)
        elif matters:
            recorder.keeper.keep(pause, path, UNLINKED)
            recorder.keeper.tracked.pop(path, None)
            recorder.unsettle(pause)

    def remove_tree(self, name: Any, folder: int | None = None) -> None:
        if folder not in _NO_FOLDER or os.path.islink(name) or not self.recorder.keeper.state_folders:
            return
        keeper, paths = self.recorder.keeper, files_under(_entry(name))
        matters = any(path in keeper.tracked or keeper.is_origin(path) for path in paths)
        for path in paths:
            self._destroy(path, matters)

    def rename(self, old: Any, new: Any, *folders: int | None) -> None:
        recorder, source, target = self.recorder, _entry(old), _entry(new)
        if (
            any(folder not in _NO_FOLDER for folder in folders)
            or source == target
            or not os.path.lexists(source)
        ):
            return
        pause = recorder.pause_of(source)
        is_folder = os.path.isdir(source) and not os.path.islink(source)
        if is_folder and any(is_under(state_folder, source) for state_folder in pause.state_folders):
            return recorder.move_folder(pause, source, target)
        if is_folder:
            recorder.making(target, pause)
        for path in files_under(source) if is_folder else [source]:
            destination = target + path[len(source) :]
            is_complete = path in pause.files and path not in pause.unsealed
            if path in pause.presumed:
                pause.presumed[destination] = pause.presumed.pop(path)
            recorder.opening(destination, UNLINKED, pause.files.get(path), pause)
            if is_complete and destination in pause.files:
                recorder.seal(pause, destination, path)
            self._destroy(path, path in recorder.keeper.tracked)


def regular_path(recorder: Recorder, name: Any) -> str | None:
    """Where a write to `name` ends up, unless that is a device, a pipe or a folder."""
    if (
        not isinstance(name, str)
        or name.startswith((*_SPECIAL, "pipe:[", "socket:["))
        or name.endswith(os.sep)
        or "\0" in name
    ):
        return None
    path = os.path.realpath(name)
    if _is_in_shadow(recorder, path):
        return None
    return path if os.path.isfile(path) or not os.path.exists(path) else None


def _is_in_shadow(recorder: Recorder, path: str) -> bool:
    """What dry steps write is thrown away, as is what the ranks above 0 write under the remedy `ddp`."""
    return is_under(path, str(recorder.stages.kept.with_name("shadow")))


def _entry(name: Any) -> str:
    """The absolute path of a folder's entry, which may itself be a symlink."""
    folder, last = os.path.split(os.path.abspath(os.fsdecode(name)))
    return os.path.join(os.path.realpath(folder), last)
