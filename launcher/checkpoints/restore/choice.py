"""Finds a stage's generations, tells which can be resumed from, and ranks the paths to resume from."""

from __future__ import annotations

import os
from pathlib import PurePath
from typing import Iterator, NamedTuple

from ...shared.paths import is_under
from ..catalog import Catalog, Generation, Segment, Version
from ..journal import OTHER_WEIGHTS, Holds

MID_EPOCH, EVERY = "mid-epoch", "every"  # refusals that cover all mid-epoch offers, and all offers


class Offer(NamedTuple):
    """A path that could fill `{checkpoint}`."""

    generation: Generation
    path: str
    holds: Holds
    kind: str  # equal for the corresponding paths of other generations


def root(segment: Segment) -> Segment:
    """Follow a segment's restarts back to the one that began the model's training."""
    while segment.parent and not segment.parent.segment.left:
        segment = segment.parent.segment
    return segment


def history(catalog: Catalog, segment: Segment) -> list[Generation]:
    """The generations of the segment's model, the oldest first. A finished stage's are not among them."""
    first = root(segment)
    family = [other for other in catalog.segments.values() if root(other) is first]
    found = [generation for other in family for generation in other.generations if not generation.undone]
    return sorted(found, key=lambda generation: generation.order)


def newest_checkpoint(generations: list[Generation]) -> Generation | None:
    return next((generation for generation in reversed(generations) if generation.is_checkpoint), None)


def is_wiped(generations: list[Generation]) -> bool:
    """Whether someone has deleted the newest checkpoint. Then nothing that we have kept comes back."""
    newest = newest_checkpoint(generations)
    return any(
        not os.path.lexists(os.path.dirname(version.path) if version.writers else version.path)
        for version, _ in (newest.state if newest else ())
        if version.ended_by is None
    )


def usable(generations: list[Generation], kept: bool, whole_folder: bool) -> Iterator[Generation]:
    """Yield the healthy generations, the newest first, that are in place or, with `kept`, can be put back.

    A script that finds its own checkpoint needs the `whole_folder` as it was then, `last.pt` and all.
    """

    def available(version: Version) -> bool:
        return (
            version.is_at(version.path) if version.ended_by is None else kept and version.is_at(version.copy)
        )

    # Where some saves have the optimizer's state, the others are exports of the weights.
    needs_optimizer = any(holds.optimizer for each in generations if each.healthy for _, holds in each.state)
    overwritten: dict[str, Version] = {}
    for generation in reversed(generations):
        if generation.healthy and generation.is_checkpoint:
            saved = [holds for _, holds in generation.state]
            left = [holds for version, holds in generation.state if available(version)]
            then = (
                v for v in overwritten.values() if whole_folder and v.generation.order <= generation.order
            )
            has_optimizer = not needs_optimizer or any(holds.optimizer for holds in left)
            if has_optimizer and covers(left, saved) and all(map(available, then)):
                yield generation
        overwritten.update({v.path: v for v in generation.destroyed if v.path in generation.versions})


def covers(some: list[Holds], whole: list[Holds]) -> bool:
    """Whether `some` of a generation's files hold as much state as the `whole`.

    `last.pt` and `epoch_3.pt` of one generation are the same thing twice, so either will do.
    """
    return bool(some) and (
        len(some) >= len(whole)
        or any(h.weights >= 1 and h.optimizer >= any(other.optimizer for other in whole) for h in some)
    )


def own_folders(generation: Generation) -> list[str]:
    """The folders that were made for this checkpoint, the outermost first."""
    folders = [f for f in generation.folders if any(is_under(v.path, f) for v, _ in generation.state)]
    return sorted(folders, key=len)


def members(generation: Generation) -> list[Version]:
    """What a resume may need of its files in place: those with state, and all in a folder of its own."""
    folders = [*own_folders(generation)[-1:], *generation.library_folders]
    return [
        version
        for version in generation.versions.values()
        if not version.ended_by and (version.holds or any(is_under(version.path, each) for each in folders))
    ]


def offers(generation: Generation, patterns: list[str], kept: bool) -> list[Offer]:
    """The paths that a script might resume this generation from, the likeliest first.

    That is the full state, then the live weights, then an EMA or an export.
    """
    state = [
        (version.path, holds)
        for version, holds in sorted(generation.state, key=lambda each: each[0].rank)
        if version.ended_by is None or (kept and version.copy)
    ]
    state.sort(
        key=lambda file: (*_preference(file[1]), file[1].call_site in generation.segment.mid_epoch_call_sites)
    )
    if not state:
        return []
    optimizer = any(holds.optimizer for _, holds in state)
    best = state[0][1]._replace(optimizer=optimizer)
    files = [
        Offer(generation, path, h, f"{h.call_site}:{h.weights > OTHER_WEIGHTS}:{h.optimizer}")
        for path, h in state
    ]
    if patterns:
        return [offer._replace(path=path) for offer in files if (path := declared(offer.path, patterns))]

    def folder(path: str) -> Offer:
        return Offer(
            generation, path, best, f"{best.call_site}:{os.path.relpath(path, state[0][0]).count('..')}"
        )

    known = [folder(path) for path in generation.library_folders]
    made = [folder(path) for path in reversed(own_folders(generation))]
    if len(state) > 1 and state[0][1].optimizer != optimizer:  # no one file has it all
        return known + [each for each in made if all(is_under(p, each.path) for p, _ in state)] + files
    return known + files + made


def _preference(holds: Holds) -> tuple[float, ...]:
    return holds.weights <= OTHER_WEIGHTS, not holds.optimizer, -holds.weights, holds.epoch is not None


def library_path(generation: Generation, path: str | None) -> str | None:
    """The path by which a user knows the checkpoint: its library's folder if it has one, else `path`."""
    folders = generation.library_folders
    return next((folder for folder in folders if path and is_under(path, folder)), path)


def declared(path: str, patterns: list[str]) -> str | None:
    """`path`, or the folder above it, if one of a recipe's globs names it."""
    places = (PurePath(path), *PurePath(path).parents)
    return next((str(place) for pattern in patterns for place in places if place.match(pattern)), None)


def is_refused(offer: Offer, refused: set[str]) -> bool:
    """Whether this kind of path has already failed for the script."""
    return offer.kind in refused or (MID_EPOCH in refused and offer.holds.epoch is not None)
