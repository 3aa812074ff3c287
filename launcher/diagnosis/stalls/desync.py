"""Finds the evidence that ranks did different things, the odd one out, and the likely cause."""

from collections.abc import Callable

from launcher.diagnosis import stacks
from launcher.diagnosis.advice import advice
from launcher.diagnosis.result import Diagnosis
from launcher.diagnosis.stalls.waiting import (
    DEFAULT_GROUP,
    current_collective,
    minority,
    reduces,
    trains,
    waiters,
    waits,
)
from launcher.diagnosis.stalls.wording import doing, located, name_ranks
from launcher.shared.positions import Position

SAME_SIZES = ("all_reduce", "broadcast")  # the others may take another size on each rank
LEFT = (
    "Every rank must leave the loop at the same step. Broadcast a decision to stop early, and give all ranks "
    "the same number of batches."
)
UNEVEN = (
    "The ranks have uneven batches. Give each the same number, with a DistributedSampler, or train under "
    "DDP's join()."
)
SKIPPED = "If one rank skips a batch, after a caught OOM for one, all must: all-reduce that decision."
EVALUATES = "Evaluate with model.module, which needs no other rank, or evaluate on all ranks."
UNUSED = "Some parameters may get no gradient on that rank. Pass find_unused_parameters=True to DDP."


def find_desync(positions: list[Position], has_mismatch: bool = False) -> Diagnosis | None:
    staying = [each for each in positions if not each.has_left]
    all_wait = len(positions) > 1 and all(map(waits, positions)) and bool(waiters(positions))
    # Without a recorder, only a rank within a step beside one that is not is evidence.
    is_apart = all_wait and not any(each.collectives for each in positions) and _some(positions, trains)
    has_left = _left_behind(positions) and all(waits(each) or each.has_raised for each in staying)
    if not (has_mismatch or _mismatch(positions) or is_apart or has_left):
        return None

    counts = [each.backwards for each in positions if each.backwards is not None]
    most = max(counts, default=0)
    short = [each for each in positions if each.backwards is not None and each.backwards < most]
    evaluating = _some(positions, lambda each: each.evaluates)
    odd = (
        evaluating
        or minority(positions, lambda each: (each.has_left, each.step, stacks.place(each.stack)))
        or _some(positions, lambda each: each.has_left)
        or short
        or _some(positions, lambda each: not trains(each, in_model=False))
        or _some(positions, lambda each: not trains(each))
        or [each for each in positions if len(positions) == 1 and not trains(each, in_model=False)]
    )
    answer = Diagnosis("desync", "The ranks issued different collectives.", advice=advice("desync"))
    rest = [each for each in positions if each not in odd]
    if odd:
        others = f"{name_ranks(rest)} {doing(rest[0])}" if rest else "the others issued another collective"
        answer.summary = f"{name_ranks(odd).capitalize()} {doing(odd[0])}, while {others}."
    if evaluating:
        answer.advice = EVALUATES
    elif shortest := _shortest_loader(positions):
        longest = max(each.longest_pass for each in positions)
        answer.summary += f" The ranks' loaders give {shortest:,} and at least {longest:,} batches."
        answer.advice, answer.facts = UNEVEN, ["uneven_loaders"]
    elif len(staying) < len(positions):
        answer.advice = LEFT
    elif short or any(trains(each) and not reduces(each) for each in rest):
        answer.advice = SKIPPED if all(each.longest_pass for each in positions) else f"{UNEVEN} {SKIPPED}"
    elif len(counts) == len(positions) and _some(positions, reduces):
        answer.advice, answer.facts = UNUSED, ["skipped_reduction"]
    return located(answer, odd, positions)


def is_deadlock(positions: list[Position]) -> bool:
    """Whether the flight recorders prove that the stall cannot end."""
    staying = [each for each in positions if not each.has_left]
    if not staying or any(each.moves or not each.pending for each in staying):
        return False
    waits_for_all = any(
        c.group == DEFAULT_GROUP and not c.is_pairwise for c in map(current_collective, staying) if c
    )
    if len(staying) < len(positions):
        return waits_for_all and _left_behind(positions)
    return _mismatch(positions)


def _mismatch(positions: list[Position]) -> bool:
    """Whether two ranks have issued different collectives as the same one of a group."""
    seen: dict[tuple[str, str, int], object] = {}
    for position in positions:
        # A number can recur, in coalesced collectives and in a group that was made anew.
        latest = {(c.backend, c.group, c.number): c for c in position.collectives if not c.is_pairwise}
        for key, each in latest.items():
            kind = each.name, each.sizes if each.name in SAME_SIZES else None
            if seen.setdefault(key, kind) != kind:
                return True
    return False


def _left_behind(positions: list[Position]) -> bool:
    """Whether a rank waits in a collective that one which has left never issued."""
    for waiter in filter(waits, positions):
        wanted = current_collective(waiter)
        for left in (each for each in positions if each.has_left):
            issued = [c.number for c in left.collectives if wanted and c.group == wanted.group]
            if not (wanted and issued) or wanted.is_pairwise or max(issued) < wanted.number:
                return True
    return False


def _some(positions: list[Position], holds: Callable[[Position], bool]) -> list[Position]:
    """The ranks for which it holds, unless it holds for all."""
    some = list(filter(holds, positions))
    return some if len(some) < len(positions) else []


def _shortest_loader(positions: list[Position]) -> int | None:
    """The length of the shortest training loader, if another rank has drawn more batches from its own."""
    shortest = min(filter(None, (each.shortest_pass for each in positions)), default=0)
    counts = {(each.shortest_pass, each.longest_pass) for each in positions}
    longest = [each.longest_pass for each in positions]
    return shortest if shortest and len(counts) > 1 and all(longest) and min(longest) < max(longest) else None
