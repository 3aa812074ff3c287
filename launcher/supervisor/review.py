"""Closes an attempt: gets the verdict on it, reviews its checkpoints and records the result."""

import filecmp
import json
import signal
from contextlib import suppress
from dataclasses import dataclass, replace

from launcher.diagnosis.advice import advice
from launcher.diagnosis.classes import DIVERGENCES, SCHEDULER_CLASSES, STALLS
from launcher.diagnosis.live import TERMINATED
from launcher.diagnosis.races import consider_race
from launcher.diagnosis.result import Diagnosis
from launcher.diagnosis.stalls.desync import UNEVEN
from launcher.policy import remedies
from launcher.run.plan import Plan
from launcher.run.records import Began, Finished
from launcher.shared.events import Event, SignalHandled, of_type
from launcher.shared.fileio import write_atomically
from launcher.shared.loss_curve import last_stage, read_losses
from launcher.supervisor import cross_rank, evidence
from launcher.supervisor.autosave_watch import AutosaveWatch
from launcher.supervisor.checkpoints import Checkpoints
from launcher.supervisor.collapse_watch import CollapseWatch
from launcher.supervisor.conclusion import bare_record, conclude
from launcher.supervisor.disk_space import DiskSpace
from launcher.supervisor.interruptions import Interruptions
from launcher.supervisor.live_progress import LiveProgress
from launcher.supervisor.node.interface import Outcome
from launcher.supervisor.node.output import show_closing
from launcher.supervisor.run_log import RunLog
from launcher.supervisor.sick_nodes import SickNodes
from launcher.supervisor.stall_watch import StallWatch
from launcher.util.errors import GiveUp

CURVE = 2000  # steps of the loss curve in which the onset of a divergence is looked for
SIGNAL_LAG = 1.0  # seconds by which the scheduler's signal may reach the ranks before it reaches us
UNJUDGED = "The launcher failed to judge the result, so the exit status is the only sign of success."


