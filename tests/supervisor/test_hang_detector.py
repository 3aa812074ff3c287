"""The hang detector is told the time, so hours pass here in milliseconds."""

from launcher.run.plan import Hang
from launcher.supervisor.hang_detector import HangDetector
from launcher.supervisor.node.interface import NodeState, RankState


class Clock:
    def __init__(self, **settings):
        self.hang_detector, self.now, self.ticks = HangDetector(Hang(**settings)), 0, 0

    def stall(self, seconds, busy=(), ranks=2, stopped=False, **state):
        """After one sign of progress. Returns the seconds until rank 1 is called hung, or None."""
        self.ticks += 1
        for second in range(seconds):
            self.now += 1
            states = [
                RankState(rank, 0, self.ticks, work=self.now * (rank in busy), **{"training": True, **state})
                for rank in range(ranks)
            ]
            self.hang_detector.observe(self.now, [NodeState(ranks=states, stopped=stopped)])
            if self.hang_detector.overdue and self.hang_detector.confirms([1]):
                return second


def test_without_a_timeout_it_warns_first_and_kills_late():
    clock = Clock()
    assert clock.stall(400) is None and clock.hang_detector.worried
    assert clock.stall(9000, busy=[0]) == 1801  # rank 0 spins while it waits


def test_a_working_suspect_is_never_killed():
    assert Clock().stall(9000, busy=[1]) is None


def test_a_save_is_a_hang_only_once_it_has_been_idle_for_long():
    assert Clock(timeout=4).stall(9000, saving=True, busy=[1]) is None
    assert Clock(timeout=4).stall(9000, saving=True) == 1801


def test_a_run_that_has_paused_before_gets_longer():
    clock = Clock()
    assert clock.stall(1500) is None
    assert clock.stall(9000) > 4400


def test_a_timeout_needs_no_idleness_but_spares_the_start():
    assert Clock(timeout=4).stall(60, busy=[0, 1]) == 5
    assert Clock(timeout=4, startup=100).stall(600, training=False) == 101
    assert Clock(timeout=4, startup=100).stall(600, training=False, busy=[1]) is None


def test_a_suspended_process_is_a_hang_even_in_a_save():
    assert Clock(timeout=4).stall(60, saving=True, stopped=True) == 5


def test_time_in_which_the_supervisor_was_suspended_too_does_not_count():
    clock = Clock(timeout=60)
    clock.stall(2)
    clock.now, clock.ticks = 10**6, clock.ticks - 1
    assert clock.stall(30) is None


def test_a_slow_start_does_not_lengthen_the_limit():
    clock = Clock()
    assert clock.stall(1500, training=False) is None
    assert clock.stall(9000) == 1801
