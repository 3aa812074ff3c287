"""The keys and values that a shell can complete. Every Tab runs this, so it does without Hydra."""

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from launcher.config.settings import Settings
from launcher.policy.remedies import CATALOGUE
from launcher.shared.paths import bundled, user_folders
from launcher.slurm.job_settings import GPU_FLAGS

# Values that the types do not list.
_VALUES = {
    "autosave.every": ("auto", "never"),
    "slurm.gpu_flag": tuple(GPU_FLAGS),
    "stop_signal": tuple(f"SIG{name}" for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")),
    **dict.fromkeys(("apply", "policy.allow", "policy.forbid"), tuple(CATALOGUE)),
}


def offers(word: str, config_dirs: list[str]) -> list[str]:
    """What may complete this word: keys up to their next `.` or `=`, or one key with its values."""
    groups = _groups([*(Path(os.path.expanduser(each)) for each in config_dirs), *user_folders()])
    values = dict(_keys(Settings)) | _VALUES | groups
    sign = "+" * word.startswith("+")
    key, equals, typed = word.removeprefix("+").partition("=")
    if equals:
        earlier = re.sub(r"[^,\[]*$", "", typed)  # of a list or a sweep
        return [f"{sign}{key}={earlier}{value}" for value in values.get(key, ())]
    names = [name if name.endswith(".") else f"{name}=" for name in values]
    if sign and "." not in key:  # it is needed only for these
        names = ["vars.", "env.", *(f"{group}=" for group in groups.keys() - {"executor", "policy"})]
    rests = (re.match(r"[^.]*\.?", name[len(key) :]) for name in names if name.startswith(key))
    return [sign + key + rest[0] for rest in rests if rest and rest[0]]


def _keys(kind: Any, stem: str = "") -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each key with the values that its type lists. A key under which the user names more ends in a dot."""
    for name, hint in get_type_hints(kind).items():
        if dataclasses.is_dataclass(hint):
            yield from _keys(hint, f"{stem}{name}.")
        else:
            yield stem + name + "." * (get_origin(hint) is dict), _listed(hint)


def _listed(hint: Any) -> tuple[str, ...]:
    if get_origin(hint) is Literal:
        return get_args(hint)
    return ("true", "false") if hint is bool else tuple(v for part in get_args(hint) for v in _listed(part))


def _groups(folders: list[Path]) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for folder in (*folders, bundled("conf")):
        for path in folder.glob("*/*.yaml"):
            found[path.parent.name] = (*found.get(path.parent.name, ()), path.stem)
    found.pop("signatures", None)  # patterns for diagnosis, and no config group
    return found
