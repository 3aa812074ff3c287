"""Compares the ranks' positions in a stall: who waits for whom, and whether they are out of step."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from launcher.diagnosis import stacks
from launcher.diagnosis.advice import advice
from launcher.diagnosis.result import Diagnosis
from launcher.shared.positions import Collective, Position

LISTED_PLACES, LISTED_RANKS = 6, 8
SAME_SIZES = ("all_reduce", "broadcast")  # the others may take another size on each rank
DEFAULT_GROUP = "0"

LATE = "{} never reached the collective that the others are in. See what holds it up."
SLOW = (
    "{} was still working while the others waited. Raise the process group's timeout. Or share that work "
    "among the ranks."
)
WORKER = (
    "A lock or a thread pool that is copied by fork is the usual cause. Use num_workers=0. "
    "multiprocessing_context='spawn' avoids the copy."
)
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
SAME_COLLECTIVE = "Every rank has entered it, which points at the network or a GPU, and not at the script."


def blame(positions: list[Position]) -> Diagnosis:
    """Diagnose a stall as a `desync` or a `hang`, and name the odd rank out if there is one."""
    return _desync(positions) or _hang(positions)


def explain(failure: Diagnosis, positions: list[Position]) -> Diagnosis:
    """Add to an error between ranks what their positions show. Others are returned as they are."""
    if failure.cls not in ("hang", "network", "rendezvous") or not positions:
        return failure
    found = _desync(positions, has_mismatch="mismatch" in failure.facts)
    if not found and (failure.cls == "hang" or "timed_out" in failure.facts):
        found = replace(_hang(positions), cls="rendezvous" if failure.cls == "rendezvous" else "hang")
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


def suspects(positions: list[Position]) -> list[Position]:
    """The ranks that do not wait for others. While one of them works, the stall is no hang."""
    waiting = _waiting(positions)
    return [each for each in positions if each not in waiting]


def is_deadlock(positions: list[Position]) -> bool:
    """Whether the flight recorders prove that the stall cannot end."""
    staying = [each for each in positions if not each.has_left]
    if not staying or any(each.moves or not each.pending for each in staying):
        return False
    waits_for_all = any(c.group == DEFAULT_GROUP and not c.is_pairwise for c in map(_current, staying) if c)
    if len(staying) < len(positions):
        return waits_for_all and _left_behind(positions)
    return _mismatch(positions)


def _current(position: Position) -> Collective | None:
    return position.pending or next(reversed(position.collectives), None)


def _waits(position: Position) -> bool:
    if position.has_left or (position.moves and not position.has_raised):
        return False
    if position.pending or stacks.communicates(position.stack):
        return True
    # A collective that has failed is no longer pending.
    return (position.has_raised or not position.collectives) and stacks.may_wait(position.stack)


def _waiting(positions: list[Position]) -> list[Position]:
    if len(positions) == 1:
        return []
    waiting = [each for each in positions if _waits(each)]
    if (
        not any(each.pending for each in waiting)
        and len(waiting) == len(positions)
        and any(map(_guessed, waiting))
    ):
        return []  # reading from the device on every rank is also what an evaluation looks like
    if waiting:
        return waiting
    # They may wait by other means. A rank that spins on one line, while another is blocked, does no work.
    # But one that polls may itself be waiting, for a long call into native code.
    if any(each.wakes and not each.is_busy for each in positions) and any(p.is_busy for p in positions):
        return []
    spinning = [each for each in positions if each.is_busy and not each.moves and each.stack and each.step]
    others = [each for each in positions if each not in spinning and not each.has_left]
    if spinning and others and not any(each.is_busy for each in others):
        return spinning
    odd = _minority(positions, lambda each: each.stack)
    return [each for each in positions if each not in odd and not each.moves] if len(odd) == 1 else []


def _guessed(position: Position) -> bool:
    is_certain = position.has_raised or stacks.communicates(position.stack)
    return not (is_certain or stacks.in_backward(position.stack))


def _minority(positions: list[Position], key: Callable[[Position], object]) -> list[Position]:
    """The ranks that differ from the rest, if more than half agree."""
    keys = [repr(key(each)) for each in positions]
    common, count = Counter(keys).most_common(1)[0] if keys else ("", 0)
    return [p for p, each in zip(positions, keys, strict=True) if each != common and 2 * count > len(keys)]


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
    for waiter in filter(_waits, positions):
        wanted = _current(waiter)
        for left in (each for each in positions if each.has_left):
            issued = [c.number for c in left.collectives if wanted and c.group == wanted.group]
            if not (wanted and issued) or wanted.is_pairwise or max(issued) < wanted.number:
                return True
    return False


def _reduces(position: Position) -> bool:
    """Whether it waits for gradients. On a GPU it may be some lines past the backward pass by then."""
    return stacks.in_backward(position.stack) or bool(position.pending and position.pending.of_backward)


def _trains(position: Position, in_model: bool = True) -> bool:
    """Whether it is within a training step. A collective `in_model` may be a stray one of the script's."""
    return _reduces(position) or (stacks.in_ddp_forward(position.stack, in_model) and not position.evaluates)


