"""Closes an attempt in the ledger: its verdict, its checkpoints, and what the user should hear of it."""

import filecmp
import signal
from contextlib import suppress
from dataclasses import dataclass

from launcher import jsonlines, remedies
from launcher.diagnosis.model import Diagnosis
from launcher.errors import GiveUp
from launcher.layout import AttemptFolder
from launcher.ledger.records import Began, Finished
from launcher.plan import Plan
from launcher.policy.history import SCHEDULER_CLASSES
from launcher.policy.onset import is_ruined
from launcher.supervisor.alarm import Alarm
from launcher.supervisor.attempt import interrupted
from launcher.supervisor.checkpoints import Checkpoints
from launcher.supervisor.journal import Journal
from launcher.supervisor.messages import Outcome
from launcher.supervisor.ranks import gather_beats, ranks_in
from launcher.supervisor.space import Space
from launcher.supervisor.verdict import conclude
from launcher.traces import last_stage, read_beat, read_losses

CURVE = 2000  # steps of the loss curve in which the onset of a divergence is looked for


@dataclass
class Reviewer:
    plan: Plan
    journal: Journal
    checkpoints: Checkpoints
    space: Space
    alarm: Alarm

    def close(self, began: Began, outcomes: list[Outcome], reason: Diagnosis | None) -> None:
        losses = last_stage(read_losses(self.plan.folder.attempt(began.number).losses, slice(-CURVE, None)))
        finished = conclude(self.plan, began, outcomes, reason, losses)
        own = finished.diagnosis
        with suppress(GiveUp):  # the next restore meets the same obstacle, and ends the run with it
            self.space.persist(lambda: self.checkpoints.review(began, finished))
        if reason is None or reason.cls not in ("cancelled", "hang", *SCHEDULER_CLASSES):
            self._blame_interruption(finished)
        elif reason.cls != "hang":
            finished.diagnosis = own
        ends = [finished, *(attempt.finished for attempt in self.journal.run.attempts)]
        if (
            not any(each and each.step for each in ends)
            and not finished.further
            and self._prints_anew(began.number)
        ):
            finished.further = None

        due = began.remedies_in(finished.stage)
        idle = {name: value for name, value in due.items() if name not in finished.applied}
        for remedy in remedies.describe(idle) if finished.step is not None else []:
            self.journal.note(f"not confirmed to have taken effect: {remedy}", warning=True)
        if not finished.diagnosis and any(outcome.exit_code for outcome in outcomes):
            self.journal.note("a rank crashed while it shut down, after every rank's script had ended", True)
        first = read_losses(self.plan.folder.attempt(1).losses, slice(10))
        if not finished.diagnosis and finished.stage in (None, 1) and is_ruined(first, losses[-10:]):
            self.journal.note("the loss ended far above where it began: the model may be ruined", True)
        self.journal.write(finished)

    def _prints_anew(self, number: int) -> bool:
        """Of a job whose steps we cannot see, only the same output twice shows that it is stuck."""
        old, new = (self.plan.folder.attempt(each) for each in (number - 1, number))
        for before, now in (
            (old.rank(0, "out"), new.rank(0, "out")),
            (old.node(0, "out"), new.node(0, "out")),
        ):
            with suppress(OSError):
                if before.stat().st_size:
                    return not filecmp.cmp(before, now, shallow=False)
        return True

    def _blame_interruption(self, finished: Finished) -> None:
        """During an interruption, a failure is its echo, and only the probe can prove a finish."""
        if finished.diagnosis and finished.diagnosis.cls == "cancelled" and self.alarm.site.job_id:
            self.alarm.bell.signals.append(signal.SIGTERM)  # the scheduler's can reach the ranks first
        if (finished.diagnosis or not finished.watched) and (interruption := self.alarm.interruption()):
            finished.diagnosis = interrupted(interruption)


def remains(folder: AttemptFolder) -> Outcome:
    """What an attempt left on disk when its supervisor vanished."""
    ranks = ranks_in(folder)
    events = [event for rank in ranks for event in jsonlines.read(folder.rank(rank, "events"))]
    beats = [
        beat for rank in ranks if (beat := read_beat(folder.rank(rank, "beat"))) and beat.first_step_time
    ]
    gather_beats(folder, ranks)
    # A node's heartbeats are lost with it.
    steps = [beat.step for beat in beats] or [step for step, _ in read_losses(folder.losses, slice(-1, None))]
    times = [beat.first_step_time for beat in beats] or [
        e["time"] for e in events if e["kind"] == "abilities"
    ]
    return Outcome(
        events=events,
        step=max(steps, default=None),
        first_step_time=min(times, default=None),
        why_cold="not recorded",
    )
