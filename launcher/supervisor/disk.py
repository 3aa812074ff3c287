"""Whether a disk has room."""

import os
import tempfile
from pathlib import Path

from launcher.ledger.file import FULL

MARGIN = 1 << 20


def fits(folder: Path, size: int = MARGIN) -> bool:
    # Really asking for the space is the only way to meet a quota, which statvfs does not show.
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        return error.errno not in FULL
    return True
