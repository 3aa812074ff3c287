"""Handles checkpoints that a recipe's patterns name in the run's folder, but the probe did not see saved."""

from __future__ import annotations

import difflib
import glob
import os
import re
from pathlib import Path

from ...shared.paths import is_under
from .. import files, formats, journal
from ..catalog import Catalog, Generation
from ..schema import Layout
from .choice import declared
from .undo import finish


def adopt(catalog: Catalog, patterns: list[str], reached: int, since: int) -> None:
    """Add such files to the catalog after an attempt.

    Their health and their step are guesses, which the restart then verifies.
    """
    home = os.path.realpath(catalog.kept.parent)
    matches = [os.path.realpath(path) for pattern in patterns for path in glob.glob(pattern)]
    found = {path: match for match in matches for path in files.files_under(match) or [match]}
    # Use this attempt's latest segment. If the probe never ran, one segment stands for all attempts from
    # number `since` on.
    last = [segment for segment in catalog.segments.values() if segment.attempt == catalog.attempt][-1:]
    segment, first = (last[0].id, last[0].start.step) if last else (f"{since}.declared", 0)
    seen = {found[path] for path in found if (version := catalog.at(path)) and version.holds}
    stamps = {
        path: files.Stamp.of(path) for path in found if found[path] not in seen and not catalog.at(path)
    }
    for path, stamp in sorted(stamps.items(), key=lambda entry: entry[1].mtime or 0 if entry[1] else 0):
        if not stamp or not is_under(path, home) or formats.is_whole(path) is False:
            continue
        number = re.search(r"\d+", os.path.basename(found[path]))
        step = (
            int(number[0]) if number and first <= int(number[0]) <= (reached or int(number[0])) else reached
        )
        pause = f"{segment}:{max(0, step - first)}:{1000 + catalog.attempt}"
        if segment not in catalog.segments:
            catalog.record(journal.Start(segment, stage=1))
        catalog.record(journal.Wrote(pause, path, journal.Holds(journal.OTHER_WEIGHTS), stamp))
        if found[path] != path:
            catalog.record(journal.Made(pause, found[path]), journal.Settled(pause))


def aim(catalog: Catalog, layout: Layout, target: Generation | None) -> None:
    """After a rollback, point the recipe's dangling pointer files and symlinks at their match in `target`."""
    patterns = [os.path.realpath(pattern) for pattern in layout.patterns]
    paths = {declared(path, patterns) or path for path in (target.versions if target else ())}
    for pointer in (path for pattern in layout.pointers + layout.links for path in glob.glob(pattern)):
        folder, is_link = os.path.realpath(os.path.dirname(pointer)), os.path.islink(pointer)
        text = os.readlink(pointer) if is_link else os.fsdecode(Path(pointer).read_bytes()).strip()
        named = os.path.join(folder, text)
        if os.path.exists(named) or not is_under(folder, os.path.realpath(catalog.kept.parent)):
            continue
        name = journal.kept_name(journal.ASIDE, 0, pointer, os.urandom(8))
        catalog.record(journal.Undo({}, [[os.path.join(folder, os.path.basename(pointer)), name]], []))
        finish(catalog)
        for path in difflib.get_close_matches(named, paths, n=1, cutoff=0):
            new = path if os.path.isabs(text) else os.path.relpath(path, folder)
            Path(pointer).symlink_to(new) if is_link else Path(pointer).write_bytes(os.fsencode(new))
