"""Reads the heartbeats and events of this node's ranks."""

import math
import os
import re
import struct
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Literal

import psutil

from launcher.shared import jsonlines
from launcher.shared.events import (
    Abilities,
    Autosaved,
    AutosaveHindered,
    AutosaveReady,
    AutosaveStopped,
    CheckpointSaved,
    Doubt,
    Event,
    ExceptionRaised,
    FastForwardBegan,
    GroupMade,
    LandingVerified,
    LoneSave,
    NonFinite,
    Paced,
    ProbeWarning,
    RankExited,
    RankStarted,
    RemedyUnavailable,
    StageBegan,
    decode_all,
    of_type,
)
from launcher.shared.fileio import write_atomically
from launcher.shared.heartbeat import BEAT, Beat, read_beat
from launcher.shared.loss_curve import read_losses
from launcher.shared.paths import AttemptFolder
from launcher.supervisor.node.interface import AutosaveState, Outcome, Pace, RankState
from launcher.supervisor.node.process_tree import descendants, is_alive

RANK_FILE = re.compile(r"rank-(\d+)\.")
BYTES_PER_SECOND_OF_WORK = 10**6
BYTES_SAVED_PER_SECOND = 5 * 10**8  # until an autosave has been timed


class Roster:
    """The ranks of one node, from the file in which each process notes its pid and the rank it claims."""

    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0
        self._claims: dict[int, int] = {}

    def ranks(self) -> list[int]:
        """A process's latest claim counts: its rank is a guess until it has joined a process group."""
        with suppress(OSError):
            lines, self._read = jsonlines.read_on(self._path, self._read)
            self._claims |= {line["pid"]: line["rank"] for line in lines}
        return sorted(set(self._claims.values()))


@dataclass
class RankMonitor:
    """What is known of one rank, from its heartbeat, its events and its process."""

    number: int
    folder: AttemptFolder
    events: list[Event] = field(default_factory=list)
    beat: Beat | None = None
    moved: float = field(default_factory=time.monotonic)  # when it last showed anything new
    pid: int | None = None
    ending: Literal["exit", "failure"] | None = None  # once its script is over
    checkpoint_time: float | None = None
    notices: list[Event] = field(default_factory=list)
    lone_saves: deque[Event] = field(default_factory=lambda: deque(maxlen=100))  # and their writers' starts
    work: float = 0.0
    timeout: float | None = None  # the shortest one of its process groups
    pace: Pace | None = None
    checkpoint_events: int = 0
    autosave: AutosaveState = field(default_factory=AutosaveState)
    _beat_file: BinaryIO | None = None  # held open, as a cluster may clear /dev/shm at logout
    _read: int = 0
    _peer: psutil.Process | None = None  # its process, if it is one of several ranks
    _is_new: bool = False  # that process is yet to be looked for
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
            lines, self._read = jsonlines.read_on(self.folder.rank(self.number, "events"), self._read)
            for event in decode_all(lines):
                self._note(event)

    def _note(self, event: Event) -> None:
        if not isinstance(event, CheckpointSaved | Autosaved | Paced):
            self.events.append(event)
        self.autosave = _autosave_after(event, self.autosave)
        self.moved = time.monotonic()
        self._ticks_at_exception = self.poll().ticks if isinstance(event, ExceptionRaised) else None
        match event:
            case RankStarted():
                self.lone_saves.append(event)
                self.pid, self.ending = event.pid, None
                self._peer, self._is_new = None, event.world > 1
            case LoneSave():
                self.lone_saves.append(event)
            case CheckpointSaved():
                self.checkpoint_events, self.checkpoint_time = self.checkpoint_events + 1, event.time
            case GroupMade():
                self.timeout = event.seconds
            case Paced():
                self.pace = Pace(event.step, event.own, event.whole)
            case StageBegan():
                self.checkpoint_events += 1
            case Abilities() | ProbeWarning() | RemedyUnavailable() | Doubt() | AutosaveHindered():
                self.notices.append(event)
            case NonFinite() | ExceptionRaised(fatal=True) if event.pid == self.pid:
                self.ending = "failure"
            case RankExited() if event.pid == self.pid:
                self.ending = self.ending or "exit"

    def close(self) -> None:
        if self._beat_file:
            self._beat_file.close()
            self._beat_file = None

    @property
    def is_unwinding(self) -> bool:
        """Whether its last sign of life was an exception, which the script might still catch."""
        return self._ticks_at_exception is not None and self._ticks_at_exception == self.poll().ticks

    def has_died(self, processes: Callable[[], list[psutil.Process]]) -> bool:
        """Whether it was one of several, and its process is gone with no exit and no exception on record."""
        if self._is_new:  # in a container its pid may be none of ours
            self._peer, self._is_new = self.process(processes()), False
        if self.ending or self._peer is None or is_alive(self._peer):
            return False
        self.refresh()  # for what it wrote last
        return self.ending is None and not self.is_unwinding

    def process(self, among: list[psutil.Process]) -> psutil.Process | None:
        return next((process for process in among if process.pid == self.pid and is_alive(process)), None)

    def measure(self, among: list[psutil.Process]) -> None:
        """Add up the CPU time and I/O of the rank and its children, or of all `among` if it is not found."""
        process = self.process(among)
        family = [process, *descendants(process)] if process else among
        self.work = work_of(family)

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
            autosave=self.autosave,
            pace=self.pace,
        )


