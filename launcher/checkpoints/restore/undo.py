"""Takes back what some generations did to the user's folders. Files are moved aside, and never deleted."""

from __future__ import annotations

import json
import os
from collections import Counter
from contextlib import suppress

from ...shared.fileio import write_atomically
from ...shared.paths import is_under
from .. import files, formats, journal
from ..catalog import Catalog, Generation, Version
from .choice import own_folders

UNSEEN = 60.0  # seconds for which a save that was cut short may have gone on after its last record


def undo(catalog: Catalog, doomed: dict[Generation, list[str] | None], put_back: bool = True) -> list[str]:
    """Move the `doomed` generations' files aside and, with `put_back`, restore what they replaced.

    `doomed` maps each generation to some of its paths, or to None for all. Returns the checkpoints that
    someone else has written since, which are left alone.
    """
    written: dict[str, Version] = {}
    earlier: dict[str, Version] = {}
    doomed = dict(sorted(doomed.items(), key=lambda entry: entry[0].order))
    for generation, some in doomed.items():
        written.update({path: v for path, v in generation.versions.items() if some is None or path in some})
        for version in generation.destroyed:
            if (some is None or version.path in some) and version.generation not in doomed:
                earlier.setdefault(version.path, version)
    call_sites = Counter(
        call_site
        for each in catalog.generations.values()
        for call_site in {v.call_site for v in each.versions.values()}
    )
    saves = sum(each.is_checkpoint for each in catalog.generations.values())
    written = {
        path: version
        for path, version in written.items()
        if version.holds or _is_sidecar(catalog.versions[path], path in earlier, call_sites, saves)
    }
    present = {path: catalog.at(path) for path in written}
    ours = {path: version for path, version in present.items() if version and version.generation in doomed}
    changed = [p for p, v in written.items() if v.holds and not present[p] and os.path.lexists(p)]

    aside = _aside(ours, [generation for generation, some in doomed.items() if some is None])
    free = {p: v for p, v in earlier.items() if put_back and (p in ours or not os.path.lexists(p))}
    copies = {path: version.copy for path, version in free.items() if version.is_at(version.copy)}
    # Half of a pruned checkpoint would only mislead the script.
    partial = {v.generation for path, v in free.items() if path not in copies and path not in written}
    back = [
        [path, os.path.relpath(copy, catalog.kept)]
        for path, copy in copies.items()
        if copy and (path in written or free[path].generation not in partial)
    ]
    if doomed:
        catalog.record(
            journal.Undo({generation.id: some for generation, some in doomed.items()}, aside, back)
        )
        finish(catalog)
    return changed


def _is_sidecar(versions: list[Version], is_older: bool, call_sites: Counter[int], saves: int) -> bool:
    """Whether a file with no state in it is a part of the saves, and not a note or a shared table."""
    first = versions[0]
    if first.call_site == journal.TAINTED or any(
        is_under(first.path, each) for each in own_folders(first.generation)[-1:]
    ):
        return True
    if any(version.ended_by and not (version.copy or version.writers) for version in versions):
        return False  # someone else has written it in between
    if is_older or not first.call_site:
        return is_older
    is_empty = not any(stamp.size for stamp in first.stamps)
    return (
        call_sites[first.call_site] > max(1, saves / 2)
        if is_empty
        else call_sites[first.call_site] >= min(2, saves)
    )


def _aside(ours: dict[str, Version], whole: list[Generation]) -> list[list[str]]:
    """Pair each path with its name in `kept`. A checkpoint's folder moves whole if it has no other files."""
    steps: dict[str, int] = {}
    covered: set[str] = set()
    for generation in whole:
        is_bare = not (generation.is_settled or generation.state)  # it died before it wrote any weights
        for folder in sorted(generation.folders) if is_bare else own_folders(generation):
            inside = files.files_under(folder)
            is_free = os.path.isdir(folder) and not covered & {folder, *inside}
            if is_free and all(path in ours or _is_part(path, generation) for path in inside):
                steps[folder] = generation.step
                covered.update(inside, (os.path.dirname(path) for path in inside))
    steps.update({path: version.generation.step for path, version in ours.items() if path not in covered})
    return [
        [path, journal.kept_name(journal.ASIDE, step, path, os.urandom(8))] for path, step in steps.items()
    ]


def _is_part(path: str, generation: Generation) -> bool:
    """Whether an unrecorded file in a save's folder belongs to it, as one that a native tokenizer wrote."""
    # The file system's clock may not be the nodes'.
    times = [(stamp.mtime or 0) / 1e9 for version in generation.versions.values() for stamp in version.stamps]
    until = max([generation.until + (0 if generation.is_settled else UNSEEN), *times])
    is_archive = os.path.isfile(path) and not os.path.islink(path) and formats.is_whole(path)
    may_be_anothers = is_archive and not (generation.library_folders or formats.is_part(path))
    return os.lstat(path).st_mtime <= until and not may_be_anothers


def finish(catalog: Catalog) -> None:
    """Carry out the recorded `Undo` moves that are not done. A crash may have interrupted them anywhere."""
    pending = catalog.noted(journal.Undo)[len(catalog.noted(journal.Undone)) :]
    for record in pending:
        (catalog.kept / journal.ASIDE).mkdir(exist_ok=True)
        for old, name in record.aside:
            path, target = catalog.place(old, catalog.attempt), catalog.kept / name
            if path and os.path.lexists(path) and not os.path.lexists(target):
                with suppress(OSError):  # on a full disk; the ledger lists what moved too
                    write_atomically(
                        target.with_name(f"{target.name}.json"), json.dumps({"path": path}).encode()
                    )
                files.move(path, str(target))
        for old, name in record.back:
            path, source = catalog.place(old, catalog.attempt), str(catalog.kept / name)
            if path and os.path.lexists(source) and not os.path.lexists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                (files.copy if name.startswith(journal.PINNED) else files.move)(source, path)
        catalog.record(journal.Undone())
