"""Decides when a stall is a hang. Killing a healthy run is worse than waiting. Pure: it is told the time."""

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
        self._now = now
        self._ticks: dict[int, int] = {}
        self._states: list[NodeState] = []
        self._work: dict[int, tuple[float, float]] = {}  # rank: the stall and the work when last measured
        self._busy: dict[int, float] = {}  # rank: the stall when it last worked

    def observe(self, now: float, states: list[NodeState]) -> None:
        elapsed, self._now, self._states = min(now - self._now, LONGEST_TICK), now, states
        ranks = [rank for state in states for rank in state.ranks]
        ticks = {rank.rank: rank.ticks for rank in ranks}
        if ticks != self._ticks:
            self.longest = max(self.longest, self.stall)
            self.stall, self._ticks, self._work, self._busy = 0.0, ticks, {}, {}
            return
        self.stall += elapsed
        window = min(WINDOW, self._limit / 4)
        for rank in ranks:
            since, work = self._work.setdefault(rank.rank, (self.stall, rank.work))
            if self.stall - since >= window:
                self._work[rank.rank] = (self.stall, rank.work)
                if abs(rank.work - work) > BUSY * (self.stall - since):
                    self._busy[rank.rank] = self.stall

    @property
    def _stopped(self) -> bool:
        return any(state.stopped for state in self._states)

    @property
    def _strict(self) -> bool:
        """The user's timeout holds from the first step to the end of the script."""
        training = any(rank.training for state in self._states for rank in state.ranks)
        return training and self.settings.timeout is not None

    @property
    def _limit(self) -> float:
        if self._strict:
            return self.settings.timeout or 0.0
        if self.settings.timeout is not None:
            return max(self.settings.timeout, self.settings.startup)
        return max(self.settings.patience, self.settings.startup, MARGIN * self.longest)

    @property
    def worried(self) -> bool:
        """Whether the stall is long enough for a warning."""
        return bool(self._ticks) and self.stall > max(self.settings.warn, self.longest)

    @property
    def overdue(self) -> bool:
        """Whether to look at the stacks now. Not during a save, nor just because the probe is silent."""
        saving = any(rank.saving for state in self._states for rank in state.ranks)
        return self.stall > self._limit and ((bool(self._ticks) and not saving) or self._stopped)

    def confirms(self, suspect: int | None) -> bool:
        """Whether the stall is a hang. Only the suspected rank must be idle, as those that wait may spin."""
        if self._strict or (self._stopped and self.settings.timeout is not None):
            return True
        ranks = self._ticks if suspect is None else [suspect]
        return self.stall - max((self._busy.get(rank, 0.0) for rank in ranks), default=0.0) > self._limit / 2