def _desync(positions: list[Position], has_mismatch: bool = False) -> Diagnosis | None:
    staying = [each for each in positions if not each.has_left]
    all_wait = len(positions) > 1 and all(map(_waits, positions)) and bool(_waiting(positions))
    # Without a recorder, only a rank within a step beside one that is not is evidence.
    is_apart = all_wait and not any(each.collectives for each in positions) and _some(positions, _trains)
    has_left = _left_behind(positions) and all(_waits(each) or each.has_raised for each in staying)
    if not (has_mismatch or _mismatch(positions) or is_apart or has_left):
        return None

    counts = [each.backwards for each in positions if each.backwards is not None]
    short = [each for each in positions if each.backwards is not None and each.backwards < max(counts)]
    evaluating = _some(positions, lambda each: each.evaluates)
    odd = (
        evaluating
        or _minority(positions, lambda each: (each.has_left, each.step, stacks.place(each.stack)))
        or _some(positions, lambda each: each.has_left)
        or short
        or _some(positions, lambda each: not _trains(each, in_model=False))
        or _some(positions, lambda each: not _trains(each))
        or [each for each in positions if len(positions) == 1 and not _trains(each, in_model=False)]
    )
    answer = Diagnosis("desync", "The ranks issued different collectives.", advice=advice("desync"))
    rest = [each for each in positions if each not in odd]
    if odd:
        others = f"{_who(rest)} {_doing(rest[0])}" if rest else "the others issued another collective"
        answer.summary = f"{_who(odd).capitalize()} {_doing(odd[0])}, while {others}."
    if evaluating:
        answer.advice = EVALUATES
    elif shortest := _shortest_loader(positions):
        longest = max(each.longest_pass for each in positions)
        answer.summary += f" The ranks' loaders give {shortest:,} and at least {longest:,} batches."
        answer.advice, answer.facts = UNEVEN, ["uneven_loaders"]
    elif len(staying) < len(positions):
        answer.advice = LEFT
    elif short or any(_trains(each) and not _reduces(each) for each in rest):
        answer.advice = SKIPPED if all(each.longest_pass for each in positions) else f"{UNEVEN} {SKIPPED}"
    elif len(counts) == len(positions) and _some(positions, _reduces):
        answer.advice, answer.facts = UNUSED, ["skipped_reduction"]
    return _located(answer, odd, positions)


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


