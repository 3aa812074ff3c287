"""The files that the script holds open for writing, such as its logs."""

from __future__ import annotations

import fcntl
import gc
import io
import os
import re
import stat
import sys
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

_LARGEST_LOG = 2**24  # bytes
_KINDS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class OpenFile(NamedTuple):
    descriptor: int
    path: str
    flags: int
    status: os.stat_result

    @property
    def name(self) -> str:
        """Its name, without the time that a restart may put into it."""
        return without_numbers(os.path.basename(self.path))

    @property
    def appends(self) -> bool:
        return bool(self.flags & os.O_APPEND)

    @property
    def is_also_read(self) -> bool:
        return bool(self.flags & os.O_RDWR) and not self.appends


class OpenFiles:
    """Lists those files, except under the `ignored` folders, and finds Python's objects for them."""

    def __init__(self, ignored: list[Any]) -> None:
        self._ignored = ("/dev/", "/proc/", "/memfd:", *(os.path.join(folder, "") for folder in ignored))
        self._texts: dict[tuple[int, int], weakref.ref[Any] | None] = {}  # by descriptor and inode

    def scan(self) -> list[OpenFile]:
        found = []
        for descriptor in map(int, os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ()):
            with suppress(OSError):
                status = os.fstat(descriptor)
                if descriptor > 2 and stat.S_ISREG(status.st_mode) and status.st_nlink:
                    path, flags = (
                        os.readlink(f"/proc/self/fd/{descriptor}"),
                        fcntl.fcntl(descriptor, fcntl.F_GETFL),
                    )
                    if flags & (os.O_WRONLY | os.O_RDWR) and not path.startswith(self._ignored):
                        found.append(OpenFile(descriptor, path, flags, status))
        return found

    def text_of(self, file: OpenFile) -> Any:
        """The object through which the script writes plain text to the file, if it does."""
        key = file.descriptor, file.status.st_ino
        if key not in self._texts:  # looking for it is slow
            texts = [each for each in _streams() if _is_text_for(each, file.descriptor)]
            self._texts[key] = weakref.ref(texts[0]) if texts else None
        return (found := self._texts[key]) and found()

    def read_log(self, file: OpenFile) -> bytes | None:
        """Flush a text file, so that a kill loses no line. Returns its content if a restart will empty it."""
        if (text := self.text_of(file)) is None:
            return None
        with suppress(OSError, ValueError):
            text.flush()
            if not file.appends and file.status.st_size <= _LARGEST_LOG:
                with open(f"/proc/self/fd/{file.descriptor}", "rb") as again:
                    return again.read()
        return None


def without_numbers(path: str) -> str:
    return re.sub(r"\d+", "0", path)


def flush_all() -> None:
    standard: list[Any] = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for stream in standard + _streams():
        with suppress(AttributeError, OSError, ValueError, RuntimeError):
            stream.flush()


def _streams() -> list[Any]:
    return [each for each in gc.get_objects() if type(each) in _KINDS]


def _is_text_for(stream: Any, descriptor: int) -> bool:
    with suppress(OSError, ValueError):
        return (
            type(stream) is io.TextIOWrapper
            and type(stream.buffer) in _KINDS
            and stream.fileno() == descriptor
        )
    return False
