"""The leader's side: another machine's supervisor, as a `Node`."""

import threading
import time
from collections.abc import Callable, Iterable

from launcher.checkpoints.autosaves import Request
from launcher.command.attempt_spec import AttemptSpec
from launcher.supervisor.multinode.link import Link
from launcher.supervisor.multinode.protocol import (
    AskPositions,
    Autosave,
    Checked,
    CheckHealth,
    Dismiss,
    End,
    Ended,
    Message,
    Polled,
    Signal,
    Start,
    urgent_part,
)
from launcher.supervisor.node.interface import Check, Health, NodeState, Outcome
from launcher.supervisor.wakeup import Wakeup

REPLY_TIMEOUT = 180.0  # seconds; a node whose ranks cannot be killed in that time is as good as lost
EXIT_TIMEOUT = 10.0


class RemoteNode:
    """Forwards calls to a follower, and keeps the latest state that it has sent."""

    def __init__(self, host: str, link: Link | None, wakeup: Wakeup) -> None:
        self.host = host
        self._link = link
        self._wakeup = wakeup
        self._changed = threading.Condition()
        self._lost = link is None
        self._state = NodeState()
        self._outcome: Outcome | None = Outcome()
        self._health: Health | None = None
        self._ending = True
        self._asked = 0.0
        if link:
            link.listen(self._receive)

    def start(self, spec: AttemptSpec) -> None:
        # The previous outcome was the follower's last message on that attempt: no stale state follows.
        self._state, self._outcome, self._ending = NodeState(), None, False
        self._send(Start(spec))

    def poll(self) -> NodeState:
        return NodeState(lost=True) if self._lost else self._state

    def signal(self, number: int) -> None:
        self._send(Signal(number))

    def request_autosave(self, request: Request) -> None:
        self._send(Autosave(request))

    def ask_positions(self, request: int, is_urgent: bool) -> None:
        self._send(AskPositions(request, is_urgent))

    def end(self) -> None:
        if not self._ending:
            self._ending = True
            self._send(End())

    def outcome(self) -> Outcome:
        self.end()
        self._wait(lambda: self._outcome is not None, REPLY_TIMEOUT)
        return self._outcome or Outcome()

    def check_health(self, check: Check) -> None:
        self._health = None
        self._send(CheckHealth(check))

    def health(self) -> Health:
        self._wait(lambda: self._health is not None or bool(self._wakeup.signals), REPLY_TIMEOUT)
        return self._health or Health()

    def dismiss(self) -> None:
        self._send(Dismiss())

    def wait_for_exit(self) -> None:
        self._wait(lambda: False, EXIT_TIMEOUT)

    def _send(self, message: Message) -> None:
        self._asked = time.monotonic()
        if self._link and not self._lost:
            self._link.send(message)

    def _wait(self, answered: Callable[[], bool], seconds: float) -> None:
        """Wait for a reply. Time counts from the request, so many silent nodes cost no more than one."""
        with self._changed:
            left = self._asked + seconds - time.monotonic()
            if not self._changed.wait_for(lambda: self._lost or answered(), left) and self._link:
                self._lost = True
                self._link.close()

    def _receive(self, message: Message | None) -> None:
        with self._changed:
            match message:
                case Polled(state):
                    before, self._state = self._state, state
                    if urgent_part(state) == urgent_part(before):
                        return
                case Ended(outcome):
                    self._outcome = outcome
                case Checked(health):
                    self._health = health
                case Signal(number):
                    self._wakeup.signals.append(number)
                case None:
                    self._lost = True
            self._changed.notify_all()
        self._wakeup.set()


def connect_all(hosts: list[str], links: Iterable[Link], wakeup: Wakeup) -> list[RemoteNode]:
    """A node for each of the followers' hosts, in order. One whose link never comes is lost."""
    came = {link.peer: RemoteNode(hosts[link.peer - 1], link, wakeup) for link in links}
    return [came.get(node) or RemoteNode(host, None, wakeup) for node, host in enumerate(hosts, 1)]


def dismiss(followers: list[RemoteNode]) -> None:
    for remote in followers:
        remote.dismiss()
    for remote in followers:
        remote.wait_for_exit()
