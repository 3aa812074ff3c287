"""Asks this node's ranks where they stand, and collects their answers."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from launcher.diagnosis import stacks
from launcher.shared.paths import AttemptFolder
from launcher.shared.positions import Call, Position
from launcher.shared.variables import STACK_SIGNAL
from launcher.supervisor.node import process_tree
from launcher.supervisor.node.interface import Answers
from launcher.supervisor.node.rank_monitor import RankMonitor
from launcher.util.tail import last_text

PATIENCE = 2.0  # seconds for a rank's background thread to answer
SHOWN_FOR = 5.0  # seconds for which the answers stay in the node's state
MOST_SIGNALLED = 16  # processes, of a rank's workers or of a command that has no ranks
ABORT_DUMP, TAIL = "Fatal Python error: Aborted", 2**16


class PositionReader:
    """Follows the requests of one attempt.

    A rank that holds the GIL cannot answer, and is made to dump its stack by a signal. So are a loader's
    workers, and a command that is no rank yet. That can crash a process whose threads run, so it is done only
    when the request is urgent or the process is idle.
    """

    def __init__(
        self, folder: AttemptFolder, node: int, host: str, processes: Callable[[], list[psutil.Process]]
    ) -> None:
        self._folder, self._node, self._host, self._processes = folder, node, host, processes
        self._request, self._asked, self._is_urgent = 0, 0.0, False
        self._answers: Answers | None = None

    def ask(self, request: int, is_urgent: bool) -> None:
        self._request, self._asked, self._is_urgent, self._answers = (
            request,
            time.monotonic(),
            is_urgent,
            None,
        )
        with suppress(OSError), self._folder.node(self._node, "asks").open("ab") as file:
            file.truncate(request)

    def answers(self, ranks: list[RankMonitor], setup: Call | None) -> Answers | None:
        """The answers to the latest request, once they are complete. `setup` is such a line, if one runs."""
        waited = time.monotonic() - self._asked
        if self._request and self._answers is None:
            own = [self._written(rank) for rank in ranks]
            fresh = [p if p and (p.request == self._request or p.has_left) else None for p in own]
            if all(fresh) or waited > PATIENCE:
                found = [self._completed(rank, each) for rank, each in zip(ranks, fresh, strict=True)]
                self._answers = Answers(self._request, found if ranks else self._start_up(setup))
                self._asked, waited = time.monotonic(), 0.0
        return self._answers if waited < SHOWN_FOR else None

    def final(self, ranks: list[RankMonitor]) -> list[Position]:
        """The positions of the ranks that have left, raised or aborted."""
        found = []
        for rank in ranks:
            position = self._written(rank)
            if not (position and (position.has_left or position.has_raised)):
                position = self._bare(rank)
                position.stack, position.has_raised = self._aborted_at(rank.number), True
            if position.has_left or position.stack:
                found.append(position)
        return found

    def _written(self, rank: RankMonitor) -> Position | None:
        with suppress(OSError, ValueError):
            data = self._folder.rank(rank.number, "position").read_bytes()
            position = msgspec.json.decode(data, type=Position)
            position.host = self._host
            return position if position.pid == rank.pid else None
        return None

    def _bare(self, rank: RankMonitor) -> Position:
        state = rank.poll()
        return Position(rank.number, step=state.step, ticks=state.ticks, host=self._host)

    def _completed(self, rank: RankMonitor, position: Position | None) -> Position:
        processes, before = self._processes(), rank.work
        process, dump = rank.process(processes), self._folder.rank(rank.number, "stack")
        rank.measure(processes)
        if position is None:
            position = self._bare(rank)
            position.has_left = rank.ending == "exit"
            if process and self._is_urgent and time.monotonic() - rank.moved > PATIENCE:
                position.stack = _stack_of(process, dump)
        elif process and stacks.waits_for_worker(position.stack) and (self._is_urgent or rank.work == before):
            workers = (
                each for each in process_tree.descendants(process)[:MOST_SIGNALLED] if _is_asleep(each)
            )
            position.worker = next(filter(None, (stacks.own_work(_stack_of(w, dump)) for w in workers)), [])
        position.time, position.work = time.monotonic(), rank.work
        return position

    def _start_up(self, setup: Call | None) -> list[Position]:
        """Where the command stands. Nothing if it cannot tell, as the training may then run elsewhere."""
        dump, stack = self._folder.node(self._node, "stack"), [setup] if setup else []
        if self._is_urgent and not stack and dump.exists():
            sleeping = filter(_is_asleep, reversed(self._processes()[:MOST_SIGNALLED]))
            found = list(filter(None, (_stack_of(process, dump) for process in sleeping)))
            stack = next((each for each in found if stacks.own_work(each)), next(reversed(found), []))
        return [Position(self._node, stack=stack, host=self._host, is_rank=False)] if stack else []

    def _aborted_at(self, rank: int) -> list[Call]:
        return stacks.main_thread(last_text(self._folder.rank(rank, "err"), TAIL).partition(ABORT_DUMP)[2])


def _is_asleep(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_SLEEPING
    return False


def _stack_of(process: psutil.Process, dump: Path) -> list[Call]:
    """A process's main thread, by way of a file that its forks share. Empty if it does not answer."""
    text = ""
    with suppress(OSError):
        os.truncate(dump, 0)
        process_tree.send([process], STACK_SIGNAL)
        for _ in range(6):
            time.sleep(0.05)
            previous, text = text, dump.read_text(errors="replace")
            if text and text == previous:
                break
    return stacks.main_thread(text)
