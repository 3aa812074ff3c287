"""The follower's side: carry out the leader's requests on this machine, and decide nothing."""

import time
from queue import SimpleQueue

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
from launcher.supervisor.node.interface import Node, NodeState
from launcher.supervisor.wakeup import Wakeup

POLL_INTERVAL = 0.5  # seconds; the command's end and the leader's messages wake the loop sooner
ROUTINE = 0.9  # seconds between reports with nothing urgent in them, as the leader gets every node's


def follow(link: Link, node: Node, wakeup: Wakeup) -> bool:
    """Serve the leader. True when dismissed, false when the leader is gone. The caller ends what runs."""
    inbox: SimpleQueue[Message | None] = SimpleQueue()

    def deliver(message: Message | None) -> None:
        inbox.put(message)
        wakeup.set()

    link.listen(deliver)
    running = False
    told, due = urgent_part(NodeState()), 0.0
    while True:
        wakeup.wait(POLL_INTERVAL)
        while not inbox.empty():
            match inbox.get():
                case Start(spec):
                    node.start(spec)
                    running, due = True, 0.0
                case Signal(number):
                    node.signal(number)
                case Autosave(request):
                    node.request_autosave(request)
                case AskPositions(number, is_urgent):
                    node.ask_positions(number, is_urgent)
                case End():
                    node.end()
                    link.send(Ended(node.outcome()))
                    running = False
                case CheckHealth(check):
                    node.check_health(check)
                    link.send(Checked(node.health()))
                case Dismiss():
                    return True
                case None:
                    return False
        state = node.poll() if running else None
        # Signals go first: the leader must hear of a preemption before it hears of the deaths it caused.
        while wakeup.signals:
            link.send(Signal(wakeup.signals.pop(0)))
        if state and (urgent_part(state) != told or time.monotonic() >= due):
            link.send(Polled(state))
            told, due = urgent_part(state), time.monotonic() + ROUTINE
