"""Which spare generations to drop: the further back, the wider the gaps between those that stay."""

from __future__ import annotations

from typing import Sequence

from . import names
from .store import Store
from .versions import Generation, Version, by_generation

_SIDE_COPIES = 2  # of best.pt and the like, which nobody resumes from


def survivors(positions: Sequence[float], sizes: Sequence[int], keep: int, cap: float) -> list[int]:
    """Indexes into the rising `positions`. The newest stays even if it alone is over the cap."""
    kept = list(range(len(positions))) if keep > 0 else []

    def gap_without(place: int) -> float:
        before, after = positions[kept[place - 1]], positions[kept[place + 1]]
        return (after - before) / (positions[-1] - (before + after) / 2 or 1)

    while len(kept) > 1 and (len(kept) > keep or sum(sizes[index] for index in kept) > cap):
        del kept[min(range(1, len(kept) - 1), key=gap_without, default=0)]
    return kept


def thin(store: Store, keep: int, cap: float) -> int:
    """Returns the bytes freed. Ranks that do this at once reach the same verdict."""
    spares = by_generation(store.spares())
    unhealthy = {version.generation for version in store if not version.healthy}
    main = {g: spare for g, spare in spares.items() if g not in unhealthy and any(map(is_main, spare))}
    side = {g: spare for g, spare in spares.items() if g not in unhealthy and g not in main}
    kept = _choose(main, keep, cap)
    room = cap - sum(_size(spares[generation]) for generation in kept)
    if room > 0:
        kept += _choose(side, min(keep, _SIDE_COPIES) if main else keep, room)
    freed = 0
    for generation in spares.keys() - set(kept):
        freed += store.drop(spares[generation])
        store.forget_if_gone(generation)
    return freed


def _choose(spares: dict[Generation, list[Version]], keep: int, cap: float) -> list[Generation]:
    generations = list(spares)
    positions: list[float] = [generation.step for generation in generations]
    if positions != sorted(set(positions)):  # the probe sees no steps, or the script began anew
        positions = sorted(min(version.time for version in spare) for spare in spares.values())
    sizes = [_size(spare) for spare in spares.values()]
    return [generations[index] for index in survivors(positions, sizes, keep, cap)]


def is_main(version: Version) -> bool:
    return version.weights and not version.backup and not names.is_best(version.path)


def _size(versions: list[Version]) -> int:
    return sum(version.stamp.size for version in versions if version.stamp)
