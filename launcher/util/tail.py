"""Reading the end of a file, and following it as it grows, as `tail` and `tail -f` do."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CHUNK = 1 << 20


def last_text(path: Path, size: int) -> str:
    """The last `size` bytes of a file, as text. Empty if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        return file.read().decode(errors="replace")
    return ""


class Tail:
    """Reads what has been appended to a file since the last read.

    The file stays open between reads. A reader on another machine should `close` it each time, as only
    opening a file makes NFS look at it again; the position is kept.
    """

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path, self.offset = path, offset
        self.written = 0.0  # the file's modification time, as of the last read
        self._descriptor: int | None = None

    def read(self) -> bytes:
        """Up to `CHUNK` new bytes. Nothing while the file is missing or not ours to read."""
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_RDONLY)
            status = os.fstat(self._descriptor)
            size, self.written = status.st_size, status.st_mtime
            if size < self.offset:  # it has been emptied, to fit the cap on logs
                self.offset = 0
            data = os.pread(self._descriptor, min(CHUNK, size - self.offset), self.offset)
        except (FileNotFoundError, PermissionError):
            return b""
        self.offset += len(data)
        return data

    def catch_up(self) -> Iterator[bytes]:
        """All that is new, in chunks. Closes the file afterwards."""
        try:
            yield from iter(self.read, b"")
        finally:
            self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
