"""DeepSpeed saves to `FOLDER/TAG/`, names the tag in `FOLDER/latest`, and loads from `FOLDER`."""

from __future__ import annotations

import os


def folder(path: str) -> str | None:
    return os.path.dirname(os.path.dirname(path)) if path.endswith("_model_states.pt") else None
