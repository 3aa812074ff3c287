"""Compares the ranks' positions in a stall: who waits for whom, and whether they are out of step."""

from dataclasses import replace

from launcher.diagnosis.result import Diagnosis
from launcher.diagnosis.stalls.desync import find_desync, is_deadlock
from launcher.diagnosis.stalls.hang import describe_hang
from launcher.diagnosis.stalls.waiting import suspects
from launcher.shared.positions import Position

__all__ = ["blame", "explain", "is_deadlock", "suspects"]


def blame(positions: list[Position]) -> Diagnosis:
    """Diagnose a stall as a `desync` or a `hang`, and name the odd rank out if there is one."""
    return find_desync(positions) or describe_hang(positions)


def explain(failure: Diagnosis, positions: list[Position]) -> Diagnosis:
    """Add to an error between ranks what their positions show. Others are returned as they are."""
    if failure.cls not in ("hang", "network", "rendezvous") or not positions:
        return failure
    found = find_desync(positions, has_mismatch="mismatch" in failure.facts)
    if not found and (failure.cls == "hang" or "timed_out" in failure.facts):
        found = replace(describe_hang(positions), cls="rendezvous" if failure.cls == "rendezvous" else "hang")
        if not {"culprit", "worker_stuck"} & set(found.facts):
            return replace(failure, positions=found.positions, facts=[*failure.facts, *found.facts])
    if not found:
        return failure
    return replace(
        found,
        related=failure.related,
        evidence=failure.evidence,
        echoes=[failure.summary, *failure.echoes][:3],
        facts=[*failure.facts, *found.facts],
    )
