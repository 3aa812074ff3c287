"""What the ranks on this node show of themselves during an attempt."""

import math
import os
import re
import struct
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

import psutil

from launcher.shared import jsonlines
from launcher.shared.fileio import write_atomically
from launcher.shared.heartbeat import BEAT, Beat
from launcher.shared.paths import AttemptFolder
from launcher.supervisor.node.interface import Event, RankState
from launcher.supervisor.node.process_tree import descendants, is_alive

RANK_FILE = re.compile(r"rank-(\d+)\.")
BYTES_PER_SECOND_OF_WORK = 10**6


@dataclass
class RankMonitor:
    number: int
    folder: AttemptFolder
    events: list[Event] = field(default_factory=list)
    beat: Beat | None = None
    moved: float = field(default_factory=time.monotonic)  # when it last showed anything new
    pid: int | None = None
    ending: str | None = None  # "exit" or "failure", once its script is over
    checkpoint_time: float | None = None
    notices: list[Event] = field(default_factory=list)
    lone_saves: deque[Event] = field(default_factory=lambda: deque(maxlen=100))  # and their writers' starts
    work: float = 0.0
    news: int = 0
    _beat_file: BinaryIO | None = None  # held open, as a site may clear its /dev/shm when the user logs out
    _read: int = 0
    _ticks_at_exception: int | None = None

    def refresh(self) -> None:
        beat = None
        with suppress(OSError, struct.error):
            self._beat_file = self._beat_file or self.folder.rank(self.number, "beat").open("rb")
            beat = Beat(*BEAT.unpack(os.pread(self._beat_file.fileno(), BEAT.size, 0)))
        if beat and (self.beat is None or beat.ticks != self.beat.ticks):
            self.moved = time.monotonic()
        self.beat = beat or self.beat
        with suppress(OSError):
            events, self._read = jsonlines.read_on(self.folder.rank(self.number, "events"), self._read)
            for event in events:
                self._note(event)

    def _note(self, event: Event) -> None:
        kind = event.get("kind")
        if kind != "saved":
            self.events.append(event)
        self.moved = time.monotonic()
        self._ticks_at_exception = self.poll().ticks if kind == "exception" else None
        if kind in ("start", "lone_save"):
            self.lone_saves.append(event)
        if kind == "start":
            self.pid, self.ending = event["pid"], None
        elif kind in ("saved", "stage"):
            self.news += 1
            self.checkpoint_time = event["time"] if kind == "saved" else self.checkpoint_time
        elif kind in ("abilities", "warning", "unavailable", "doubt"):
            self.notices.append(event)
        elif event.get("pid") != self.pid:
            return
        elif kind == "nonfinite" or (kind == "exception" and event.get("fatal")):
            self.ending = "failure"
        elif kind == "exit":
            self.ending = self.ending or "exit"

    def close(self) -> None:
        if self._beat_file:
            self._beat_file.close()
            self._beat_file = None

    @property
    def is_unwinding(self) -> bool:
        """The last that it showed was an exception, which the script might still catch."""
        return self._ticks_at_exception is not None and self._ticks_at_exception == self.poll().ticks

    def process(self, among: list[psutil.Process]) -> psutil.Process | None:
        return next((process for process in among if process.pid == self.pid and is_alive(process)), None)

    def measure(self, among: list[psutil.Process]) -> None:
        """Its loader workers count; so does the whole attempt where its process is not known."""
        process = self.process(among)
        family = [process, *descendants(process)] if process else among
        self.work = sum(map(_work, family))

    def poll(self) -> RankState:
        beat = self.beat or Beat()
        return RankState(
            rank=self.number,
            step=beat.step,
            ticks=beat.ticks,
            saving=beat.saving > 0,
            training=beat.first_step_time > 0 and self.ending is None,
            loss=beat.loss if math.isfinite(beat.loss) else None,
            total=beat.total or None,
            work=self.work,
        )


def _work(process: psutil.Process) -> float:
    try:
        times, traffic = process.cpu_times(), process.io_counters()
    except (psutil.Error, AttributeError):  # macOS has no I/O counters
        return 0.0
    moved = traffic.read_chars + traffic.write_chars
    return float(times.user + times.system + moved / BYTES_PER_SECOND_OF_WORK)


def gather_beats(folder: AttemptFolder, ranks: Iterable[int]) -> None:
    """Once an attempt is over, its heartbeats move from the node's own folder into the run's."""
    for path in (folder.rank(rank, "beat") for rank in ranks):
        with suppress(OSError):
            local = path.readlink()
            data = local.read_bytes()
            local.unlink()
            write_atomically(path, data)
            local.parent.rmdir()


def ranks_in(folder: AttemptFolder) -> list[int]:
    try:
        names = os.listdir(folder.path)
    except OSError:
        return []
    return sorted({int(match[1]) for name in names if (match := RANK_FILE.match(name))})
