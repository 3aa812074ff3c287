"""transformers' Trainer and accelerate's `save_state` resume from the folder that has their state."""

from __future__ import annotations

import os


def folder(path: str) -> str | None:
    parent, name = os.path.split(path)
    return parent if name in ("trainer_state.json", "random_states_0.pkl") else None
