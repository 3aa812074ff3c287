"""A run's failures as the policy sees them, grouped into streaks.

A streak is a series of failures that the run has not got past. It ends when the run gets beyond the steps
that failed, and then every rung of every ladder is available again.
"""

from dataclasses import dataclass, field

from launcher.diagnosis.classes import SCHEDULER_CLASSES
from launcher.diagnosis.result import Diagnosis
from launcher.policy.remedies import Remedies
from launcher.policy.rules import Decision


@dataclass
class Failure:
    """One failed attempt: its diagnosis, how far it got, and what the policy decided."""

    diagnosis: Diagnosis
    remedies: Remedies = field(default_factory=dict)  # in force when it happened
    start: int = 0  # the step that the attempt started from
    step: int = 0
    onset: int | None = None  # of a divergence: the last step at which the loss looked sound
    checkpoint: int = 0  # the step of the newest autosave, or healthy checkpoint that the script loads
    unavailable: dict[str, str] = field(
        default_factory=dict
    )  # remedies and actions that cannot work, and why
    decision: Decision | None = None
    stage: int | None = None
    further: bool | None = False  # whether it began beyond every earlier attempt; None if we cannot tell

    @property
    def free(self) -> bool:
        """Whether it costs no budget: the scheduler interrupted an attempt that had got further."""
        return self.diagnosis.cls in SCHEDULER_CLASSES and (
            self.checkpoint > self.start or bool(self.further)
        )

    def repeats(self, other: "Failure") -> bool:
        """Whether both attempts ran the script from its start, and failed alike after as many steps."""
        ours, theirs = (
            (one.diagnosis.cls, one.diagnosis.summary, one.stage, one.step - one.start, one.remedies)
            for one in (self, other)
        )
        # A script may load all its state and still count its epochs from 0. Only its own counters show that.
        is_rerun = not self.start or (self.start > other.start and self.stage is not None)
        return ours == theirs and self.step > self.start and is_rerun and self.further is False


def current_streak(history: list[Failure]) -> list[Failure]:
    """The latest failures that the run has not got past. The last failure is always among them."""
    streak: list[Failure] = []
    for failure in history:
        # The scheduler's interruptions say nothing about the step that they fell on.
        hurdles = (past.step for past in streak if past.diagnosis.cls not in SCHEDULER_CLASSES)
        # A checkpoint from after a divergence began does not count, as it is about to be rolled back.
        sound = failure.checkpoint if failure.onset is None else min(failure.checkpoint, failure.onset)
        has_passed = sound > max(failure.start, *hurdles, 0) and not (streak and failure.repeats(streak[-1]))
        is_elsewhere = (
            bool(streak)
            and None not in (failure.stage, streak[-1].stage)
            and failure.stage != streak[-1].stage
        )
        # If we do not know the steps of its checkpoints, only the next start shows an attempt's gain.
        has_gained = failure.further and (is_elsewhere or not failure.start)
        may_have_gained = failure.further is None and failure.diagnosis.cls in SCHEDULER_CLASSES
        if (has_passed and not is_elsewhere) or has_gained or may_have_gained:
            streak = []
        streak.append(failure)
    return streak
