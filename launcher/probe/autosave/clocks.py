"""Recognises the script's readings of a clock, so that a landing can carry them over to the new process.

They are shifted as if the process had been frozen since the autosave. A script that trains for an hour then
still trains for an hour in all.
"""

from __future__ import annotations

import time
from typing import List, Tuple

_CLOCKS = (time.time, time.monotonic)  # on Linux `perf_counter` is the second
_STARTS = [clock() - 1 for clock in _CLOCKS]
_SLACK = 900.0  # seconds by which the start-up of two attempts may differ

Spans = List[Tuple[float, float]]


def spans() -> Spans:
    """For each clock, its readings at the start of this process and now."""
    return [(start, clock()) for start, clock in zip(_STARTS, _CLOCKS)]


def carried_over(saved: float, live: float, then: Spans) -> float | None:
    """`saved` on this process's clock, if it and its counterpart `live` are both readings of one."""
    for (old_start, old_end), (start, end) in zip(then, spans()):
        are_past = old_start <= saved <= old_end and start <= live <= end
        are_deadlines = saved > old_end and live > end and abs((saved - old_start) - (live - start)) < _SLACK
        if saved != live and (are_past or (are_deadlines and saved < 2 * old_end)):
            return saved - old_end + end
    return None
