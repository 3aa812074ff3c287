"""What passes between the probe in a rank and the supervisor. Both sides import this."""

from __future__ import annotations

import signal
import struct
from pathlib import Path
from typing import NamedTuple

ATTEMPT_VARIABLE = "LAUNCHER_ATTEMPT"
NODE_VARIABLE = "LAUNCHER_NODE"
BEATS_VARIABLE = "LAUNCHER_BEATS"  # a folder of the node's own

# Ignored by default, so it is safe to send to a process that the probe never reached.
STACK_SIGNAL = signal.SIGURG

BEAT = struct.Struct("<qqqddq")
LOSS = struct.Struct("<qd")


class Beat(NamedTuple):
    """A rank's signs of progress, in a small file that the rank has mapped into memory."""

    step: int = 0  # optimizer steps since the stage's start
    ticks: int = 0  # steps, batches, forward passes and saves of this process
    saving: int = 0  # saves under way
    loss: float = float("nan")
    first_step_time: float = 0.0  # seconds since the epoch; 0 before the first step
    total: int = 0  # the last step, where the trainer makes it known


def read_beat(path: Path) -> Beat | None:
    try:
        return Beat(*BEAT.unpack(path.read_bytes()))
    except (OSError, struct.error):
        return None


def read_losses(path: Path, part: slice = slice(None)) -> list[tuple[int, float]]:
    """Rank 0's (step, loss) pairs of one attempt."""
    try:
        with path.open("rb") as file:
            start, stop, _ = part.indices(file.seek(0, 2) // LOSS.size)
            file.seek(start * LOSS.size)
            return list(LOSS.iter_unpack(file.read((stop - start) * LOSS.size)))
    except OSError:
        return []


def last_stage(losses: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Each stage counts its steps anew, and another model may be trained in the midst of one."""
    runs: list[list[tuple[int, float]]] = []
    for pair in losses:
        if not runs or pair[0] != runs[-1][-1][0] + 1:
            runs.append([])
        runs[-1].append(pair)
    ends = {run[-1][0]: place for place, run in enumerate(runs)}
    place, own = len(runs) - 1, []
    while place >= 0:
        own.append(runs[place])
        first = runs[place][0][0]
        after_gap = place - 1 if place and runs[place - 1][-1][0] < first else -1
        place = ends[first - 1] if ends.get(first - 1, place) < place else after_gap
    return [pair for run in reversed(own) for pair in run]