def _hang(positions: list[Position]) -> Diagnosis:
    waiting = _waiting(positions)
    free = [each for each in suspects(positions) if not each.has_left] or suspects(positions)
    stuck = [
        each for each in free if stacks.waits_for_worker(each.stack) and not (each.is_busy or each.moves)
    ]
    late = stuck or _behind(free, waiting)
    answer = Diagnosis("hang", "No rank is making progress.", advice=advice("hang"))
    answer.facts = ["in_backward"] if any(stacks.in_backward(each.stack) for each in waiting) else []
    who = _who(late)
    if waiting and late:
        first = late[0]
        state = "is working" if first.moves else "spins" if first.is_busy else "is stuck"
        answer.summary = f"The other ranks wait for {who}, which {state}{stacks.functions(first.stack)}."
        answer.advice = (SLOW if first.moves else LATE).format(who.capitalize())
        answer.facts.append("culprit")
        answer.facts += ["late_rank_works"] if all(each.moves for each in late) else []
        answer.facts += ["late_rank_busy"] if all(each.is_busy or each.wakes for each in late) else []
    elif waiting and (collective := waiting[0].pending):
        answer.summary, answer.advice = f"All ranks wait in {_name(collective)}.", SAME_COLLECTIVE
    elif positions and not any(each.is_rank for each in positions):
        answer.summary = "The command hangs before its first step."
        answer.advice = "See what that line waits for. If it only needs longer, raise hang.startup."
    if stuck:
        answer.summary = f"A data loader's worker of {who} is stuck{stacks.functions(stuck[0].worker)}."
        answer.advice = WORKER
        answer.facts.append("worker_stuck")
    return _located(answer, late if waiting or stuck or len(late) == 1 else [], positions)


def _behind(free: list[Position], waiting: list[Position]) -> list[Position]:
    """Of the ranks that do not wait, those that owe the others a collective, or else all."""
    wanted = {(each.group, each.number) for each in (p.pending for p in waiting) if each}
    owing = [p for p in free if any((each.group, each.number + 1) in wanted for each in p.collectives)]
    late = [p for p in owing if wanted.isdisjoint((c.group, c.number) for c in p.collectives)] or free
    return sorted(late, key=lambda each: each.is_busy or each.moves)


def _located(answer: Diagnosis, odd: list[Position], positions: list[Position]) -> Diagnosis:
    """Name the first of the odd ranks and its line, and list where all stand."""
    places = {stacks.place(each.stack) for each in positions}
    if odd:
        answer.rank, answer.host = odd[0].rank if odd[0].is_rank else None, odd[0].host or None
        answer.where = stacks.place(odd[0].worker or odd[0].stack)
    if not answer.where and len(places - {None}) == 1 and (not odd or odd[0].has_left):
        answer.where = next(filter(None, places))
    alike: dict[str, list[Position]] = {}
    for each in (*odd, *(each for each in positions if each not in odd)):
        alike.setdefault(_line(each), []).append(each)
    answer.positions = [f"{_who(some)}: {line}" for line, some in alike.items()][:LISTED_PLACES]
    return answer


def _line(position: Position) -> str:
    parts = [f"step {position.step:,}"] if position.is_rank else []
    if collective := _current(position):
        waits = collective.is_pending or (position.has_raised and _waits(position))
        parts.append(f"{'waits in' if waits else 'last did'} {_name(collective)}")
    place = stacks.place(position.stack)
    parts.append(f"at {place}" if place else "has ended" if position.has_left else "gave no stack")
    worker = f"; its loader's worker is at {stacks.place(position.worker)}" if position.worker else ""
    return ", ".join(parts) + worker


def _doing(position: Position) -> str:
    """What a rank was doing, in words that suit one rank or several."""
    collective = _current(position)
    if position.has_left:
        return f"ended the script at step {position.step:,}"
    if position.evaluates:
        return f"evaluated through the DDP wrapper after step {position.step:,}"
    if stacks.in_backward(position.stack):
        return f"went on to the backward pass of step {position.step + 1:,}"
    if _reduces(position):
        return f"went on to the gradients of step {position.step:,}"
    if _trains(position, in_model=False):
        return f"went on to the forward pass of step {position.step + 1:,}"
    return f"reached {collective.name if collective else 'a collective'} after step {position.step:,}"


def _name(collective: Collective) -> str:
    group = "" if collective.group == DEFAULT_GROUP else f" of group {collective.group}"
    return f"{collective.name} #{collective.number:,}{group}"


def _who(positions: Iterable[Position]) -> str:
    some = list(positions)
    if some and not some[0].is_rank:
        return ", ".join(each.host for each in some[:LISTED_RANKS])
    more = f" and {len(some) - LISTED_RANKS:,} more" if some[LISTED_RANKS:] else ""
    return f"rank{'s' * (len(some) > 1)} {', '.join(str(each.rank) for each in some[:LISTED_RANKS])}{more}"
