"""The attempt loop: run an attempt, diagnose its failure, decide, and run the next.

Each turn asks the ledger what is due and keeps no other state, so a new supervisor can carry on after a
crash between any two records.
"""

import os
import signal
import zlib
from collections.abc import Callable
from contextlib import closing, suppress

import psutil

from launcher import command
from launcher.command import opening, switches
from launcher.command.attempt_spec import AttemptSpec
from launcher.policy.decide import decide
from launcher.policy.ladder import Options
from launcher.policy.remedies import Remedies, staged
from launcher.policy.rules import Decision
from launcher.run import provenance, submitted_jobs
from launcher.run.lock import locked
from launcher.run.plan import Plan
from launcher.run.records import Began, Decided, Ended, Requeued, Started
from launcher.run.replay import Attempt, Run
from launcher.supervisor import trackers
from launcher.supervisor.attempt import AttemptRunner, free_port
from launcher.supervisor.autosave_watch import AutosaveWatch
from launcher.supervisor.checkpoints import Checkpoints, Restart
from launcher.supervisor.collapse_watch import CollapseWatch
from launcher.supervisor.disk_space import DiskSpace
from launcher.supervisor.hang_detector import HangDetector
from launcher.supervisor.interruptions import Interruptions
from launcher.supervisor.listener import Listener
from launcher.supervisor.live_progress import LiveProgress
from launcher.supervisor.node import step_tasks
from launcher.supervisor.node.local_node import LocalNode
from launcher.supervisor.node.rank_monitor import outcome_on_disk
from launcher.supervisor.review import Reviewer
from launcher.supervisor.run_log import RunLog
from launcher.supervisor.scheduler import Interruption, Scheduler
from launcher.supervisor.sick_nodes import SickNodes
from launcher.supervisor.stall_watch import StallWatch
from launcher.supervisor.wakeup import Wakeup
from launcher.util.errors import GiveUp, UsageError
from launcher.util.terminal import say


def supervise(
    plan: Plan, scheduler: Scheduler, make_listener: Callable[[Plan], Listener], wakeup: Wakeup | None = None
) -> int:
    """Lead the run until it ends or is requeued. Returns the exit status, or `step_tasks.NEW_STEP`."""
    wakeup = wakeup or Wakeup()
    wakeup.listen(*scheduler.signals)
    code = 1
    with locked(plan.folder):
        log = RunLog(plan, make_listener(plan))
        try:
            ending = _lead(plan, scheduler, wakeup, log)
            code = ending.exit_code if isinstance(ending, Ended) else 0 if ending else step_tasks.NEW_STEP
        finally:
            log.ledger.release()
            log.listener.close()
            scheduler.close(code)
    return code


def _lead(plan: Plan, scheduler: Scheduler, wakeup: Wakeup, log: RunLog) -> Ended | Requeued | None:
    """Run the loop, and record how the run ended even if the launcher itself fails."""
    ending: Ended | Requeued | None = None
    supervisor = None
    try:
        supervisor = Supervisor(plan, scheduler, wakeup, log)
        with closing(supervisor.local_node):
            ending = supervisor.lead()
    except Exception as error:
        reason = f"the launcher itself failed: {log.own_error(error)}"
        if ending:  # the error came while tidying up
            log.note(reason, warning=True)
        ending = ending or Ended("failed", reason, 1)
    if os.path.exists(plan.folder.stop):
        _cancel_submitted_jobs(plan, log)
    if ending:
        log.write(ending)
    if supervisor:
        supervisor.space.flush_ledger()
        if isinstance(ending, Ended):
            with log.warn_on_error("releasing its checkpoints"):
                supervisor.checkpoints.other_runs.release()
                if ending.state == "succeeded":
                    supervisor.checkpoints.autosaves.remove_all()
    return ending


def _cancel_submitted_jobs(plan: Plan, log: RunLog) -> None:
    """Only now has the command ended, and can submit no more."""
    try:
        if job_ids := submitted_jobs.cancel(plan.folder):
            log.note(f"cancelled the jobs that the command had submitted: {', '.join(job_ids)}")
    except UsageError as error:
        log.note(str(error), warning=True)


