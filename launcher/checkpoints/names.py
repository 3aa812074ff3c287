"""What the name of a file says about its part in a checkpoint."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from pathlib import PurePath

_COUNTER = r"(?:checkpoint|ckpt|step|iter|iteration|epoch|ep|phase|save)s?[-_=]?"
_NUMBER = re.compile(r"\d+")
_NUMBERED = re.compile(rf"(?:^|[\W_]){_COUNTER}(\d+)|^(\d+)$|^model[-_]?(\d+)", re.I)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt)[-_]?\d+$", re.I)
_BEST_FOLDER = re.compile(r"best([-_]?(model|checkpoint|ckpt))?|(model|checkpoint|ckpt)[-_]?best", re.I)
_TEMPORARY = re.compile(r"^\.|^tmp|(^|[._-])(te?mp|part|partial|incomplete)($|[._-])|\.new$|~$", re.I)
_LATEST = re.compile(r"last|latest|current|newest|recent|resume|^(checkpoint|ckpt)(\.|$)", re.I)
_POINTER = re.compile(r"(latest|last_checkpoint)(\.txt|\.rank_\d+)?")
_COMPANION = re.compile(
    r"rng|random_state|sched|scaler|sampler|(?<![a-z])opt(im|imizer)?(?![a-z])"
    r"|train(er|ing)?_(state|args)|custom_checkpoint|dl_state",
    re.I,
)
_SHARD = re.compile(r"(?:rank|shard|proc|gpu|rng|states?)[-_]?(\d+)", re.I)
_LIBRARY = re.compile(r"training_args\.bin|trainer_state\.json|optimizer\.bin|random_states_\d+\.pkl")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".torch", ".safetensors", ".pth.tar")
_TEXT_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".toml", ".txt", ".md", ".csv", ".log", ".py")


@lru_cache(maxsize=2**14)
def shape(path: str) -> str:
    """The same for all the files of a numbered series."""
    return _NUMBER.sub("#", path)


def number(path: str) -> int | None:
    """The count in `checkpoint-500` or `model_0003749.pth`; not a seed or a learning rate."""
    found = _NUMBERED.search(os.path.basename(path))
    return int(found[found.lastindex or 0]) if found else None


def shard(path: str) -> int | None:
    """The rank in `model.rank_3.pth`."""
    found = _SHARD.findall(os.path.basename(path))
    return int(found[-1]) if found else None


def is_best(path: str) -> bool:
    folder, name = os.path.split(path)
    return "best" in name.lower() or bool(_BEST_FOLDER.fullmatch(os.path.basename(folder)))


def is_latest(path: str) -> bool:
    return bool(_LATEST.search(os.path.basename(path))) and not is_best(path)


def is_pointer(path: str) -> bool:
    return bool(_POINTER.fullmatch(os.path.basename(path)))


def is_temporary(path: str) -> bool:
    return bool(_TEMPORARY.search(os.path.basename(path)))


def is_companion(path: str) -> bool:
    """State that a checkpoint needs, though it holds no weights."""
    return bool(_COMPANION.search(os.path.basename(path)))


def is_from_library(path: str) -> bool:
    """Written by transformers or accelerate, whose checkpoints are folders."""
    return bool(_LIBRARY.fullmatch(os.path.basename(path)))


def is_checkpoint_folder(path: str) -> bool:
    return bool(_CHECKPOINT_FOLDER.match(os.path.basename(path)))


def has_checkpoint_suffix(path: str) -> bool:
    return path.endswith(_SUFFIXES)


def is_text(path: str) -> bool:
    return path.endswith(_TEXT_SUFFIXES)


@lru_cache(maxsize=2**14)
def matching(path: str, patterns: tuple[str, ...]) -> str | None:
    """`path`, or the folder above it, if one of a recipe's globs names it."""
    for pattern in patterns:
        for candidate in (PurePath(path), *PurePath(path).parents):
            if candidate.match(pattern):
                return str(candidate)
    return None
