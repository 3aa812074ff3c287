"""Finds the checkpoint at fault when an attempt began from the wrong state or failed to load one."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ...shared.paths import is_under
from .. import journal
from ..catalog import Catalog, Generation, Segment, Version
from ..files import Stamp
from ..inventory import Inventory
from ..verify import PROBLEMS
from .choice import EVERY, MID_EPOCH, Offer, members

_MISSING = re.compile(r"No such file|NotFound|not found|(n't|not) find|does not exist|missing", re.I)


class Fault(NamedTuple):
    """What went wrong with a restart, and what the next one must avoid."""

    summary: str
    generation: Generation | None = None  # the generation that must be moved aside
    offer: str | None = None  # the kind of path that must not be handed to the script again
    segment: Segment | None = None  # the segment that began from the wrong state
    is_foreign: bool = False


def wrong_start(
    catalog: Catalog, segment: Segment, inventory: Inventory, handed: list[Offer]
) -> Fault | None:
    """The fault if a rank rejected the state that it loaded, or the ranks resumed from different steps."""
    for rank, start in sorted(segment.starts.items()):
        if start.problem and start.problem != "diverged":
            reason = PROBLEMS[start.problem].format(path=start.path, handed=inventory.handed)
            kind = {"skips": MID_EPOCH, "shared": EVERY, "unfit": handed[0].kind if handed else None}.get(
                start.problem
            )
            torn = catalog.generations.get(start.parent or "") if start.problem == "partial" else None
            return Fault(
                f"Rank {rank} was stopped: {reason}.", torn, kind, segment, start.problem == "foreign"
            )
    loaded = {rank: catalog.generations.get(start.parent or "") for rank, start in segment.starts.items()}
    resumed = {rank: each for rank, each in loaded.items() if each and each.segment.attempt < segment.attempt}
    if not resumed:
        return None
    ahead = max(resumed, key=lambda rank: resumed[rank].order)
    newest = resumed[ahead]
    for rank, start in segment.starts.items():
        # A rank that only receives its part from another may be unable to tell where it is.
        has_part = not start.provisional and (newest.doubtful or rank in newest.settled)
        if resumed[rank].step != newest.step if rank in resumed else start.how == journal.FRESH and has_part:
            theirs = f"step {resumed[rank].step:,}" if rank in resumed else "the beginning"
            summary = f"Rank {ahead} resumed from step {newest.step:,}, but rank {rank} from {theirs}."
            is_intact = all(catalog.at(path) for path, each in newest.versions.items() if not each.ended_by)
            return Fault(summary, None if is_intact and not newest.doubtful else newest, segment=segment)
    return None


def failed_load(catalog: Catalog, error: str, unreadable: str | None, ahead: list[Offer]) -> Fault | None:
    """The fault if a script raised an error over a checkpoint before its first update.

    `ahead` has the path that it was handed, followed by the alternatives.
    """
    read = [record.path for record in catalog.noted(journal.Read)]
    for path in filter(None, (unreadable, *read)):
        if catalog.versions.get(path) and os.path.lexists(path) and not catalog.at(path):
            return Fault(f"{path} is not as it was saved.", catalog.versions[path][-1].generation)
    # Only the first file that the script reads of each generation is recorded.
    for opened in filter(None, map(catalog.at, read)):
        for short in filter(_has_shrunk, members(opened.generation)):
            return Fault(f"{short.path} is shorter than it was saved.", opened.generation)
    for generation in catalog.generations.values():
        names = (*generation.versions, *generation.folders)
        fits = _MISSING.search(error) or (generation.folders and len(generation.versions) > 1)
        if generation.doubtful and not generation.undone and fits and _is_meant(names, read, error):
            return Fault(f"The save at step {generation.step:,} was cut short.", generation)
    if ahead[1:] and _is_meant((ahead[0].path,), read, error):
        return Fault(f"The script cannot resume from {ahead[0].path}.", offer=ahead[0].kind)
    version = catalog.at(unreadable) if unreadable else None
    return Fault(f"The script cannot read {unreadable}.", version.generation) if version else None


def _has_shrunk(version: Version) -> bool:
    now = Stamp.of(version.path)
    return bool(now and now.size < version.least_size)


def _is_meant(paths: tuple[str, ...], read: list[str], error: str) -> bool:
    """Whether the error names one of `paths`, or the script has read from one."""
    return any(
        os.path.basename(path) in error or any(is_under(each, path) for each in read) for path in paths
    )
