"""A run's failures as the policy sees them, and what counts as progress."""

from dataclasses import dataclass, field

from launcher.diagnosis.classes import SCHEDULER_CLASSES
from launcher.diagnosis.result import Diagnosis
from launcher.policy.remedies import Remedies
from launcher.policy.rules import Decision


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
    stage: int | None = None
    further: bool | None = False  # it began beyond every earlier attempt; None: it may have, unseen

    @property
    def free(self) -> bool:
        """The scheduler ended an attempt that had got further."""
        return self.diagnosis.cls in SCHEDULER_CLASSES and (
            self.checkpoint > self.start or bool(self.further)
        )

    def repeats(self, other: "Failure") -> bool:
        """Both began the script's schedule anew, and failed alike after the same work."""
        ours, theirs = (
            (one.diagnosis.cls, one.diagnosis.summary, one.stage, one.step - one.start, one.remedies)
            for one in (self, other)
        )
        # A script may load all its state and still count its epochs from 0. Only its own counters show that.
        is_rerun = not self.start or (self.start > other.start and self.stage is not None)
        return ours == theirs and self.step > self.start and is_rerun and self.further is False


def since_progress(history: list[Failure]) -> list[Failure]:
    """The latest failures that the run has not got past. Never empty."""
    streak: list[Failure] = []
    for failure in history:
        # The scheduler's interruptions say nothing about the step that they fell on.
        hurdles = (past.step for past in streak if past.diagnosis.cls not in SCHEDULER_CLASSES)
        # One that was saved during a divergence is about to be rolled back.
        sound = failure.checkpoint if failure.onset is None else min(failure.checkpoint, failure.onset)
        has_passed = sound > max(failure.start, *hurdles, 0) and not (streak and failure.repeats(streak[-1]))
        is_elsewhere = (
            bool(streak)
            and None not in (failure.stage, streak[-1].stage)
            and failure.stage != streak[-1].stage
        )
        # Where its saves cannot be placed, only the next start shows what an attempt has gained.
        has_gained = failure.further and (is_elsewhere or not failure.start)
        may_have_gained = failure.further is None and failure.diagnosis.cls in SCHEDULER_CLASSES
        if (has_passed and not is_elsewhere) or has_gained or may_have_gained:
            streak = []
        streak.append(failure)
    return streak
