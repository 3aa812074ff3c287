"""transformers' Trainer and accelerate's `save_state` resume from the folder that has their state."""

from __future__ import annotations

import os
import re


def folder(path: str) -> str | None:
    parent, name = os.path.split(path)
    return parent if name in ("trainer_state.json", "random_states_0.pkl") else None


def is_part(path: str) -> bool:
    """The random state, which is all that the ranks above 0 save."""
    return bool(re.fullmatch(r"rng_state_\d+\.pth|random_states_\d+\.pkl", os.path.basename(path)))
