"""The follower's side: carry out the leader's orders on this machine, and decide nothing."""

import time
from queue import SimpleQueue

from launcher.supervisor.bell import Bell
from launcher.supervisor.crew.link import Link
from launcher.supervisor.crew.protocol import (
    Dismiss,
    Dump,
    Dumped,
    End,
    Ended,
    Message,
    Pulsed,
    Signal,
    Start,
    gist,
)
from launcher.supervisor.messages import Node, Pulse

PULSE = 0.5  # seconds; the end of the command and the leader's orders ring the bell and do not wait for it
ROUTINE = 0.9  # seconds between pulses with no news in them, of which the leader gets one from every node


def follow(link: Link, node: Node, bell: Bell) -> bool:
    """True when dismissed, false when the leader is gone. The caller ends what still runs."""
    inbox: SimpleQueue[Message | None] = SimpleQueue()

    def deliver(message: Message | None) -> None:
        inbox.put(message)
        bell.ring()

    link.listen(deliver)
    running = False
    told, due = gist(Pulse()), 0.0
    while True:
        bell.wait(PULSE)
        while not inbox.empty():
            match inbox.get():
                case Start(orders):
                    node.start(orders)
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
        pulse = node.pulse() if running else None
        # Signals go first: the leader must hear of a preemption before it hears of the deaths it caused.
        while bell.signals:
            link.send(Signal(bell.signals.pop(0)))
        if pulse and (gist(pulse) != told or time.monotonic() >= due):
            link.send(Pulsed(pulse))
            told, due = gist(pulse), time.monotonic() + ROUTINE
