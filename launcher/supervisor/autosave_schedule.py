"""Decides when the ranks autosave, and at which step all of them can. Pure: it is told the time."""

import math
from collections import deque

from launcher.checkpoints.autosaves import Request
from launcher.run.plan import Autosave
from launcher.supervisor.node.interface import RankState

MOST_LOST, SHARE_LOST = 300.0, 0.1  # a crash may cost the less of these seconds and this share of the run
COST = 0.01  # of the run's time
SHORTEST, FIRST = 0.9, 2.0  # seconds between two autosaves, and before the first
LAG_ON_ONE_NODE, LAG_ON_SEVERAL = 0.05, 1.5  # seconds by which our view of the ranks may be out of date


def interval(trained: float, cost: float) -> float:
    """The seconds between two autosaves. Half of what may be lost leaves time to agree on a step."""
    return max(min(MOST_LOST, SHARE_LOST * trained) / 2, cost / COST, SHORTEST)


class AutosaveSchedule:
    """The requests of one attempt. `trained` is the seconds for which the earlier attempts have."""

    def __init__(self, settings: Autosave, nodes: int, trained: float) -> None:
        self.settings = settings
        self.pending: Request | None = None
        self._trained = trained
        self._lag = LAG_ON_ONE_NODE if nodes == 1 else LAG_ON_SEVERAL
        self._number = 0
        self._began: float | None = None
        self._saved = 0.0  # when the latest autosave was asked for
        self._last_by: float | None = None  # until when the last autosave waits for all ranks to be ready
        self._steps: deque[tuple[float, int]] = deque(maxlen=1000)

    def observe(self, now: float, ranks: list[RankState]) -> Request | None:
        """The request to send now, if any."""
        if not can_save(ranks):
            self.pending = None
            self._steps.clear()
            if self._last_by is not None and now > self._last_by:
                self._last_by = None
            return None
        step = max(rank.step for rank in ranks)
        if not self._steps or step != self._steps[-1][1]:
            self._steps.append((now, step))
        if self._began is None:
            self._began = self._saved = now
        if self._last_by is not None:
            self._last_by = None
            return self._request(now, ranks, is_last=True)
        if self.pending:
            return self._follow(self.pending, now, ranks)
        is_due = self._is_due(now, now - self._began, ranks)
        return self._request(now, ranks, is_last=False) if is_due else None

    def ask_for_last(self, now: float, ranks: list[RankState]) -> Request | None:
        """If only some ranks are known to be ready, a later `observe` makes the request."""
        if any(can_save([rank]) for rank in ranks):
            self._last_by = now + 2 * self._lag
        return self.observe(now, ranks)

    @property
    def is_waiting(self) -> bool:
        return self.pending is not None or self._last_by is not None

    def _is_due(self, now: float, elapsed: float, ranks: list[RankState]) -> bool:
        if self.settings.every != "auto":
            return self.settings.seconds is not None and now - self._saved >= self.settings.seconds
        trained = self._trained + elapsed
        return trained >= FIRST and now - self._saved >= interval(trained, cost(ranks))

    def _follow(self, pending: Request, now: float, ranks: list[RankState]) -> Request | None:
        answers = [rank.autosave for rank in ranks if rank.autosave.request == pending.number]
        if any(answer.is_late for answer in answers):
            self._lag *= 2
            return self._request(now, ranks, pending.is_last)
        if len(answers) == len(ranks) or any(answer.failure for answer in answers):
            self.pending = None
        return None

    def _request(self, now: float, ranks: list[RankState], is_last: bool) -> Request:
        ahead = math.floor(self._lag / self.step_time) if ranks[1:] and self.step_time else 0
        self._number, self._saved = self._number + 1, now
        self.pending = Request(self._number, max(rank.step for rank in ranks) + 1 + ahead, is_last)
        return self.pending

    def withdraw(self) -> Request:
        self._number, self.pending, self._last_by = self._number + 1, None, None
        return Request(self._number)

    @property
    def step_time(self) -> float | None:
        """The usual seconds of a step, so not counting the pauses for an evaluation."""
        steps = list(self._steps)[-20:]
        pairs = zip(steps, steps[1:], strict=False)
        times = sorted(
            (end - start) / (last - first) for (start, first), (end, last) in pairs if last > first
        )
        return times[(len(times) - 1) // 2] if times else None


def can_save(ranks: list[RankState]) -> bool:
    return bool(ranks) and all(rank.training and rank.autosave.cost is not None for rank in ranks)


def cost(ranks: list[RankState]) -> float:
    """The seconds for which an autosave holds up training."""
    return max(rank.autosave.cost or 0.0 for rank in ranks)
