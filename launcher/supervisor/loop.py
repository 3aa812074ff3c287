"""The attempt loop. Each turn asks the ledger what is due, so it can begin anywhere after a crash."""

import os
import signal
from contextlib import closing, suppress

import psutil

from launcher import provenance
from launcher.config import command, switches
from launcher.errors import GiveUp
from launcher.ledger.lock import locked
from launcher.ledger.records import Began, Decided, Ended, Requeued, Started
from launcher.ledger.run import Attempt, Run
from launcher.plan import Plan
from launcher.policy.decide import decide
from launcher.policy.ladder import Options
from launcher.policy.model import Decision
from launcher.remedies import Remedies, staged
from launcher.report.terminal import say
from launcher.supervisor import trackers
from launcher.supervisor.alarm import Alarm
from launcher.supervisor.attempt import Team, free_port, interrupted
from launcher.supervisor.bell import Bell
from launcher.supervisor.bulletin import Bulletin
from launcher.supervisor.checkpoints import Checkpoints, Restart
from launcher.supervisor.collapse_watch import CollapseWatch
from launcher.supervisor.journal import Journal, banner
from launcher.supervisor.messages import Orders
from launcher.supervisor.review import Reviewer, remains
from launcher.supervisor.site import Interruption, Site
from launcher.supervisor.space import Space
from launcher.supervisor.station import Station
from launcher.supervisor.watchdog import Watchdog


def supervise(plan: Plan, site: Site, bell: Bell | None = None) -> int:
    """Lead the run until it ends or is requeued. Returns the exit status."""
    bell = bell or Bell()
    bell.listen(*site.signals)
    code = 1
    with locked(plan.folder):
        journal = Journal(plan)
        try:
            ending = _lead(plan, site, bell, journal)
            code = ending.exit_code if isinstance(ending, Ended) else 0
        finally:
            journal.ledger.release()
            journal.audience.close()
            site.close(code)
    return code


def _lead(plan: Plan, site: Site, bell: Bell, journal: Journal) -> Ended | Requeued:
    """Whatever goes wrong in here, the run ends on record."""
    ending: Ended | Requeued | None = None
    supervisor = None
    try:
        supervisor = Supervisor(plan, site, bell, journal)
        with closing(supervisor.station):
            ending = supervisor.lead()
    except Exception as error:
        reason = f"the launcher itself failed: {journal.own_error(error)}"
        if ending:  # in tidying up
            journal.note(reason, warning=True)
        ending = ending or Ended("failed", reason, 1)
    journal.write(ending)
    if supervisor:
        supervisor.space.settle_ledger()
        if isinstance(ending, Ended):
            with journal.contained("releasing its checkpoints"):
                supervisor.checkpoints.neighbours.release()
    return ending


