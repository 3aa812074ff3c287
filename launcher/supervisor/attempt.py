"""One attempt on all nodes, from its start to the last of its processes."""

import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from launcher.diagnosis.live import advice, blame
from launcher.diagnosis.model import CLASSES, Diagnosis
from launcher.plan import Plan
from launcher.policy.verdict import overwriting
from launcher.supervisor import quota, replicas
from launcher.supervisor.alarm import Alarm
from launcher.supervisor.bulletin import Bulletin
from launcher.supervisor.checkpoints import Checkpoints
from launcher.supervisor.collapse_watch import CollapseWatch
from launcher.supervisor.journal import Journal
from launcher.supervisor.messages import Node, Orders, Outcome, Pulse
from launcher.supervisor.site import Interruption
from launcher.supervisor.watchdog import Watchdog

PULSE = 0.5
SETTLE = 0.5  # seconds for the other nodes to report a failure of their own, which may be the cause
CHORES = 30.0


@dataclass
class Team:
    plan: Plan
    nodes: list[Node]
    alarm: Alarm
    journal: Journal
    bulletin: Bulletin
    watchdog: Watchdog
    checkpoints: Checkpoints
    collapse_watch: CollapseWatch
    _chores: float = field(default_factory=time.monotonic)

    def attempt(self, orders: Orders) -> tuple[list[Outcome], Diagnosis | None]:
        """Each node's outcome, and the reason if it was the supervisor that ended the attempt."""
        for node in self.nodes:
            node.start(orders)
        try:
            reason = self._watch(orders.number)
        finally:
            for node in self.nodes:
                node.end()
        return [node.outcome() for node in self.nodes], reason

    def _watch(self, number: int) -> Diagnosis | None:
        self.watchdog.reset(time.monotonic())
        next_look = 0.0
        while True:
            pulses, now = self._pulses(), time.monotonic()
            with self.journal.contained("showing the progress"):
                self.bulletin.publish(number, pulses[0])
            if all(pulse.exit_code is not None for pulse in pulses):
                return None
            if interruption := self.alarm.interruption():
                return self._wind_down(interruption)
            if lost := [node.host for node, pulse in zip(self.nodes, pulses, strict=True) if pulse.lost]:
                summary = f"{lost[0]} does not answer."
                return Diagnosis("node_failure", summary, host=lost[0], advice=advice("node_failure"))
            if any(pulse.failing for pulse in pulses):
                self._wait(SETTLE, self.plan.grace)
                return None
            if objection := self._objection(pulses):
                return objection

            self.watchdog.observe(now, pulses)
            if self.watchdog.worried:
                step = max(rank.step for pulse in pulses for rank in pulse.ranks)
                self.journal.note(f"attempt {number} has made no progress for a while, at step {step}", True)
            if self.watchdog.overdue and now > next_look:
                if hang := self._hang():
                    return hang
                next_look = now + CHORES
            if now - self._chores > CHORES:
                self._chores = now
                with self.journal.contained("cutting the logs"):
                    quota.enforce(self.plan, number)
                self.journal.ledger.flush()
            self.alarm.bell.wait(PULSE)

    def _pulses(self) -> list[Pulse]:
        return [node.pulse() for node in self.nodes]

    def _objection(self, pulses: list[Pulse]) -> Diagnosis | None:
        """A reason to end an attempt that is running well, as far as the ranks can tell."""
        with self.journal.contained("following the checkpoints"):
            file = replicas.shared_file([event for pulse in pulses for event in pulse.lone_saves])
            if file and file.weights_differ:
                return overwriting(file)
            if wrong_start := self.checkpoints.watch(sum(pulse.news for pulse in pulses)):
                return wrong_start
        with self.journal.contained("reading the loss curve"):
            return self.collapse_watch.look()
        return None

    def _hang(self) -> Diagnosis | None:
        for node in self.nodes:
            node.dump()
        stacks = [node.stacks() for node in self.nodes]
        hang = Diagnosis("hang", "No rank makes progress.", advice=advice("hang"))
        with self.journal.contained("reading the stacks"):
            hang = blame({rank: stack for some in stacks for rank, stack in some.items()})
        self.watchdog.observe(time.monotonic(), self._pulses())
        if not (self.watchdog.overdue and self.watchdog.confirms(hang.rank)):
            return None
        hang.host = next(
            (n.host for n, some in zip(self.nodes, stacks, strict=True) if hang.rank in some), None
        )
        return hang

    def _wind_down(self, interruption: Interruption) -> Diagnosis:
        """Ask the trainer to save and end. Ctrl-C reaches it as Ctrl-C."""
        number = signal.Signals[self.plan.stop_signal]
        for node in self.nodes:
            node.signal(signal.SIGINT if interruption.signal == signal.SIGINT else number)
        grace = self.plan.grace if interruption.grace is None else min(self.plan.grace, interruption.grace)
        self._wait(grace, self.plan.grace if interruption.grace is None else interruption.grace)
        return interrupted(self.alarm.interruption() or interruption)  # `scancel` may have come since

    def _wait(self, seconds: float, for_saves: float) -> None:
        """Until the commands have ended, the time is up, or the user presses Ctrl-C twice."""
        start = time.monotonic()
        while not self.alarm.insisted():
            running = [pulse for pulse in self._pulses() if pulse.exit_code is None and not pulse.lost]
            saving = any(rank.saving for pulse in running for rank in pulse.ranks)
            if not running or time.monotonic() - start > (max(seconds, for_saves) if saving else seconds):
                return
            self.alarm.bell.wait(0.05)


def interrupted(interruption: Interruption) -> Diagnosis:
    summary = (
        interruption.summary or f"{CLASSES[interruption.cls]} ({signal.Signals(interruption.signal).name})"
    )
    return Diagnosis(interruption.cls, summary, host=interruption.host, advice=advice(interruption.cls))


@contextmanager
def free_port(hold: bool) -> Iterator[int]:
    """While it is held the kernel gives the port to no other job, yet torch's store can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port = holder.getsockname()[1]
        if not hold:
            holder.close()
        yield port
