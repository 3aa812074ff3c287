"""Finds the saves that an attempt's end has cut short, and moves them aside.

A save that only may be torn stays in place, is marked as doubtful, and is tried.
"""

from __future__ import annotations

import os
from typing import Callable

from .. import formats, journal
from ..catalog import Catalog, Generation, Version
from ..files import Stamp
from .choice import covers, history, is_wiped, newest_checkpoint, own_folders, usable
from .undo import undo

PRECEDENTS = 16  # earlier saves with which the last one is compared


def undo_torn_saves(catalog: Catalog, reached: int | None, is_shared: Callable[[str], object]) -> list[str]:
    """Undo the torn saves of the latest attempt, and return the ids of the doubtful generations.

    `reached` is the attempt's last step if it failed. `is_shared` tells whether another run writes a path.
    """
    doubtful = []
    own = [each for each in catalog.generations.values() if each.segment.attempt == catalog.attempt]
    for generation in [each for each in reversed(own) if not each.undone]:
        broken = [each for each in list(generation.versions.values()) if _is_broken(catalog, each, is_shared)]
        is_last = reached is not None and not generation.segment.left and generation.step >= reached - 1
        if not (broken or is_last or not generation.is_settled):
            continue
        generations = history(catalog, generation.segment)
        earlier = [each for each in generations if each.is_checkpoint and each.order < generation.order]
        if _is_short(generation, earlier[-PRECEDENTS:]) or _has_left_a_gap(catalog, generation):
            undo(catalog, {generation: None}, not is_wiped(generations))
        elif broken:
            _discard(catalog, generation, broken, not is_wiped(generations))
        if not _looks_whole(generation, earlier[-PRECEDENTS:]):
            doubtful.append(generation.id)
    return doubtful


def mend_damage(
    catalog: Catalog, generations: list[Generation], is_shared: Callable[[str], object]
) -> list[str]:
    """Discard the newest checkpoint if it has been truncated since it was saved.

    Returns its files that are whole, but that someone else has rewritten.
    """
    newest = newest_checkpoint(generations)
    there = [v for v, _ in (newest.state if newest else ()) if v.ended_by is None and os.path.isfile(v.path)]
    changed = [version for version in there if not catalog.at(version.path)]
    broken = [
        version
        for version in changed
        if not is_shared(version.path)
        and (formats.is_whole(version.path) is False or not os.path.getsize(version.path))
    ]
    if newest and broken:
        seal(catalog, broken)
        _discard(catalog, newest, broken, put_back=True)
        _go_back_to_a_spare(catalog, [each for each in generations if not each.undone])
    if catalog.has_gaps:  # records were lost, so a changed file may well be a later save of this run
        seal(catalog, [each for each in changed if each not in broken and not is_shared(each.path)])
    return [version.path for version in changed if version not in broken and not catalog.at(version.path)]


def _go_back_to_a_spare(catalog: Catalog, generations: list[Generation]) -> None:
    """If no checkpoint is left in place, as the one before was damaged too, put back the newest whole one."""
    in_place, spare = (next(usable(generations, kept, whole_folder=True), None) for kept in (False, True))
    if spare and not in_place:
        undo(catalog, {each: None for each in generations if each.order > spare.order})


def seal(catalog: Catalog, versions: list[Version]) -> None:
    """Record the files now at these versions' paths as what the run wrote."""
    for version in versions:
        if stamp := Stamp.of(version.path):
            catalog.record(journal.Wrote(version.generation.id, version.path, version.holds, stamp))


def _is_broken(catalog: Catalog, version: Version, is_shared: Callable[[str], object]) -> bool:
    """Whether a file is torn. Also seals one whose writer died before it could record its end."""
    is_open = version.writers or not version.generation.is_settled
    if version.ended_by or not is_open or is_shared(version.path):
        return False
    stamp, busy = Stamp.of(version.path), any(version.writers.values())
    replaced = [
        each for old in version.generation.destroyed if old.path == version.path for each in old.stamps
    ]
    if stamp is None or stamp in replaced:  # the writing never began
        return bool(version.holds and (stamp or version.writers))
    if stamp.fits(version.stamps) or not version.writers:
        return False
    seal(catalog, [version])
    if not stamp.size:
        return busy or any(each.size for each in replaced)
    whole = formats.is_whole(version.path) if version.holds else None
    return busy if whole is None else not whole


def _discard(catalog: Catalog, generation: Generation, broken: list[Version], put_back: bool) -> None:
    """Undo the broken files, or the whole generation if the rest is no checkpoint by itself.

    So a torn `best.pt` does not cost the whole `last.pt` beside it.
    """
    rest = [holds for version, holds in generation.state if version not in broken]
    alone = covers(rest, [holds for _, holds in generation.state]) and not _is_folder(generation)
    undo(catalog, {generation: [version.path for version in broken] if alone else None}, put_back)


def _is_folder(generation: Generation) -> bool:
    return bool(own_folders(generation) or generation.library_folders)


def _size(generation: Generation) -> int:
    """The number of its files that are not empty."""
    return sum(any(stamp.size for stamp in version.stamps) for version in generation.versions.values())


def _is_short(generation: Generation, earlier: list[Generation]) -> bool:
    """Whether the generation has fewer files or ranks than earlier saves of its kind, and so is partial."""
    call_sites = {holds.call_site for _, holds in generation.state}
    alike = [
        each
        for each in earlier
        if not call_sites or call_sites & {holds.call_site for _, holds in each.state}
    ]
    if not alike:
        return False
    if call_sites and all(generation.settled.keys() < each.settled.keys() for each in alike):
        return not generation.library_folders or _size(generation) < _size(alike[-1])
    if generation.is_settled:
        return False
    if not call_sites and all(version.ended_by for each in earlier for version, _ in each.state):
        return True  # it deleted the last checkpoint to make room, and then saved none
    homes = {os.path.dirname(folder) for folder in generation.folders}
    sizes = [
        _size(each) for each in alike if homes & {os.path.dirname(folder) for folder in own_folders(each)}
    ]
    return _size(generation) < min(sizes, default=0)


def _has_left_a_gap(catalog: Catalog, generation: Generation) -> bool:
    """Whether the save deleted a file that each save replaces, and died before writing the new one."""
    gone = [version.path for version in generation.destroyed if version.path not in generation.versions]
    return not generation.is_settled and any(catalog.versions[path][1:] for path in gone)


def _looks_whole(generation: Generation, earlier: list[Generation]) -> bool:
    if generation.undone or not (generation.versions or generation.folders):
        return True
    if len(generation.segment.starts) == len(generation.settled) and generation.is_settled:
        return True
    return bool(generation.state) and any(_size(each) == _size(generation) for each in earlier)