def _autosave_after(event: Event, state: AutosaveState) -> AutosaveState:
    match event:
        case RankStarted():
            return AutosaveState(count=state.count, fast_forwards=state.fast_forwards)
        case AutosaveReady():
            return replace(state, cost=event.seconds + event.size / BYTES_SAVED_PER_SECOND, stopped=None)
        case AutosaveStopped():
            return replace(state, cost=None, stopped=event.reason)
        case Autosaved():
            is_done = not (event.failure or event.is_late)
            state = replace(state, failure=event.failure, count=state.count + is_done)
            state = replace(state, cost=event.seconds) if is_done else state
            return replace(state, request=event.request, is_late=event.is_late) if event.request else state
        case FastForwardBegan():
            return replace(state, fast_forwards=[*state.fast_forwards, event], landing=event.target)
        case LandingVerified():
            return replace(state, fast_forwards=[*state.fast_forwards, event], landing=None)
    return state


def work_of(processes: list[psutil.Process]) -> float:
    """Seconds of CPU time, with I/O counted as such."""
    return sum(map(_work, processes))


def _work(process: psutil.Process) -> float:
    try:
        times, traffic = process.cpu_times(), process.io_counters()  # with the children that have ended
    except (psutil.Error, AttributeError):  # macOS has no I/O counters
        return 0.0
    moved = traffic.read_chars + traffic.write_chars
    return float(sum(times[:4]) + moved / BYTES_PER_SECOND_OF_WORK)


def gather_beats(folder: AttemptFolder, ranks: Iterable[int]) -> None:
    """Once an attempt is over, its heartbeats move from the node's own folder into the run's."""
    for path in (folder.rank(rank, "beat") for rank in ranks):
        with suppress(OSError):
            local = path.readlink()
            data = local.read_bytes()
            local.unlink()
            write_atomically(path, data)
            local.parent.rmdir()


def _ranks_in(folder: AttemptFolder) -> list[int]:
    try:
        names = os.listdir(folder.path)
    except OSError:
        return []
    return sorted({int(match[1]) for name in names if (match := RANK_FILE.match(name))})


def outcome_on_disk(folder: AttemptFolder) -> Outcome:
    """What an attempt left on disk when its supervisor vanished."""
    ranks = _ranks_in(folder)
    events = decode_all(line for rank in ranks for line in jsonlines.read(folder.rank(rank, "events")))
    beats = [
        beat for rank in ranks if (beat := read_beat(folder.rank(rank, "beat"))) and beat.first_step_time
    ]
    gather_beats(folder, ranks)
    # A node's heartbeats are lost with it.
    steps = [beat.step for beat in beats] or [step for step, _ in read_losses(folder.curve, slice(-1, None))]
    times = [beat.first_step_time for beat in beats] or [e.time for e in of_type(events, Abilities)]
    return Outcome(
        events=events,
        step=max(steps, default=None),
        first_step_time=min(times, default=None),
        why_cold="not recorded",
    )
