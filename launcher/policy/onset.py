"""Finds the step at which a loss curve began to diverge."""

import math
from statistics import median
from typing import NamedTuple

WINDOW = 5


class Onset(NamedTuple):
    step: int  # the last step at which the loss looked sound
    sudden: bool  # the loss went from normal to non-finite, as in an overflow


def find_onset(losses: list[tuple[int, float]]) -> Onset | None:
    """`losses` are (step, loss) pairs that end at the failure. Returns None if there are too few."""
    finite = [(step, loss) for step, loss in losses if math.isfinite(loss)]
    if len(finite) < 2:
        return None
    values = [loss for _, loss in finite]
    smooth = [median(values[max(0, end - WINDOW) : end]) for end in range(1, len(values) + 1)]
    best = min(range(len(smooth)), key=smooth.__getitem__)
    # The noise is measured up to the best point, since what comes after may be the divergence itself.
    calm = values[max(0, best - 100) : best + 1]
    noise = median([abs(after - before) for before, after in zip(calm, calm[1:], strict=False)] or [0.0])
    ceiling = smooth[best] + max(6 * noise, 0.5 * abs(smooth[best]))

    last = len(values) - 1
    sound = next(
        index for index in range(last, -1, -1) if max(smooth[index], values[index]) <= ceiling or not index
    )
    if sound >= last - 1:
        return Onset(finite[sound][0] - 1, sudden=True)
    while sound > 0 and values[sound - 1] < values[sound]:  # walk back to where the rise began
        sound -= 1
    return Onset(finite[sound][0] - 1, sudden=False)
