"""The follower's side: carry out the leader's orders on this machine, and decide nothing."""

import time
from queue import SimpleQueue

from launcher.supervisor.multinode.link import Link
from launcher.supervisor.multinode.protocol import (
    Dismiss,
    Dump,
    Dumped,
    End,
    Ended,
    Message,
    Polled,
    Signal,
    Start,
    gist,
)
from launcher.supervisor.node.interface import Node, NodeState
from launcher.supervisor.wakeup import Wakeup

POLL_INTERVAL = (
    0.5  # seconds; the end of the command and the leader's orders ring the bell and do not wait for it
)
ROUTINE = 0.9  # seconds between pulses with no news in them, of which the leader gets one from every node


def follow(link: Link, node: Node, wakeup: Wakeup) -> bool:
    """True when dismissed, false when the leader is gone. The caller ends what still runs."""
    inbox: SimpleQueue[Message | None] = SimpleQueue()

    def deliver(message: Message | None) -> None:
        inbox.put(message)
        wakeup.set()

    link.listen(deliver)
    running = False
    told, due = gist(NodeState()), 0.0
    while True:
        wakeup.wait(POLL_INTERVAL)
        while not inbox.empty():
            match inbox.get():
                case Start(spec):
                    node.start(spec)
                    running, due = True, 0.0
                case Signal(number):
                    node.signal(number)
                case Dump():
                    node.dump()
                    link.send(Dumped(node.stacks()))
                case End():
                    node.end()
                    link.send(Ended(node.outcome()))
                    running = False
                case Dismiss():
                    return True
                case None:
                    return False
        state = node.poll() if running else None
        # Signals go first: the leader must hear of a preemption before it hears of the deaths it caused.
        while wakeup.signals:
            link.send(Signal(wakeup.signals.pop(0)))
        if state and (gist(state) != told or time.monotonic() >= due):
            link.send(Polled(state))
            told, due = gist(state), time.monotonic() + ROUTINE
