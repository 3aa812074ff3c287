"""A preemption, a requeue or a time limit is not worded as a failure."""

import pytest
from ledgers import fold, opening

from launcher.diagnosis.result import Diagnosis
from launcher.report import narration, wording
from launcher.run.records import Began, Finished


@pytest.mark.parametrize(
    ("cls", "why"),
    [("preempted", "was preempted."), ("preempted", "was requeued."), ("time_limit", "is near its limit.")],
)
def test_the_scheduler_interrupts_an_attempt(cls, why):
    finished = Finished(1, Diagnosis(cls, f"The job {why}"), 80)
    run = fold([*opening(), Began(1), finished])

    told = f"Attempt 1 was interrupted at step 80: the job {why}"
    assert list(narration.narrate(finished, run)) == [(told, "yellow")]
    assert narration.history_lines(run, "running") == [("Paused", f"attempt 1 at step 80: the job {why}")]
    assert not wording.failures(run) and len(wording.setbacks(run)) == 1
