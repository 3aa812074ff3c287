"""Shows what an attempt prints. The ranks write straight to files, so a slow terminal never slows them."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.diagnosis import catalogue, transcript
from launcher.diagnosis.excerpt import Passage
from launcher.diagnosis.result import Tier
from launcher.shared import jsonlines, terminal_notice
from launcher.shared.events import ExceptionRaised, RankStarted, decode_all
from launcher.shared.paths import AttemptFolder
from launcher.supervisor.echo.output_filter import Chunk, OutputFilter
from launcher.supervisor.echo.printouts import Printout, closing
from launcher.util.tail import CHUNK, Tail, last_text
from launcher.util.terminal import STDERR, STDOUT, Terminal, is_terminal, say

Echo = Callable[[int | None, str, bytes], None]
Stream = tuple[int | None, str, Path]  # rank, out or err, file

INTERVAL = 0.1
OUTLIVED = 30.0  # seconds after a printed failure, by when the command is clearly going on without that rank
EVENT_BYTES = 1 << 18  # of the end of a rank's events, where its exception is


class OutputRelay:
    """A thread that copies what is new in an attempt's log files to `echo`, through an `OutputFilter`."""

    def __init__(self, echo: Echo, folder: AttemptFolder, is_first_node: bool) -> None:
        self.streams: list[Stream] = []  # replaced from outside as ranks appear
        self._echo = echo
        self._filter = OutputFilter(lambda rank: _fatal_error(folder, rank), _is_echo, is_first_node)
        self._tails: dict[Path, Tail] = {}
        self._ending = threading.Event()
        self._handover = threading.Lock()
        self._is_done = self._is_late = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self, seconds: float) -> list[Printout]:
        """Wait this long for the rest to be shown, and return the failures in it, for `show_closing`.

        If that takes longer it goes on in the background, and shows them by itself.
        """
        self._ending.set()
        self._thread.join(seconds)
        with self._handover:
            self._is_late = not self._is_done
            return [] if self._is_late else self._take_printouts()

    def _take_printouts(self) -> list[Printout]:
        taken, self._filter.printouts = self._filter.printouts, []
        return taken

    def _run(self) -> None:
        while True:
            last_round = self._ending.is_set()
            is_behind = self._read_all() >= CHUNK
            self._pass_on(math.inf if last_round and not is_behind else time.monotonic())
            if is_behind:
                continue
            if last_round:
                break
            if time.monotonic() - self._filter.last_printout > OUTLIVED:
                show_closing(self._take_printouts(), None, self._echo)
            self._ending.wait(INTERVAL)
        for tail in self._tails.values():
            tail.close()
        with self._handover:
            self._is_done, unclaimed = True, self._take_printouts() if self._is_late else []
        show_closing(unclaimed, None, self._echo)

    def _read_all(self) -> int:
        """Queue what is new. The log that was written last goes last, so a bar stays below the messages."""
        new = []
        for rank, kind, path in self.streams:
            tail = self._tails.get(path) or self._tails.setdefault(path, Tail(path))
            with suppress(OSError):  # the storage may be back by the next round
                if data := tail.read():
                    new.append((tail.written, Chunk(rank, kind, data, time.monotonic())))
        for _, chunk in sorted(new, key=lambda pair: pair[0]):
            self._filter.add(chunk)
        return sum(len(chunk.data) for _, chunk in new)

    def _pass_on(self, now: float) -> None:
        for chunk in self._filter.ready(now):
            self._echo(chunk.rank, chunk.kind, chunk.data)


def show_closing(printouts: list[Printout], diagnosed: Tier | None, echo: Echo) -> None:
    for each in closing(printouts, diagnosed):
        if isinstance(each, str):
            say(each)
        else:
            echo(each.rank, "err", each.text.encode())


def _fatal_error(folder: AttemptFolder, rank: int) -> ExceptionRaised | None:
    """The exception that has ended the latest process to be this rank."""
    lines = last_text(folder.rank(rank, "events"), EVENT_BYTES).encode().split(b"\n")
    kinds = [f'"{event.kind}"'.encode() for event in (ExceptionRaised, RankStarted)]
    wanted = b"\n".join(line for line in lines if any(kind in line for kind in kinds))
    events = [e for e in decode_all(jsonlines.parse(wanted)) if isinstance(e, ExceptionRaised | RankStarted)]
    return events[-1] if events and isinstance(events[-1], ExceptionRaised) and events[-1].fatal else None


def _is_echo(error: ExceptionRaised) -> bool:
    found = transcript.read([Passage(error.traceback, 1, 0)], catalogue.load()).findings
    return any(
        (each.cls, each.tier) == ("network", Tier.ECHO) for each in [f for f in found if f.raised][-1:]
    )


def tell_of_terminal(folder: str) -> None:
    """Write the notice by which ranks draw their progress bars, if their output is shown on a terminal."""
    shown = [Terminal.current is not None and is_terminal(each) for each in (STDOUT, STDERR)]
    if any(shown):
        with suppress(OSError):  # in place, as the ranks hold the file open
            columns, lines = os.get_terminal_size(STDERR if shown[1] else STDOUT)
            descriptor = os.open(os.path.join(folder, terminal_notice.NAME), os.O_WRONLY | os.O_CREAT, 0o666)
            with open(descriptor, "wb", buffering=0) as file:
                file.write(terminal_notice.LAYOUT.pack(*shown, columns or 80, lines or 24))
