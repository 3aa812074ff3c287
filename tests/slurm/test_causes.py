"""What a signal means. The rows are what squeue shows on the test cluster in each case."""

from signal import SIGTERM, SIGUSR2

import pytest

from launcher.executors.slurm import causes
from launcher.slurm.job import Condition

NOW = 1000.0


def job(state, restarts=0, preempted=False, end=NOW, reason="None"):
    return Condition(state, restarts, preempted, end, reason)


@pytest.mark.parametrize(
    ("number", "condition", "down", "deadline", "expected"),
    [
        (SIGTERM, job("COMPLETING"), None, None, "cancelled"),
        (SIGTERM, job("COMPLETING"), "node2", None, "cancelled"),
        (SIGTERM, job("RUNNING", end=5000), None, None, "cancelled"),
        (SIGUSR2, job("COMPLETING"), None, 1060, "cancelled"),
        (SIGTERM, job("COMPLETING", preempted=True), None, 1060, "cancelled"),
        (SIGTERM, job("COMPLETING", preempted=True), None, None, "cancelled"),
        (SIGTERM, job("COMPLETING", preempted=True), None, NOW, "preempted"),
        (SIGTERM, job("COMPLETING", restarts=1, preempted=True, end=None), None, None, "preempted"),
        (SIGTERM, job("RUNNING", preempted=True, end=1060), None, None, "preempted"),
        (SIGUSR2, job("RUNNING", preempted=True, end=1060), None, None, "preempted"),
        (SIGTERM, job("COMPLETING", restarts=1), None, None, "preempted"),
        (SIGTERM, job("COMPLETING", restarts=1), "node2", None, "node_failure"),
        (SIGUSR2, job("RUNNING", end=1060), None, None, "time_limit"),
        (SIGTERM, job("COMPLETING", reason="TimeLimit"), None, None, "time_limit"),
        (SIGTERM, None, None, None, "preempted"),
        (SIGUSR2, None, None, None, "time_limit"),
    ],
)
def test_the_meaning_of_a_signal(number, condition, down, deadline, expected):
    interruption = causes.interruption(number, condition, 0, down, deadline, NOW)

    assert interruption.cls == expected
    assert interruption.host == (down if expected == "node_failure" else None)


def test_an_earlier_requeue_does_not_turn_scancel_into_another():
    assert causes.interruption(SIGTERM, job("COMPLETING", restarts=2), 2, None, None, NOW).cls == "cancelled"


def test_the_grace_leaves_time_to_requeue():
    assert 0 < causes.interruption(SIGUSR2, job("RUNNING", end=1020), 0, None, None, NOW).grace < 20


@pytest.mark.parametrize(
    ("state", "requeued", "expected"),
    [
        ("PREEMPTED", True, "preempted"),
        ("TIMEOUT", False, "time_limit"),
        ("NODE_FAIL", False, "node_failure"),
        ("RUNNING", True, "node_failure"),
        (None, True, "node_failure"),
        ("FAILED", False, None),
    ],
)
def test_why_an_earlier_leader_vanished(state, requeued, expected):
    diagnosis = causes.past_end(state, requeued, "node1")

    assert (diagnosis and diagnosis.cls) == expected
