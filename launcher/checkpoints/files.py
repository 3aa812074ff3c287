"""Moving and copying files so that a death at any moment leaves a whole one."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

_FICLONE = 0x40049409
_PREFIX = ".launcher-"


class Files:
    """Every temporary folder is first noted in `notes`, so that `sweep` finds what the dead left."""

    def __init__(self, notes: Path) -> None:
        self.notes = notes

    @contextmanager
    def staging(self, path: str) -> Iterator[str]:
        """A temporary path on the file system of `path`, which is gone afterwards.

        It has the same name, as torch writes a file's name into it, and lies in a hidden folder
        beside it, where a script's glob for checkpoints does not look.
        """
        parent, name = os.path.split(path)
        folder = os.path.join(parent, _PREFIX + os.urandom(6).hex())
        note = self.notes / os.path.basename(folder)
        with suppress(OSError):
            note.symlink_to(folder)
        try:
            os.mkdir(folder)
            yield os.path.join(folder, name)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                note.unlink()

    def sweep(self) -> None:
        """Only while no trainer runs."""
        for note in self.notes.glob(_PREFIX + "*"):
            folder = os.readlink(note)
            if os.path.basename(folder) == note.name:
                shutil.rmtree(folder, ignore_errors=True)
            note.unlink()

    def copy(self, source: str, target: str) -> None:
        with self.staging(target) as temporary:
            try:
                with open(source, "rb") as original, open(temporary, "wb") as clone:
                    fcntl.ioctl(clone, _FICLONE, original.fileno())
            except OSError:
                shutil.copyfile(source, temporary)
            status = os.stat(source)
            with suppress(OSError):
                shutil.copymode(source, temporary)
            os.utime(temporary, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.replace(temporary, target)

    def move(self, source: str, target: str) -> None:
        """A file, a link or a folder, to a path that is free."""
        try:
            os.replace(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.move(source, target, copy_function=self._copy_to_disk)

    def _copy_to_disk(self, source: str, target: str) -> None:
        """The original is about to go, and a node that fails takes its page cache with it."""
        self.copy(source, target)
        with open(target, "rb") as file:
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync
                    raise

    def empty(self, path: str) -> None:
        """Put an empty file with the same mode in its place. Other links keep the content."""
        with self.staging(path) as temporary:
            Path(temporary).touch()
            shutil.copymode(path, temporary)
            os.replace(temporary, path)


def same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False


def files_under(folder: str) -> list[str]:
    return sorted(os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
