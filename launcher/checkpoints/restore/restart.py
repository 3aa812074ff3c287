"""What the next attempt should resume from, and what its ranks need to know in order to verify that."""

from __future__ import annotations

from itertools import islice
from typing import Iterator

from .. import journal
from ..catalog import Catalog, Generation, Segment
from ..inventory import Inventory, Known, KnownFile, KnownStage
from ..journal import LIKENESS
from .choice import Offer, history, is_refused, is_wiped, offers, root, usable

MOST = 100  # generations and stages in an inventory


def trained(catalog: Catalog) -> list[Segment]:
    """The one that trained last comes last."""
    return [segment for segment in catalog.segments.values() if segment.starts and not segment.void]


def _has_saved(segment: Segment) -> bool:
    return any(generation.is_checkpoint and generation.step for generation in segment.generations)


def to_resume(catalog: Catalog) -> Segment | None:
    """The latest segment; or, if that has nothing to go on from, the one that it stands in for."""
    *earlier, last = trained(catalog) or [None]
    if last is None or last.parent or _has_saved(last):
        return last

    def is_host(other: Segment) -> bool:  # of a probe that it trains on its features, say
        same_process = other.id.rpartition(".")[0] == last.id.rpartition(".")[0]
        return same_process and other.start.traits[:1] != last.start.traits[:1]

    stand_ins = (s for s in reversed(earlier) if s and (s.start.stage == last.start.stage or is_host(s)))
    return next((other for other in stand_ins if other.parent or _has_saved(other)), last)


def is_first_stage(catalog: Catalog, segment: Segment) -> bool:
    """Otherwise the arguments of a restart reach an earlier stage first."""
    while segment.parent and segment.parent.segment.attempt == segment.attempt:
        segment = segment.parent.segment
    before = [s for s in trained(catalog) if s.attempt == segment.attempt and s.place < segment.place]
    return not any(map(_has_saved, before))


def candidates(
    catalog: Catalog, segment: Segment, patterns: list[str], refused: set[str], rollback: bool, handed: bool
) -> Iterator[list[Offer]]:
    """The offers of each generation that will do, the newest first."""
    generations = history(catalog, segment)
    kept = rollback and not is_wiped(generations)
    found: Iterator[Generation] = usable(generations, kept, whole_folder=kept and not handed)
    if kept and not next(usable(generations, kept, whole_folder=not handed), None):
        found = usable(generations, kept, whole_folder=False)
    floor = root(segment).parent
    for generation in (
        each for some in (found, usable([floor] if floor else [], False, False)) for each in some
    ):
        if left := [offer for offer in offers(generation, patterns, kept) if not is_refused(offer, refused)]:
            yield left


def inventory(catalog: Catalog, ahead: Iterator[list[Offer]], handed: bool, foreign: list[str]) -> Inventory:
    """`ahead` begins with the generation that is to be resumed from."""
    first, *others = [offer for some in islice(ahead, MOST) for offer in some] or [None]
    recent = [g for g in catalog.generations.values() if g.versions or g.fingerprints]
    recent.sort(key=lambda generation: generation.order)
    standing = [g for g in recent if not g.undone and g.versions][-MOST:]
    listed = dict.fromkeys(
        [*[g for g in recent if g.undone][-MOST:], *([first.generation] if first else []), *standing]
    )
    alike = [
        o for o in others if o and first and o.generation is first.generation and o.holds.weights > LIKENESS
    ]
    return Inventory(
        generations={
            generation.id: _known(generation) for generation in sorted(listed, key=lambda g: g.order)
        },
        files={
            path: KnownFile(generation.id, version.stamps, version.holds)
            for generation in listed
            for path, version in generation.versions.items()
            if version.ended_by is None
        },
        stages=_stages(trained(catalog))[-MOST:],
        expected=first.generation.id if first else None,
        handed=first.path if first and handed else None,
        alternative=any(first and offer.kind != first.kind for offer in alike),
        epoch_end=any(offer and offer.holds.epoch is None for offer in others),
        foreign=foreign,
    )


def _known(generation: Generation) -> Known:
    segment = generation.segment
    fingerprints = [list(each) for each in generation.fingerprints]
    flags = generation.doubtful, generation.undone, segment.left
    return Known(segment.start.stage, generation.step, fingerprints, generation.counters, *flags)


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
    """Whether it began beyond where any earlier attempt did."""
    start, earlier = segment.start, [each for each in trained(catalog) if each.attempt < segment.attempt]
    same = [each for each in earlier if each.start.stage == start.stage]
    if not same:
        return bool(earlier) and start.stage > max(each.start.stage for each in earlier)
    if start.how not in (journal.RESUMED, journal.UNPLACED):
        return False
    if names := {name for each in same for name in each.counters} & start.integers.keys():
        return any(
            all(start.integers[name] > each.start.integers.get(name, 0) for each in same) for name in names
        )
    if segment.parent:
        return all(each.parent is None or each.parent.order < segment.parent.order for each in same)
    return all(start.traits != each.start.traits for each in same)
