"""Shows what an attempt prints. The ranks write straight to files, so a slow terminal never slows them."""

import threading
from collections.abc import Callable
from pathlib import Path

from launcher.util.tail import CHUNK, Tail

Echo = Callable[[int | None, str, bytes], None]
Stream = tuple[int | None, str, Path]  # rank, out or err, file

INTERVAL = 0.1


class OutputRelay:
    """A thread that copies what is new in an attempt's log files to `echo`."""

    def __init__(self, echo: Echo) -> None:
        self.streams: list[Stream] = []  # replaced from outside as ranks appear
        self._echo = echo
        self._tails: dict[Path, Tail] = {}
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self, seconds: float) -> None:
        """Wait this long for the rest to be shown. It goes on in the background after that."""
        self._ending.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        while True:
            last_round = self._ending.is_set()
            if sum(self._copy(*stream) for stream in self.streams) >= CHUNK:
                continue
            if last_round:
                break
            self._ending.wait(INTERVAL)
        for tail in self._tails.values():
            tail.close()

    def _copy(self, rank: int | None, kind: str, path: Path) -> int:
        if path not in self._tails:
            self._tails[path] = Tail(path)
        try:
            data = self._tails[path].read()
        except OSError:  # the storage may be back by the next round
            return 0
        if data:
            self._echo(rank, kind, data)
        return len(data)
