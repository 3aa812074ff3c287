"""Thins out the spare checkpoints: the further back, the wider the gaps between those that stay."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from .catalog import Catalog, Version
from .journal import SPARE


def survivors(positions: Sequence[float], sizes: Sequence[int], keep: int, cap: float) -> list[int]:
    """Choose at most `keep` of the ascending `positions`, within `cap` bytes, and return their indexes.

    The newest stays even if it alone is over the cap.
    """
    kept: list[int] = []

    def gap_without(place: int) -> float:
        before, after = positions[kept[place - 1]], positions[kept[place + 1]]
        return (after - before) / (positions[kept[-1]] - (before + after) / 2 or 1)

    for newest in range(len(positions) if keep > 0 else 0):
        kept.append(newest)
        while len(kept) > 1 and (len(kept) > keep or sum(sizes[index] for index in kept) > cap):
            del kept[min(range(1, len(kept) - 1), key=gap_without, default=0)]
    return kept


def thin(catalog: Catalog, keep: int, cap: float, idle: bool, onset: int | None = None) -> None:
    """Delete the spare checkpoints that exceed `keep` generations or `cap` bytes.

    `idle` means that no trainer runs, so a copy that has no record will never get one. `onset` is the step at
    which a collapse began. The last save before it stays, however long the run goes on.
    """
    names = [str(path) for path in (catalog.kept / SPARE).glob("step-*")]
    saves = [each for each in catalog.generations.values() if each.is_checkpoint and each.healthy]
    saves.sort(key=lambda generation: generation.order)
    orders = [generation.order for generation in saves]
    # For each copy, the saves that need it: its own and, if it was overwritten, all up to that moment.
    spans: dict[Version, range] = {}
    for name in names:
        version = catalog.copies.get(name)
        if version and version.copy == name and version.ended_by and version.generation.healthy:
            first = bisect_left(orders, version.generation.order)
            is_overwritten = version.path in version.ended_by.versions
            spans[version] = range(
                first, bisect_left(orders, version.ended_by.order) if is_overwritten else first + 1
            )
    sizes: Counter[int] = Counter()
    for version, span in spans.items():
        if version.holds and span:
            sizes[span[0]] += version.stamps[0].size
    sound = [place for place in sorted(sizes) if onset is not None and saves[place].step <= onset][-1:]
    sound = [place for place in sound if keep and 2 * sizes[place] <= cap]
    places = sorted(sizes.keys() - sound)
    keep, cap = keep - len(sound), cap - sum(sizes[place] for place in sound)
    kept = {places[index] for index in survivors(places, [sizes[place] for place in places], keep, cap)}
    kept |= {*sound, len(saves) - 1}
    # Where the weights are still in place, all that a rollback needs is the small files beside them.
    in_place = {place for place, save in enumerate(saves) if all(v.ended_by is None for v, _ in save.state)}
    wanted = {
        version.copy
        for version, span in spans.items()
        if any(place in span for place in kept) or (not version.holds and not in_place.isdisjoint(span))
    }
    for name in names:
        if name not in wanted and (idle or name in catalog.copies):
            Path(name).unlink(missing_ok=True)
            catalog.copies.pop(name, None)


def spare_bytes(kept: Path) -> int:
    total = 0
    for path in (kept / SPARE).glob("step-*"):
        with suppress(OSError):
            total += os.lstat(path).st_size
    return total
