"""The positions that explain a time-out, with a stand-in node and clock. The order of events is NCCL's."""

import pytest

from launcher.diagnosis.result import Diagnosis
from launcher.run.plan import Hang
from launcher.shared.positions import Collective, Position
from launcher.supervisor.hang_detector import HangDetector
from launcher.supervisor.node.interface import Answers, NodeState, RankState
from launcher.supervisor.stall_watch import StallWatch

TIMEOUT = 20


class Node:
    now = ticks = request = 0

    def ask_positions(self, request, is_urgent):
        self.request = request

    def stall(self, watch, seconds, waiter):
        self.ticks += 1
        for _ in range(seconds):
            self.now += 1
            last = [Collective("nccl", "0", 8 + (r == waiter), "barrier", [], r == waiter) for r in (0, 1)]
            positions = [Position(r, stack=[("train.py", 5 + r, "f")], collectives=[last[r]]) for r in (0, 1)]
            ranks = [RankState(rank, 1, self.ticks) for rank in (0, 1)]
            state = NodeState(ranks=ranks, timeout=TIMEOUT, answers=Answers(self.request, positions))
            assert watch.look([state]) is None


@pytest.mark.parametrize(
    "stalls",
    [[(25, 0), (55, 1)], [(25, None), (20, 0)], [(25, 1), (150, None), (20, 0)]],
    ids=["the late rank comes, and waits in turn", "after a slow start", "long after another stall"],
)
def test_the_rank_that_was_late_at_the_timeout_is_named(monkeypatch, stalls):
    node = Node()
    monkeypatch.setattr(
        "launcher.supervisor.stall_watch.time", type("Clock", (), {"monotonic": lambda: node.now})
    )
    watch = StallWatch(HangDetector(Hang()), [node], log=None)
    for seconds, waiter in stalls:
        node.stall(watch, seconds, waiter)
    assert watch.explain(Diagnosis("hang", facts=["timed_out"]), []).rank == 1