@dataclass
class Reviewer:
    """Turns the nodes' outcomes into the attempt's `Finished` record."""

    plan: Plan
    log: RunLog
    checkpoints: Checkpoints
    space: DiskSpace
    interruptions: Interruptions
    live_progress: LiveProgress
    collapse_watch: CollapseWatch
    autosave_watch: AutosaveWatch
    stall_watch: StallWatch
    sick_nodes: SickNodes

    def close(self, began: Began, outcomes: list[Outcome], reason: Diagnosis | None) -> None:
        """`reason` is why the supervisor ended the attempt, if it did."""
        finished = _unjudged(began, outcomes, reason)
        with self.log.warn_on_error("judging the attempt"):
            finished = self._judge(began, outcomes, reason)
        own = finished.diagnosis
        # GiveUp is ignored here: the next restore meets the same obstacle, and ends the run with it.
        with suppress(GiveUp), self.log.warn_on_error("reviewing the checkpoints"):
            self.space.retry(lambda: self.checkpoints.review(began, finished))
            if own and own.cls in DIVERGENCES and (own.cls == "collapse" or _exited_0(outcomes)):
                self.checkpoints.reopen()
        blamed = finished.diagnosis
        if reason is None or reason.cls not in ("cancelled", *STALLS, *SCHEDULER_CLASSES):
            self._blame_interruption(finished, outcomes)
        elif reason.cls not in STALLS:
            finished.diagnosis = own
        if finished.guess in ("wrong", "skips") and finished.diagnosis is not blamed:
            finished.guess = "open"  # the interruption may be what ended it
        if finished.diagnosis and outcomes[0].host:  # and not an attempt of an earlier supervisor
            has_trained = any(each and each.step for each in self._ends(finished))
            with self.log.warn_on_error("checking the nodes"):
                finished.diagnosis = self.sick_nodes.blame(finished.diagnosis, outcomes, has_trained)
        with self.log.warn_on_error("reviewing the autosaves"):
            self.autosave_watch.review(finished, [event for each in outcomes for event in each.events])
        if (
            not any(each and each.step for each in self._ends(finished))
            and not finished.further
            and self._prints_anew(began.number)
        ):
            finished.further = None

        with self.log.warn_on_error("showing the tracebacks"):
            printouts = [printout for each in outcomes for printout in each.printouts]
            tier = finished.diagnosis.tier if finished.diagnosis else None
            show_closing(printouts, tier, self.log.listener.output)
        idle = {name: began.remedies[name] for name in finished.idle}
        for remedy in remedies.describe(idle) if finished.diagnosis else []:
            self.log.note(f"not confirmed to have taken effect: {remedy}", warning=True)
        if not finished.diagnosis and not _exited_0(outcomes):
            self.log.note("a rank crashed while it shut down, after every rank's script had ended", True)
        self.log.write(finished)

    def _ends(self, latest: Finished) -> list[Finished | None]:
        return [latest, *(attempt.finished for attempt in self.log.run.attempts)]

    def _judge(self, began: Began, outcomes: list[Outcome], reason: Diagnosis | None) -> Finished:
        run, path = self.log.run, self.plan.folder.attempt(began.number).curve
        losses = last_stage(read_losses(path, slice(-CURVE, None)))
        seen = evidence.gather(self.plan, run, outcomes, losses)
        seen.stopped_for = reason
        events = [event for outcome in outcomes for event in outcome.events]
        # A rank that a signal has ended did not leave by the script's own logic.
        if not (seen.exited_0 or seen.signalled):
            with self.log.warn_on_error("comparing the ranks' positions"):
                seen.logs = self.stall_watch.explain(seen.logs, outcomes)
                seen.logs = consider_race(seen.logs, events, self.plan.cwd)
        seen.position = seen.position or self.live_progress.printed_position()
        with self.log.warn_on_error("reading the loss curve"):
            collapse = self.collapse_watch.at_end()
            seen.collapse = None if seen.ends_on_trial else collapse
            seen.rolls_back_collapse = bool(seen.collapse and self.collapse_watch.rolls_back(seen.collapse))
        finished = conclude(self.plan, run, seen, outcomes, losses)
        if finished.diagnosis and finished.diagnosis.cls == "desync":
            with self.log.warn_on_error("comparing the loaders"):
                finished.diagnosis = self._compare_loaders(finished.diagnosis, events)
        return finished

    def _compare_loaders(self, desync: Diagnosis, events: list[Event]) -> Diagnosis:
        """Note unequal lengths for `even_loaders`. A loop that stops at `len` shows them in no other way."""
        if not (cuts := cross_rank.uneven_loaders(events)):
            return desync
        write_atomically(self.plan.folder.loader_lengths, json.dumps(cuts).encode())
        return replace(desync, advice=UNEVEN, facts=sorted({*desync.facts, "uneven_loaders"}))

    def _prints_anew(self, number: int) -> bool:
        """Whether the output differs from the last attempt's. Without steps, nothing else shows progress."""
        old, new = (self.plan.folder.attempt(each) for each in (number - 1, number))
        for before, now in (
            (old.rank(0, "out"), new.rank(0, "out")),
            (old.node(0, "out"), new.node(0, "out")),
        ):
            with suppress(OSError):
                if before.stat().st_size:
                    return not filecmp.cmp(before, now, shallow=False)
        return True

    def _blame_interruption(self, finished: Finished, outcomes: list[Outcome]) -> None:
        """Blame an interruption for any failure during it, and for an exit 0 that may be the answer to it."""
        failure = finished.diagnosis if self.interruptions.scheduler.job_id else None
        if failure and failure.cls == "cancelled":
            # The scheduler's SIGTERM can reach the ranks before it reaches us.
            self.interruptions.wakeup.signals.append(signal.SIGTERM)
        elif failure and failure.cls == "killed" and TERMINATED.search(failure.summary):
            self.interruptions.pause(SIGNAL_LAG)
        handled = any(of_type(each.events, SignalHandled) for each in outcomes)
        if (finished.diagnosis or handled or not finished.watched) and (
            interruption := self.interruptions.check()
        ):
            finished.diagnosis = interruption.diagnosis()


def _exited_0(outcomes: list[Outcome]) -> bool:
    return all(outcome.exit_code == 0 for outcome in outcomes)


def _unjudged(began: Began, outcomes: list[Outcome], reason: Diagnosis | None) -> Finished:
    """The record that the exit status alone gives, as under a retry loop. It stands if judging fails."""
    finished = bare_record(began, outcomes)
    if reason or not _exited_0(outcomes):
        finished.diagnosis = reason or Diagnosis("unknown", "It failed.", advice=advice("unknown"))
    else:
        finished.doubts = [UNJUDGED]
    return finished
