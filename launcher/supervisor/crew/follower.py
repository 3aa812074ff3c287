"""The follower's side: carry out the leader's orders on this machine, and decide nothing."""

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
)
from launcher.supervisor.messages import Node

PULSE = 0.2  # seconds; the end of the command and the leader's orders ring the bell and do not wait for it


def follow(link: Link, node: Node, bell: Bell) -> bool:
    """True when dismissed, false when the leader is gone. The caller ends what still runs."""
    inbox: SimpleQueue[Message | None] = SimpleQueue()

    def deliver(message: Message | None) -> None:
        inbox.put(message)
        bell.ring()

    link.listen(deliver)
    running = False
    while True:
        bell.wait(PULSE)
        while not inbox.empty():
            match inbox.get():
                case Start(orders):
                    node.start(orders)
                    running = True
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
        if pulse:
            link.send(Pulsed(pulse))
