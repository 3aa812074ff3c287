"""Notes what a script deletes before its first update, and which settings and code it reads."""

from __future__ import annotations

import os
import sys
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...shared.paths import is_installed, is_under

if TYPE_CHECKING:
    from ..core import Probe

_REMOVALS = ("shutil.rmtree", "os.remove", "os.rename")
_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".gin", ".ini", ".cfg", ".conf", ".py")
_MOST_FILES, _LARGEST = 200, 2**18  # more, or larger ones, are data


class StartUp:
    """A script that clears its output folder loses its files, and one with other settings is another command.

    The supervisor knows only of the files that the command names and of the packages beside the script.
    """

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.removed: list[str] = []
        self.inputs: dict[str, int] = {}  # a checksum for each file
        self._seen: set[str] = set()
        self._is_over = False

        def hook(event: str, arguments: Any) -> None:
            if not self._is_over and (event == "open" or event in _REMOVALS):
                self._note(event, arguments)

        sys.addaudithook(hook)

    def _note(self, event: str, arguments: Any) -> None:
        if not isinstance(arguments[0], (str, os.PathLike)):
            return
        with suppress(OSError):  # the working folder may be gone
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if event != "open":
                self.removed.append(path)
            elif path.endswith(_SETTINGS) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._seen.add(path)  # it is a result
                self.inputs.pop(path, None)
            elif path.endswith(_SETTINGS) and len(self.inputs) < _MOST_FILES:
                self._read(path)

    def _read(self, path: str) -> None:
        if path in self._seen or is_installed(path):
            return
        self._seen.add(path)
        is_ours = any(is_under(path, str(folder)) for folder in self.probe.own_folders)
        if not is_ours and os.path.isfile(path) and os.path.getsize(path) <= _LARGEST:
            with open(path, "rb") as file:
                self.inputs[path] = zlib.crc32(file.read())

    def end(self, modules: list[str]) -> None:
        """`modules` has the files of the user's modules. An import does not read those that are cached."""
        self._is_over = True
        for path in modules:
            with suppress(OSError):
                self._read(os.path.abspath(path))

    def differs_from(self, inputs: dict[str, int]) -> bool:
        return any(inputs.get(path, checksum) != checksum for path, checksum in self.inputs.items())
