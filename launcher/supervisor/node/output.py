"""Shows what an attempt prints. The ranks write straight to files, so a slow terminal never slows them."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

Echo = Callable[[int | None, str, bytes], None]
Stream = tuple[int | None, str, Path]  # rank, out or err, file

CHUNK = 1 << 20
INTERVAL = 0.1


class OutputRelay:
    def __init__(self, echo: Echo) -> None:
        self.streams: list[Stream] = []  # replaced from outside as ranks appear
        self._echo = echo
        self._open: dict[Path, int] = {}
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def finish(self, seconds: float) -> None:
        """Wait this long for the rest to be shown. It goes on in the background after that."""
        self._ending.set()
        self._thread.join(seconds)

    def _follow(self) -> None:
        while True:
            last_round = self._ending.is_set()
            if sum(self._copy(*stream) for stream in self.streams) >= CHUNK:
                continue
            if last_round:
                break
            self._ending.wait(INTERVAL)
        for descriptor in self._open.values():
            os.close(descriptor)

    def _copy(self, rank: int | None, kind: str, path: Path) -> int:
        try:
            if path not in self._open:
                self._open[path] = os.open(path, os.O_RDONLY)
            descriptor = self._open[path]
            size, position = os.fstat(descriptor).st_size, os.lseek(descriptor, 0, os.SEEK_CUR)
            if size < position:  # trimmed to fit the cap on logs
                position = os.lseek(descriptor, 0, os.SEEK_SET)
            data = os.read(descriptor, min(CHUNK, max(0, size - position)))
        except OSError:
            return 0
        if data:
            self._echo(rank, kind, data)
        return len(data)
