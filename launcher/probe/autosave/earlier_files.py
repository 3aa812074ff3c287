"""Deals with the files that the script believes it has written, but which only dry steps have.

Most are there, from the attempt that really took those steps. The others have been pruned since, or lie in
that attempt's own output folder.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable

from ..patching import Patches

if TYPE_CHECKING:
    from ..core import Probe


def provide(probe: Probe, made: list[str], stage: int, on_read: Callable[[str], None]) -> None:
    """Supply what is missing of `made`, as `Muting.lift` lists it.

    A checkpoint that cannot be supplied may be deleted without an error. Reading one calls `on_read`.
    """
    missing = [path for path in made if not os.path.lexists(path)]
    inventory = probe.stages.inventory
    order = {
        id_: place for place, (id_, known) in enumerate(inventory.generations.items()) if known.stage == stage
    }
    own = [path for path, file in inventory.files.items() if file.generation in order]
    own.sort(key=lambda path: -order[inventory.files[path].generation])
    # Of a numbered series only the last is copied: the script will hardly go back to the others.
    for path in {re.sub(r"\d+", "0", path): path for path in missing}.values():
        source = next((each for each in own if _is_counterpart(each, path)), None)
        if source or path.endswith(os.sep):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        if source:
            with probe.saving(), probe.muting():
                shutil.copyfile(source, path)
    if absent := {path.rstrip(os.sep) for path in missing if not os.path.lexists(path)}:
        _guard(absent, on_read)


def _is_counterpart(earlier: str, path: str) -> bool:
    """Whether the two differ only in the name of one folder, which the script made before it trained."""
    ours, theirs = path.split(os.sep), earlier.split(os.sep)
    differing = [place for place, pair in enumerate(zip(ours, theirs)) if pair[0] != pair[1]]
    if len(ours) != len(theirs) or len(differing) != 1:
        return False
    return os.path.isdir(os.sep.join(ours[: differing[0] + 1])) and os.path.isfile(earlier)


def _guard(absent: set[str], on_read: Callable[[str], None]) -> None:
    def is_absent(path: Any) -> bool:
        is_path = isinstance(path, (str, os.PathLike))
        return is_path and os.path.abspath(path) in absent and not os.path.lexists(path)

    def remove(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(*[FileNotFoundError] * is_absent(path)):
            original(path, *args, **kwargs)

    def opening(event: str, arguments: Any) -> None:
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR) and is_absent(arguments[0]):
            on_read(os.fspath(arguments[0]))

    patches = Patches()
    for module, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
        patches.add(module, name, remove)
    patches.spread()
    sys.addaudithook(opening)
