"""Cuts a log of any size down to the passages that can matter, in one pass and bounded memory."""

from collections.abc import Iterable
from typing import NamedTuple

from launcher.diagnosis.catalogue import Catalogue
from launcher.diagnosis.marks import Mark

TAIL = 6  # blocks at the end that are always kept
QUIET = 4  # blocks without a pattern, after which its next match begins a new burst
OVERLAP = 400  # bytes matched twice, so that a block's edge hides no message
PRUNE_EVERY = 128  # blocks read before those that are no longer needed are dropped


class Passage(NamedTuple):
    text: str
    first_line: int
    skipped_progress: int  # blocks with training progress that were left out just before it


class _Block(NamedTuple):
    data: bytes
    first_line: int
    progress_before: int
    progress_after: int


def passages(blocks: Iterable[bytes], catalogue: Catalogue) -> list[Passage]:
    """The passages to keep from a log.

    These are its start, its end and, for each pattern, the blocks around the first match, the start of the
    latest burst of matches, and the last two matches.
    """
    progress_index = catalogue.entries.index(Mark.PROGRESS)
    held: dict[int, _Block] = {}
    matches: dict[int, tuple[int, int, int, int]] = {}
    line, progress, edge = 1, 0, b""
    for here, data in enumerate(blocks):
        found = catalogue.indexes(edge + data)
        for index in found:
            first, burst, _, last = matches.get(index, (here, here, here, here))
            matches[index] = (first, here if here - last > QUIET else burst, last, here)
        held[here] = _Block(data, line, progress, progress + (progress_index in found))
        line, progress, edge = line + data.count(b"\n"), held[here].progress_after, data[-OVERLAP:]
        if here % PRUNE_EVERY == 0:
            held = _wanted(held, matches.values())
    return _joined(_wanted(held, matches.values()))


def _wanted(held: dict[int, _Block], matches: Iterable[tuple[int, ...]]) -> dict[int, _Block]:
    near = {at + offset for match in matches for at in match for offset in (-1, 0, 1)}
    tail = max(held, default=0) - TAIL
    return {at: block for at, block in held.items() if at == 0 or at in near or at > tail}


def _joined(held: dict[int, _Block]) -> list[Passage]:
    stretches: list[list[_Block]] = []
    for at, block in held.items():
        if at - 1 not in held:
            stretches.append([])
        stretches[-1].append(block)
    result, progress = [], 0
    for stretch in stretches:
        text = b"".join(block.data for block in stretch).decode(errors="replace")
        result.append(Passage(text, stretch[0].first_line, stretch[0].progress_before - progress))
        progress = stretch[-1].progress_after
    return result
