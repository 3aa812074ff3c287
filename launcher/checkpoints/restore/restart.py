"""What the next attempt should resume from, and what its ranks need to know in order to verify that."""

from __future__ import annotations

from itertools import chain, islice
from typing import Iterator

from .. import journal
from ..catalog import Catalog, Generation, Segment
from ..inventory import Inventory, KnownFile, KnownGeneration, KnownStage
from ..journal import OTHER_WEIGHTS
from ..verify import epoch
from .choice import Offer, history, is_refused, is_wiped, offers, root, usable

MOST = 100  # generations and stages in an inventory


def trained(catalog: Catalog) -> list[Segment]:
    """The segments that began from a valid state. The one that trained last comes last."""
    return [segment for segment in catalog.segments.values() if segment.starts and not segment.void]


def _has_saved(segment: Segment) -> bool:
    has_steps = bool(segment.start.traits)  # only with an optimizer
    return any(each.is_checkpoint and (each.step or not has_steps) for each in segment.generations)


def to_resume(catalog: Catalog) -> Segment | None:
    """The segment to resume: the latest one with a checkpoint, in the last stage or in the one it served."""
    segments = trained(catalog)
    for other in reversed(segments):
        last = segments[-1]
        # The last model of a process may be only a linear classifier on this one's features.
        is_host = other.id.rpartition(".")[0] == last.id.rpartition(".")[0]
        is_host &= other.start.traits[:1] != last.start.traits[:1]
        if (other.start.stage == last.start.stage or is_host) and (other.parent or _has_saved(other)):
            return other
    return None


def is_first_stage(catalog: Catalog, segment: Segment) -> bool:
    """Whether no earlier stage of the attempt saved. Such a stage would get a restart's arguments first."""
    while segment.parent and segment.parent.segment.attempt == segment.attempt:
        segment = segment.parent.segment
    before = [s for s in trained(catalog) if s.attempt == segment.attempt and s.place < segment.place]
    return not any(map(_has_saved, before))


def candidates(
    catalog: Catalog, segment: Segment, patterns: list[str], refused: set[str] | None, rollback: bool
) -> Iterator[list[Offer]]:
    """Yield the offers of each usable generation, the newest first.

    `refused` has the kinds of offer that have failed, or is None if the script is handed no path.
    """
    generations, floor = history(catalog, segment), root(segment).parent
    kept = rollback and not is_wiped(generations)
    whole_folder = kept and refused is None and any(usable(generations, kept, whole_folder=True))
    for generation in chain(
        usable(generations, kept, whole_folder), usable([floor] if floor else [], False, False)
    ):
        if left := [
            each for each in offers(generation, patterns, kept) if not is_refused(each, refused or set())
        ]:
            yield left


def inventory(
    catalog: Catalog, first: list[Offer], older: Iterator[list[Offer]], handed: bool, foreign: list[str]
) -> Inventory:
    """Build the next attempt's inventory. `first` has the offers of the generation to resume from."""
    every = sorted(catalog.generations.values(), key=lambda generation: generation.order)
    listed = {
        *[generation for generation in every if generation.undone and generation.fingerprints][-MOST:],
        *[generation for generation in every if generation.versions][-MOST:],
        *(offer.generation for offer in first),
    }
    files = {
        path: KnownFile(generation.id, version.stamps, version.holds)
        for generation in listed
        for path, version in generation.versions.items()
        if version.ended_by is None
    }
    known = {generation.id: _known(generation) for generation in every if generation in listed}
    found = Inventory(known, files, _stages(trained(catalog))[-MOST:], foreign=foreign)
    if not (first and handed):
        return found._replace(expected=first[0].generation.id if first else None)
    return found._replace(
        expected=first[0].generation.id,
        handed=first[0].path,
        alternative=any(
            offer.kind != first[0].kind and offer.holds.weights > OTHER_WEIGHTS for offer in first
        ),
        epoch_end=any(
            offer.holds.epoch is None for some in chain([first], islice(older, MOST)) for offer in some
        ),
    )


def _known(generation: Generation) -> KnownGeneration:
    segment = generation.segment
    fingerprints = [list(each) for each in generation.fingerprints]
    flags = generation.doubtful, generation.undone, segment.left, generation.healthy
    return KnownGeneration(segment.start.stage, generation.step, fingerprints, generation.counters, *flags)


def _stages(segments: list[Segment]) -> list[KnownStage]:
    stages: dict[int, KnownStage] = {}
    for segment in segments:
        start = segment.start
        stage = stages.setdefault(start.stage, KnownStage(start.stage, start.step, [], start.integers, {}))
        if start.how in (journal.FRESH, journal.CONTINUED) or not stage.traits:
            stage.traits.extend(
                map(list, {tuple(each.traits) for each in segment.starts.values() if each.traits})
            )
        stage.counters.update(
            {name: stage.integers[name] for name in segment.counters if name in stage.integers}
        )
    return list(stages.values())


def is_further(catalog: Catalog, segment: Segment) -> bool:
    """Whether the segment began further on in training than any earlier attempt did."""
    start, earlier = segment.start, [each for each in trained(catalog) if each.attempt < segment.attempt]
    same = [each for each in earlier if each.start.stage == start.stage]
    if not same:
        return bool(earlier) and start.stage > max(each.start.stage for each in earlier)
    if start.how not in (journal.RESUMED, journal.UNPLACED):
        return False
    if names := {name for each in same for name in each.counters} & start.integers.keys():
        if all(epoch(start.integers) > epoch(each.start.integers) for each in same):
            return True
        return any(
            all(start.integers[name] > each.start.integers.get(name, 0) for each in same) for name in names
        )
    if segment.parent:
        return all(each.parent is None or each.parent.order < segment.parent.order for each in same)
    return all(start.traits != each.start.traits for each in same)
