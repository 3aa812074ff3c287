"""Divides a sweep into job arrays that the site accepts, and `slurm.parallel` among them. Pure."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Turn(NamedTuple):
    """An array's share of `slurm.parallel`."""

    limit: int | None  # how many of its elements may run at once
    after: int | None  # the index of the array that must end first


def split(items: Sequence[T], largest: int | None) -> list[Sequence[T]]:
    size = len(items) if largest is None else max(1, largest)
    return [items[start : start + size] for start in range(0, len(items), size)]


def turns(sizes: list[int], parallel: int | None) -> list[Turn]:
    """SLURM limits only the elements of one array. So few arrays run side by side, and the others wait."""
    if parallel is None or parallel >= sum(sizes):
        return [Turn(parallel, None)] * len(sizes)
    abreast = math.ceil(parallel / max(sizes))
    return [
        Turn((parallel + index % abreast) // abreast, index - abreast if index >= abreast else None)
        for index in range(len(sizes))
    ]
