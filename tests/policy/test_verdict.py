"""The verdict, on evidence alone."""

from signal import SIGINT, SIGTERM

import pytest

from launcher.diagnosis.result import Diagnosis
from launcher.policy.collapse import Collapse
from launcher.policy.verdict import Diverged, Earlier, Evidence, SharedFile, Signalled, judge

HEALTHY = {"trained": True, "watched": True, "step": 100, "models": 1}
BUG = Diagnosis("user_error", "NameError: name 'x' is not defined")
COLLAPSE = Collapse(onset=40, before=0.2, after=2.3)
TRIAL = Diverged(30, is_trial=True, is_range_test=False, is_saved=False)


def verdict(changes):
    return judge(Evidence(**HEALTHY | changes))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"trained": False, "watched": False, "step": None, "models": 0},
        {"logs": BUG},
        {"exited_0": False, "crashed_at_shutdown": True, "logs": Diagnosis("native_crash")},
        {"models": 2, "diverged": [TRIAL]},
        {"position": (90, 100)},
        {"position": (100, 100), "caught": "OSError: no display"},
        {"step": None, "origin": 100, "earlier": Earlier(1, "killed", 100)},
        {"world": (4, 4)},
    ],
)
def test_finished(changes):
    assert verdict(changes) == (None, [])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"collapse": COLLAPSE}, "rose from 0.2 to 2.3 after step 40"),
        ({"nonfinite_losses": True}, "last losses are not finite"),
        ({"models": 2, "diverged": [TRIAL._replace(is_saved=True)]}, "was saved like that"),
        ({"models": 2, "diverged": [TRIAL._replace(is_trial=False)]}, "not finite at its step 30"),
        ({"differing_ranks": (0, 3)}, "ranks 0 and 3 differ"),
        ({"world": (1, 4)}, "world size was 1"),
        ({"shared_file": SharedFile("last.pt", False)}, "all write last.pt"),
        ({"caught": "RuntimeError: out of memory"}, "no step after it: RuntimeError"),
        ({"position": (7, 100)}, "step 7 of 100"),
        ({"step": None, "earlier": Earlier(1, "killed", 24)}, "no step after attempt 1"),
        ({"idle": {"fp32": True}}, "did not take effect"),
        ({"watched": False}, "could not watch"),
    ],
)
def test_finished_with_a_doubt(changes, words):
    failure, (doubt,) = verdict(changes)
    assert failure is None and words in doubt


@pytest.mark.parametrize(
    ("changes", "cls"),
    [
        ({"exited_0": False}, "unknown"),
        ({"exited_0": False, "logs": BUG}, "user_error"),
        ({"exited_0": False, "signalled": Signalled(SIGTERM, 1)}, "killed"),
        ({"stopped_for": Diagnosis("hang")}, "hang"),
        ({"nonfinite_rank": 0}, "nan_loss"),
        ({"models": 2, "diverged": [TRIAL, TRIAL]}, "nan_loss"),
        ({"watched": False, "logs": Diagnosis("nan_loss")}, "nan_loss"),
        ({"signalled": Signalled(SIGTERM, 0)}, "killed"),
        ({"signalled": Signalled(SIGINT, 0)}, "cancelled"),
        ({"vanished": True}, "killed"),
        ({"swallowed": True, "logs": BUG}, "user_error"),
        ({"shared_file": SharedFile("last.pt", True)}, "user_error"),
        ({"step": None, "earlier": Earlier(1, "nan_loss", 24)}, "user_error"),
        ({"collapse": COLLAPSE, "rolls_back_collapse": True}, "collapse"),
    ],
)
def test_failed(changes, cls):
    assert verdict(changes).failure.cls == cls