class Supervisor:
    """Leads one run. A job has one leader, on its first node."""

    def __init__(self, plan: Plan, scheduler: Scheduler, wakeup: Wakeup, log: RunLog) -> None:
        self.plan, self.scheduler, self.log, self.run = plan, scheduler, log, log.run
        self.interruptions = interruptions = Interruptions(plan, scheduler, wakeup)
        self.checkpoints = checkpoints = Checkpoints(plan, log)
        self.space = DiskSpace(plan, log, checkpoints, interruptions)
        live_progress = LiveProgress(plan, log)
        collapse_watch = CollapseWatch(plan, log, checkpoints, self._decide)
        self.local_node = LocalNode(plan, 0, scheduler.host, wakeup, live_progress.echo)
        nodes = [self.local_node, *scheduler.followers(wakeup)]
        autosave_watch = AutosaveWatch(plan, log, checkpoints.autosaves, nodes)
        stall_watch = StallWatch(HangDetector(plan.hang), nodes, log)
        watches = collapse_watch, autosave_watch, stall_watch
        self.sick_nodes = SickNodes(plan, nodes, log)
        self.reviewer = Reviewer(
            plan, log, checkpoints, self.space, interruptions, live_progress, *watches, self.sick_nodes
        )
        self.runner = AttemptRunner(plan, nodes, interruptions, log, live_progress, checkpoints, *watches)

    def lead(self) -> Ended | Requeued | None:
        """Run attempts until the run ends or goes back to the queue. None: the next needs a new job step."""
        self._take_over()
        inherited = len(self.run.attempts)
        try:
            while True:
                last = self.run.last
                if last and last.diagnosis and not last.decision:
                    suspect = last.diagnosis.host if last.number > inherited else None
                    self.log.write(Decided(self._decide(self.run, suspect)))
                # A new launch overrules an earlier decision to stop.
                if last and last.launch == self.run.launch and (ended := self._ending(last)):
                    return ended
                # An earlier supervisor has already requeued or waited for the attempts that it ran.
                if last and last.number > inherited and (left := self._prepare(last)):
                    return left
                if interruption := self.interruptions.check():
                    return self._leave(interruption)
                if last and last.number > inherited and self._needs_new_step(last):
                    return None
                self._attempt(last)
        except GiveUp as reason:
            interruption = self.interruptions.check()
            return self._leave(interruption) if interruption else Ended("failed", str(reason), 1)

    def _needs_new_step(self, last: Attempt) -> bool:
        return self.scheduler.can_renew_step and step_tasks.are_spent(self.plan, last.diagnosis)

    def _take_over(self) -> None:
        """Record that we lead the run now, and close any attempt that an earlier supervisor left open."""
        for line in opening(self.plan):
            say(line)
        with suppress(OSError):  # the job may have been queued by an older release
            command.copy_probe(self.plan)
        with suppress(OSError):  # the command then finds the real sbatch
            submitted_jobs.prepare(self.plan.folder)
        last = self.run.last
        end = self.scheduler.last_end(self.run) if last and not last.finished else None
        hosts = [node.host for node in self.runner.nodes]
        self.log.write(Started(hosts, os.getpid(), psutil.Process().create_time(), self.scheduler.job_id))
        self.log.ledger.reserve()
        if last and end:
            self.reviewer.close(last.began, [outcome_on_disk(self.plan.folder.attempt(last.number))], end)

    def _attempt(self, last: Attempt | None) -> None:
        number = last.number + 1 if last else 1
        restart, code = Restart(None, False, [], []), None
        with self.log.warn_on_error("preparing the checkpoints"):
            restart = self.space.retry(lambda: self.checkpoints.prepare(number, last))
        with self.log.warn_on_error("looking at the code"):
            code = provenance.fingerprint(self.plan)
        env = trackers.environment(self.plan, self.run)
        began = Began(number, self.run.remedies, restart.checkpoint, restart.moved, code, *self._by_stage())
        began.command = zlib.crc32(ascii((self.plan.command, self.plan.vars, self.plan.env)).encode()) % 2**16
        began.guess, began.prefers_autosave = restart.guess, restart.prefers_autosave
        with self.log.warn_on_error("preparing the autosaves"), suppress(OSError):  # a full disk has none
            self.checkpoints.autosaves.write_orders(self.run, began, self.checkpoints.catalog)
        self.log.write(began)
        with free_port(hold=self.plan.torchrun is not None) as port:
            handed = restart.checkpoint if restart.handed else None
            spec = AttemptSpec(
                number, self.scheduler.master_addr, port, began.remedies, handed, env, restart.folders
            )
            if began.staged:
                spec.staged, spec.common = began.staged, began.remedies_in(0)
            outcomes, reason = self.runner.attempt(spec)
        self.reviewer.close(began, outcomes, reason)

    def _by_stage(self) -> tuple[dict[int, Remedies], Remedies]:
        """The remedies that hold for single stages, and those of `apply=` that hold for the other stages.

        Only the probe can confine a remedy to a stage. One that a recipe maps to a flag holds throughout.
        """
        stages = {stage: command.for_probe(self.plan, own) for stage, own in self.run.staged.items()}
        asked = staged(self.run.opened.remedies if self.run.opened else {})
        bound = {name for own in stages.values() for name in own}
        elsewhere = {name: value for name, value in asked.items() if name in bound}
        return {stage: own for stage, own in stages.items() if own}, elsewhere

    def _decide(self, run: Run, suspect: str | None = None) -> Decision:
        if run.last and run.last.guessed_wrong:
            return Decision("restart", "the guess at how it resumes was wrong", run.remedies)
        if run.last and run.last.is_refused:
            return Decision("restart", "it could not go on from the autosave", run.remedies)
        options = Options(
            attempts=self.plan.limits.attempts,
            scheduler=self.scheduler.can_requeue,
            excludable=lambda: suspect is not None and self.scheduler.can_exclude(suspect),
            obstacle=self._obstacle,
        )
        return decide(self.plan.policy, run.failures(), options)

    def _obstacle(self, remedies: Remedies) -> str | None:
        """Why these remedies cannot be applied, if they cannot."""
        memory = remedies.get("more_memory")
        if (
            memory
            and memory != self.run.remedies.get("more_memory")
            and not self.scheduler.can_grow(float(memory))
        ):
            return "the job may not have that much memory"
        return switches.obstacle(self.plan, remedies)

    def _ending(self, last: Attempt) -> Ended | None:
        """The end of the run, if its last attempt finished or the policy has decided to stop."""
        if last.diagnosis is None:
            is_watched = last.finished and last.finished.watched
            how = ", with doubts" if self.run.doubts else "" if is_watched else ", unverified"
            return Ended("succeeded", f"it finished{how}", 0)
        if last.decision is None or last.decision.action != "stop":
            return None
        if last.diagnosis.cls == "cancelled":
            outside = Interruption("cancelled", signal.SIGTERM, summary=last.diagnosis.summary)
            return _cancelled(self.interruptions.check() or outside)
        return Ended("failed", last.decision.reason, 1)

    def _prepare(self, last: Attempt) -> Ended | Requeued | None:
        """Carry out what a decision asks for before the next attempt."""
        assert last.decision and last.diagnosis
        if last.decision.action in ("requeue", "exclude_node"):
            return self._leave(self.interruptions.check(), last.decision.exclude)
        if last.decision.action == "wait_for_space":
            self.space.wait(last.diagnosis.path)
        self.interruptions.pause(last.decision.delay)
        unfit = ""
        with self.log.warn_on_error("checking the nodes"):
            unfit = ",".join(self.sick_nodes.unfit())
        # Where there is no other node, it does what a retry loop would do.
        if unfit and self.scheduler.can_exclude(unfit):
            return self._leave(self.interruptions.check(), unfit)
        return None

    def _leave(self, interruption: Interruption | None, exclude: str | None = None) -> Ended | Requeued:
        """Requeue the job, or end the run if it was cancelled."""
        if interruption and interruption.cls == "cancelled":
            return _cancelled(interruption)
        refusal = self.scheduler.requeue(exclude, float(self.run.remedies.get("more_memory", 1.0)))
        if refusal is None:
            return Requeued(exclude.split(",") if exclude else [])
        if (interruption := self.interruptions.check()) and interruption.cls == "cancelled":
            return _cancelled(interruption)
        return Ended("failed", f"the job cannot be requeued: {refusal}", 1)


def _cancelled(interruption: Interruption) -> Ended:
    return Ended("cancelled", interruption.diagnosis().summary, 128 + interruption.signal)
