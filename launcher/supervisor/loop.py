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
from launcher.ledger.run import Attempt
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
from launcher.supervisor.checkpoints import Checkpoints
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
        supervisor = Supervisor(plan, site, bell)
        try:
            with closing(supervisor.station):
                ending = supervisor.lead()
            code = ending.exit_code if isinstance(ending, Ended) else 0
            supervisor.journal.write(ending)
            supervisor.space.settle_ledger()
            if isinstance(ending, Ended):
                supervisor.checkpoints.neighbours.release()
        finally:
            supervisor.journal.ledger.release()
            supervisor.journal.audience.close()
            site.close(code)
    return code


class Supervisor:
    def __init__(self, plan: Plan, site: Site, bell: Bell) -> None:
        self.plan, self.site = plan, site
        self.journal = Journal(plan)
        self.run = self.journal.run
        self.alarm = Alarm(plan, site, bell)
        self.checkpoints = Checkpoints(plan, self.journal)
        self.space = Space(plan, self.journal, self.checkpoints, self.alarm)
        self.reviewer = Reviewer(plan, self.journal, self.checkpoints, self.space, self.alarm)
        bulletin = Bulletin(plan, self.journal)
        self.station = Station(plan, 0, site.host, bell, bulletin.echo)
        nodes = [self.station, *site.followers(bell)]
        self.team = Team(
            plan, nodes, self.alarm, self.journal, bulletin, Watchdog(plan.hang), self.checkpoints
        )

    def lead(self) -> Ended | Requeued:
        self._take_over()
        inherited = len(self.run.attempts)
        try:
            while True:
                last = self.run.last
                if last and last.diagnosis and not last.decision:
                    self.journal.write(
                        Decided(self._decide(last.diagnosis.host if last.number > inherited else None))
                    )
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
        restart = self.space.persist(lambda: self.checkpoints.prepare(number, last))
        env = trackers.environment(self.plan, self.run)
        code = provenance.fingerprint(self.plan)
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

    def _decide(self, suspect: str | None) -> Decision:
        options = Options(
            attempts=self.plan.limits.attempts,
            scheduler=self.site.can_requeue,
            excludable=lambda: suspect is not None and self.site.can_exclude(suspect),
            obstacle=self._obstacle,
        )
        return decide(self.plan.policy, self.run.failures(), options)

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
            watched = last.finished and last.finished.watched
            return Ended("succeeded", "it finished" if watched else "it finished, unverified", 0)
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
