"""Takes torchrun's messages and repeated tracebacks out of a node's output, and leaves the rest in order."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from launcher.shared.events import ExceptionRaised
from launcher.supervisor.echo import blocks
from launcher.supervisor.echo.printouts import Printout

PATIENCE = 1.0  # seconds for a traceback to be complete, and to turn out to be the end of its rank
MOST_WAITING = 8 << 20  # bytes


@dataclass
class Chunk:
    """What was read from one log at one time."""

    rank: int | None  # None: the log is the node's, where torchrun writes
    kind: str
    data: bytes
    time: float


@dataclass
class OutputFilter:
    """A queue of chunks. While it is unclear what the first one holds, all wait, so that none overtakes."""

    error_of: Callable[[int], ExceptionRaised | None]  # the exception that has ended a rank
    is_echo: Callable[[ExceptionRaised], bool]
    shows_first: bool  # of each kind of traceback. Only one node does, as the others' are likely the same

    def __post_init__(self) -> None:
        self.printouts: list[Printout] = []
        self.last_printout = 0.0  # when it was read
        self._queue: deque[Chunk] = deque()

    def add(self, chunk: Chunk) -> None:
        self._queue.append(chunk)

    def ready(self, now: float) -> Iterator[Chunk]:
        """What can be shown by now. At infinity nothing waits."""
        while self._queue:
            head = self._queue[0]
            text, error, block = self._first_block(head)
            if block is None or block.start >= len(head.data):
                yield self._take(head, len(head.data))
            elif block.start:
                yield self._take(head, block.start)
            elif block.end:
                self._take(head, block.end)
                if block.reports_failure and self._note(head, text[: block.end], error):
                    yield Chunk(head.rank, head.kind, text[: block.end], head.time)
            elif now - head.time > PATIENCE or sum(len(each.data) for each in self._queue) > MOST_WAITING:
                yield self._take(head, len(head.data))
            else:
                return

    def _first_block(self, head: Chunk) -> tuple[bytes, ExceptionRaised | None, blocks.Block | None]:
        if not blocks.may_begin_one(head.data, of_rank=head.rank is not None):
            return head.data, None, None
        text = b"".join(each.data for each in self._same_log(head))
        if head.rank is None:
            return text, None, blocks.from_torchrun(text)
        error = self.error_of(head.rank)
        return text, error, blocks.from_rank(text, error)

    def _same_log(self, head: Chunk) -> list[Chunk]:
        return [each for each in self._queue if (each.rank, each.kind) == (head.rank, head.kind)]

    def _take(self, head: Chunk, size: int) -> Chunk:
        """Remove the next `size` bytes of the first chunk's log from the queue."""
        data = b""
        for each in [head] if size <= len(head.data) else self._same_log(head):
            wanted = size - len(data)
            data, each.data = data + each.data[:wanted], each.data[wanted:]
        while self._queue and not self._queue[0].data:
            self._queue.popleft()
        return Chunk(head.rank, head.kind, data, head.time)

    def _note(self, head: Chunk, data: bytes, error: ExceptionRaised | None) -> bool:
        """Keep a printed failure for the end of the attempt. Returns whether to show it now."""
        printout = Printout(head.rank, data.decode(errors="replace"))
        if error:
            printout.type, printout.is_echo = error.type.rpartition(".")[2], self.is_echo(error)
            place = printout.parts()[0]
            others = (each for each in self.printouts if each.is_shown and each.rank != head.rank)
            is_new = all(each.parts()[0] != place for each in others)
            printout.is_shown = self.shows_first and is_new and not printout.is_echo
        self.printouts.append(printout)
        self.last_printout = head.time
        return printout.is_shown
