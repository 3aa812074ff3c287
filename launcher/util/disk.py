"""Questions about a disk: whether it has room, what a folder takes, and whether it is on NFS."""

import errno
import os
import tempfile
from pathlib import Path

import psutil

FULL = (errno.ENOSPC, errno.EDQUOT)
MARGIN = 1 << 20


def has_room(folder: Path, size: int = MARGIN) -> bool:
    # Really asking for the space is the only way to meet a quota, which statvfs does not show.
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        return error.errno not in FULL
    return True


def is_on_nfs(folder: Path) -> bool:
    real = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return any(
        mount.fstype.startswith("nfs") for mount in sorted(mounts, key=lambda m: len(m.mountpoint))[-1:]
    )


def size_of_tree(path: Path) -> int:
    """The bytes in a file, or in all files under a folder. 0 if it cannot be read."""
    try:
        return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    except OSError:
        return 0
