"""Keeps a fast-forward from having any effect: its files, output and tracker calls go nowhere."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..shadow import Function, Native, Shadow
from . import open_files, trackers
from .open_files import OpenFile, OpenFiles
from .written_files import Made

if TYPE_CHECKING:
    from ..core import Probe


class _DryShadow(Shadow):
    """A shadow in which a checkpoint is an empty file, as writing each one again would take time and room."""

    def __init__(self, root: str, shared: list[str], probe: Probe) -> None:
        super().__init__(root, shared)
        self.probe = probe
        self.steps: dict[str, int] = {}  # at which each file was last written
        self.newest_read = 0.0, ""  # of the real files that have been read: when it was written, and its path

    def _open(self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened = super()._open(original, file, mode, *args, **kwargs)
        if "r" in mode and self.shadow_path(file) and not str(opened.name).startswith(self.root):
            self.newest_read = max(self.newest_read, (os.fstat(opened.fileno()).st_mtime, str(file)))
        return opened

    def to_write(self, path: Any, keep_content: bool = False) -> Any:
        target = super().to_write(path, keep_content)
        if target is not path:
            self.steps[target] = self.probe.step
        return target

    def omits(self, native: Native, target: Any) -> bool:
        name = str(getattr(target, "name", "") if hasattr(target, "write") else target)
        if not (native.name.startswith("save") and name.startswith(self.root)):
            return False
        with open(name, "wb"):
            return True

    def to_read(self, path: Any) -> Any:
        found = super().to_read(path)
        is_empty = found is not path and os.path.isfile(found) and not os.path.getsize(found)
        return path if is_empty and os.path.exists(path) else found


class Muting:
    """In force from its creation until `lift`."""

    def __init__(self, probe: Probe, files: OpenFiles) -> None:
        self.probe, self.files = probe, files
        self.folder = probe.run_folder.shadow / f"dry-{probe.rank}"
        shutil.rmtree(self.folder, ignore_errors=True)
        scratch = self.folder / "tmp"  # native code and other processes must find temporary files
        scratch.mkdir(parents=True)
        shared = list(map(str, [*probe.own_folders, scratch]))
        self.shadow = _DryShadow(str(self.folder / "files"), shared, probe)
        self._originals: dict[int, int] = {}  # a copy of each descriptor that has been redirected
        self._stand_ins: dict[int, os.stat_result] = {}
        open_files.flush_all()
        opened = files.scan()
        logs = [each for each in opened if each.appends or files.text_of(each)]
        self._logs = {each.path for each in logs}
        self._streams = [each for each in opened if not (each.path in self._logs or each.is_also_read)]
        for descriptor in (1, 2, *(each.descriptor for each in logs)):
            self._redirect(descriptor, os.devnull)
        for file in self._streams:  # such as a gzip file, which a gap would ruin
            self._redirect(file.descriptor, self._sink(file))
        self._tempdir, tempfile.tempdir = tempfile.tempdir, str(scratch)
        probe.writes_are_void = True
        self.shadow.install()
        trackers.silence(self.shadow.patches)
        os.register_at_fork(after_in_child=self.release)  # a loader's worker may outlast the fast-forward

    def _sink(self, file: OpenFile) -> str:
        return str(self.folder / f"descriptor-{file.descriptor}")

    def _redirect(self, descriptor: int, path: str) -> None:
        self._originals[descriptor] = os.dup(descriptor)
        _reopen(descriptor, path, os.O_RDWR)
        self._stand_ins[descriptor] = os.fstat(descriptor)

    def release(self) -> None:
        """Give the process its files and functions back."""
        self.shadow.patches.active = self.probe.writes_are_void = False
        if self._originals:
            tempfile.tempdir = self._tempdir
        for descriptor, original in self._originals.items():
            with suppress(OSError):  # the script may have closed it, and the number gone to another file
                if os.path.samestat(os.fstat(descriptor), self._stand_ins[descriptor]):
                    os.dup2(original, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(original)
        self._originals = {}

    def flaw(self) -> str | None:
        """Why the script's open files could not go on from here, if they could not."""
        open_files.flush_all()
        for file in self._streams:
            if os.path.getsize(self._sink(file)):
                return f"it keeps writing to {file.path}, which would have a gap"
        return None

    def lift(self, logs: dict[str, bytes]) -> Made:
        """End the muting, once `flaw` has flushed the files.

        `logs` has the earlier content of the text files that the script has opened anew, and so emptied.
        """
        self.release()
        self.shadow.patches.undo()
        root = self.shadow.root
        tree = [(top, names) for top, _, names in os.walk(root)]
        files = [os.path.join(top, name) for top, names in tree for name in names]
        steps = {path[len(root) :]: self.shadow.steps.get(path, 0) for path in files}
        made = Made(
            dict(sorted(steps.items(), key=lambda each: each[1])), [top[len(root) :] for top, _ in tree[1:]]
        )
        for file in self.files.scan():
            if file.path in self._logs and not file.appends and file.name in logs:
                os.ftruncate(file.descriptor, os.pwrite(file.descriptor, logs[file.name], 0))
                os.lseek(file.descriptor, 0, os.SEEK_END)
        return made

    def reopen_files(self) -> None:
        """Point the files that a dry step has opened at their real paths, and delete the shadow."""
        root = self.shadow.root
        for file in self.files.scan():
            if file.path.startswith(root + os.sep):
                os.makedirs(os.path.dirname(file.path[len(root) :]), exist_ok=True)
                _reopen(file.descriptor, file.path[len(root) :], file.flags)
                os.lseek(file.descriptor, 0, os.SEEK_END)
        shutil.rmtree(root, ignore_errors=True)


def _reopen(descriptor: int, path: str, flags: int) -> None:
    opened = os.open(path, flags | os.O_CREAT, 0o666)
    os.dup2(opened, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(opened)
