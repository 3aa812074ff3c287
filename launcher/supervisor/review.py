"""Closes an attempt in the ledger: its verdict, its checkpoints, and what the user should hear of it."""

import signal
from contextlib import suppress
from dataclasses import dataclass

from launcher import jsonlines, remedies
from launcher.diagnosis.model import Diagnosis
from launcher.errors import GiveUp
from launcher.layout import AttemptFolder
from launcher.ledger.records import Began, Finished
from launcher.plan import Plan
from launcher.policy.onset import is_ruined
from launcher.supervisor.alarm import Alarm
from launcher.supervisor.attempt import interrupted
from launcher.supervisor.journal import Journal
from launcher.supervisor.keeper import Keeper
from launcher.supervisor.messages import Outcome
from launcher.supervisor.ranks import ranks_in
from launcher.supervisor.space import Space
from launcher.supervisor.verdict import conclude
from launcher.traces import read_beat, read_losses

CURVE = 2000  # steps of the loss curve in which the onset of a divergence is looked for


@dataclass
class Reviewer:
    plan: Plan
    journal: Journal
    keeper: Keeper
    space: Space
    alarm: Alarm

    def close(self, began: Began, outcomes: list[Outcome], reason: Diagnosis | None) -> None:
        losses = read_losses(self.plan.folder.attempt(began.number).losses, slice(-CURVE, None))
        finished = conclude(self.plan, began, outcomes, reason, losses)
        if reason is None or reason.cls == "node_failure":
            self._blame_interruption(finished)

        events = [event for outcome in outcomes for event in outcome.events]
        with suppress(GiveUp):  # the next restore meets the same obstacle, and ends the run with it
            review = self.space.persist(lambda: self.keeper.review(began.number, events, began.checkpoint))
            finished.checkpoint, finished.resumed = review.newest, review.resumed
            for warning in review.warnings:
                self.journal.note(warning, warning=True)
        idle = {name: value for name, value in began.remedies.items() if name not in finished.applied}
        for remedy in remedies.describe(idle) if finished.step is not None else []:
            self.journal.note(f"not confirmed to have taken effect: {remedy}", warning=True)
        if not finished.diagnosis and any(outcome.exit_code for outcome in outcomes):
            self.journal.note("a rank crashed while it shut down, after every rank's script had ended", True)
        first = read_losses(self.plan.folder.attempt(1).losses, slice(10))
        if not finished.diagnosis and is_ruined(first, losses[-10:]):
            self.journal.note("the loss ended far above where it began: the model may be ruined", True)
        self.journal.write(finished)

    def _blame_interruption(self, finished: Finished) -> None:
        """During an interruption, a failure is its echo, and only the probe can prove a finish."""
        if finished.diagnosis and finished.diagnosis.cls == "cancelled" and self.alarm.site.job_id:
            self.alarm.bell.signals.append(signal.SIGTERM)  # the scheduler's can reach the ranks first
        if (finished.diagnosis or not finished.watched) and (interruption := self.alarm.interruption()):
            finished.diagnosis = interrupted(interruption)


def remains(folder: AttemptFolder) -> Outcome:
    """What an attempt left on disk when its supervisor vanished."""
    ranks = ranks_in(folder)
    beats = [
        beat for rank in ranks if (beat := read_beat(folder.rank(rank, "beat"))) and beat.first_step_time
    ]
    return Outcome(
        events=[event for rank in ranks for event in jsonlines.read(folder.rank(rank, "events"))],
        step=max((beat.step for beat in beats), default=None),
        first_step_time=min((beat.first_step_time for beat in beats), default=None),
        why_cold="not recorded",
    )
