"""Collects the ranks' positions during a stall, well before any process group times out, and judges them."""

import math
import time
from collections import deque

from launcher.diagnosis import stalls
from launcher.diagnosis.result import Diagnosis
from launcher.shared.positions import Position
from launcher.supervisor.hang_detector import BUSY, HangDetector
from launcher.supervisor.node.interface import Node, NodeState, Outcome
from launcher.supervisor.run_log import RunLog

FIRST_REQUEST = 10.0  # seconds for which a rank may stand still before all are asked where they are
REQUESTS = 6  # at least, within a time-out or the hang detector's limit
REPLY_TIMEOUT = 30.0
# NCCL aborts a minute after its time-out. By then the late rank may have come, and be the one that waits.
ABORT_DELAY = 120.0
COMPARED = 3  # sets of answers, to tell whether a rank moves on


class StallWatch:
    """Ends a hang or a deadlock, and explains a time-out that torch has raised by itself."""

    def __init__(self, detector: HangDetector, nodes: list[Node], log: RunLog) -> None:
        self.detector, self.nodes, self.log = detector, nodes, log
        self.begin(0)

    def begin(self, attempt: int) -> None:
        self.detector.reset(time.monotonic())
        self._attempt, self._request = attempt, 0
        self._open: tuple[float, dict[int, list[Position]]] | None = None  # a request's time, answers by node
        self._asked_at = 0.0  # how long the stall had lasted at the latest request
        self._sets: deque[list[Position]] = deque(maxlen=COMPARED)  # of this stall
        self._at_timeout: tuple[float, list[Position]] = -math.inf, []  # when, and the positions then

    def look(self, states: list[NodeState]) -> Diagnosis | None:
        """Called at every poll. Returns a diagnosis if the attempt must be ended."""
        detector = self.detector
        detector.observe(time.monotonic(), states)
        if detector.worried:
            self._warn(states)
        still, timeout = detector.longest_still, min(state.timeout or math.inf for state in states)
        if still < self._asked_at:
            self._sets.clear()
            self._asked_at, self._open = 0.0, None
        is_past_timeout = still > timeout and self._sets and any(each.pending for each in self._sets[-1])
        if is_past_timeout and not self._before_abort():
            self._at_timeout = time.monotonic(), self._sets[-1]
        if self._open:
            return self._judge() if self._collect(states) else None
        soonest = min(timeout, detector.limit)
        if still - self._asked_at >= min(soonest / REQUESTS, max(FIRST_REQUEST, still / REQUESTS)):
            self._request += 1
            self._asked_at, self._open = still, (time.monotonic(), {})
            for node in self.nodes:
                node.ask_positions(self._request, is_urgent=still > soonest / 3)
        return None

    def explain(self, failure: Diagnosis, outcomes: list[Outcome]) -> Diagnosis:
        """Add the ranks' positions to a failure that ended the attempt by itself."""
        stalled = self._sets[-1] if self._sets else []
        final = [each for outcome in outcomes for each in outcome.positions]
        if "timed_out" in failure.facts and (stalled := self._before_abort() or stalled):
            final = [each for each in final if each.has_left]  # the others' errors hide who waited
        known = {each.rank: each for each in (*stalled, *final) if each.is_rank}
        return stalls.explain(failure, [known[rank] for rank in sorted(known)])

    def _before_abort(self) -> list[Position]:
        """The positions at a collective's time-out, while its abort may still be to come."""
        when, positions = self._at_timeout
        return positions if time.monotonic() - when < ABORT_DELAY else []

    def _warn(self, states: list[NodeState]) -> None:
        steps = [rank.step for state in states for rank in state.ranks]
        if steps or any(state.is_watched for state in states):
            where = f"at step {max(steps)}" if steps else "before its first step"
            self.log.note(f"attempt {self._attempt} has made no progress for a while, {where}", True)

    def _collect(self, states: list[NodeState]) -> bool:
        """Whether the open request has now been answered."""
        assert self._open
        asked, by_node = self._open
        for node, state in enumerate(states):
            if state.answers and state.answers.request == self._request:
                by_node[node] = state.answers.positions
        if len(by_node) < len(states) and time.monotonic() - asked < REPLY_TIMEOUT:
            return False
        positions = [each for node in sorted(by_node) for each in by_node[node]]
        positions = [each for each in positions if each.is_rank] or positions
        for position in positions:
            _compare(position, [p for some in self._sets for p in some if p.rank == position.rank])
        self._sets.append(positions)
        self._open = None
        return True

    def _judge(self) -> Diagnosis | None:
        positions, detector = self._sets[-1], self.detector
        if len(self._sets) > 1 and detector.stall > FIRST_REQUEST and stalls.is_deadlock(positions):
            return stalls.blame(positions)
        suspects = [each.rank for each in stalls.suspects(positions)]
        if detector.overdue and (positions or detector.is_stopped) and detector.confirms(suspects):
            return stalls.blame(positions)
        return None


def _compare(position: Position, earlier: list[Position]) -> None:
    """Note whether the rank has moved or worked since its earlier positions in this stall."""
    if position.pending:  # it may spin over several lines while it waits
        position.moves = bool(earlier) and earlier[-1].pending != position.pending
    elif earlier:
        elsewhere = (each.stack and position.stack and each.stack != position.stack for each in earlier)
        position.moves |= earlier[0].ticks != position.ticks or any(elsewhere)
    if earlier:
        position.wakes = position.thread_time > earlier[-1].thread_time > 0
        position.is_busy = abs(position.work - earlier[0].work) > BUSY * (position.time - earlier[0].time)
