"""Says where the ranks of a stall stand."""

from collections.abc import Iterable

from launcher.diagnosis import stacks
from launcher.diagnosis.result import Diagnosis
from launcher.diagnosis.stalls.waiting import DEFAULT_GROUP, current_collective, reduces, trains, waits
from launcher.shared.positions import Collective, Position

LISTED_PLACES, LISTED_RANKS = 6, 8


def located(answer: Diagnosis, odd: list[Position], positions: list[Position]) -> Diagnosis:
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
    answer.positions = [f"{name_ranks(some)}: {line}" for line, some in alike.items()][:LISTED_PLACES]
    return answer


def doing(position: Position) -> str:
    """What a rank was doing, in words that suit one rank or several."""
    collective = current_collective(position)
    if position.has_left:
        return f"ended the script at step {position.step:,}"
    if position.evaluates:
        return f"evaluated through the DDP wrapper after step {position.step:,}"
    if stacks.in_backward(position.stack):
        return f"went on to the backward pass of step {position.step + 1:,}"
    if reduces(position):
        return f"went on to the gradients of step {position.step:,}"
    if trains(position, in_model=False):
        return f"went on to the forward pass of step {position.step + 1:,}"
    return f"reached {collective.name if collective else 'a collective'} after step {position.step:,}"


def name_of(collective: Collective) -> str:
    group = "" if collective.group == DEFAULT_GROUP else f" of group {collective.group}"
    return f"{collective.name} #{collective.number:,}{group}"


def name_ranks(positions: Iterable[Position]) -> str:
    some = list(positions)
    if some and not some[0].is_rank:
        return ", ".join(each.host for each in some[:LISTED_RANKS])
    more = f" and {len(some) - LISTED_RANKS:,} more" if some[LISTED_RANKS:] else ""
    return f"rank{'s' * (len(some) > 1)} {', '.join(str(each.rank) for each in some[:LISTED_RANKS])}{more}"


def _line(position: Position) -> str:
    parts = [f"step {position.step:,}"] if position.is_rank else []
    if collective := current_collective(position):
        is_waiting = collective.is_pending or (position.has_raised and waits(position))
        parts.append(f"{'waits in' if is_waiting else 'last did'} {name_of(collective)}")
    place = stacks.place(position.stack)
    parts.append(f"at {place}" if place else "has ended" if position.has_left else "gave no stack")
    worker = f"; its loader's worker is at {stacks.place(position.worker)}" if position.worker else ""
    return ", ".join(parts) + worker
