"""Decides when a stall is a hang. Killing a healthy run is worse than waiting. Pure: it is told the time."""

from collections.abc import Collection

from launcher.run.plan import Hang
from launcher.supervisor.node.interface import NodeState

LONGEST_TICK = 5.0  # a longer gap means that we were suspended too, and says nothing about the ranks
WINDOW = 10.0  # seconds over which work is measured
BUSY = 0.05  # of a core
MARGIN = 3.0  # times the longest pause that the run has come back from


class HangDetector:
    """Measures how long no rank has made progress. It lasts the whole run, to remember earlier pauses."""

    def __init__(self, settings: Hang) -> None:
        self.settings = settings
        self.longest = 0.0
        self.reset(0.0)

    def reset(self, now: float) -> None:
        self.stall = 0.0
        self._still: dict[int, float] = {}  # rank: the seconds since its last progress
        self._now = now
        self._ticks: dict[int, int] = {}
        self._states: list[NodeState] = []
        self._work: dict[int, tuple[float, float]] = {}  # rank: the stall and the work when last measured
        self._busy: dict[int, float] = {}  # rank: the stall when it last worked

    def observe(self, now: float, states: list[NodeState]) -> None:
        had_trained = any(rank.training for state in self._states for rank in state.ranks)
        elapsed, self._now, self._states = min(now - self._now, LONGEST_TICK), now, states
        ranks = [rank for state in states for rank in state.ranks]
        ticks = {rank.rank: rank.ticks for rank in ranks}
        self._still = {
            rank: self._still.get(rank, 0.0) + elapsed if count == self._ticks.get(rank) else 0.0
            for rank, count in ticks.items()
        }
        if ticks != self._ticks:
            self.longest = max(self.longest, self.stall * had_trained)  # a slow start is no pause
            self.stall, self._ticks, self._work, self._busy = 0.0, ticks, {}, {}
            return
        self.stall += elapsed
        window = min(WINDOW, self.limit / 4)
        # Until there are ranks, the nodes stand in for them.
        works = {rank.rank: rank.work for rank in ranks} or dict(enumerate(state.work for state in states))
        for number, work in works.items():
            since, before = self._work.setdefault(number, (self.stall, work))
            if self.stall - since >= window:
                self._work[number] = (self.stall, work)
                if abs(work - before) > BUSY * (self.stall - since):
                    self._busy[number] = self.stall

    @property
    def longest_still(self) -> float:
        """The seconds for which some rank has made no progress, whatever the others do."""
        return max(self._still.values(), default=self.stall)

    @property
    def is_stopped(self) -> bool:
        return any(state.stopped for state in self._states)

    @property
    def _strict(self) -> bool:
        """The user's timeout holds from the first step to the end of the script, but not during a save."""
        ranks = [rank for state in self._states for rank in state.ranks]
        is_saving = any(rank.saving for rank in ranks) and not self.is_stopped
        return any(rank.training for rank in ranks) and not is_saving and self.settings.timeout is not None

    @property
    def limit(self) -> float:
        """The shortest stall that may count as a hang."""
        if self._strict:
            return self.settings.timeout or 0.0
        if self.settings.timeout is not None:
            return max(self.settings.timeout, self.settings.startup)
        return max(self.settings.patience, self.settings.startup, MARGIN * self.longest)

    @property
    def worried(self) -> bool:
        """Whether the stall is long enough for a warning."""
        is_idle = self.stall - max(self._busy.values(), default=0.0) > self.settings.warn / 2
        return (bool(self._ticks) or is_idle) and self.stall > max(self.settings.warn, self.longest)

    @property
    def overdue(self) -> bool:
        return self.stall > self.limit

    def confirms(self, suspects: Collection[int]) -> bool:
        """Whether the stall is a hang. Only the suspected ranks must be idle, as those that wait may spin."""
        if self._strict or (self.is_stopped and self.settings.timeout is not None):
            return True
        watched = suspects if self._ticks else self._busy
        return self.stall - max((self._busy.get(each, 0.0) for each in watched), default=0.0) > self.limit / 2
