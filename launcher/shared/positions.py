"""A rank's position: its stack, its step and its latest collectives, as the file `rank-N.position` holds."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Tuple

Call = Tuple[str, int, str]  # a frame of a stack: the file, the line and the function


@dataclass
class Collective:
    """An entry of torch's flight recorder."""

    backend: str
    group: str
    number: int  # counts the group's collectives on that back end, so it is the same one on each rank
    name: str  # such as all_reduce
    sizes: list[list[int]]
    is_pending: bool
    is_pairwise: bool = False  # a send or a receive, which the other ranks do not count
    of_backward: bool = False  # the autograd engine's thread has issued it


@dataclass(eq=False)  # lists of a thousand are searched
class Position:
    """Where one rank stands. The probe fills in what it knows, and the supervisor the rest."""

    rank: int
    pid: int = 0
    request: int = 0  # the supervisor's request that it answers
    step: int = 0
    ticks: int = 0
    backwards: int | None = None  # backward passes begun; None if the rank did not answer itself
    stack: list[Call] = field(default_factory=list)  # the innermost first
    collectives: list[Collective] = field(default_factory=list)  # none where torch records none
    thread_time: float = 0.0  # the CPU time of the thread that trains
    moves: bool = False  # it stood elsewhere a moment ago
    has_left: bool = False  # it has ended its script, or left its process group, without an error
    has_raised: bool = False  # the stack is that of an exception or an abort
    evaluates: bool = False  # it is in the forward pass of a DDP wrapper whose model is in eval mode
    shortest_pass: int | None = None  # batches in the shortest complete pass over a training loader
    longest_pass: int = 0  # the most batches drawn in any pass

    host: str = ""
    is_rank: bool = True  # false for a command that has not become a rank yet
    time: float = 0.0  # on its node's monotonic clock
    work: float = 0.0  # as in `RankState`
    worker: list[Call] = field(default_factory=list)  # the stack of a loader's worker that it waits for
    is_busy: bool = False  # it uses the CPU or does I/O
    wakes: bool = False  # that thread has run at all, unlike one that is blocked in a single call

    @property
    def pending(self) -> Collective | None:
        """The oldest collective that has not completed."""
        return next((each for each in self.collectives if each.is_pending), None)

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()
