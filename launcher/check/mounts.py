"""Confines this process with Linux namespaces: every mount becomes read-only, and overlays take the writes.

Each function raises `OSError` if the kernel refuses, and the process is then of no further use.
"""

import ctypes
import fcntl
import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.shared.paths import is_under

_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 0x1000, 0x4000, 1 << 18
_LOCKED = {"nosuid": 2, "nodev": 4, "noexec": 8}  # a user namespace may not clear these
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_KERNELS_OWN = ("/dev", "/proc", "/sys")
SHARED_MEMORY = "/dev/shm"
MOST_NEIGHBOURS = 64  # of a mount; among more, only those in which writes are expected get an overlay


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", *map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), os.fsencode(options))


def enter() -> None:
    """Get mounts of our own. The user keeps their id, so the trainer has no more rights than tonight."""
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        _call("unshare", _NEW_USER | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)  # or the mounts below would show on the whole machine


def leave_network() -> None:
    """Get a network of our own, which has nothing but a loopback interface."""
    _call("unshare", _NEW_NETWORK)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _table() -> dict[str, tuple[list[str], str]]:
    """By mount point: the options and the type of its topmost mount."""
    table = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        words = os.fsdecode(line).split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), words[4])
        table[point] = words[5].split(","), words[words.index("-") + 1]
    return table


def _holds_files(point: str) -> bool:
    return is_under(point, SHARED_MEMORY) or not any(is_under(point, each) for each in _KERNELS_OWN)


def protect(scratch: str, expected: list[str]) -> None:
    """Leave only `scratch` writable, and lay an overlay over each writable folder that can take one.

    `expected` are the folders in which writes are likeliest.
    """
    table, cwd = _table(), os.getcwd()
    _mount(scratch, scratch, flags=_BIND)
    handle = os.open(scratch, os.O_PATH)  # an overlay is about to cover its path
    folders = list(_coverable("/", table, expected))
    for point, (options, kind) in table.items():
        if "rw" in options and kind != "autofs" and _holds_files(point):
            flags = sum(_LOCKED.get(option, 0) for option in options)
            try:
                _mount("none", point, flags=_REMOUNT | _BIND | _READ_ONLY | flags)
            except OSError:
                if os.access(point, os.X_OK) or os.access(point, os.W_OK):  # and not out of anyone's reach
                    raise
    on_disk, in_memory, shared = (f"/proc/self/fd/{handle}/{name}" for name in ("disk", "memory", "shared"))
    for store in (on_disk, in_memory, shared):
        os.mkdir(store)
    _mount("tmpfs", in_memory, "tmpfs")
    for folder in folders:  # NFS, and a container's own overlay, cannot hold an overlay's writes
        _cover(folder, on_disk, expected) or _cover(folder, in_memory, expected)
    if os.path.isdir(SHARED_MEMORY):
        real, size = os.path.realpath(SHARED_MEMORY), os.statvfs(SHARED_MEMORY)
        _mount("tmpfs", shared, "tmpfs", options=f"size={size.f_blocks * size.f_frsize}")
        if not _cover(real, shared, expected):
            _mount(shared, real, flags=_BIND)
    _mount(f"/proc/self/fd/{handle}", scratch, flags=_BIND | _RECURSIVE)
    os.close(handle)
    os.chdir(cwd)


def _coverable(folder: str, table: dict[str, tuple[list[str], str]], expected: list[str]) -> Iterator[str]:
    """The largest writable folders that have no mount inside, which an overlay would hide."""
    options, kind = table[max((point for point in table if _is_within(folder, point)), key=len, default="/")]
    if inside := [point for point in table if point != folder and _is_within(point, folder)]:
        below = [path for path in expected if path != folder and _is_within(path, folder)]
        names = {os.path.relpath(point, folder).split(os.sep)[0] for point in (*inside, *below)}
        with suppress(OSError):
            if kind != "autofs" and len(os.listdir(folder)) <= MOST_NEIGHBOURS:
                names |= {each.name for each in os.scandir(folder) if each.is_dir(follow_symlinks=False)}
        for child in (os.path.join(folder, name) for name in sorted(names)):
            if child not in _KERNELS_OWN:
                yield from _coverable(child, table, expected)
    elif "rw" in options and kind != "autofs":
        yield folder


def _is_within(path: str, folder: str) -> bool:
    return folder == "/" or is_under(path, folder)


def _cover(folder: str, store: str, expected: list[str]) -> bool:
    """False if the folder stays read-only."""
    layer = os.path.join(store, str(len(os.listdir(store))))
    try:
        for name in ("upper", "work"):
            os.makedirs(f"{layer}/{name}")
        # In a user namespace an overlay cannot copy a folder of another owner or group, as it must for a
        # write anywhere below. So the folders on the way to the expected writes are made beforehand.
        ways = (way for path in map(Path, expected) for way in (path, *path.parents))
        for way in sorted({Path(folder), *(way for way in ways if way.is_relative_to(folder))}):
            copy = Path(layer, "upper", way.relative_to(folder))
            copy.mkdir(exist_ok=True)
            copy.chmod(way.stat().st_mode | 0o700)
        os.symlink(folder, f"{layer}/lower")  # as the options cannot hold a comma or a colon
        options = f"lowerdir={layer}/lower,upperdir={layer}/upper,workdir={layer}/work"
        options += ",volatile"  # or each overlay syncs the scratch folder's whole disk when it goes
        is_root = Path("/proc/self/uid_map").read_text().split()[2] != "1"
        _mount("overlay", folder, "overlay", 0, options + (",redirect_dir=on" if is_root else ",userxattr"))
    except OSError:
        return False
    return True
