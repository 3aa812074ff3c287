"""Runs one attempt on all nodes, from its start until the last of its processes is gone."""

import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from launcher.command.attempt_spec import AttemptSpec
from launcher.diagnosis.advice import advice
from launcher.diagnosis.result import Diagnosis
from launcher.policy.verdict import overwriting
from launcher.run import quota
from launcher.run.plan import Plan
from launcher.supervisor import cross_rank, separate_trainings
from launcher.supervisor.autosave_watch import AutosaveWatch
from launcher.supervisor.checkpoints import Checkpoints
from launcher.supervisor.collapse_watch import CollapseWatch
from launcher.supervisor.interruptions import Interruptions
from launcher.supervisor.live_progress import LiveProgress
from launcher.supervisor.node.interface import Node, NodeState, Outcome
from launcher.supervisor.run_log import RunLog
from launcher.supervisor.scheduler import Interruption
from launcher.supervisor.stall_watch import StallWatch
from launcher.supervisor.stragglers import Stragglers

POLL_INTERVAL = 0.5  # seconds
SETTLE = 0.5  # seconds for the other nodes to report a failure of their own, which may be the cause
LAST_SAVE_STEPS, LAST_SAVE_MARGIN = 4, 3.0  # steps, and further seconds, in which the ranks must get to it
HOUSEKEEPING = 30.0  # seconds between checks of the logs' size


@dataclass
class AttemptRunner:
    """Starts an attempt on every node, and polls the nodes until it ends or has to be ended."""

    plan: Plan
    nodes: list[Node]
    interruptions: Interruptions
    log: RunLog
    live_progress: LiveProgress
    checkpoints: Checkpoints
    collapse_watch: CollapseWatch
    autosave_watch: AutosaveWatch
    stall_watch: StallWatch
    _last_housekeeping: float = field(default_factory=time.monotonic)
    _last_together: float = 0.0  # when the nodes were last not seen to train apart

    def attempt(self, spec: AttemptSpec) -> tuple[list[Outcome], Diagnosis | None]:
        """Each node's outcome, and the reason if it was the supervisor that ended the attempt."""
        for node in self.nodes:
            node.start(spec)
        try:
            reason = self._watch(spec.number)
        finally:
            for node in self.nodes:
                node.end()
        return [node.outcome() for node in self.nodes], reason

    def _watch(self, number: int) -> Diagnosis | None:
        self.stall_watch.begin(number)
        self._last_together = time.monotonic()
        self.autosave_watch.begin()
        stragglers, hosts = Stragglers(), [node.host for node in self.nodes]
        while True:
            states, now = self._poll(), time.monotonic()
            with self.log.warn_on_error("showing the progress"):
                self.live_progress.publish(number, states[0])
                for delay in filter(None, (state.awaits_server for state in states)):
                    self.log.note(f"attempt {number} {delay}")
                if slow := stragglers.look(hosts, states):
                    self.log.note(slow, warning=True)
            with self.log.warn_on_error("following the autosaves"):
                self.autosave_watch.look(states)
            if all(state.exit_code is not None for state in states):
                return None
            if interruption := self.interruptions.check():
                return self._stop_gracefully(interruption)
            if lost := [node.host for node, state in zip(self.nodes, states, strict=True) if state.lost]:
                summary = f"{lost[0]} does not answer."
                return Diagnosis("node_failure", summary, host=lost[0], advice=advice("node_failure"))
            if any(state.failing for state in states):
                self._wait(SETTLE, self.plan.grace)
                return None
            if reason := self._reason_to_stop(states):
                return reason
            if now - self._last_housekeeping > HOUSEKEEPING:
                self._last_housekeeping = now
                with self.log.warn_on_error("cutting the logs"):
                    quota.enforce(self.plan, number)
                self.log.ledger.flush()
            self.interruptions.wakeup.wait(POLL_INTERVAL)

    def _poll(self) -> list[NodeState]:
        return [node.poll() for node in self.nodes]

    def _reason_to_stop(self, states: list[NodeState]) -> Diagnosis | None:
        """Why to end an attempt whose ranks have not failed: a hang or a wrong start, for instance."""
        with self.log.warn_on_error("watching for a hang"):
            if hang := self.stall_watch.look(states):
                return hang
        apart = None
        with self.log.warn_on_error("comparing the nodes"):
            apart = separate_trainings.refusal(
                self.plan, [each for state in states for each in state.trainers]
            )
            if apart is None:
                self._last_together = time.monotonic()
            elif time.monotonic() - self._last_together > separate_trainings.PATIENCE:
                return apart
        with self.log.warn_on_error("following the checkpoints"):
            file = cross_rank.shared_file([event for state in states for event in state.lone_saves])
            if file and file.weights_differ:
                return apart or overwriting(file)
            if wrong_start := self.checkpoints.watch(sum(state.checkpoint_events for state in states)):
                return wrong_start
        with self.log.warn_on_error("reading the loss curve"):
            return self.collapse_watch.look()
        return None

    def _stop_gracefully(self, interruption: Interruption) -> Diagnosis:
        """Autosave, then ask the trainer to save and end. Ctrl-C reaches it as Ctrl-C."""
        number, start = signal.Signals[self.plan.stop_signal], time.monotonic()
        with self.log.warn_on_error("asking for a last autosave"):
            # The other half of the time is the script's.
            self._autosave_last(self.plan.grace if interruption.grace is None else interruption.grace / 2)
        for node in self.nodes:
            node.signal(signal.SIGINT if interruption.signal == signal.SIGINT else number)
        self.autosave_watch.release()
        left = (
            self.plan.grace if interruption.grace is None else start + interruption.grace - time.monotonic()
        )
        self._wait(min(self.plan.grace, left), left)
        return (self.interruptions.check() or interruption).diagnosis()  # `scancel` may have come since

    def _autosave_last(self, seconds: float) -> None:
        """Wait for an autosave for at most this long, and not long if no step comes, as in an evaluation."""
        watch, start = self.autosave_watch, time.monotonic()
        watch.ask_for_last(self._poll())
        patience = LAST_SAVE_MARGIN + LAST_SAVE_STEPS * watch.step_time
        moved, steps = start, None
        while watch.schedule.is_waiting and not self.interruptions.ctrl_c_twice():
            self.interruptions.wakeup.wait(0.02)
            states, now = self._poll(), time.monotonic()
            watch.look(states)
            ranks = [rank for state in states for rank in state.ranks]
            if any(rank.saving for rank in ranks) or steps != (steps := [rank.step for rank in ranks]):
                moved = now
            is_over = any(state.exit_code is not None or state.lost or state.failing for state in states)
            if is_over or now - start > seconds or now - moved > patience:
                return

    def _wait(self, seconds: float, for_saves: float) -> None:
        """Wait until the commands have ended, the time is up, or the user presses Ctrl-C twice.

        While a rank is saving, the time allowed is at least `for_saves`.
        """
        start = time.monotonic()
        while not self.interruptions.ctrl_c_twice():
            running = [state for state in self._poll() if state.exit_code is None and not state.lost]
            saving = any(rank.saving for state in running for rank in state.ranks)
            if not running or time.monotonic() - start > (max(seconds, for_saves) if saving else seconds):
                return
            self.interruptions.wakeup.wait(0.05)


@contextmanager
def free_port(hold: bool) -> Iterator[int]:
    """A port for the rendezvous. While we hold it no other job gets it, yet torch can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port = holder.getsockname()[1]
        if not hold:
            holder.close()
        yield port
