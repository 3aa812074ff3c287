"""Recognises files by their content, and copies or moves them so that a crash always leaves a whole one."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import stat
import tempfile
import zlib
from contextlib import contextmanager, suppress
from typing import Iterator, NamedTuple

SMALL = 16 * 2**20  # bytes; copying such a file takes no time to speak of
_FICLONE = 0x40049409
_BLOCK, _BLOCKS = 4096, 8


class Stamp(NamedTuple):
    """Identifies a file's content by its size and a checksum of a few blocks.

    The last block is among them, and in a torch file it has the CRCs of all entries.
    """

    size: int
    digest: int
    mtime: int | None = None  # nanoseconds

    @classmethod
    def of(cls, path: str) -> Stamp | None:
        """The stamp of the regular file or symlink at `path`; None if there is neither."""
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                return cls(status.st_size, zlib.crc32(os.fsencode(os.readlink(path))), status.st_mtime_ns)
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb", buffering=0) as file:
                    status = os.fstat(file.fileno())  # opening it has made NFS ask the server
                    last, digest = max(0, status.st_size - _BLOCK), 0
                    for offset in sorted({last * index // _BLOCKS for index in range(_BLOCKS + 1)}):
                        digest = zlib.crc32(os.pread(file.fileno(), _BLOCK, offset), digest)
                return cls(status.st_size, digest, status.st_mtime_ns)
        return None

    def fits(self, others: list[Stamp]) -> bool:
        """Whether one of `others` has the same content. Ignores the time, which `touch` and `cp` change."""
        return any(self[0] == other[0] and self[1] == other[1] for other in others)


def files_under(folder: str) -> list[str]:
    return sorted(os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)


def copy(source: str, target: str) -> None:
    """Copy a file or a symlink atomically, as a reflink where the file system can."""
    # The name is the same each time, so that a retry reuses the file that a crash has left.
    temporary = os.path.join(os.path.dirname(target), f".launcher-{zlib.crc32(os.fsencode(target))}")
    try:
        if os.path.islink(source):
            os.symlink(os.readlink(source), temporary)
        else:
            try:
                with open(source, "rb") as original, open(temporary, "wb") as clone:
                    fcntl.ioctl(clone, _FICLONE, original.fileno())
            except OSError:
                shutil.copyfile(source, temporary)
        with suppress(OSError):
            shutil.copystat(source, temporary, follow_symlinks=False)
        os.replace(temporary, target)
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def move(source: str, target: str) -> None:
    """Move a file, a link or a folder to a path that is free, also across file systems."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, target, copy_function=_copy_to_disk)


def _copy_to_disk(source: str, target: str) -> None:
    """Copy and sync: the original is about to be deleted, and a node that fails loses its page cache."""
    copy(source, target)
    with open(target, "rb") as file:
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync
                raise


def is_replaceable(path: str, scratch: str) -> bool:
    """Whether a new file from `scratch` can be renamed over `path` with no visible difference.

    That needs the same owner and file system, no other hard link, and no open descriptor in this process.
    """
    with suppress(OSError):
        status = os.stat(path)
        is_own = status.st_uid == os.geteuid() and status.st_gid in (os.getegid(), *os.getgroups())
        if not (is_own and os.access(path, os.W_OK) and os.access(os.path.dirname(path), os.W_OK)):
            return False
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if os.path.samestat(status, os.fstat(int(descriptor))):
                    return False
        return status.st_nlink == 1 and status.st_dev == os.stat(scratch).st_dev
    return False


@contextmanager
def replacement(path: str, scratch: str, name: str) -> Iterator[str]:
    """Yield an empty file with the group, mode and attributes of `path`, to be renamed over it.

    It is made in `scratch` rather than beside `path`, where the script's listing of the folder would show it.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        new = os.path.join(folder, name)
        open(new, "xb").close()
        os.chown(new, -1, os.stat(path).st_gid)
        shutil.copystat(path, new)
        # Overwriting would have freed its pages. A kept copy must not push the data set out of memory.
        with suppress(OSError), open(path, "rb") as old:
            os.posix_fadvise(old.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        yield new
