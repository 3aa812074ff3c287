"""Closes an attempt in the ledger: its verdict, its checkpoints, and what the user should hear of it."""

import filecmp
import signal
from contextlib import suppress
from dataclasses import dataclass

from launcher import jsonlines, remedies
from launcher.diagnosis.advice import advice
from launcher.diagnosis.live import TERMINATED
from launcher.diagnosis.model import DIVERGENCES, Diagnosis
from launcher.errors import GiveUp
from launcher.layout import AttemptFolder
from launcher.ledger.records import Began, Finished
from launcher.plan import Plan
from launcher.policy.history import SCHEDULER_CLASSES
from launcher.supervisor import evidence
from launcher.supervisor.alarm import Alarm
from launcher.supervisor.attempt import interrupted
from launcher.supervisor.bulletin import Bulletin
from launcher.supervisor.checkpoints import Checkpoints
from launcher.supervisor.collapse_watch import CollapseWatch
from launcher.supervisor.conclusion import bare_record, conclude
from launcher.supervisor.journal import Journal
from launcher.supervisor.messages import Outcome
from launcher.supervisor.ranks import gather_beats, ranks_in
from launcher.supervisor.space import Space
from launcher.traces import last_stage, read_beat, read_losses

CURVE = 2000  # steps of the loss curve in which the onset of a divergence is looked for
SIGNAL_LAG = 1.0  # seconds by which the scheduler's signal may reach the ranks before it reaches us
UNJUDGED = "The launcher failed to judge the result, so the exit status is the only sign of success."


@dataclass
class Reviewer:
    plan: Plan
    journal: Journal
    checkpoints: Checkpoints
    space: Space
    alarm: Alarm
    bulletin: Bulletin
    collapse_watch: CollapseWatch

    def close(self, began: Began, outcomes: list[Outcome], reason: Diagnosis | None) -> None:
        finished = _unjudged(began, outcomes, reason)
        with self.journal.contained("judging the attempt"):
            finished = self._judge(began, outcomes, reason)
        own = finished.diagnosis
        # The next restore meets the same obstacle, and ends the run with it.
        with suppress(GiveUp), self.journal.contained("reviewing the checkpoints"):
            self.space.persist(lambda: self.checkpoints.review(began, finished))
            if own and own.cls in DIVERGENCES and (own.cls == "collapse" or _exited_0(outcomes)):
                self.checkpoints.reopen()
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

        idle = {name: began.remedies[name] for name in finished.idle}
        for remedy in remedies.describe(idle) if finished.diagnosis else []:
            self.journal.note(f"not confirmed to have taken effect: {remedy}", warning=True)
        if not finished.diagnosis and not _exited_0(outcomes):
            self.journal.note("a rank crashed while it shut down, after every rank's script had ended", True)
        self.journal.write(finished)

    def _judge(self, began: Began, outcomes: list[Outcome], reason: Diagnosis | None) -> Finished:
        run, path = self.journal.run, self.plan.folder.attempt(began.number).curve
        losses = last_stage(read_losses(path, slice(-CURVE, None)))
        seen = evidence.gather(self.plan, run, outcomes, losses)
        seen.stopped_for = reason
        seen.position = seen.position or self.bulletin.printed_position()
        with self.journal.contained("reading the loss curve"):
            collapse = self.collapse_watch.at_end()
            seen.collapse = None if seen.ends_on_trial else collapse
            seen.rolls_back_collapse = bool(seen.collapse and self.collapse_watch.rolls_back(seen.collapse))
        return conclude(self.plan, run, seen, outcomes, losses)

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
        failure = finished.diagnosis if self.alarm.site.job_id else None
        if failure and failure.cls == "cancelled":
            self.alarm.bell.signals.append(signal.SIGTERM)  # the scheduler's can reach the ranks first
        elif failure and failure.cls == "killed" and TERMINATED.search(failure.summary):
            self.alarm.pause(SIGNAL_LAG)
        if (finished.diagnosis or not finished.watched) and (interruption := self.alarm.interruption()):
            finished.diagnosis = interrupted(interruption)


def _exited_0(outcomes: list[Outcome]) -> bool:
    return all(outcome.exit_code == 0 for outcome in outcomes)


def _unjudged(began: Began, outcomes: list[Outcome], reason: Diagnosis | None) -> Finished:
    """What a retry loop would make of it."""
    finished = bare_record(began, outcomes)
    if reason or not _exited_0(outcomes):
        finished.diagnosis = reason or Diagnosis("unknown", "It failed.", advice=advice("unknown"))
    else:
        finished.doubts = [UNJUDGED]
    return finished


def remains(folder: AttemptFolder) -> Outcome:
    """What an attempt left on disk when its supervisor vanished."""
    ranks = ranks_in(folder)
    events = [event for rank in ranks for event in jsonlines.read(folder.rank(rank, "events"))]
    beats = [
        beat for rank in ranks if (beat := read_beat(folder.rank(rank, "beat"))) and beat.first_step_time
    ]
    gather_beats(folder, ranks)
    # A node's heartbeats are lost with it.
    steps = [beat.step for beat in beats] or [step for step, _ in read_losses(folder.curve, slice(-1, None))]
    times = [beat.first_step_time for beat in beats] or [
        e["time"] for e in events if e["kind"] == "abilities"
    ]
    return Outcome(
        events=events,
        step=max(steps, default=None),
        first_step_time=min(times, default=None),
        why_cold="not recorded",
    )
