"""Records which libraries a cold rank imports, and in what environment, for the fork server to repeat."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..shared import jsonlines
from ..shared.paths import is_installed

if TYPE_CHECKING:
    from ..probe.core import Probe

# Who is to take notes (`ranks`, or the `command` itself), a colon, and the file for them.
NOTES_VARIABLE = "LAUNCHER_WARM"

# Slow to import, and known to start no thread and to claim no device meanwhile. A forked rank imports
# any other library by itself: mpi4py, for one, joins the job when it is imported.
LIBRARIES = frozenset(
    {
        "PIL",
        "accelerate",
        "diffusers",
        "einops",
        "huggingface_hub",
        "lightning",
        "lightning_fabric",
        "numpy",
        "pandas",
        "peft",
        "pytorch_lightning",
        "safetensors",
        "scipy",
        "sklearn",
        "sympy",
        "timm",
        "tokenizers",
        "torch",
        "torchmetrics",
        "torchvision",
        "transformers",
    }
)
# These are not the user's wherever they lie: in a checkout or, for the last, in a folder that an older torch
# makes as it is imported.
NEVER_THE_USERS = ("_launcher", "torch", "torchgen", "functorch", "_remote_module_non_scriptable")


def note(notes: str, kind: str, **fields: Any) -> None:
    with suppress(OSError):
        jsonlines.append(Path(notes), json.dumps({"kind": kind, **fields}).encode())


def stamp(file: str) -> list[int] | None:
    """A file's modification time and size, which change when it is edited."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_mtime_ns, status.st_size]


def source_of(module: object) -> str | None:
    spec = getattr(module, "__spec__", None)
    return spec.origin if spec is not None and spec.has_location else None


def is_users(module: str, file: str) -> bool:
    """Whether a module is the user's own, and neither Python's nor part of an installed package."""
    return not is_installed(file) and module.partition(".")[0] not in NEVER_THE_USERS


class ImportRecorder:
    """An import finder that finds nothing, but takes notes.

    It cannot see an import end, so it looks up the result of each one when the next begins.
    """

    def __init__(self, probe: Probe, notes: str, slot: int) -> None:
        self._probe = probe
        self._notes = notes
        self._slot = slot
        self._pid = os.getpid()
        self._asked: dict[str, tuple[dict[str, str], list[str]]] = {}
        self._library: Any = None  # the spec of the last library that was imported
        self._env = dict(os.environ)
        self._note("start", env=self._env, python=sys.executable, cwd=os.getcwd())
        if os.path.isfile(sys.argv[0]):
            self._note_file(os.path.abspath(sys.argv[0]))

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if os.getpid() != self._pid:
            return
        with self._probe.guard("watching for warm restarts"):
            for earlier in list(self._asked):
                if earlier in sys.modules and (state := self._asked.pop(earlier, None)):
                    self._imported(earlier, *state)
            if name == "torch" or not self._inside_library():
                self._asked[name] = (
                    dict(os.environ),
                    [entry for entry in sys.path if isinstance(entry, str)],
                )

    def _inside_library(self) -> bool:
        """Whether a library is being imported. What it imports comes with it, and needs no note."""
        return getattr(self._library, "_initializing", False)

    def _imported(self, name: str, env: dict[str, str], path: list[str]) -> None:
        file = source_of(sys.modules[name])
        package = name.partition(".")[0]
        if file is None:
            return
        if is_users(name, file):
            self._note_file(file)
        elif package in LIBRARIES:
            if not self._inside_library():
                self._library = sys.modules[name].__spec__
            if name == package:
                self._note_file(file)
            self._note("library", name=name, changes=changes(self._env, env), path=path)

    def _note_file(self, file: str) -> None:
        self._note("file", file=file, stamp=stamp(file))

    def _note(self, kind: str, **fields: Any) -> None:
        note(self._notes, kind, slot=self._slot, **fields)


def changes(old: dict[str, str], new: dict[str, str]) -> dict[str, str | None]:
    """What turns one environment into the other. None stands for a variable that is gone."""
    return {name: new.get(name) for name in sorted({*old, *new}) if old.get(name) != new.get(name)}


def install(probe: Probe) -> None:
    who, _, notes = os.environ.get(NOTES_VARIABLE, "").partition(":")
    if who == "command" or (who == "ranks" and "TORCHELASTIC_RUN_ID" in os.environ):
        del os.environ[NOTES_VARIABLE]  # or the rank's helpers would take notes in its name
        slot = int(os.environ["LOCAL_RANK"]) if who == "ranks" else 0
        sys.meta_path.insert(0, ImportRecorder(probe, notes, slot))
