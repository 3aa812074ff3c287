"""What the preflight says about a path that does not exist."""

import os
from pathlib import Path

from launcher.util.errors import nearest


def nearest_file(path: str) -> str:
    try:
        return nearest(os.path.basename(path), os.listdir(os.path.dirname(path)))
    except OSError:
        return ""


def existing_part(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))
