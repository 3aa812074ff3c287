"""The file of an attempt's losses, which the probe writes: one step and one loss per record."""

from __future__ import annotations

import struct
from pathlib import Path

LOSS = struct.Struct("<qd")


def read_losses(path: Path, part: slice = slice(None)) -> list[tuple[int, float]]:
    """The (step, loss) pairs in a file, or the given `part` of them."""
    try:
        with path.open("rb") as file:
            start, stop, _ = part.indices(file.seek(0, 2) // LOSS.size)
            file.seek(start * LOSS.size)
            return list(LOSS.iter_unpack(file.read((stop - start) * LOSS.size)))
    except OSError:
        return []


def last_stage(losses: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """The part of a loss curve that belongs to the last stage.

    Each stage counts its steps anew, and another model may be trained in the middle of one.
    """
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
