"""A run's failures as the policy sees them, and what counts as progress."""

from dataclasses import dataclass, field

from launcher.diagnosis.model import Diagnosis
from launcher.policy.model import Decision
from launcher.remedies import Remedies

SCHEDULER_CLASSES = ("preempted", "time_limit")


@dataclass
class Failure:
    diagnosis: Diagnosis
    remedies: Remedies = field(default_factory=dict)  # in force when it happened
    start: int = 0  # the step that the attempt started from
    step: int = 0
    onset: int | None = None
    checkpoint: int = 0  # the step of the newest healthy one; 0 if the script does not load them
    unavailable: dict[str, str] = field(default_factory=dict)
    decision: Decision | None = None

    @property
    def free(self) -> bool:
        """The scheduler ended an attempt that had brought a newer checkpoint."""
        return self.diagnosis.cls in SCHEDULER_CLASSES and self.checkpoint > self.start


def since_progress(history: list[Failure]) -> list[Failure]:
    """The latest failures that no healthy checkpoint has got past. Never empty."""
    streak: list[Failure] = []
    for failure in history:
        # The scheduler's interruptions say nothing about the step that they fell on.
        hurdles = (past.step for past in streak if past.diagnosis.cls not in SCHEDULER_CLASSES)
        # One that was saved during a divergence is about to be rolled back.
        sound = failure.checkpoint if failure.onset is None else min(failure.checkpoint, failure.onset)
        if sound > max(failure.start, *hurdles, 0):
            streak = []
        streak.append(failure)
    return streak