class Supervisor:
    def __init__(self, plan: Plan, site: Site, bell: Bell, journal: Journal) -> None:
        self.plan, self.site, self.journal, self.run = plan, site, journal, journal.run
        self.alarm = alarm = Alarm(plan, site, bell)
        self.checkpoints = checkpoints = Checkpoints(plan, journal)
        self.space = Space(plan, journal, checkpoints, alarm)
        bulletin = Bulletin(plan, journal)
        collapse_watch = CollapseWatch(plan, journal, checkpoints, self._decide)
        self.reviewer = Reviewer(plan, journal, checkpoints, self.space, alarm, bulletin, collapse_watch)
        self.station = Station(plan, 0, site.host, bell, bulletin.echo)
        nodes = [self.station, *site.followers(bell)]
        self.team = Team(
            plan, nodes, alarm, journal, bulletin, Watchdog(plan.hang), checkpoints, collapse_watch
        )

    def lead(self) -> Ended | Requeued:
        self._take_over()
        inherited = len(self.run.attempts)
        try:
            while True:
                last = self.run.last
                if last and last.diagnosis and not last.decision:
                    suspect = last.diagnosis.host if last.number > inherited else None
                    self.journal.write(Decided(self._decide(self.run, suspect)))
                # The user has overruled what an earlier launch decided, and an earlier job has had its wait.
                if last and last.launch == self.run.launch and (ended := self._ending(last)):
                    return ended
                if last and last.number > inherited and (left := self._prepare(last)):
                    return left
                if interruption := self.alarm.interruption():
                    return self._leave(interruption)
                self._attempt(last)
        except GiveUp as reason:
            interruption = self.alarm.interruption()
            return self._leave(interruption) if interruption else Ended("failed", str(reason), 1)

    def _take_over(self) -> None:
        for line in banner(self.plan):
            say(line)
        with suppress(OSError):  # the job may have been queued by an older release
            command.stage(self.plan)
        last = self.run.last
        end = self.site.last_end(self.run) if last and not last.finished else None
        hosts = [node.host for node in self.team.nodes]
        self.journal.write(Started(hosts, os.getpid(), psutil.Process().create_time(), self.site.job_id))
        self.journal.ledger.reserve()
        if last and end:
            self.reviewer.close(last.began, [remains(self.plan.folder.attempt(last.number))], end)

    def _attempt(self, last: Attempt | None) -> None:
        number = last.number + 1 if last else 1
        restart, code = Restart(None, False, [], []), None
        with self.journal.contained("preparing the checkpoints"):
            restart = self.space.persist(lambda: self.checkpoints.prepare(number, last))
        with self.journal.contained("looking at the code"):
            code = provenance.fingerprint(self.plan)
        env = trackers.environment(self.plan, self.run)
        began = Began(number, self.run.remedies, restart.checkpoint, restart.moved, code, *self._by_stage())
        self.journal.write(began)
        with free_port(hold=self.plan.torchrun is not None) as port:
            handed = restart.checkpoint if restart.handed else None
            orders = Orders(number, self.site.master_addr, port, began.remedies, handed, env, restart.folders)
            if began.staged:
                orders.staged, orders.common = began.staged, began.remedies_in(0)
            outcomes, reason = self.team.attempt(orders)
        self.reviewer.close(began, outcomes, reason)

    def _by_stage(self) -> tuple[dict[int, Remedies], Remedies]:
        """What a recipe turns into a flag holds for the whole command."""
        stages = {stage: command.for_probe(self.plan, own) for stage, own in self.run.staged.items()}
        asked = staged(self.run.opened.remedies if self.run.opened else {})
        bound = {name for own in stages.values() for name in own}
        return {stage: own for stage, own in stages.items() if own}, {
            n: v for n, v in asked.items() if n in bound
        }

    def _decide(self, run: Run, suspect: str | None = None) -> Decision:
        options = Options(
            attempts=self.plan.limits.attempts,
            scheduler=self.site.can_requeue,
            excludable=lambda: suspect is not None and self.site.can_exclude(suspect),
            obstacle=self._obstacle,
        )
        return decide(self.plan.policy, run.failures(), options)

    def _obstacle(self, remedies: Remedies) -> str | None:
        memory = remedies.get("more_memory")
        if (
            memory
            and memory != self.run.remedies.get("more_memory")
            and not self.site.can_grow(float(memory))
        ):
            return "the job may not have that much memory"
        return switches.obstacle(self.plan, remedies)

    def _ending(self, last: Attempt) -> Ended | None:
        if last.diagnosis is None:
            is_watched = last.finished and last.finished.watched
            how = ", with doubts" if self.run.doubts else "" if is_watched else ", unverified"
            return Ended("succeeded", f"it finished{how}", 0)
        if last.decision is None or last.decision.action != "stop":
            return None
        if last.diagnosis.cls == "cancelled":
            outside = Interruption("cancelled", signal.SIGTERM, summary=last.diagnosis.summary)
            return _cancelled(self.alarm.interruption() or outside)
        return Ended("failed", last.decision.reason, 1)

    def _prepare(self, last: Attempt) -> Ended | Requeued | None:
        """Carry out what a decision asks for before the next attempt."""
        assert last.decision and last.diagnosis
        if last.decision.action in ("requeue", "exclude_node"):
            return self._leave(self.alarm.interruption(), last.decision.exclude)
        if last.decision.action == "wait_for_space":
            self.space.wait(last.diagnosis.path)
        self.alarm.pause(last.decision.delay)
        return None

    def _leave(self, interruption: Interruption | None, exclude: str | None = None) -> Ended | Requeued:
        """Back to the queue, unless the run is cancelled."""
        if interruption and interruption.cls == "cancelled":
            return _cancelled(interruption)
        refusal = self.site.requeue(exclude, float(self.run.remedies.get("more_memory", 1.0)))
        if refusal is None:
            return Requeued([exclude] if exclude else [])
        if (interruption := self.alarm.interruption()) and interruption.cls == "cancelled":
            return _cancelled(interruption)
        return Ended("failed", f"the job cannot be requeued: {refusal}", 1)


def _cancelled(interruption: Interruption) -> Ended:
    return Ended("cancelled", interrupted(interruption).summary, 128 + interruption.signal)
