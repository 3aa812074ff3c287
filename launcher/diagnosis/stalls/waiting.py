"""Tells from their positions which ranks wait for others."""

from collections import Counter
from collections.abc import Callable

from launcher.diagnosis import stacks
from launcher.shared.positions import Collective, Position

DEFAULT_GROUP = "0"


def suspects(positions: list[Position]) -> list[Position]:
    """The ranks that do not wait for others. While one of them works, the stall is no hang."""
    waiting = waiters(positions)
    return [each for each in positions if each not in waiting]


def waiters(positions: list[Position]) -> list[Position]:
    if len(positions) == 1:
        return []
    waiting = [each for each in positions if waits(each)]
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
    odd = minority(positions, lambda each: each.stack)
    return [each for each in positions if each not in odd and not each.moves] if len(odd) == 1 else []


def waits(position: Position) -> bool:
    if position.has_left or (position.moves and not position.has_raised):
        return False
    if position.pending or stacks.communicates(position.stack):
        return True
    # A collective that has failed is no longer pending.
    return (position.has_raised or not position.collectives) and stacks.may_wait(position.stack)


def current_collective(position: Position) -> Collective | None:
    return position.pending or next(reversed(position.collectives), None)


def reduces(position: Position) -> bool:
    """Whether it waits for gradients. On a GPU it may be some lines past the backward pass by then."""
    return stacks.in_backward(position.stack) or bool(position.pending and position.pending.of_backward)


def trains(position: Position, in_model: bool = True) -> bool:
    """Whether it is within a training step. A collective `in_model` may be a stray one of the script's."""
    return reduces(position) or (stacks.in_ddp_forward(position.stack, in_model) and not position.evaluates)


def minority(positions: list[Position], key: Callable[[Position], object]) -> list[Position]:
    """The ranks that differ from the rest, if more than half agree."""
    keys = [repr(key(each)) for each in positions]
    common, count = Counter(keys).most_common(1)[0] if keys else ("", 0)
    return [p for p, each in zip(positions, keys, strict=True) if each != common and 2 * count > len(keys)]


def _guessed(position: Position) -> bool:
    is_certain = position.has_raised or stacks.communicates(position.stack)
    return not (is_certain or stacks.in_backward(position.stack))
