"""Deals with the files that the script believes it has written, but which only dry steps have.

Most are there, from the attempt that really took those steps. The others have been pruned since, or lie in
that attempt's own output folder.
"""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ..patching import Patches
from .open_files import without_numbers

if TYPE_CHECKING:
    from ..core import Probe

_LOGS = (".csv", ".tsv", ".jsonl", ".log", ".txt")


class Made(NamedTuple):
    """What dry steps have left in the shadow, by its real paths."""

    files: dict[str, int]  # with the step at which each was last written, the oldest first
    empty_folders: list[str]


def provide(probe: Probe, made: Made, written: dict[str, int], on_read: Callable[[str], None]) -> None:
    """Supply what is missing, from the files that the real steps have `written`.

    A file that cannot be supplied may be deleted without an error. Reading one calls `on_read`.
    """
    missing = [path for path in made.files if not os.path.lexists(path)]
    for folder in made.empty_folders:
        os.makedirs(folder, exist_ok=True)
    # Of a numbered series only the last is copied: the script will hardly go back to the others.
    for path in {without_numbers(path): path for path in missing}.values():
        if source := _counterpart(path, made, written):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with probe.saving(), probe.muting():
                shutil.copyfile(source, path)
    for path, step in made.files.items():
        probe.note_written(os.path.realpath(path), step)
    absent = {path for path in missing if not os.path.lexists(path)}
    if absent := absent | {os.path.dirname(path) for path in absent}:
        _guard(absent, on_read)


def _counterpart(path: str, made: Made, written: dict[str, int]) -> str | None:
    """The file of the same name that the same step wrote to another folder. A log may go by the clock."""
    ours = os.path.realpath(path).split(os.sep)
    is_series = sum(without_numbers(each) == without_numbers(path) for each in made.files) > 1
    for earlier, step in reversed(list(written.items())):
        theirs = earlier.split(os.sep)
        is_beside = len(ours) == len(theirs) and sum(map(str.__ne__, ours, theirs)) == 1
        is_log = not is_series and earlier not in made.files and path.endswith(_LOGS)
        if is_beside and ours[-1] == theirs[-1] and (step == made.files[path] or is_log):
            return earlier if os.path.isfile(earlier) else None
    return None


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
