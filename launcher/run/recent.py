"""The user's latest launches, which `launch status` shows when it is given no folder."""

import json
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

from launcher.shared import jsonlines
from launcher.shared.fileio import write_atomically
from launcher.shared.paths import state_folder

SHOWN = 15
KEPT = 200  # in which a job's id is looked up
COMPACT_BYTES = 100_000


def _file() -> Path:
    return state_folder() / "recent.jsonl"


def _line(root: Path | str) -> bytes:
    return json.dumps({"root": os.path.abspath(root)}).encode()


def remember(root: Path | str) -> None:
    """Never fails: a home folder may be read-only or full."""
    file = _file()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        jsonlines.append(file, _line(root))
        if file.stat().st_size > COMPACT_BYTES:
            write_atomically(file, b"".join(_line(kept) + b"\n" for kept in roots(KEPT)))


def roots(count: int = SHOWN) -> list[Path]:
    """The folders of runs and sweeps that still exist, the latest last."""
    try:
        entries = jsonlines.read(_file())
    except OSError:
        return []
    latest_first = dict.fromkeys(str(entry.get("root")) for entry in reversed(entries))
    return list(islice(map(Path, filter(os.path.isdir, latest_first)), count))[::-1]
