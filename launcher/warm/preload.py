"""Works out what a fork server should import, from the import notes of the cold ranks."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

from .import_notes import changes, stamp

# These change from one attempt to the next, and no native library reads them when it is loaded.
PER_ATTEMPT = ("LAUNCHER_", "MASTER_", "TORCHELASTIC_", "WANDB_")
# These last as long as the server. They only seem to change, as the probe sets some after a rank's start.
PER_ALLOCATION = "SLURM_"
# A restart loads a checkpoint on its way to the first step, which the first attempt may not have done.
FOR_LOADING = "torch.utils.serialization"


class Step(NamedTuple):
    """One import, with the environment and the `sys.path` that the ranks had for it."""

    module: str
    changes: list[dict[str, str | None]]  # for each slot, what had been done to its environment by then
    path: list[str]


class Preload(NamedTuple):
    """The imports that a fork server makes, and the conditions under which they stay valid.

    A slot is a rank's number on its node, or 0 for a command that runs without torchrun.
    """

    python: str
    cwd: str
    envs: list[dict[str, str]]  # the environment that each slot started with
    steps: list[Step]
    files: dict[str, list[int] | None]  # stamps of the code that led to these steps


def from_notes(notes: list[dict[str, Any]], slots: int) -> Preload | None:
    """The preload for these notes; None unless every slot was seen to import torch."""
    starts: dict[int, dict[str, Any]] = {}
    libraries: dict[str, dict[int, dict[str, Any]]] = {}
    files: dict[str, list[int] | None] = {}
    for note in notes:
        if note["kind"] == "start":
            starts[note["slot"]] = note
        elif note["kind"] == "file":
            files.setdefault(note["file"], note["stamp"])
        elif note["kind"] == "library":
            libraries.setdefault(note["name"], {})[note["slot"]] = note
    everyone = set(range(slots))
    if set(starts) != everyone or set(libraries.get("torch", ())) != everyone:
        return None
    steps = [
        Step(name, [_without_ours(seen[slot]["changes"]) for slot in range(slots)], seen[0]["path"])
        for name, seen in libraries.items()
        if set(seen) == everyone
    ]
    steps.append(steps[-1]._replace(module=FOR_LOADING))
    envs = [_without_ours(starts[slot]["env"]) for slot in range(slots)]
    return Preload(starts[0]["python"], starts[0]["cwd"], envs, steps, files)


def _without_ours(variables: dict[str, Any]) -> dict[str, Any]:
    """Drop the launcher's variables. They would make the server look like a rank, and all ranks differ."""
    return {name: value for name, value in variables.items() if not name.startswith("LAUNCHER_")}


def edited(preload: Preload) -> str | None:
    """A source file that has changed since the notes, and so may now act differently before its imports."""
    return next((file for file, old in preload.files.items() if stamp(file) != old), None)


def stale_variable(old: dict[str, str], new: dict[str, str], read: Iterable[str] = ()) -> str | None:
    """A changed variable that may matter to an import. `read` names those known to have been read."""
    changed = (name for name in changes(old, new) if not name.startswith(PER_ALLOCATION))
    return next((name for name in changed if name in read or not name.startswith(PER_ATTEMPT)), None)
